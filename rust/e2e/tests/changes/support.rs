use std::io::{BufRead, BufReader, Lines};

use serde_json::{Value, json};
use waypost_e2e::{Node, Response};

pub fn build_route_body(target: &str) -> Value {
    json!({ "address": target })
}

pub fn build_connector(ip: &str) -> Value {
    json!({"addresses": [{"address": ip}]})
}

/// `line` is a method and a path.
pub fn build_operation(line: &str, body: Value) -> Value {
    let (method, path) = line.split_once(' ').unwrap();
    json!({"method": method, "path": path, "body": body})
}

pub fn post_batch(node: &Node, operations: impl Into<Value>) -> Response {
    node.call_api(
        "POST",
        "/v1/batch",
        json!({"operations": operations.into()}),
    )
}

pub fn roll_back(node: &Node, generation: u64) -> Response {
    node.call_api("POST", "/v1/rollback", json!({ "generation": generation }))
}

pub fn build_change(resource: &str, before: impl Into<Value>, after: impl Into<Value>) -> Value {
    json!({"resource": resource, "before": before.into(), "after": after.into()})
}

pub fn call_api_with_header(
    node: &Node,
    line: &str,
    (name, value): (&str, &str),
    body: Value,
) -> Response {
    let (method, path) = line.split_once(' ').unwrap();
    let request = node.api_request(method, path).bearer_auth(&node.password);
    Response::fetch(request.header(name, value).json(&body))
}

pub fn issue_certificate(name: &str) -> Value {
    let pair = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    json!({"fullchain_pem": pair.cert.pem(), "private_key_pem": pair.signing_key.serialize_pem()})
}

/// Reads server-sent events as a browser does.
pub struct Watcher {
    lines: Lines<BufReader<reqwest::blocking::Response>>,
    pub last_id: String,
    /// Whether the stream ended with an error instead of EOF.
    pub was_interrupted: bool,
}

impl Watcher {
    pub fn open(node: &Node, credential: &str, query: &str) -> Self {
        let request = node.api_request("GET", &format!("/v1/watch{query}"));
        Self::from_response(request.bearer_auth(credential).send().unwrap(), "")
    }

    pub fn resume(&self, node: &Node) -> Self {
        let request = node
            .api_request("GET", "/v1/watch?since=0")
            .bearer_auth(&node.password);
        Self::from_response(
            request
                .header("Last-Event-ID", &self.last_id)
                .send()
                .unwrap(),
            &self.last_id,
        )
    }

    fn from_response(response: reqwest::blocking::Response, last_id: &str) -> Self {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["Content-Type"], "text/event-stream");
        Self {
            lines: BufReader::new(response).lines(),
            last_id: last_id.into(),
            was_interrupted: false,
        }
    }
}

impl Iterator for Watcher {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let (mut id, mut data) = (None, None);
        loop {
            let line = self
                .lines
                .next()?
                .inspect_err(|_| self.was_interrupted = true)
                .ok()?;
            match line.split_once(": ") {
                Some(("id", value)) => id = Some(value.to_owned()),
                Some(("data", value)) => data = Some(value.to_owned()),
                _ if line.is_empty() => {
                    self.last_id = id.take().unwrap_or(self.last_id.clone());
                    if let Some(data) = data {
                        return Some(serde_json::from_str(&data).unwrap());
                    }
                }
                _ => assert_eq!(line, ":"),
            }
        }
    }
}
