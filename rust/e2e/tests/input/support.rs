use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use reqwest::blocking::Body;
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, Response, TIMEOUT, format_site_host};

pub const MIB: usize = 1 << 20;

/// Starts one node with one worker, so that site traffic shares the worker with the test's load.
pub fn start_node_with_site() -> (Cluster, Origin) {
    let (cluster, origin) = (Cluster::with_workers(1, 1), Origin::start("shop"));
    cluster.nodes[0]
        .set_site("shop", origin.address)
        .expect(200);
    (cluster, origin)
}

#[track_caller]
pub fn assert_serves(node: &Node) {
    assert_eq!(
        node.fetch_http(&format_site_host("shop"), "/")
            .expect(200)
            .origin(),
        "shop"
    );
}

/// `line` is a method and a path.
pub fn send_api_request(node: &Node, line: &str, body: impl Into<Body>) -> Response {
    let (method, path) = line.split_once(' ').unwrap();
    let request = node.api_request(method, path).bearer_auth(&node.password);
    Response::fetch(request.timeout(4 * TIMEOUT).body(body))
}

/// Formats a request head with the password. Each line of `headers` must end in CRLF.
pub fn format_request_head(node: &Node, line: &str, headers: &str) -> String {
    let password = &node.password;
    format!("{line} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {password}\r\n{headers}\r\n")
}

pub fn connect_and_send(port: u16, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(bytes.as_ref()).unwrap();
    stream
}

/// Sends `part` of a request, without the rest of its body, and returns the response.
pub fn send_partial_request(port: u16, part: &str) -> Response {
    let mut lines = BufReader::new(connect_and_send(port, part))
        .lines()
        .map(Result::unwrap);
    Response {
        status: lines.next().unwrap()[9..12].parse().unwrap(),
        text: lines.find(|line| line.starts_with('{')).unwrap(),
        ..Response::default()
    }
}

/// Asserts that `call` gets `status` with a short message that contains `cause`, and changes
/// nothing.
#[track_caller]
pub fn assert_rejected(node: &Node, status: u16, cause: &str, call: impl FnOnce() -> Response) {
    let get_state_summary = || ["generation", "digest"].map(|key| node.get_status()[key].clone());
    let (before, response) = (get_state_summary(), call());
    assert!(response.text.len() < 8000, "{} bytes", response.text.len());
    let detail = response.expect(status).json()["detail"].to_string();
    assert!(detail.contains(cause), "{cause:?} is not in {detail}");
    assert_eq!(get_state_summary(), before);
}

pub fn issue_certificate(name: &str) -> Value {
    let pair = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    json!({"fullchain_pem": pair.cert.pem(), "private_key_pem": pair.signing_key.serialize_pem()})
}

/// Joins `count` items with commas, between `open` and `close`.
pub fn join_items(open: &str, count: usize, item: impl Fn(usize) -> String, close: &str) -> String {
    let mut text = open.to_owned();
    for number in 0..count {
        text.extend([if number == 0 { "" } else { "," }, &item(number)]);
    }
    text + close
}

pub fn build_batch(count: usize, operation: impl Fn(usize) -> String) -> String {
    join_items(r#"{"operations":["#, count, operation, "]}")
}

pub fn build_domains(count: usize) -> String {
    join_items(
        "{",
        count,
        |number| format!(r#""{number}.test":"::1""#),
        "}",
    )
}

/// Pads `json` with trailing spaces to a length of `bytes`.
pub fn pad_json(json: &str, bytes: usize) -> Vec<u8> {
    let mut padded = json.as_bytes().to_vec();
    padded.resize(bytes, b' ');
    padded
}
