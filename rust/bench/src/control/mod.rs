//! Control plane benchmarks and their shared helpers.

pub mod changes;
pub mod maps;
pub mod operations;
#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
pub mod writes;

use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder};
use serde_json::json;
use tokio::runtime::Runtime;
use waypost_e2e::{Cluster, Node, Origin};

use self::signer::{AUDIENCE, Signer};
use crate::{fixture, load};

const REQUEST_INTERVAL: Duration = Duration::from_micros(500);

fn measure_ms<T>(operation: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    let _outcome = operation();
    started.elapsed().as_secs_f64() * 1e3
}

fn compute_percentile(times: &mut [f64], percent: usize) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() * percent / 100).min(times.len() - 1)]
}

/// Calls `sample` repeatedly while `task` runs. Returns the task's result and the samples.
fn sample_during<T: Send>(
    task: impl FnOnce() -> T + Send,
    sample: impl Fn() -> f64,
) -> (T, Vec<f64>) {
    thread::scope(|scope| {
        let (running, mut measurements) = (scope.spawn(task), vec![sample()]);
        while !running.is_finished() {
            measurements.push(sample());
        }
        (running.join().unwrap(), measurements)
    })
}

/// An HTTP client that reuses connections and runs on the calling thread, to minimize overhead.
struct HttpClient {
    runtime: Runtime,
    client: Client,
}

impl HttpClient {
    fn new() -> Self {
        let client = Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(60));
        Self {
            runtime: load::build_runtime(),
            client: client.build().unwrap(),
        }
    }

    /// `request_line` is a method and a path, separated by a space.
    fn build_request(&self, port: u16, request_line: &str) -> RequestBuilder {
        let (method, path) = request_line.split_once(' ').unwrap();
        let url = format!("http://127.0.0.1:{port}{path}");
        self.client.request(method.parse().unwrap(), url)
    }

    /// Returns the headers and body of a 2xx response, or an error message.
    fn try_send(&self, request: RequestBuilder) -> Result<(HeaderMap, Bytes), String> {
        let exchange = async {
            let response = request.send().await?;
            let (status, headers) = (response.status(), response.headers().clone());
            reqwest::Result::Ok((status, headers, response.bytes().await?))
        };
        match self.runtime.block_on(exchange) {
            Ok((status, headers, body)) if status.is_success() => Ok((headers, body)),
            Ok((status, _, body)) => Err(format!("{status}: {}", String::from_utf8_lossy(&body))),
            Err(error) => Err(format!("{error:?}")),
        }
    }

    #[track_caller]
    fn call_api(
        &self,
        node: &Node,
        request_line: &str,
        body: impl Into<Bytes>,
    ) -> (HeaderMap, Bytes) {
        let request = self.build_request(node.control_port, request_line);
        let request = request.bearer_auth(&node.password).body(body.into());
        self.try_send(request).expect(request_line)
    }

    fn fetch_host(&self, port: u16, host: &str) -> Result<(HeaderMap, Bytes), String> {
        self.try_send(self.build_request(port, "GET /").header("Host", host))
    }
}

/// Builds an unsorted JSON map of sites. Maps with different `salt` share no generated address.
fn build_site_map(
    count: usize,
    salt: u16,
    extra_entries: impl Iterator<Item = (String, String)>,
) -> Bytes {
    let sites = fixture::generate_sites(count, salt).map(|(label, ip)| (label, ip.to_string()));
    let entries: Vec<_> = sites
        .chain(extra_entries)
        .map(|(label, target)| format!("\"{label}\":\"{target}\""))
        .collect();
    format!("{{{}}}", entries.join(",")).into()
}

fn start_cluster_with_routes(routes: usize) -> Cluster {
    let cluster = Cluster::start(3);
    let sites = build_site_map(routes, 0, std::iter::empty());
    HttpClient::new().call_api(&cluster.nodes[0], "PUT /v1/sites", sites);
    cluster
}

/// Configures every node to accept a new signer's tokens. Returns the signer and its JWKS server.
fn configure_jwt_signer(cluster: &Cluster) -> (Signer, Origin) {
    let signer = Signer::new("central:1");
    let keys = json!({ "keys": [signer.jwk()] }).to_string();
    let server = Origin::serve("keys", "127.0.0.1:0", None, move |request, peer| {
        peer.respond(request, 200, &[], &keys)
    });
    let url = format!("http://{}/jwks.json", server.address);
    for node in &cluster.nodes {
        node.set_config_value("auth", "jwks_url", json!(url));
        node.set_config_value("auth", "jwks_audience_id", json!(AUDIENCE));
        node.set_config_value("auth", "jwks_issuers", json!(["central"]));
        node.reload();
    }
    cluster.wait_until_converged();
    (signer, server)
}
