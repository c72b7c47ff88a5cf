//! A closed-loop HTTP/1.1 load generator, with low overhead because it shares the machine.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsConnector;

use crate::connection::Connection;

pub struct Load<'a> {
    pub port: u16,
    /// Each request is picked from these at random.
    pub requests: &'a [String],
    pub connections: usize,
    pub duration: Duration,
}

/// The connection settings and the expected responses.
#[derive(Clone)]
pub struct LoadOptions {
    /// The SNI name is the host of a connection's first request.
    pub tls: Option<TlsConnector>,
    /// Whether each request opens a new connection.
    pub reconnects: bool,
    pub expected_status: u16,
    /// The expected response body prefix for each request. If empty, bodies are not checked.
    pub body_prefixes: Vec<String>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            tls: None,
            reconnects: false,
            expected_status: 200,
            body_prefixes: Vec::new(),
        }
    }
}

/// The sorted latencies of all requests. Every response was verified.
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub fn count(&self) -> f64 {
        self.0.len() as f64
    }

    pub fn percentile_us(&self, percent: usize) -> f64 {
        self.0[self.0.len() * percent / 100].as_secs_f64() * 1e6
    }
}

pub fn build_get_request(host: &str) -> String {
    build_path_request(host, "/")
}

pub fn build_path_request(host: &str, path: &str) -> String {
    format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: waypost-bench\r\nAccept: */*\r\n\r\n"
    )
}

pub fn build_api_request(method: &str, path: &str, password: &str, body: &str) -> String {
    let length = body.len();
    format!(
        "{method} {path} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {password}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

pub fn build_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Client connections, each opened on first use.
pub type ConnectionSlots = Vec<Option<Connection>>;

impl Load<'_> {
    pub fn run(&self) -> Latencies {
        let (options, mut slots) = (LoadOptions::default(), self.create_connection_slots());
        let mut latencies = build_runtime().block_on(self.run_for_duration(&options, &mut slots));
        latencies.sort();
        Latencies(latencies)
    }

    pub fn create_connection_slots(&self) -> ConnectionSlots {
        (0..self.connections).map(|_| None).collect()
    }

    /// Returns each request's latency.
    pub async fn run_for_duration(
        &self,
        options: &LoadOptions,
        slots: &mut ConnectionSlots,
    ) -> Vec<Duration> {
        let end = Instant::now() + self.duration;
        let next = || (Instant::now() < end).then(|| fastrand::usize(..self.requests.len()));
        let run_slot = |slot| self.run_connection(options, slot, &next);
        join_all(slots.iter_mut().map(run_slot)).await.concat()
    }

    /// Sends each request once, ignoring `duration`, for example to warm caches.
    pub fn send_each_once(&self, options: &LoadOptions) {
        let (sent, runtime, mut slots) = (
            Cell::new(0),
            build_runtime(),
            self.create_connection_slots(),
        );
        let next = || Some(sent.replace(sent.get() + 1)).filter(|&n| n < self.requests.len());
        let run_slot = |slot| self.run_connection(options, slot, &next);
        runtime.block_on(join_all(slots.iter_mut().map(run_slot)));
    }

    async fn connect(&self, options: &LoadOptions, request: usize) -> Connection {
        let name = || {
            let (_, rest) = self.requests[request].split_once("Host: ").unwrap();
            rest.split_once('\r').unwrap().0
        };
        let tls = options.tls.as_ref().map(|tls| (tls, name()));
        Connection::open(self.port, tls).await.unwrap()
    }

    async fn run_connection(
        &self,
        options: &LoadOptions,
        slot: &mut Option<Connection>,
        next: &impl Fn() -> Option<usize>,
    ) -> Vec<Duration> {
        let (mut latencies, mut now) = (Vec::new(), Instant::now());
        while let Some(n) = next() {
            let mut connection = match slot.take() {
                Some(connection) => connection,
                None => self.connect(options, n).await,
            };
            let response = connection.send_request(&self.requests[n]).await.unwrap();
            let body = options.body_prefixes.get(n).map_or("", String::as_str);
            assert!(
                response.status == options.expected_status
                    && response.body.starts_with(body.as_bytes()),
                "request {:?} returned unexpected status {} or body {:.200}",
                self.requests[n],
                response.status,
                String::from_utf8_lossy(response.body)
            );
            if options.reconnects {
                connection.close().await;
            } else if response.keep_alive {
                *slot = Some(connection);
            }
            let sent = std::mem::replace(&mut now, Instant::now());
            latencies.push(now - sent);
        }
        latencies
    }
}
