//! A node on which each site routes to the connector of the same name.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::{Value, json};
use waypost_e2e::{
    Cluster, Connection, Node, Origin, Request, Response, TIMEOUT, format_site_host, wait_for,
    wait_until,
};

/// An API request in flight to a killed owner is reset.
pub const KILLED_WORKER_ERRORS: &[&str] = &["exited on signal 9", "/v1/"];

pub struct EdgeFixture(pub Cluster);

impl Deref for EdgeFixture {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0.nodes[0]
    }
}

impl EdgeFixture {
    pub fn start() -> Self {
        Self::from_cluster(Cluster::with_workers(1, 3))
    }

    /// For a test that must know which pooled connection a request gets.
    pub fn with_one_worker() -> Self {
        Self::from_cluster(Cluster::with_workers(1, 1))
    }

    pub fn from_cluster(cluster: Cluster) -> Self {
        cluster.expect_errors(&[", upstream: \""]);
        Self(cluster)
    }

    /// Returns an address that refuses connections until the test starts an origin on it.
    pub fn allocate_address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.0.allocate_port()).into()
    }

    pub fn start_origin(&self, name: &str) -> Origin {
        Origin::start_at(name, self.allocate_address())
    }

    /// Stores the connector and the site `name`. The transport is plain HTTP unless `settings`
    /// overrides it.
    #[track_caller]
    pub fn route_to_connector(
        &self,
        name: &str,
        addresses: impl Into<Vec<Value>>,
        settings: Value,
    ) {
        let base = json!({ "addresses": addresses.into(), "transport_policy": "force_http" });
        self.put_resource(&format!("connectors/{name}"), merge_json(base, settings));
        self.set_site(name, format!("connector:{name}")).expect(200);
    }

    #[track_caller]
    pub fn put_resource(&self, resource: &str, body: Value) -> Value {
        let response = self.call_api("PUT", &format!("/v1/{resource}"), body);
        response.expect(200).json()
    }

    pub fn fetch_site(&self, name: &str, path: &str) -> Response {
        self.fetch_http(&format_site_host(name), path)
    }

    pub fn send(&self, method: &str, name: &str, path: &str, body: &'static str) -> Response {
        Response::fetch(
            self.http_request(method, &format_site_host(name), path)
                .body(body),
        )
    }

    #[track_caller]
    pub fn get_serving_origin(&self, name: &str) -> String {
        self.fetch_site(name, "/").expect(200).origin().into()
    }

    /// Every request until then must succeed.
    #[track_caller]
    pub fn wait_until_served_by(&self, name: &str, origin: &str) {
        wait_until(origin, || self.get_serving_origin(name) == origin);
    }

    /// Sends a GET request head. Dropping the stream aborts the request.
    pub fn open_request(&self, name: &str, path: &str, headers: &str) -> TcpStream {
        let mut stream = connect_to_port(self.http_port);
        let head = format!(
            "GET {path} HTTP/1.1\r\nHost: {}\r\n",
            format_site_host(name)
        );
        stream
            .write_all(format!("{head}{headers}\r\n").as_bytes())
            .unwrap();
        stream
    }

    /// Routes the site `name` to an application that caches every path of `connector`.
    pub fn route_to_cache(&self, name: &str, connector: &str, cache: Value) {
        let rule = json!({ "path_prefix": "/", "connector": connector, "cache": cache });
        self.put_resource(&format!("applications/{name}"), json!({ "rules": [rule] }));
        self.set_site(name, format!("application:{name}"))
            .expect(200);
    }

    /// Returns the sum of the samples of `name` whose labels contain each of `labels`.
    pub fn sum_metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.get("/metrics").expect(200).text;
        let parse_sample = |line: &str| {
            let (series, value) = line.strip_prefix("waypost_")?.rsplit_once(' ')?;
            let is_match = series.split('{').next() == Some(name)
                && labels.iter().all(|label| series.contains(label));
            is_match.then(|| value.parse::<f64>().unwrap())
        };
        text.lines().filter_map(parse_sample).sum()
    }

    /// Returns `field` of each origin in the connector's health response.
    pub fn get_health_field(&self, name: &str, field: &str) -> Vec<Value> {
        let health = wait_for("the health route", || {
            let response = self.get(&format!("/v1/connectors/{name}/health"));
            (response.status == 200).then(|| response.json())
        });
        let origins = health["nodes"][&self.node_id].as_array().unwrap();
        origins.iter().map(|origin| origin[field].clone()).collect()
    }

    pub fn get_states(&self, name: &str) -> Vec<Value> {
        self.get_health_field(name, "state")
    }

    #[track_caller]
    pub fn wait_for_states(&self, name: &str, states: &[&str]) {
        wait_until(&format!("{states:?}"), || self.get_states(name) == states);
    }

    #[track_caller]
    pub fn wait_for_open_requests(&self, name: &str, counts: &[u64]) {
        wait_until(&format!("{counts:?} open requests"), || {
            self.get_health_field(name, "open_requests") == counts
        });
    }

    /// Returns the upstream status of each attempt in the access log line for `path`.
    pub fn get_attempt_statuses(&self, path: &str) -> Vec<u16> {
        let line: Value = wait_for("a line in the access log", || {
            let log = fs::read_to_string(&self.access_log).unwrap();
            let line = log.lines().find(|line| line.contains(&format!(" {path} ")));
            serde_json::from_str(line?).ok()
        });
        let statuses = line["upstream_status"].as_str().unwrap().split([',', ':']);
        statuses.map(|text| text.trim().parse().unwrap()).collect()
    }

    /// Waits until the error log has exactly these changes of an origin's state.
    #[track_caller]
    pub fn assert_state_changes(&self, origin: SocketAddr, expected: &[&str]) {
        let changes = wait_for("changes in the error log", || {
            let (log, prefix) = (
                self.read_error_log(),
                format!("origin {origin} of connector "),
            );
            let parse_change = |line: &str| {
                let (_, state) = line.split_once(&prefix)?.1.split_once(" is ")?;
                Some(state.split([':', ',']).next()?.to_owned())
            };
            let changes: Vec<_> = log.lines().filter_map(parse_change).collect();
            (changes.len() >= expected.len()).then_some(changes)
        });
        assert_eq!(changes, expected);
    }

    /// Runs `test` while four clients send requests to the site `name`. Every request must succeed.
    pub fn run_under_load(&self, name: &str, test: impl FnOnce(&TrafficLog)) {
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let (traffic, stopped) = (TrafficLog::default(), AtomicBool::new(false));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !stopped.load(Ordering::Relaxed) {
                        let origin = self.get_serving_origin(name);
                        traffic.0.lock().unwrap().push(origin);
                        thread::sleep(std::time::Duration::from_millis(2));
                    }
                });
            }
            let _stop = StopOnDrop(&stopped);
            test(&traffic);
        });
    }
}

/// The origin name of each response so far.
#[derive(Default)]
pub struct TrafficLog(Mutex<Vec<String>>);

impl TrafficLog {
    /// Waits until 20 consecutive new responses have come from `origin`.
    #[track_caller]
    pub fn wait_for_origin(&self, origin: &str) {
        let start = self.0.lock().unwrap().len();
        wait_until(&format!("traffic to settle on {origin}"), || {
            let origin_names = self.0.lock().unwrap();
            let last = origin_names[start..].last_chunk::<20>();
            last.is_some_and(|last| last.iter().all(|name| name == origin))
        });
    }
}

pub fn merge_json(mut base: Value, overrides: Value) -> Value {
    let fields = overrides.as_object().unwrap().clone();
    base.as_object_mut().unwrap().extend(fields);
    base
}

pub fn build_address(name: &str, port: u16) -> Value {
    json!({ "address": name, "http_port": port, "https_port": port })
}

pub fn build_primary(address: SocketAddr) -> Value {
    build_address(&address.ip().to_string(), address.port())
}

pub fn build_backup(address: SocketAddr) -> Value {
    merge_json(build_primary(address), json!({ "server_role": "backup" }))
}

pub fn build_failover_pair(first: &Origin, standby: &Origin) -> [Value; 2] {
    [build_primary(first.address), build_backup(standby.address)]
}

/// Closes the connection without a response.
pub fn abort_connection() -> io::Result<()> {
    Err(io::ErrorKind::ConnectionAborted.into())
}

/// Sends nothing until the proxy closes the connection.
pub fn stall_connection(connection: &mut Connection) -> io::Result<()> {
    io::copy(connection.reader(), &mut io::sink())?;
    abort_connection()
}

/// Echoes the request, unless its first path segment is `stall`, `close` or a status code.
pub fn respond_by_path(request: &Request, connection: &mut Connection) -> io::Result<()> {
    match request.target.split('/').nth(1).unwrap_or_default() {
        "stall" => stall_connection(connection),
        "close" => connection
            .read_body(request, &mut io::sink())
            .and_then(|_| abort_connection()),
        word => match word.parse() {
            Ok(status) => connection
                .read_body(request, &mut io::sink())
                .and_then(|_| connection.respond(request, status, &[], "the origin's own")),
            Err(_) => connection.echo(request),
        },
    }
}

pub fn start_flaky_origin(name: &str) -> Origin {
    Origin::serve(name, "127.0.0.1:0", None, respond_by_path)
}

/// Starts an origin that accepts requests and responds to none while the returned flag is set.
pub fn start_freezable_origin(name: &str) -> (Origin, Arc<AtomicBool>) {
    let is_frozen = Arc::new(AtomicBool::new(false));
    let flag = is_frozen.clone();
    let origin = Origin::serve(
        name,
        "127.0.0.1:0",
        None,
        move |request, connection| match flag.load(Ordering::SeqCst) {
            true => stall_connection(connection),
            false => respond_by_path(request, connection),
        },
    );
    (origin, is_frozen)
}

pub fn count_requests(origin: &Origin, path: &str) -> usize {
    let requests = origin.requests().into_iter();
    requests.filter(|request| request.target == path).count()
}

pub fn connect_to_port(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub fn read_bytes(stream: &mut impl Read, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Calls `send_request` `requests` times on `clients` threads, and counts each origin name that it
/// returns.
pub fn count_by_origin(
    clients: usize,
    requests: usize,
    send_request: impl Fn(usize) -> String + Sync,
) -> BTreeMap<String, usize> {
    let (counts, next) = (Mutex::new(BTreeMap::new()), AtomicUsize::new(0));
    thread::scope(|scope| {
        for client in 0..clients {
            let (counts, next, send_request) = (&counts, &next, &send_request);
            scope.spawn(move || {
                while next.fetch_add(1, Ordering::Relaxed) < requests {
                    let origin = send_request(client);
                    *counts.lock().unwrap().entry(origin).or_default() += 1;
                }
            });
        }
    });
    counts.into_inner().unwrap()
}

/// Reads the head of a response, and returns its status.
pub fn read_status(stream: &mut impl Read) -> u16 {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(read_bytes(stream, 1));
    }
    str::from_utf8(&head[9..12]).unwrap().parse().unwrap()
}
