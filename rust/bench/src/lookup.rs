//! `waypost.lookup` compared with `lua_shared_dict`, in one worker and in two concurrently.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use reqwest::blocking::Client;
use waypost_e2e::{Cluster, Node, Response, format_site_host, wait_for};

use crate::{fixture, report};

/// Each lookup method's key in `lookup.lua`, and its table label.
const METHODS: [(&str, &str); 3] = [
    ("dict", "`lua_shared_dict`"),
    ("request", "A request's"),
    ("lookup", "`waypost.lookup`"),
];

/// A keep-alive connection to one worker, for calling the functions of `lookup.lua` in it.
struct Worker {
    client: Client,
    port: u16,
}

impl Worker {
    fn connect(cluster: &Cluster, port: u16, id: f64) -> Self {
        wait_for("a connection to each worker", || {
            let client = cluster.client_builder().pool_max_idle_per_host(1);
            let client = client.pool_idle_timeout(None).build().unwrap();
            Some(Self { client, port }).filter(|worker| worker.call("get_worker_id", "") == id)
        })
    }

    fn call(&self, function: &str, argument: &str) -> f64 {
        let url = format!(
            "http://127.0.0.1:{}/?call={function}&argument={argument}",
            self.port
        );
        let response = Response::fetch(self.client.get(url));
        response.expect(200).text.parse().unwrap()
    }
}

fn read_table_bytes(node: &Node) -> f64 {
    let files = node.read_run_dir().read_dir().unwrap().flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().contains("routes"))
        .map(|file| file.metadata().unwrap().blocks() as f64 * 512.0)
        .sum()
}

/// Loads `count` routes into the route table and the shared dict. Returns the bytes per route of
/// each.
fn load_routes(node: &Node, workers: &[Worker], count: usize) -> [f64; 2] {
    let mut routes: Vec<_> = fixture::generate_sites(count, 0).collect();
    let body = fixture::to_json(routes.iter().cloned());
    node.call_api("PUT", "/v1/sites", body).expect(200);
    let file = node.resolve_path("routes.txt");
    let call =
        |worker: &Worker, function, file: &Path| worker.call(function, file.to_str().unwrap());
    let lines = routes
        .iter()
        .map(|(label, ip)| format!("{} [{ip}]\n", format_site_host(label)));
    fs::write(&file, lines.collect::<String>()).unwrap();
    let dict_bytes = call(&workers[0], "fill_dict", &file);
    // Shuffle, so that the lookup order matches neither table's memory layout.
    fastrand::shuffle(&mut routes);
    let lines = routes
        .iter()
        .map(|(label, _)| format_site_host(label) + "\n");
    fs::write(&file, lines.collect::<String>()).unwrap();
    for worker in workers {
        assert_eq!(call(worker, "load_hosts", &file), count as f64);
        assert_eq!(worker.call("compare_results", ""), 1.0);
    }
    [read_table_bytes(node) / count as f64, dict_bytes]
}

fn measure_concurrently(workers: &[Worker], method: &str) -> f64 {
    std::thread::scope(|scope| {
        let start = |worker| scope.spawn(move || Worker::call(worker, "measure_time", method));
        let threads: Vec<_> = workers.iter().map(start).collect();
        let total: f64 = threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum();
        total / workers.len() as f64
    })
}

pub fn run(rounds: usize) {
    let cluster = Cluster::with_workers(1, 2);
    let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
    let script = node.resolve_path("lookup.lua");
    fs::write(&script, include_str!("lookup.lua")).unwrap();
    fixture::extend_http_config(
        node,
        &format!(
            "lua_shared_dict routes 256m;
            server {{
                listen 127.0.0.1:{port} reuseport;
                keepalive_timeout 1h;
                location / {{ content_by_lua_block {{
                    package.loaded.bench = package.loaded.bench or dofile({script:?})
                    ngx.print(package.loaded.bench[ngx.var.arg_call](ngx.var.arg_argument))
                }} }}
            }}"
        ),
    );
    let workers = [0.0, 1.0].map(|id| Worker::connect(&cluster, port, id));
    for (core, pid) in node.list_worker_pids().into_iter().enumerate() {
        fixture::pin_thread(pid, core);
    }

    let rows = |count: usize| {
        let [waypost_bytes, dict_bytes] = load_routes(node, &workers, count);
        let times = report::measure_after_warmup(rounds, METHODS.len(), |method| {
            [1, 2].map(|worker_count| {
                measure_concurrently(&workers[..worker_count], METHODS[method].0)
            })
        });
        let row = |method: usize| {
            let ratio = |n: usize| times[0][n].format_ratio(&times[method][n]);
            let (routes, ratios, bytes) = match method {
                0 => (
                    report::format_number(count as f64, 0),
                    Default::default(),
                    dict_bytes,
                ),
                _ => (String::new(), [0, 1].map(ratio), waypost_bytes),
            };
            let [single_worker, concurrent] = ratios;
            [
                routes,
                METHODS[method].1.into(),
                times[method][0].format_median(0),
                single_worker,
                concurrent,
                report::format_number(workers[0].call("measure_allocation", METHODS[method].0), 0),
                report::format_number(bytes, 0),
            ]
        };
        [0, 1, 2].map(row)
    };
    let rows = [1000, 100_000, 1_000_000].map(rows).concat();
    let columns = [
        "Routes",
        "Lookup",
        "Time, ns",
        "Times as fast",
        "With two workers",
        "Garbage, bytes",
        "Bytes a route",
    ];
    report::print_table("Lookup", columns, rows);
}
