//! The share of requests that each failure mode of a primary origin affects, with default settings.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::{Client, Method};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use waypost_e2e::{Cluster, Ports};

use crate::faulty_origin::{FailureMode, FaultyOrigin, KEEP_ALIVE_TIMEOUT, build_body};
use crate::fixture::LOOPBACK;
use crate::peers::{OriginPair, defaults};
use crate::{load, report};

/// Longer than the default read timeout of 60 s, after which a proxy may fail over.
const DURATION: Duration = Duration::from_secs(80);
const REQUEST_INTERVAL: Duration = Duration::from_millis(100);
const LATENCY_MAX: Duration = Duration::from_secs(1);
const HOST: &str = "shop.waypost.localhost";
const ROLES: [&str; 2] = ["primary", "standby"];
const PROXY_COUNT: usize = 3;

const MODES: [(&str, FailureMode); 6] = [
    ("Refuses connections", FailureMode::Refused),
    ("Is frozen", FailureMode::Frozen),
    ("Resets in the body", FailureMode::ResetInBody),
    ("Does not send HTTP", FailureMode::NotHttp),
    ("Sends 103 first", FailureMode::EarlyHints),
    ("Closes idle connections", FailureMode::IdleClose),
];

/// One proxy in front of its own pair of origins.
struct Trial {
    mode: FailureMode,
    activation: CancellationToken,
    port: u16,
    client: Client,
}

fn start_waypost(pair: &OriginPair) -> Cluster {
    let cluster = Cluster::with_workers(1, 1);
    // The table reports the errors that matter.
    cluster.expect_errors(&[""]);
    let addresses = [(pair.primary, "primary"), (pair.standby, "backup")].map(|(origin, role)| {
        let port = origin.port();
        json!({ "address": origin.ip(), "http_port": port, "https_port": port, "server_role": role })
    });
    let connector = json!({ "addresses": addresses, "transport_policy": "force_http" });
    let node = &cluster.nodes[0];
    node.call_api("PUT", "/v1/connectors/shop", connector)
        .expect(200);
    node.set_site("shop", "connector:shop").expect(200);
    cluster
}

impl Trial {
    /// Returns the role of the origin whose whole response arrived.
    async fn send_request(&self, method: Method) -> Option<&'static str> {
        let body = if method == Method::POST { "order" } else { "" };
        let url = format!("http://{LOOPBACK}:{}/", self.port);
        let request = self.client.request(method, url).header("Host", HOST);
        let response = request.body(body).send().await.ok()?;
        let text = response.error_for_status().ok()?.text().await.ok()?;
        ROLES.into_iter().find(|role| text == build_body(role))
    }

    /// Sends open-loop load. Returns the percentages of GETs and POSTs that failed or were slow.
    async fn measure_affected_shares(&self) -> [f64; 2] {
        assert_eq!(self.send_request(Method::GET).await, Some("primary"));
        self.activation.cancel();
        let (start, is_idle) = (Instant::now(), self.mode == FailureMode::IdleClose);
        let idle_time = KEEP_ALIVE_TIMEOUT + REQUEST_INTERVAL;
        let interval = match is_idle {
            true => idle_time + REQUEST_INTERVAL,
            false => REQUEST_INTERVAL,
        };
        let is_affected = async |index: u32, method: Method| {
            sleep_until(start + interval * index).await;
            // A client that left earlier would keep the proxy from reaching its own timeout.
            let deadline = start + DURATION + LATENCY_MAX;
            if is_idle {
                // This uncounted request leaves a connection in the proxy's pool.
                (timeout_at(deadline, self.send_request(Method::GET)).await).ok();
                sleep_until(start + interval * index + idle_time).await;
            }
            let sent = Instant::now();
            let role = timeout_at(deadline, self.send_request(method)).await;
            !matches!(role, Ok(Some(_))) || sent.elapsed() > LATENCY_MAX
        };
        // The order within a pair is random, since a failure may affect every second request.
        let measure_pair = async |pair_index: u32| {
            let get_offset = fastrand::Rng::with_seed(pair_index.into()).u32(..2);
            let get = is_affected(2 * pair_index + get_offset, Method::GET);
            let post = is_affected(2 * pair_index + 1 - get_offset, Method::POST);
            <[bool; 2]>::from(tokio::join!(get, post))
        };
        let pair_count = DURATION.div_duration_f64(2 * interval) as u32;
        let pairs = join_all((0..pair_count).map(measure_pair)).await;
        [0, 1].map(|method_index| {
            let affected_count = pairs.iter().filter(|pair| pair[method_index]).count();
            100.0 * affected_count as f64 / pairs.len() as f64
        })
    }
}

/// Runs one round, with all trials at once: together they need only a small part of one core.
pub fn run() {
    let (runtime, ports) = (load::build_runtime(), Ports::claim());
    let mut origin_ports = ports.base..;
    let (mut trials, mut clusters, mut peers) = (Vec::new(), Vec::new(), Vec::new());
    for (_, mode) in MODES {
        for proxy_index in 0..PROXY_COUNT {
            let activation = CancellationToken::new();
            let mut start_origin = |role, mode| {
                let address = SocketAddr::new(LOOPBACK, origin_ports.next().unwrap());
                let origin = FaultyOrigin {
                    role,
                    mode,
                    activation: activation.clone(),
                };
                runtime.spawn(origin.serve(runtime.block_on(TcpListener::bind(address)).unwrap()));
                address
            };
            let pair = OriginPair {
                primary: start_origin("primary", Some(mode)),
                standby: start_origin("standby", None),
            };
            let port = match proxy_index {
                0 => clusters.push_mut(start_waypost(&pair)).nodes[0].http_port,
                1 => peers.push_mut(defaults::start_nginx_pair(&pair)).port,
                _ => peers.push_mut(defaults::start_haproxy_pair(&pair)).port,
            };
            let client = Client::builder().no_proxy().tls_certs_only([]);
            trials.push(Trial {
                mode,
                activation,
                port,
                client: client.build().unwrap(),
            });
        }
    }
    let shares = runtime.block_on(join_all(trials.iter().map(Trial::measure_affected_shares)));
    let format_row = |((description, _), shares): (&(&str, _), &[[f64; 2]])| {
        std::array::from_fn(|column| match column.checked_sub(1) {
            None => description.to_string(),
            Some(index) => report::format_number(shares.as_flattened()[index], 1),
        })
    };
    let rows = MODES.iter().zip(shares.chunks(PROXY_COUNT)).map(format_row);
    report::print_table(
        "Requests that fail or wait over 1 s, with every default",
        [
            "The primary",
            "Waypost: GET, %",
            "POST, %",
            "nginx: GET, %",
            "POST, %",
            "HAProxy: GET, %",
            "POST, %",
        ],
        rows.collect(),
    );
}
