//! A key server, and a node that trusts it.

use std::fs;
use std::sync::{Arc, Mutex};

use rustls::ServerConfig;
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, Response};

use crate::signer::{AUDIENCE, Signer};

/// Dropping it stops the server.
pub struct KeyServer {
    origin: Origin,
    document: Arc<Mutex<String>>,
}

impl KeyServer {
    pub fn start(port: u16, tls: Option<Arc<ServerConfig>>, signers: &[&Signer]) -> Self {
        let document = Arc::new(Mutex::new(String::new()));
        let served = document.clone();
        let origin = Origin::serve("keys", ("127.0.0.1", port), tls, move |request, peer| {
            peer.respond(request, 200, &[], &served.lock().unwrap())
        });
        let server = Self { origin, document };
        server.publish(signers);
        server
    }

    /// Publishes the keys of `signers`, with 100 unrelated keys and one RSA key, as in a real set.
    pub fn publish(&self, signers: &[&Signer]) {
        let mut keys = vec![json!({"kty": "RSA", "kid": "central:rsa", "n": "AQAB", "e": "AQAB"})];
        keys.extend((0..100).map(|number| {
            let mut key = Signer::new("").jwk();
            (key["kid"], key["use"]) = (json!(format!("atlas:{number}:0")), json!("sig"));
            key
        }));
        keys.extend(signers.iter().map(|signer| signer.jwk()));
        *self.document.lock().unwrap() = json!({ "keys": keys }).to_string();
    }

    pub fn count_fetches(&self) -> usize {
        self.origin.requests().len()
    }
}

pub fn configure_key_server(node: &Node, url: &str) {
    node.set_config_value("auth", "jwks_url", json!(url));
    node.set_config_value("auth", "jwks_audience_id", json!(AUDIENCE));
    node.set_config_value("auth", "jwks_issuers", json!(["central", "atlas:42"]));
    node.reload();
    node.wait_until_ready();
}

/// Starts a cluster whose nodes have fetched the returned signer's key.
pub fn start_cluster_with_key_server(nodes: usize) -> (Cluster, KeyServer, Signer) {
    let (cluster, signer) = (Cluster::start(nodes), Signer::new("central:1"));
    let port = cluster.allocate_port();
    let server = KeyServer::start(port, None, &[&signer]);
    for node in &cluster.nodes {
        configure_key_server(node, &format!("http://127.0.0.1:{port}/jwks.json"));
        assert_eq!(get_auth_status(node, &signer.token()), 200);
    }
    (cluster, server, signer)
}

/// `line` is a method and a path. `null` sends no body.
pub fn call_api_as(node: &Node, credential: &str, line: &str, body: Value) -> Response {
    let (method, path) = line.split_once(' ').unwrap();
    let request = node.api_request(method, path).bearer_auth(credential);
    let text = (!body.is_null()).then(|| body.to_string());
    Response::fetch(request.body(text.unwrap_or_default()))
}

pub fn get_auth_status(node: &Node, credential: &str) -> u16 {
    call_api_as(node, credential, "GET /v1/sites", Value::Null).status
}

/// Asserts a generic 401 response, and that only the error log contains `reason`.
#[track_caller]
pub fn assert_unauthorized(node: &Node, credential: &str, reason: &str) {
    let log_length = node.read_error_log().len();
    let response = call_api_as(node, credential, "GET /v1/sites", Value::Null);
    let expected = (401, json!({"detail": "unauthorized"}));
    assert_eq!((response.status, response.json()), expected, "{reason}");
    assert_eq!(response.header("WWW-Authenticate"), "Bearer");
    let new_log_text = &node.read_error_log()[log_length..];
    assert!(
        new_log_text.contains(reason),
        "{reason:?} is not in {new_log_text:?}"
    );
    assert_secret_not_exposed(node, credential);
}

#[track_caller]
pub fn assert_secret_not_exposed(node: &Node, secret: &str) {
    let access = fs::read_to_string(&node.access_log).unwrap();
    let exposed_text = [node.read_error_log(), access, node.get_status().to_string()].concat();
    // A log may truncate a long value, and a token's signature is its last part.
    let (start, end) = (secret.len().min(24), secret.len().saturating_sub(24));
    assert!(
        !exposed_text.contains(&secret[..start]) && !exposed_text.contains(&secret[end..]),
        "{secret}"
    );
}
