//! Runs the CLI, and seeds one resource of each kind.

use std::fs;
use std::process::{Command, Stdio};

use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Response, build_waypost_command};

pub const WWW_HOST: &str = "www.customer.test";
pub const PAGE: &str = "<h1>Back \"soon\"</h1>\r\n\u{1b}[2J'''\n";

#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Splits `line` at whitespace. The command runs in the node's directory.
pub fn build_command(node: &Node, line: &str) -> Command {
    let mut command = build_waypost_command();
    command
        .args(line.split_whitespace())
        .current_dir(node.resolve_path(""))
        .env(
            "ATLAS_PROXY_CONTROL_URL",
            format!("http://127.0.0.1:{}", node.control_port),
        )
        .env("ATLAS_PROXY_CONTROL_TOKEN", &node.password)
        .env("ATLAS_PROXY_CONTROL_CONFIG", &node.config)
        .stdin(Stdio::null());
    command
}

pub fn run_cli(node: &Node, line: &str) -> CommandOutput {
    CommandOutput::from(&mut build_command(node, line))
}

pub fn run_cli_as(node: &Node, token: &str, line: &str) -> CommandOutput {
    CommandOutput::from(build_command(node, line).env("ATLAS_PROXY_CONTROL_TOKEN", token))
}

impl From<&mut Command> for CommandOutput {
    fn from(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the output contains `text`. Runs of spaces are collapsed, to ignore table
    /// padding.
    #[track_caller]
    pub fn assert_output(self, text: &str) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        let words: Vec<_> = all.split(' ').filter(|word| !word.is_empty()).collect();
        assert!(words.join(" ").contains(text), "{text:?} is not in:\n{all}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Runs the printed undo command, without its shell quotes.
    #[track_caller]
    pub fn run_undo(&self, node: &Node) -> CommandOutput {
        let undo_command = self
            .stdout
            .lines()
            .find_map(|line| line.strip_prefix("To undo: waypost "));
        run_cli(node, &undo_command.expect(&self.stdout).replace('\'', "")).assert_exit_code(0)
    }
}

pub fn write_file(node: &Node, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(node.resolve_path(name), contents).unwrap();
}

#[track_caller]
pub fn put_resource(node: &Node, path: &str, body: Value) {
    node.call_api("PUT", &format!("/v1/{path}"), body)
        .expect(200);
}

pub fn get_generation(node: &Node) -> u64 {
    node.get_status()["generation"].as_u64().unwrap()
}

pub fn get_digest(node: &Node) -> String {
    node.get_status()["digest"].as_str().unwrap().into()
}

/// The first is the primary, and the rest are backups.
pub fn build_connector(ports: &[u16]) -> Value {
    let build_address = |&port: &u16| {
        let role = if port == ports[0] {
            "primary"
        } else {
            "backup"
        };
        json!({"address": "127.0.0.1", "http_port": port, "server_role": role})
    };
    json!({"addresses": ports.iter().map(build_address).collect::<Vec<_>>(), "transport_policy": "force_http"})
}

pub fn build_sites(count: usize) -> Value {
    (0..count)
        .map(|n| (format!("site{n}"), json!("127.0.0.1")))
        .collect()
}

pub fn issue_certificate_with(name: &str, params: impl FnOnce(&mut CertificateParams)) -> Value {
    let (mut certificate_params, key) = (
        CertificateParams::new([name.into()]).unwrap(),
        KeyPair::generate().unwrap(),
    );
    params(&mut certificate_params);
    json!({"fullchain_pem": certificate_params.self_signed(&key).unwrap().pem(), "private_key_pem": key.serialize_pem()})
}

/// Stores one resource of each kind, and returns the certificate of [`WWW_HOST`] with its key.
pub fn seed_resources(node: &Node, origin_port: u16) -> Value {
    put_resource(node, "connectors/origin", build_connector(&[origin_port]));
    put_resource(node, "connectors/pages", json!({"type": "storage"}));
    let objects: [(&str, &[u8]); 4] = [
        ("down.html", PAGE.as_bytes()),
        ("img/a%20b%25%3F%C3%BC.png", b"\x89PNG\xff\x00"),
        ("c1.txt", "\u{9b}2J".as_bytes()),
        ("empty", b""),
    ];
    for (path, body) in objects {
        let request = node.api_request("PUT", &format!("/v1/connectors/pages/objects/{path}"));
        Response::fetch(request.bearer_auth(&node.password).body(body)).expect(200);
    }
    let page = json!({"code": 502, "connector": "pages", "uri": "/down.html"});
    put_resource(node, "page-sets/down", json!({"pages": [page]}));
    let rules = json!([
        {"path_prefix": "/", "connector": "origin"},
        {"path_prefix": "/static/", "cache": {"behavior": "override", "max_age": 30}},
        {"path_prefix": "/static/live/", "cache": false},
        {"path_prefix": "/img/", "connector": "pages"},
    ]);
    put_resource(
        node,
        "applications/shop",
        json!({"rules": rules, "page_set": "down"}),
    );
    let pair = issue_certificate_with(WWW_HOST, |_| ());
    put_resource(node, &format!("certificates/{WWW_HOST}"), pair.clone());
    put_resource(
        node,
        "sites",
        json!({"shop": "application:shop", "off": "-", "v6": "[::1]:8080"}),
    );
    node.set_domain(WWW_HOST, "application:shop").expect(200);
    pair
}

/// Trusts only the certificate in `pair`, so success shows that the node has its private key.
pub fn fetch_www(cluster: &Cluster, node: &Node, pair: &Value) -> Response {
    let pem = pair["fullchain_pem"].as_str().unwrap().as_bytes();
    let roots = [reqwest::Certificate::from_pem(pem).unwrap()];
    let client = cluster
        .client_builder()
        .tls_certs_only(roots)
        .build()
        .unwrap();
    Response::fetch(client.get(format!("https://{WWW_HOST}:{}/", node.https_port)))
}
