//! Latency of the remaining API calls and CLI commands, on a small and a maximum-size state.

use std::process::Stdio;
use std::thread;

use bytes::Bytes;
use itertools::Itertools;
use serde_json::{Value, json};
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Node, build_waypost_command, format_site_host};

use super::{
    HttpClient, REQUEST_INTERVAL, build_site_map, compute_percentile, measure_ms, sample_during,
};
use crate::fixture;
use crate::peers::nginx;
use crate::pki::CertificateAuthority;
use crate::report::{self, Series};

const LIVE_SITE: &str = "shop";
const COMMANDS: [&str; 13] = [
    "`waypost status`",
    "`waypost sites list`",
    "`waypost connectors list`",
    "`waypost explain shop`",
    "`waypost purge shop`",
    "`waypost export -o all.toml`",
    "`waypost diff all.toml`",
    "`waypost sites set new 127.0.0.9`",
    "`waypost apply all.toml --prune`",
    "`waypost history`",
    "`waypost rollback`",
    "`waypost check`",
    "`waypost backup all.backup`",
];

struct Size {
    routes: usize,
    /// The number of resources of each kind.
    resources: usize,
}

/// For each operation: its duration, and the maximum client and `/readyz` latency during it.
type Measurements = Vec<(&'static str, [f64; 3])>;

/// Measures operations on one node while a client sends traffic through it.
struct Session<'a> {
    node: &'a Node,
    client: HttpClient,
    traffic_client: HttpClient,
    measurements: Measurements,
}

impl Session<'_> {
    fn measure(&mut self, name: &'static str, call: impl FnOnce(&HttpClient, &Node) + Send) {
        let (node, host) = (self.node, format_site_host(LIVE_SITE));
        let (traffic_client, ready_ms) = (&self.traffic_client, std::cell::Cell::new(0f64));
        let time_request = || {
            thread::sleep(REQUEST_INTERVAL);
            // `/readyz` may return 503 while this node applies entries that the leader has
            // committed.
            let check_ready = || {
                traffic_client
                    .try_send(traffic_client.build_request(node.control_port, "GET /readyz"))
            };
            ready_ms.update(|ms| ms.max(measure_ms(check_ready)));
            measure_ms(|| traffic_client.fetch_host(node.http_port, &host).unwrap())
        };
        let (time, mut latencies) =
            sample_during(|| measure_ms(|| call(&self.client, node)), time_request);
        let measurements = [
            time,
            compute_percentile(&mut latencies, 100),
            ready_ms.get(),
        ];
        self.measurements.push((name, measurements));
    }

    fn measure_request(&mut self, name: &'static str, request_line: &str, body: impl Into<Bytes>) {
        let body = body.into();
        self.measure(name, |client, node| {
            drop(client.call_api(node, request_line, body))
        });
    }

    fn measure_get(&mut self, name: &'static str, path: &str) {
        self.measure_request(name, &format!("GET {path}"), "");
    }

    /// Runs `command_line`, which is enclosed in backquotes, in the node's directory.
    fn measure_command(&mut self, command_line: &'static str) {
        self.measure(command_line, |_, node| {
            let mut command = build_waypost_command();
            command.args(command_line.trim_matches('`').split(' ').skip(1));
            command.env("ATLAS_PROXY_CONTROL_CONFIG", &node.config);
            assert_succeeds(
                command
                    .current_dir(node.resolve_path(""))
                    .stdout(Stdio::null()),
            );
        });
    }

    fn get_generation(&self) -> u64 {
        self.node.get_status()["generation"].as_u64().unwrap()
    }

    fn roll_back(&mut self, name: &'static str, generation: u64) {
        let body = json!({ "generation": generation }).to_string();
        self.measure_request(name, "POST /v1/rollback", body);
    }
}

/// Waits until the first watch event after generation `since` is fully received.
fn wait_for_watch_event(client: &HttpClient, node: &Node, since: u64) {
    let request = client.build_request(node.control_port, &format!("GET /v1/watch?since={since}"));
    client.runtime.block_on(async {
        let response = request.bearer_auth(&node.password).send().await.unwrap();
        let (mut response, mut text) = (response.error_for_status().unwrap(), Vec::new());
        while !text.ends_with(b"]}\n\n") {
            text.extend_from_slice(&response.chunk().await.unwrap().unwrap());
        }
    });
}

fn build_batch(method: &str, count: usize, write: impl Fn(usize) -> (String, Value)) -> Bytes {
    let operation = |(path, body)| json!({ "method": method, "path": path, "body": body });
    let operations = (0..count).map(write).map(operation).join(",");
    format!(r#"{{"operations":[{operations}]}}"#).into()
}

fn format_resource_path(collection: &str, number: usize) -> String {
    format!("/v1/{collection}/{}", fixture::generate_label(number))
}

/// Request bodies, built in advance so that building them is not measured.
struct Scenario {
    routes: Bytes,
    /// A map with only the route of `LIVE_SITE`.
    one_route: Bytes,
    changes: Bytes,
    connectors: Bytes,
    page_sets: Bytes,
    applications: Bytes,
    certificates: Bytes,
    deletions: Bytes,
}

impl Scenario {
    fn new(size: &Size, origin_port: u16) -> Self {
        let (authority, count) = (CertificateAuthority::new(), size.resources);
        // Resources reference only the first two connectors, so that the others can be deleted.
        let (pool, pages) = (fixture::generate_label(0), fixture::generate_label(1));
        let live_route = [(LIVE_SITE.to_owned(), format!("127.0.0.1:{origin_port}"))];
        let addresses = json!([{ "address": "127.0.0.1", "http_port": origin_port }]);
        let connector = json!({ "addresses": addresses, "transport_policy": "force_http" });
        Self {
            routes: build_site_map(size.routes - 1, 0, live_route.clone().into_iter()),
            one_route: build_site_map(0, 0, live_route.into_iter()),
            changes: build_batch("PATCH", size.routes / 10, |n| {
                (
                    format_resource_path("sites", n * 7),
                    json!({ "address": "127.0.0.9" }),
                )
            }),
            connectors: build_batch("PUT", count, |n| {
                (format_resource_path("connectors", n), connector.clone())
            }),
            applications: build_batch("PUT", count, |n| {
                let rules = json!([{ "path_prefix": "/", "connector": pool }]);
                (
                    format_resource_path("applications", n),
                    json!({ "rules": rules }),
                )
            }),
            page_sets: build_batch("PUT", count, |n| {
                let pages = json!([{ "code": 502, "connector": pages, "uri": "/" }]);
                (
                    format_resource_path("page-sets", n),
                    json!({ "pages": pages }),
                )
            }),
            certificates: build_batch("PUT", count, |n| {
                let (domain, pair) = (
                    fixture::generate_domain(n),
                    authority.issue(&fixture::generate_domain(n)),
                );
                let body = json!({ "fullchain_pem": pair.chain, "private_key_pem": pair.key });
                (format!("/v1/certificates/{domain}"), body)
            }),
            deletions: build_batch("DELETE", count - 2, |n| {
                (format_resource_path("connectors", n + 2), Value::Null)
            }),
        }
    }

    fn run_route_operations(&self, session: &mut Session<'_>) {
        let (start, one) = (session.get_generation(), format_resource_path("sites", 7));
        let middle = "/v1/sites?limit=100&after=m";
        session.measure_get("Read the map", "/v1/sites");
        session.measure_get("Read a page of 100", middle);
        session.measure_get("Read by a prefix of 3 letters", "/v1/sites?prefix=mid");
        session.measure_get("Read one route", &one);
        let (dry_run, changes) = ("POST /v1/batch?dry_run=true", &self.changes);
        session.measure_request("Dry run of a batch", dry_run, changes.clone());
        session.measure_request("The batch", "POST /v1/batch", changes.clone());
        session.measure_get("History, brief", "/v1/history?limit=20&brief=true");
        session.measure_get(
            "History of one route",
            &format!("/v1/history?resource={one}"),
        );
        session.measure("Watch the batch", |client, node| {
            wait_for_watch_event(client, node, start)
        });
        session.roll_back("Roll the batch back", start);
        let dry_run = "PUT /v1/sites?dry_run=true";
        session.measure_request("Dry run of a replace", dry_run, self.routes.clone());
        session.measure_request(
            "Put the same map again",
            "PUT /v1/sites",
            self.routes.clone(),
        );
        session.measure_request("Empty the map", "PUT /v1/sites", self.one_route.clone());
        session.roll_back("Roll that back", session.get_generation() - 1);
    }

    fn run_resource_operations(&self, session: &mut Session<'_>) {
        let start = session.get_generation();
        for (name, body) in [
            ("Put all connectors", &self.connectors),
            ("Put all applications", &self.applications),
            ("Put all page sets", &self.page_sets),
            ("Put all certificates", &self.certificates),
        ] {
            session.measure_request(name, "POST /v1/batch", body.clone());
        }
        let (one, body) = (
            format_resource_path("connectors", 2),
            r#"{"addresses":[{"address":"127.0.0.9"}]}"#,
        );
        session.measure_request("Put one connector", &format!("PUT {one}"), body);
        session.measure_get("List connectors", "/v1/connectors");
        session.measure_get("List certificates", "/v1/certificates");
        session.measure_get("Export", "/v1/export");
        session.measure_get("`/metrics`", "/metrics");
        session.measure_get("`/v1/traffic`", "/v1/traffic");
        session.measure_get("`/v1/health`", "/v1/health");
        COMMANDS
            .into_iter()
            .for_each(|command| session.measure_command(command));
        let deletions = self.deletions.clone();
        session.measure_request("Delete unused connectors", "POST /v1/batch", deletions);
        session.roll_back("Roll all resources back", start);
    }
}

fn measure_operations(
    size: &Size,
    rounds: usize,
    origin_port: u16,
) -> Vec<(&'static str, [Series; 3])> {
    // With one worker, client traffic shares an event loop with the measured operation.
    let (cluster, scenario) = (
        Cluster::with_workers(3, 1),
        Scenario::new(size, origin_port),
    );
    let mut session = Session {
        node: cluster.list_other_nodes(cluster.wait_for_leader())[0],
        client: HttpClient::new(),
        traffic_client: HttpClient::new(),
        measurements: Measurements::new(),
    };
    let routes = scenario.routes.clone();
    session
        .client
        .call_api(session.node, "PUT /v1/sites", routes);
    for _ in 0..rounds {
        scenario.run_route_operations(&mut session);
        scenario.run_resource_operations(&mut session);
    }
    let all = &session.measurements;
    let series = |name: &'static str| {
        let matching = all.iter().filter(|(other, _)| *other == name);
        let collect_series = |n: usize| {
            Series(
                matching
                    .clone()
                    .map(|(_, measurements)| measurements[n])
                    .collect(),
            )
        };
        (name, [0, 1, 2].map(collect_series))
    };
    all.iter().map(|call| call.0).unique().map(series).collect()
}

pub fn run(rounds: usize) {
    let server = nginx::start_origin(&[], None);
    let [small, large] = [(1000, 10), (1_000_000, 10_000)].map(|(routes, resources)| {
        measure_operations(&Size { routes, resources }, rounds.min(3), server.port)
    });
    let rows = small.iter().zip(&large);
    let rows = rows.map(
        |((name, [small, ..]), (_, [large, traffic_client, ready]))| {
            let [small, large, traffic_client, ready] =
                [small, large, traffic_client, ready].map(|s| s.format_median(1));
            [name.to_string(), small, large, traffic_client, ready]
        },
    );
    report::print_table(
        "Other calls, to a follower of three nodes",
        [
            "Call",
            "Small, ms",
            "Large, ms",
            "A client's longest wait, ms",
            "Longest `/readyz`, ms",
        ],
        rows.collect(),
    );
}
