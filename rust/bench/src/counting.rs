//! The per-request overhead of metrics.

use std::fs;
use std::hint::black_box;
use std::time::Instant;

use waypost_e2e::Cluster;
use waypost_shm::ControlBlock;
use waypost_shm::metrics::{HostKey, OriginMetrics, OriginName, Outcome, SharedMetrics};

use crate::comparison::{self, Listener, Subject, Workload};
use crate::fixture::{self, HOST_COUNT};
use crate::report::{self, Series};

const REQUESTS: usize = 200_000;
const START: &str = "require(\"resty.waypost\").init_worker()";
/// Counting cannot be disabled by config, so the call that installs the header filter is stubbed.
const START_WITHOUT_HOOKS: &str =
    "require(\"resty.waypost.library\").C = { waypost_start_counting = os.time }
    require(\"resty.waypost\").init_worker()";

/// Returns the CPU time in ns that counting adds to a fixed response.
fn measure_nginx_overhead(rounds: usize) -> Series {
    let nodes = [START, START_WITHOUT_HOOKS].map(|start| {
        let cluster = Cluster::with_workers(1, 1);
        let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
        let conf = fs::read_to_string(node.resolve_path("nginx.conf")).unwrap();
        fs::write(node.resolve_path("nginx.conf"), conf.replace(START, start)).unwrap();
        let root = "/nonexistent/waypost-traffic";
        let server = format!("server {{ listen 127.0.0.1:{port}; root {root}; return 200 ok; }}");
        fixture::extend_http_config(node, &server);
        (Listener::from_node(node, port), cluster)
    });
    let workload = Workload {
        requests: vec![crate::load::build_get_request("any")],
        ..Workload::default()
    };
    let subjects =
        (nodes.each_ref()).map(|(listener, _)| Subject::new("", listener.clone(), &workload));
    let measured = comparison::measure_subjects(rounds * 2 + 1, &subjects);
    let has_counted = nodes.each_ref().map(|(_, cluster)| {
        let metrics = cluster.nodes[0].call_api("GET", "/metrics", serde_json::Value::Null);
        let is_count =
            |line: &str| line.starts_with("waypost_requests_total{") && !line.ends_with(" 0");
        metrics.expect(200).text.lines().any(is_count)
    });
    assert_eq!(has_counted, [true, false]);
    let pairs = measured[0][1].0.iter().zip(&measured[1][1].0);
    Series(
        pairs
            .map(|(with, without)| (with - without) * 1e3)
            .collect(),
    )
}

/// Returns the counter update time in ns per connector request, with two concurrent threads.
fn measure_connector_counters(rounds: usize, connectors: usize) -> Series {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let shared_metrics = SharedMetrics::open(&ControlBlock::open(dir.path()).unwrap()).unwrap();
    let hosts: Vec<_> = (0..HOST_COUNT)
        .map(|n| HostKey::new(fixture::generate_site_host(n).as_bytes()))
        .collect();
    let outcome = Outcome {
        status: 200,
        cache: None,
        is_error_page: false,
        is_direct_upstream: false,
    };
    let count = |core| {
        fixture::pin_thread(0, core);
        let origin = |n| {
            OriginMetrics::new(&OriginName {
                connector: format!("c{n}"),
                is_backup: false,
                address: "10.0.0.1".into(),
                port: 80,
            })
        };
        let origins: Vec<_> = (0..connectors).map(origin).collect();
        let started = Instant::now();
        for _ in 0..REQUESTS {
            let (n, request_started) = (fastrand::usize(..HOST_COUNT), black_box(Instant::now()));
            let origin = &origins[n % connectors];
            origin.record_attempt(&shared_metrics);
            origin.record_response(
                &shared_metrics,
                hosts[n],
                request_started.elapsed().as_micros() as u64,
            );
            shared_metrics.record_request(hosts[n], outcome);
        }
        started.elapsed().as_nanos() as f64 / REQUESTS as f64
    };
    let [[ns]] = report::measure_array(rounds, |_| {
        std::thread::scope(|scope| {
            let threads = [0, 1].map(|core| scope.spawn(move || count(core)));
            let [first, second] = threads.map(|thread| thread.join().unwrap());
            [first.max(second)]
        })
    });
    ns
}

pub fn run(rounds: usize) {
    let rows = [
        (
            "Every request: the hooks and the node's counters",
            measure_nginx_overhead(rounds),
        ),
        (
            "A connector's counters, 10,000 hosts on one",
            measure_connector_counters(rounds, 1),
        ),
        (
            "The same, with a connector for each host",
            measure_connector_counters(rounds, HOST_COUNT),
        ),
    ];
    let row = |(name, ns): (&str, Series)| [name.into(), ns.format_with_range(0)];
    report::print_table("Counting", ["", "Time a request, ns"], rows.map(row).into());
}
