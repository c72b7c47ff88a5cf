//! A good tenant's latency and errors, alone and beside each kind of bad tenant.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use waypost_e2e::{Cluster, Node};

use crate::connection::Connection;
use crate::fixture::{self, LOOPBACK};
use crate::load;
use crate::peers::{defaults, nginx};
use crate::report::{self, Series};

pub const BAD_HOST: &str = "bad.waypost.localhost";
pub const CHECK_COUNT: usize = 600;
pub const CHECK_TIMEOUT_SECONDS: u32 = 30;
const NAME_COUNT: usize = 3000;
const GOOD_HOST: &str = "good.waypost.localhost";
/// The good tenant's requests a second.
const GOOD_RATE: u32 = 1000;
const WARMUP_REQUESTS: usize = 100;
const ROUND_REQUESTS: usize = 700;
const GOOD_TIMEOUT: Duration = Duration::from_secs(1);
/// The time in which a bad tenant's first requests are sent, and every health check starts. A much
/// shorter one would measure a flood of cache misses that exceeds the worker's CPU.
const RAMP_UP: Duration = Duration::from_secs(6);
/// The bad tenant's requests a second after [`RAMP_UP`], which take any connection that is freed.
const BAD_RATE: u32 = 100;

#[derive(Clone, Copy)]
pub enum BadTenant {
    UnresponsiveAddress,
    UnresponsiveCachedOrigin,
    BlackholedChecks,
    UnresolvableNames,
}

#[derive(Clone, Copy)]
enum Proxy {
    Waypost,
    Nginx,
    Haproxy,
}

pub fn generate_names() -> impl Iterator<Item = String> {
    (0..NAME_COUNT).map(|n| format!("n{n}.unresolvable.test"))
}

fn put_connectors(node: &Node, prefix: &str, connectors: impl IntoIterator<Item = Value>) {
    let build_request = |(index, connector): (usize, Value)| {
        let path = format!("/v1/connectors/{prefix}{index}");
        load::build_api_request("PUT", &path, &node.password, &connector.to_string())
    };
    let requests = connectors.into_iter().enumerate().map(build_request);
    fixture::send_api_requests(node, &requests.collect::<Vec<_>>());
}

fn start_waypost(good_origin: SocketAddr, bad_tenant: Option<(BadTenant, SocketAddr)>) -> Cluster {
    let overlay = match bad_tenant {
        Some((BadTenant::UnresolvableNames, dns)) => format!("[waypost]\nresolvers = ['{dns}']"),
        _ => String::new(),
    };
    let cluster = Cluster::with_overlay(1, 1, &overlay);
    // The table reports the errors that matter.
    cluster.expect_errors(&[""]);
    let node = &cluster.nodes[0];
    let build_connector = |host: &str, port: u16| {
        let address = json!({ "address": host, "http_port": port, "https_port": port });
        json!({ "addresses": [address], "transport_policy": "force_http" })
    };
    let build_local_connector = |origin: SocketAddr| build_connector("127.0.0.1", origin.port());
    put_connectors(node, "good", [build_local_connector(good_origin)]);
    node.set_site("good", "connector:good0").expect(200);
    match bad_tenant {
        None => {}
        Some((BadTenant::UnresponsiveAddress, origin)) => {
            node.set_site("bad", origin).expect(200);
        }
        Some((BadTenant::UnresponsiveCachedOrigin, origin)) => {
            put_connectors(node, "bad", [build_local_connector(origin)]);
            let cache = json!({ "behavior": "override", "max_age": 3600 });
            let rule = json!({ "path_prefix": "/", "connector": "bad0", "cache": cache });
            node.call_api("PUT", "/v1/applications/bad", json!({ "rules": [rule] }))
                .expect(200);
            node.set_site("bad", "application:bad").expect(200);
        }
        Some((BadTenant::BlackholedChecks, origin)) => {
            let mut connector = build_local_connector(origin);
            connector["health_check"] = json!({ "timeout": CHECK_TIMEOUT_SECONDS });
            put_connectors(node, "bad", vec![connector; CHECK_COUNT]);
        }
        Some((BadTenant::UnresolvableNames, _)) => {
            let connectors =
                generate_names().map(|name| build_connector(&name, good_origin.port()));
            put_connectors(node, "bad", connectors);
        }
    }
    cluster
}

impl Proxy {
    fn name(self) -> &'static str {
        ["Waypost", "nginx", "HAProxy"][self as usize]
    }

    /// Starts the proxy, and calls `measure` with its port.
    fn run_with<T>(
        self,
        good_origin: SocketAddr,
        bad_tenant: Option<(BadTenant, SocketAddr)>,
        measure: impl FnOnce(u16) -> T,
    ) -> T {
        match self {
            Self::Waypost => measure(start_waypost(good_origin, bad_tenant).nodes[0].http_port),
            Self::Nginx => measure(defaults::start_nginx_tenants(good_origin, bad_tenant).port),
            Self::Haproxy => measure(defaults::start_haproxy_tenants(good_origin, bad_tenant).port),
        }
    }
}

/// Returns `worker_connections` of the shipped configuration, which depends on the descriptor limit.
fn read_worker_connections() -> u32 {
    let cluster = Cluster::with_workers(1, 1);
    let config = fs::read_to_string(cluster.nodes[0].resolve_path("nginx.conf")).unwrap();
    let (_, rest) = config.split_once("worker_connections ").unwrap();
    rest.split_once(';').unwrap().0.parse().unwrap()
}

/// Fills a listener's accept queue, so that the kernel drops further connection attempts.
fn create_black_hole() -> (TcpListener, Vec<TcpStream>) {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(300)).ok();
    (listener, std::iter::from_fn(connect).collect())
}

/// Sends `initial_count` requests for distinct URLs in [`RAMP_UP`], and then [`BAD_RATE`] a second.
/// Each waits for its response until the runtime is dropped.
fn start_bad_clients(port: u16, initial_count: u32) -> Runtime {
    let mut builder = Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).enable_all().build().unwrap();
    runtime.spawn(async move {
        let start = Instant::now();
        let initial_offsets = (0..initial_count).map(|n| RAMP_UP * n / initial_count);
        let later_offsets = (0..).map(|n| RAMP_UP + Duration::from_secs(n) / BAD_RATE);
        for (index, offset) in initial_offsets.chain(later_offsets).enumerate() {
            sleep_until(start + offset).await;
            tokio::spawn(async move {
                let request = load::build_path_request(BAD_HOST, &format!("/{index}"));
                let mut connection = Connection::open(port, None).await?;
                connection.send_request(&request).await.map(drop)
            });
        }
    });
    runtime
}

/// Returns the latency of one request on a new connection, if the origin responded in time.
async fn send_good_request(port: u16) -> Option<Duration> {
    let (started, request) = (Instant::now(), load::build_get_request(GOOD_HOST));
    let mut connection = Connection::open(port, None).await.ok()?;
    let response = connection.send_request(&request).await.ok()?;
    let is_success = response.status == 200 && response.body.starts_with(b"127.");
    Some(started.elapsed()).filter(|&latency| is_success && latency < GOOD_TIMEOUT)
}

/// Sends open-loop load. Returns each round's 99th percentile in ms, and the share of failures.
fn measure_good_tenant(port: u16, rounds: usize) -> (Series, f64) {
    let mut outcomes = load::build_runtime().block_on(async {
        let (mut requests, start) = (JoinSet::new(), Instant::now());
        for index in 0..WARMUP_REQUESTS + rounds * ROUND_REQUESTS {
            sleep_until(start + Duration::from_secs(index as u64) / GOOD_RATE).await;
            let request = timeout(GOOD_TIMEOUT, send_good_request(port));
            requests.spawn(async move { (index, request.await.ok().flatten()) });
        }
        requests.join_all().await
    });
    outcomes.sort();
    let outcomes = &outcomes[WARMUP_REQUESTS..];
    let compute_p99_ms = |round: &[(usize, Option<Duration>)]| {
        let mut latencies: Vec<_> = (round.iter())
            .map(|(_, latency)| latency.unwrap_or(GOOD_TIMEOUT))
            .collect();
        latencies.sort();
        latencies[ROUND_REQUESTS * 99 / 100].as_secs_f64() * 1e3
    };
    let failures = outcomes.iter().filter(|(_, latency)| latency.is_none());
    (
        Series(
            outcomes
                .chunks(ROUND_REQUESTS)
                .map(compute_p99_ms)
                .collect(),
        ),
        failures.count() as f64 / outcomes.len() as f64,
    )
}

fn measure_beside_bad_tenant(
    proxy: Proxy,
    good_origin: SocketAddr,
    kind: BadTenant,
    bad_request_count: u32,
    rounds: usize,
) -> (Series, f64) {
    let measure = |bad_address, has_clients: bool| {
        proxy.run_with(good_origin, Some((kind, bad_address)), |port| {
            let _clients = has_clients.then(|| start_bad_clients(port, bad_request_count));
            std::thread::sleep(RAMP_UP);
            measure_good_tenant(port, rounds)
        })
    };
    match kind {
        BadTenant::UnresponsiveAddress | BadTenant::UnresponsiveCachedOrigin => {
            let origin = defaults::start_unresponsive_origin();
            measure((LOOPBACK, origin.port).into(), true)
        }
        BadTenant::BlackholedChecks => {
            let (listener, _queued_connections) = create_black_hole();
            measure(listener.local_addr().unwrap(), false)
        }
        BadTenant::UnresolvableNames => {
            let dns_server = UdpSocket::bind((LOOPBACK, 0)).unwrap();
            let result = measure(dns_server.local_addr().unwrap(), false);
            dns_server.set_nonblocking(true).unwrap();
            (dns_server.recv(&mut [0; 512])).expect("the proxy sent no DNS query");
            result
        }
    }
}

pub fn run(rounds: usize) {
    use Proxy::{Haproxy, Nginx, Waypost};
    let (rounds, origin) = (rounds.min(3), nginx::start_origin(&[LOOPBACK], None));
    let good_origin = SocketAddr::new(LOOPBACK, origin.port);
    let bad_request_count = read_worker_connections() + BAD_RATE;
    let [request_count, name_count] =
        [bad_request_count as f64, NAME_COUNT as f64].map(|count| report::format_number(count, 0));
    let scenarios: [(_, _, &[Proxy]); _] = [
        (
            format!("{request_count} requests to an unresponsive address"),
            BadTenant::UnresponsiveAddress,
            &[Waypost, Nginx, Haproxy],
        ),
        (
            "The same through a cache".into(),
            BadTenant::UnresponsiveCachedOrigin,
            &[Waypost, Nginx, Haproxy],
        ),
        (
            format!("{CHECK_COUNT} blackholed health checks"),
            BadTenant::BlackholedChecks,
            &[Waypost, Haproxy],
        ),
        (
            format!("{name_count} names that time out"),
            BadTenant::UnresolvableNames,
            &[Waypost, Haproxy],
        ),
    ];
    let mut rows = Vec::new();
    for (mut description, kind, proxies) in scenarios {
        for &proxy in proxies {
            let (idle_p99, idle_failure_share) =
                proxy.run_with(good_origin, None, |port| measure_good_tenant(port, rounds));
            let (p99, failure_share) =
                measure_beside_bad_tenant(proxy, good_origin, kind, bad_request_count, rounds);
            rows.push([
                std::mem::take(&mut description),
                proxy.name().into(),
                idle_p99.format_median(2),
                report::format_number(idle_failure_share * 100.0, 2),
                p99.format_median(2),
                report::format_number(failure_share * 100.0, 2),
                p99.format_ratio(&idle_p99),
            ]);
        }
    }
    report::print_table(
        "A good tenant beside a bad one",
        [
            "The bad tenant has",
            "Proxy",
            "Idle: p99, ms",
            "Errors, %",
            "Beside it: p99, ms",
            "Errors, %",
            "Times the idle p99",
        ],
        rows,
    );
}
