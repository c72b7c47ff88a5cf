//! Failed requests and latency when a primary origin is killed or frozen under constant load.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until, timeout};
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Response, wait_until};

use crate::connection::Connection;
use crate::peers::{OriginPair, Server, TIMEOUT_MS, caddy, haproxy, nginx, traefik};
use crate::report::{self, Series};
use crate::{fixture, load};

const RATE: u32 = 2000;
const BEFORE_FAULT: Duration = Duration::from_millis(200);
/// Longer than Waypost's default timeout.
const TIMEOUT: Duration = Duration::from_secs(70);
const HOST: &str = "shop.waypost.localhost";

type Peer = fn(&OriginPair) -> Server;

const PEERS: [(&str, Peer); 4] = [
    ("nginx", nginx::start_failover),
    ("HAProxy", haproxy::start_failover),
    ("Caddy", caddy::start_failover),
    ("Traefik", traefik::start_failover),
];

/// Returns the latency in ms if an origin responded. Like a browser, it reuses an idle connection
/// or opens a new one, but it never retries.
async fn send_request(port: u16, idle: Rc<RefCell<Vec<Connection>>>) -> Option<f64> {
    let (started, pooled) = (Instant::now(), idle.borrow_mut().pop());
    let mut connection = match pooled {
        Some(connection) => connection,
        None => Connection::open(port, None).await.ok()?,
    };
    let response = connection
        .send_request(&load::build_get_request(HOST))
        .await
        .ok()?;
    let is_success = response.status == 200 && response.body.starts_with(b"127.");
    if response.keep_alive {
        idle.borrow_mut().push(connection);
    }
    is_success.then(|| started.elapsed().as_secs_f64() * 1e3)
}

/// Sends open-loop load and injects `fault`. Returns the failure count and maximum latency in ms.
fn measure_failover(port: u16, primary: &Server, fault: Signal, after_fault: Duration) -> [f64; 2] {
    let request = load::build_get_request(HOST).replace("Accept: */*", "Connection: close");
    wait_until("the primary to respond", || {
        Response::fetch_raw(port, &request)
            .text
            .starts_with("127.0.0.2 ")
    });
    let send = async {
        let (mut requests, idle, start) = (JoinSet::new(), Rc::default(), Instant::now());
        let mut fault = Some(fault);
        let times = (0..).map(|n| Duration::from_secs(n) / RATE);
        for offset in times.take_while(|&offset| offset < BEFORE_FAULT + after_fault) {
            sleep_until(start + offset).await;
            if let Some(fault) = fault.take_if(|_| offset >= BEFORE_FAULT) {
                process::send_signal(primary.pid(), fault);
            }
            requests.spawn_local(timeout(TIMEOUT, send_request(port, Rc::clone(&idle))));
        }
        requests.join_all().await
    };
    let outcomes = LocalSet::new().block_on(&load::build_runtime(), send);
    let latencies: Vec<f64> = outcomes.iter().flatten().flatten().copied().collect();
    [
        (outcomes.len() - latencies.len()) as f64,
        latencies.into_iter().fold(0.0, f64::max),
    ]
}

fn start_origins() -> (Server, Server, OriginPair) {
    let [(primary, first), (standby, second)] = [2, 3].map(|n| {
        let ip = [127, 0, 0, n].into();
        let server = nginx::start_origin(&[ip], None);
        let address = SocketAddr::new(ip, server.port);
        (server, address)
    });
    let pair = OriginPair {
        primary: first,
        standby: second,
    };
    (primary, standby, pair)
}

fn start_waypost(pair: &OriginPair, mut connector: Value) -> Cluster {
    let cluster = Cluster::with_workers(1, 1);
    cluster.expect_errors(&["upstream"]);
    let address = |origin: SocketAddr, role| json!({ "address": origin.ip(), "http_port": origin.port(), "server_role": role });
    connector["addresses"] = json!([
        address(pair.primary, "primary"),
        address(pair.standby, "backup")
    ]);
    let node = &cluster.nodes[0];
    node.call_api("PUT", "/v1/connectors/shop", connector)
        .expect(200);
    fixture::put_routes(node, [(HOST, "connector:shop".into())].into_iter());
    cluster
}

fn format_lost_count(series: &Series) -> String {
    report::format_number(series.0.iter().sum(), 0)
}

pub fn run(rounds: usize) {
    let seconds = TIMEOUT_MS as f64 / 1e3;
    let timeouts = json!({ "connection_timeout": seconds, "read_write_timeout": seconds });
    let measure = |fault, after_fault_ms, connector: Value| {
        let after_fault = Duration::from_millis(after_fault_ms);
        // Every round starts new servers, so no warm-up round is needed.
        report::measure_interleaved(rounds.min(3), 1 + PEERS.len(), |subject| {
            let (primary, _standby, pair) = start_origins();
            let measure_port = |port| measure_failover(port, &primary, fault, after_fault);
            match subject.checked_sub(1) {
                None => measure_port(start_waypost(&pair, connector.clone()).nodes[0].http_port),
                Some(peer) => measure_port(PEERS[peer].1(&pair).port),
            }
        })
    };
    let killed = measure(Signal::SIGKILL, 500, json!({}));
    let frozen = measure(Signal::SIGSTOP, TIMEOUT_MS + 300, timeouts);
    let names = ["Waypost"].into_iter().chain(PEERS.map(|peer| peer.0));
    let row = |(name, (killed, frozen)): (&str, (&[Series; 2], &[Series; 2]))| {
        [
            name.into(),
            format_lost_count(&killed[0]),
            killed[1].format_with_range(0),
            format_lost_count(&frozen[0]),
            frozen[1].format_with_range(0),
        ]
    };
    report::print_table(
        "Losing the primary origin",
        [
            "",
            "Killed: lost",
            "Longest wait, ms",
            "Frozen: lost",
            "Longest wait, ms",
        ],
        names.zip(killed.iter().zip(&frozen)).map(row).collect(),
    );
}
