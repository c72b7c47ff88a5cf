//! The effect of health checks on client latency.

use std::time::{Duration, Instant};

use serde_json::json;
use waypost_e2e::{Cluster, format_site_host};

use crate::load::{self, Load};
use crate::peers::nginx;
use crate::{fixture, report};

const CONNECTORS: usize = 10_000;
/// The default health check interval, so that each round includes every probe.
const ROUND: Duration = Duration::from_secs(2);

pub fn run(rounds: usize) {
    let ips = fixture::generate_loopback_ips(50);
    // Probes use a separate origin, so that client requests do not queue behind them.
    let (probe_origin, traffic_origin) = (
        nginx::start_origin(&ips, None),
        nginx::start_origin(&ips[..1], None),
    );
    let cluster = Cluster::with_workers(1, 1);
    let node = &cluster.nodes[0];
    let put_all = |checked: bool| {
        let put = |n: usize| {
            let check = checked.then(|| json!({ "path": format!("/c{n}") }));
            let port = if n == 0 {
                traffic_origin.port
            } else {
                probe_origin.port
            };
            let address = json!({ "address": ips[n % ips.len()], "http_port": port });
            let body = json!({ "addresses": [address], "health_check": check }).to_string();
            load::build_api_request(
                "PUT",
                &format!("/v1/connectors/c{n}"),
                &node.password,
                &body,
            )
        };
        fixture::send_api_requests(node, &(0..CONNECTORS).map(put).collect::<Vec<_>>());
    };
    put_all(false);
    node.set_site("erp", "connector:c0").expect(200);

    let (worker, requests) = (
        node.get_owner_pid(),
        [load::build_get_request(&format_site_host("erp"))],
    );
    let [without, with] = report::measure_array(rounds.min(3), |subject| {
        put_all(subject == 1);
        std::fs::write(&node.access_log, "").unwrap();
        let (before, started) = (
            fixture::read_thread_cpu_us(worker, "waypost-origins"),
            Instant::now(),
        );
        let latencies = Load {
            port: node.http_port,
            requests: &requests,
            connections: 1,
            duration: ROUND,
        }
        .run();
        let share = (fixture::read_thread_cpu_us(worker, "waypost-origins") - before)
            / started.elapsed().as_micros() as f64;
        [
            latencies.percentile_us(50),
            latencies.percentile_us(99),
            share * 100.0,
        ]
    });
    let row = |name: &str, index: usize| {
        [
            name.into(),
            without[index].format_median(0),
            with[index].format_median(0),
            with[index].format_ratio(&without[index]),
        ]
    };
    report::print_table(
        "Probing 10,000 connectors",
        ["", "No checks", "Checks", "Ratio"],
        vec![
            row("A client's median, µs", 0),
            row("99th percentile, µs", 1),
            [
                "Probing, % of a core".into(),
                String::new(),
                with[2].format_median(0),
                String::new(),
            ],
        ],
    );
}
