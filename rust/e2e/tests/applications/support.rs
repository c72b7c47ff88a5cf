//! A site with an application, and an origin whose response each request specifies.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Connection, Node, Origin, Request, Response, wait_for};

pub use crate::traffic::{
    IPV4, SHOP_HOST, TestStream, connect, read_access_log, wait_for_access_log_line,
};

pub const PAGE_BODY: &str = "<h1>Back soon</h1>";
pub const CACHE_STATUS_HEADER: &str = "X-Cache-Status";

pub type Headers<'a> = &'a [(&'a str, &'a str)];

/// Responds as `X-Reply` specifies: a status or `hang`, then headers, joined by `|`. Each body is
/// unique.
pub fn respond_as_scripted(request: &Request, connection: &mut Connection) -> io::Result<()> {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    connection.read_body(request, &mut io::sink())?;
    let mut script = request.header("x-reply").split('|');
    let status = match script.next() {
        Some("hang") => return io::copy(connection.reader(), &mut io::sink()).map(drop),
        status => status.and_then(|it| it.parse().ok()).unwrap_or(200),
    };
    let headers: Vec<_> = script.filter_map(|line| line.split_once(": ")).collect();
    let body = format!("serial {:06}", SERIAL.fetch_add(1, Ordering::Relaxed));
    connection.respond(request, status, &headers, &body)
}

#[track_caller]
pub fn put_resource(node: &Node, path: &str, body: Value) -> Response {
    node.call_api("PUT", &format!("/v1/{path}"), body)
        .expect(200)
}

pub fn put_object(
    node: &Node,
    path: &str,
    content_type: &str,
    body: impl Into<Vec<u8>>,
) -> Response {
    let request = node.api_request("PUT", &format!("/v1/connectors/{path}"));
    let request = request.bearer_auth(&node.password).body(body.into());
    Response::fetch(request.header("Content-Type", content_type))
}

pub fn build_connector(ports: &[u16]) -> Value {
    let build_address = |port| json!({"address": "127.0.0.1", "http_port": port});
    let addresses: Vec<_> = ports.iter().map(build_address).collect();
    json!({"addresses": addresses, "transport_policy": "force_http"})
}

pub fn build_application(cache: Value) -> Value {
    json!({"rules": [{"path_prefix": "/", "connector": "origin", "cache": cache}]})
}

/// Cache settings that store responses which state no lifetime.
pub fn build_override_settings(max_age: u32) -> Value {
    json!({"behavior": "override", "max_age": max_age})
}

/// Runs `request` on `count` threads, and returns the responses.
pub fn send_concurrently(
    count: usize,
    request: impl Fn(usize) -> Response + Sync,
) -> Vec<Response> {
    thread::scope(|scope| {
        let request = &request;
        let threads: Vec<_> = (0..count)
            .map(|n| scope.spawn(move || request(n)))
            .collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub struct ApplicationFixture {
    pub cluster: Cluster,
    pub origin: Option<Origin>,
    pub port: u16,
}

impl ApplicationFixture {
    pub fn start(cache: Value) -> Self {
        Self::start_with_handler(1, cache, respond_as_scripted)
    }

    pub fn start_with_handler(
        nodes: usize,
        cache: Value,
        handler: impl Fn(&Request, &mut Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let cluster = Cluster::start(nodes);
        let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
        let origin = Some(Origin::serve("origin", (IPV4, port), None, handler));
        put_resource(node, "connectors/origin", build_connector(&[port]));
        put_resource(node, "applications/shop", build_application(cache));
        node.set_site("shop", "application:shop").expect(200);
        Self {
            cluster,
            origin,
            port,
        }
    }

    pub fn node(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    pub fn requests(&self) -> Vec<Request> {
        self.origin.as_ref().unwrap().requests()
    }

    pub fn stop_origin(&mut self) {
        self.cluster.expect_errors(&["upstream", "is down"]);
        self.origin = None;
    }

    /// Sets one field of a stored resource.
    pub fn set_field(&self, path: &str, field: &str, value: Value) {
        let mut resource = self.node().get(&format!("/v1/{path}")).expect(200).json();
        resource[field] = value;
        put_resource(self.node(), path, resource);
    }

    /// Stores [`PAGE_BODY`] as the application's page for each pair in `codes`: an error code and
    /// the status to send.
    pub fn install_page_set(&self, codes: &[(u16, u16)], replace_origin_errors: bool) {
        put_resource(self.node(), "connectors/pages", json!({"type": "storage"}));
        put_object(
            self.node(),
            "pages/objects/down.html",
            "text/html",
            PAGE_BODY,
        )
        .expect(200);
        let build_page = |(code, sent): &(u16, u16)| json!({"code": code, "connector": "pages", "uri": "/down.html", "custom_status_code": sent});
        let pages: Vec<_> = codes.iter().map(build_page).collect();
        let set = json!({"pages": pages, "replace_origin_errors": replace_origin_errors});
        put_resource(self.node(), "page-sets/down", set);
        self.set_field("applications/shop", "page_set", json!("down"));
    }

    /// `line` is a method and a path. A path with the prefix `https:` is requested over HTTP/2.
    pub fn send(&self, line: &str, headers: Headers) -> Response {
        let (method, target) = line.split_once(' ').unwrap();
        let request = match target.strip_prefix("https:") {
            Some(path) => self.node().https_request(method, SHOP_HOST, path),
            None => self.node().http_request(method, SHOP_HOST, target),
        };
        let add_header = |request: reqwest::blocking::RequestBuilder,
                          (name, value): &(&str, &str)| {
            request.header(*name, *value)
        };
        Response::fetch(headers.iter().fold(request, add_header))
    }

    pub fn get(&self, path: &str, reply: &str) -> Response {
        self.send(&format!("GET {path}"), &[("X-Reply", reply)])
    }

    /// Repeats the request until it is a cache hit. nginx stores an entry just after sending it.
    #[track_caller]
    pub fn warm_cache(&self, path: &str, reply: &str) -> Response {
        self.wait_for_cache_status(path, reply, "HIT")
    }

    #[track_caller]
    pub fn wait_for_cache_status(&self, path: &str, reply: &str, state: &str) -> Response {
        wait_for(&format!("{path} to be {state}"), || {
            Some(self.get(path, reply))
                .filter(|response| response.header(CACHE_STATUS_HEADER) == state)
        })
    }
}

#[track_caller]
pub fn assert_is_page(response: &Response, status: u16) {
    let actual = (
        response.status,
        &*response.text,
        response.header("Cache-Control"),
    );
    assert_eq!(actual, (status, PAGE_BODY, "no-store"), "{response:?}");
    assert_eq!(response.origin(), "");
}
