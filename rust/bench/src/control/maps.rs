//! Replacement of a large map, and its effect on catch-up, restart, reload and memory.

use std::thread;
use std::time::Duration;

use waypost_e2e::{Cluster, Node, format_site_host};

use super::{
    HttpClient, REQUEST_INTERVAL, build_site_map, compute_percentile, measure_ms, sample_during,
};
use crate::peers::nginx;
use crate::report::{self, Series};

/// The number of routes that point to a running origin.
const LIVE_ROUTES: usize = 1000;
const ROUTE_COUNTS: [usize; 2] = [100_000, 1_000_000];
const IDLE_DURATION: Duration = Duration::from_millis(500);
const METRICS: [(&str, usize); 11] = [
    ("Replace the map, ms", 0),
    ("A client's 99th percentile meanwhile, ms", 2),
    ("The same when idle, ms", 2),
    ("A client's longest wait meanwhile, ms", 1),
    ("A new node catches up, ms", 0),
    ("Elections meanwhile", 0),
    ("Restart after a reboot, until serving, ms", 0),
    ("Longest write during a follower's reload, ms", 0),
    ("Longest write during the leader's reload, ms", 0),
    ("The largest node's memory, MB", 0),
    ("The largest process at its peak, MB", 0),
];

/// Reads `field` from `/proc/PID/{file}` for each of the node's processes.
fn read_memory_mb(node: &Node, file: &str, field: &str) -> Vec<f64> {
    let read_field = |pid| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
        let (_, rest) = text.split_once(field)?;
        Some(rest.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
    };
    let pids = node
        .list_worker_pids()
        .into_iter()
        .chain([node.get_master_pid()]);
    pids.filter_map(read_field).collect()
}

fn format_live_label(number: usize) -> String {
    format!("live-{number}")
}

/// Returns the replacement's duration, then a client's p99 latency during it, p99 latency when
/// idle, and maximum latency during it, all in ms.
fn measure_replace(node: &Node, sites: bytes::Bytes) -> [f64; 4] {
    let (traffic_client, client) = (HttpClient::new(), HttpClient::new());
    let time_request = || {
        thread::sleep(REQUEST_INTERVAL);
        let host = format_site_host(&format_live_label(fastrand::usize(..LIVE_ROUTES)));
        measure_ms(|| traffic_client.fetch_host(node.http_port, &host).unwrap())
    };
    let ((), mut idle) = sample_during(|| thread::sleep(IDLE_DURATION), time_request);
    let put = || measure_ms(|| client.call_api(node, "PUT /v1/sites", sites));
    let (time, mut busy) = sample_during(put, time_request);
    [
        time,
        compute_percentile(&mut busy, 99),
        compute_percentile(&mut idle, 99),
        compute_percentile(&mut busy, 100),
    ]
}

fn measure_longest_write_ms(cluster: &Cluster, reloaded: &Node) -> f64 {
    let (client, node) = (HttpClient::new(), cluster.list_other_nodes(reloaded)[0]);
    let write =
        || measure_ms(|| client.call_api(node, "PATCH /v1/sites/erp", r#"{"address":"-"}"#));
    let ((), mut times) = sample_during(|| reloaded.reload(), write);
    cluster.wait_until_converged();
    compute_percentile(&mut times, 100)
}

/// Builds a map of `count` routes that includes the live routes.
fn build_sites(count: usize, salt: u16, origin: &str) -> bytes::Bytes {
    let live = (0..LIVE_ROUTES).map(|number| (format_live_label(number), origin.to_owned()));
    build_site_map(count - LIVE_ROUTES, salt, live)
}

fn start_cluster(nodes: usize, origin: &str) -> Cluster {
    let cluster = Cluster::start(nodes);
    HttpClient::new().call_api(
        &cluster.nodes[0],
        "PUT /v1/sites",
        build_sites(LIVE_ROUTES, 0, origin),
    );
    cluster
}

/// Measures the latency ratio on one node, because three nodes saturate both cores.
fn measure_single_node_slowdown(count: usize, rounds: usize, origin: &str) -> String {
    let (cluster, mut salt) = (start_cluster(1, origin), 0);
    let [[_, busy, idle, _]] = report::measure_array(rounds, |_| {
        salt += 1;
        measure_replace(&cluster.nodes[0], build_sites(count, salt, origin))
    });
    busy.format_ratio(&idle)
}

fn measure_cluster(count: usize, rounds: usize, origin: &str) -> [Series; METRICS.len()] {
    let (cluster, mut salt) = (start_cluster(3, origin), 0);
    let [measurements] = report::measure_array(rounds, |_| {
        salt += 1;
        let leader = cluster.wait_for_leader();
        let [follower, other] = cluster.list_other_nodes(leader)[..] else {
            unreachable!()
        };
        let [time, busy, idle, longest] =
            measure_replace(follower, build_sites(count, salt, origin));

        let term = leader.get_status()["term"].as_f64().unwrap();
        // Wait for the snapshots that follow a replacement.
        thread::sleep(Duration::from_secs_f64(time / 1e3));
        let all =
            |file, field| (cluster.nodes.iter()).map(move |node| read_memory_mb(node, file, field));
        // Shared pages count once.
        let shares = all("smaps_rollup", "Pss:").map(|shares| shares.iter().sum());
        let memory = shares.fold(0.0, f64::max);
        let peak = all("status", "VmHWM:").flatten().fold(0.0, f64::max);
        other.destroy();
        let catch_up = measure_ms(|| {
            other.start();
            other.wait_until_ready();
        });
        let elections = leader.get_status()["term"].as_f64().unwrap() - term;
        follower.kill();
        std::fs::remove_dir_all(follower.read_run_dir()).unwrap();
        let restart = measure_ms(|| {
            follower.start();
            follower
                .fetch_http(&format_site_host(&format_live_label(0)), "/")
                .expect(200);
        });
        cluster.wait_until_converged();
        let [follower, leader] =
            [follower, leader].map(|node| measure_longest_write_ms(&cluster, node));
        [
            time, busy, idle, longest, catch_up, elections, restart, follower, leader, memory, peak,
        ]
    });
    measurements
}

pub fn run(rounds: usize) {
    let server = nginx::start_origin(&[], None);
    let origin = format!("127.0.0.1:{}", server.port);
    let columns = ROUTE_COUNTS.map(|count| measure_cluster(count, rounds.min(3), &origin));
    let row = |(index, (name, decimals)): (usize, (&str, usize))| {
        let [medium, large] = columns
            .each_ref()
            .map(|column| column[index].format_with_range(decimals));
        [name.into(), medium, large]
    };
    let mut rows: Vec<_> = METRICS.into_iter().enumerate().map(row).collect();
    let [medium, large] = columns
        .each_ref()
        .map(|column| column[1].format_ratio(&column[2]));
    rows.insert(3, ["Times the idle value".into(), medium, large]);
    let [medium, large] =
        ROUTE_COUNTS.map(|count| measure_single_node_slowdown(count, rounds.min(3), &origin));
    rows.insert(4, ["The same on one node alone".into(), medium, large]);
    report::print_table(
        "Large maps on three nodes",
        ["Routes", "100,000", "1,000,000"],
        rows,
    );
}
