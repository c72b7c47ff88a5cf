//! Synced writes on three nodes, compared with etcd.

use std::time::Duration;

use waypost_e2e::Cluster;

use super::{compute_percentile, configure_jwt_signer, start_cluster_with_routes};
use crate::etcd::Etcd;
use crate::load::{self, Load};
use crate::{fixture, report};

const ROUND: Duration = Duration::from_millis(700);
const CLIENTS: [usize; 2] = [1, 64];
const ROUTES: usize = 1000;
const MANY_ROUTES: usize = 1_000_000;

/// Generates random changes to the first `routes` sites, each with a random address.
fn generate_changes(routes: usize) -> Vec<(String, String)> {
    let address = || format!("10.0.{}.{}", fastrand::u8(..), fastrand::u8(1..));
    (0..50_000)
        .map(|_| {
            (
                fixture::generate_label(fastrand::usize(..routes)),
                address(),
            )
        })
        .collect()
}

/// Returns writes per second and the p99 latency in ms, for each client count.
fn measure_waypost(cluster: &Cluster, routes: usize, credential: &str) -> [[f64; 2]; 2] {
    let patch = |(name, address): &(String, String)| {
        let body = format!(r#"{{"address":"{address}"}}"#);
        load::build_api_request("PATCH", &format!("/v1/sites/{name}"), credential, &body)
    };
    let requests: Vec<_> = generate_changes(routes).iter().map(patch).collect();
    CLIENTS.map(|connections| {
        let load = Load {
            port: cluster.wait_for_leader().control_port,
            requests: &requests,
            connections,
            duration: ROUND,
        };
        let latencies = load.run();
        [
            latencies.count() / ROUND.as_secs_f64(),
            latencies.percentile_us(99) / 1e3,
        ]
    })
}

fn measure_etcd(etcd: &Etcd) -> [[f64; 2]; 2] {
    CLIENTS.map(|clients| {
        let mut times = etcd.measure_puts(&generate_changes(ROUTES), clients, ROUND);
        [
            times.len() as f64 / ROUND.as_secs_f64(),
            compute_percentile(&mut times, 99),
        ]
    })
}

pub fn run(rounds: usize) {
    let (small, large) = (
        start_cluster_with_routes(ROUTES),
        start_cluster_with_routes(MANY_ROUTES),
    );
    let ((signer, _keys), peer) = (configure_jwt_signer(&small), Etcd::start());
    let subjects = report::measure_array::<4, 4>(rounds.min(5), |subject| {
        let measurements = match subject {
            0 => measure_etcd(&peer),
            1 => measure_waypost(&small, ROUTES, &small.nodes[0].password),
            2 => measure_waypost(&small, ROUTES, &signer.token()),
            _ => measure_waypost(&large, MANY_ROUTES, &large.nodes[0].password),
        };
        measurements.as_flattened().try_into().unwrap()
    });
    let names = [
        "etcd",
        "Waypost, password",
        "Waypost, JWT",
        "Waypost, password, 1,000,000 routes",
    ];
    let mut rows = Vec::new();
    for (clients, rate) in CLIENTS.into_iter().zip([0, 2]) {
        rows.extend(names.into_iter().zip(&subjects).map(|(name, series)| {
            [
                clients.to_string(),
                name.into(),
                series[rate].format_median(0),
                series[rate + 1].format_median(2),
                series[rate].format_ratio(&subjects[0][rate]),
                series[rate].format_ratio(&subjects[1][rate]),
            ]
        }));
    }
    report::print_table(
        "Synced writes to the leader of three nodes, among 1,000 routes",
        [
            "Clients",
            "System",
            "Writes a second",
            "99th percentile, ms",
            "Times etcd",
            "Of the password's",
        ],
        rows,
    );
}
