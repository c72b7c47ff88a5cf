//! Propagation time of one change among 10,000 routes, compared with Caddy and Traefik.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use reqwest::RequestBuilder;
use serde_json::{Map, Value, json};
use waypost_e2e::{Cluster, Origin, TIMEOUT, format_site_host, wait_until};

use super::{HttpClient, compute_percentile, measure_ms};
use crate::{fixture, report};

const ROUTES: usize = 10_000;
/// The index of the route that alternates between the two origins.
const CHANGED_ROUTE: usize = ROUTES / 2;
const ORIGINS: [&str; 2] = ["blue", "green"];

struct Subject<'a> {
    name: &'static str,
    /// The HTTP port of each node.
    ports: Vec<u16>,
    /// Builds the API request that points the route at the origin with the given index.
    change: Box<dyn Fn(usize) -> RequestBuilder + 'a>,
    changes_per_round: usize,
    _peer: Option<Peer>,
}

struct Peer {
    process: Child,
    _dir: tempfile::TempDir,
}

impl Peer {
    /// `command` takes the config file as its last argument.
    fn start(command: &[&str], config: Value) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("config.json");
        fs::write(&file, config.to_string()).unwrap();
        let process = Command::new(command[0])
            .args(&command[1..])
            .arg(file)
            .envs(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, dir.path())))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("a peer is not on PATH; `make bench` installs it");
        Self { process, _dir: dir }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

fn generate_host(route: usize) -> String {
    format_site_host(&fixture::generate_label(route))
}

/// The change is sent to a follower, which is the slowest path.
fn set_up_waypost<'a>(
    client: &'a HttpClient,
    cluster: &'a Cluster,
    origins: &'a [String],
) -> Subject<'a> {
    let node = cluster.list_other_nodes(cluster.wait_for_leader())[0];
    let sites = (0..ROUTES).map(|route| (fixture::generate_label(route), origins[0].clone()));
    client.call_api(node, "PUT /v1/sites", super::build_site_map(0, 0, sites));
    let request_line = format!("PATCH /v1/sites/{}", fixture::generate_label(CHANGED_ROUTE));
    Subject {
        name: "Waypost, three nodes",
        ports: cluster.nodes.iter().map(|node| node.http_port).collect(),
        change: Box::new(move |origin_index| {
            let request = client.build_request(node.control_port, &request_line);
            let body = json!({ "address": origins[origin_index] });
            request.bearer_auth(&node.password).json(&body)
        }),
        changes_per_round: 500,
        _peer: None,
    }
}

/// One `map` handler loads much faster than a route per host. Persistence is disabled.
fn start_caddy<'a>(
    client: &'a HttpClient,
    [port, admin]: [u16; 2],
    origins: &'a [String],
) -> Subject<'a> {
    let mappings: Vec<_> = (0..ROUTES)
        .map(|route| json!({ "input": generate_host(route), "outputs": [origins[0]] }))
        .collect();
    let handlers = json!([
        {
            "handler": "map", "source": "{http.request.host}",
            "destinations": ["{origin}"], "mappings": mappings,
        },
        { "handler": "reverse_proxy", "upstreams": [{ "dial": "{origin}" }] },
    ]);
    let config = json!({
        "admin": { "listen": format!("127.0.0.1:{admin}"), "config": { "persist": false } },
        "logging": { "logs": { "default": { "level": "ERROR" } } },
        "apps": { "http": { "servers": { "edge": {
            "listen": [format!("127.0.0.1:{port}")],
            "automatic_https": { "disable": true },
            "routes": [{ "handle": handlers }],
        }}}},
    });
    let request_line = format!(
        "PATCH /config/apps/http/servers/edge/routes/0/handle/0/mappings/{CHANGED_ROUTE}/outputs"
    );
    Subject {
        name: "Caddy, one node",
        ports: vec![port],
        // Caddy restarts its admin server on each change, which closes existing connections.
        change: Box::new(move |origin_index| {
            let request = client
                .build_request(admin, &request_line)
                .header("Connection", "close");
            request.json(&[&origins[origin_index]])
        }),
        changes_per_round: 10,
        _peer: Some(Peer::start(&["caddy", "run", "--config"], config)),
    }
}

/// Uses the REST provider, which needs no polling, with two shared services and no throttling.
fn start_traefik<'a>(
    client: &'a HttpClient,
    [port, admin]: [u16; 2],
    origins: &[String],
) -> Subject<'a> {
    let listen = |port| json!({ "address": format!("127.0.0.1:{port}") });
    let config = json!({
        "global": { "checkNewVersion": false, "sendAnonymousUsage": false },
        "entryPoints": { "web": listen(port), "traefik": listen(admin) },
        "providers": { "providersThrottleDuration": "0s", "rest": { "insecure": true } },
    });
    let bodies = [0, 1].map(|origin_index| {
        let router = |route| {
            let service = ORIGINS[if route == CHANGED_ROUTE {
                origin_index
            } else {
                0
            }];
            let rule = format!("Host(`{}`)", generate_host(route));
            let router = json!({ "rule": rule, "service": service, "entryPoints": ["web"] });
            (format!("r{route}"), router)
        };
        let service = |(name, address): (&str, &String)| {
            let servers = json!([{ "url": format!("http://{address}") }]);
            let service = json!({ "loadBalancer": { "servers": servers } });
            (name.to_owned(), service)
        };
        let routers: Map<_, _> = (0..ROUTES).map(router).collect();
        let services: Map<_, _> = ORIGINS.into_iter().zip(origins).map(service).collect();
        json!({ "http": { "routers": routers, "services": services } }).to_string()
    });
    Subject {
        name: "Traefik, one node",
        ports: vec![port],
        change: Box::new(move |origin_index| {
            let request = client.build_request(admin, "PUT /api/providers/rest");
            request.body(bodies[origin_index].clone())
        }),
        changes_per_round: 2,
        _peer: Some(Peer::start(&["traefik", "--configFile"], config)),
    }
}

/// Returns the time from sending the change until every node has proxied a request to the new
/// origin.
fn measure_propagation_ms(client: &HttpClient, subject: &Subject<'_>, origin_index: usize) -> f64 {
    let (change, host, started) = (
        (subject.change)(origin_index),
        generate_host(CHANGED_ROUTE),
        Instant::now(),
    );
    let is_routed = |port| {
        let response = client.fetch_host(port, &host);
        response.is_ok_and(|(headers, _)| headers["X-Origin"] == ORIGINS[origin_index])
    };
    measure_ms(|| {
        client.try_send(change).expect(subject.name);
        for &port in &subject.ports {
            // Slow polling would bias the result toward Waypost, and busy polling would slow a
            // peer.
            while !is_routed(port) {
                assert!(
                    started.elapsed() < TIMEOUT,
                    "{} did not apply the route change within {TIMEOUT:?}",
                    subject.name
                );
                std::thread::sleep(started.elapsed() / 100);
            }
        }
    })
}

pub fn run(rounds: usize) {
    let servers = ORIGINS.map(Origin::start);
    let origins = servers.each_ref().map(|origin| origin.address.to_string());
    let (client, cluster) = (HttpClient::new(), Cluster::start(3));
    let ports = || [(); 2].map(|()| cluster.allocate_port());
    let subjects = [
        set_up_waypost(&client, &cluster, &origins),
        start_caddy(&client, ports(), &origins),
        start_traefik(&client, ports(), &origins),
    ];
    for subject in &subjects {
        wait_until(subject.name, || {
            client.try_send((subject.change)(0)).is_ok()
        });
        measure_propagation_ms(&client, subject, 0);
    }
    let measurements = report::measure_array::<3, 2>(rounds.min(5), |subject| {
        let changes = 1..=subjects[subject].changes_per_round;
        let mut times: Vec<_> = changes
            .map(|number| measure_propagation_ms(&client, &subjects[subject], number % 2))
            .collect();
        [50, 99].map(|percent| compute_percentile(&mut times, percent))
    });
    let row = |(subject, [median, slowest]): (&Subject<'_>, &[report::Series; 2])| {
        [
            subject.name.into(),
            median.format_with_range(2),
            slowest.format_with_range(2),
            median.format_ratio(&measurements[0][0]),
        ]
    };
    report::print_table(
        "One change among 10,000 routes, until every node serves it",
        [
            "System",
            "Median, ms",
            "99th percentile, ms",
            "Times as long",
        ],
        subjects.iter().zip(&measurements).map(row).collect(),
    );
}
