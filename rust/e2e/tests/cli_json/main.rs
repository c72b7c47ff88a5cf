//! Compares the keys and value types of each command's `--json` output with `snapshot.json`, because
//! scripts depend on them.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use rcgen::{CertifiedKey, generate_simple_self_signed};
use serde_json::{Map, Value, json};
use waypost_e2e::{Cluster, Node, Origin, build_waypost_command};

const SNAPSHOT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli_json/snapshot.json");
const DOMAIN: &str = "www.customer.test";
/// It changes a site, and omits `active` for an address that has been drained.
const STATE_FILE: &str = r#"
[sites]
erp = "127.0.0.1:8082"

[connectors.origin]
transport_policy = "force_http"
addresses = [{ address = "127.0.0.1", http_port = ORIGIN_PORT }]
"#;

/// Each command line with its exit status. They run in this order, after [`seed_resources`].
const COMMANDS: &[(&str, i32)] = &[
    ("status", 0),
    ("sites list", 0),
    ("sites get shop", 0),
    ("sites set erp 127.0.0.1:8080 --dry-run", 0),
    ("sites set erp 127.0.0.1:8080", 0),
    ("sites delete shop", 0),
    ("rollback --dry-run", 0),
    ("rollback", 0),
    ("revert 1 --dry-run", 0),
    ("revert 1", 0),
    ("domains list", 0),
    ("domains get www.customer.test", 0),
    ("domains set new.customer.test 127.0.0.1", 0),
    ("domains delete new.customer.test", 0),
    ("explain http://www.customer.test/static/app.css", 0),
    ("purge www.customer.test --dry-run", 0),
    ("purge www.customer.test", 0),
    ("export", 0),
    ("connectors list", 0),
    ("connectors drain origin 127.0.0.1 --force", 0),
    ("diff state.toml", 3),
    ("apply state.toml", 0),
    ("apply state.toml --dry-run", 0),
    ("connectors undrain origin 127.0.0.1", 0),
    ("history", 0),
    ("check", 0),
    ("backup node.backup", 0),
    ("restore node.backup --dry-run", 0),
];

/// Replaces each scalar with the name of its type, and each array with its distinct element shapes.
fn get_shape(value: &Value) -> Value {
    match value {
        Value::Null => "null".into(),
        Value::Bool(_) => "boolean".into(),
        Value::Number(_) => "number".into(),
        Value::String(_) => "string".into(),
        Value::Array(elements) => {
            let mut shapes: Vec<_> = elements.iter().map(get_shape).collect();
            shapes.sort_by_cached_key(Value::to_string);
            shapes.dedup();
            shapes.into()
        }
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| (key.clone(), get_shape(value)))
            .collect(),
    }
}

fn build_command(node: &Node, line: &str) -> Command {
    let url = format!("http://127.0.0.1:{}", node.control_port);
    let mut command = build_waypost_command();
    command
        .args(line.split(' '))
        .arg("--json")
        .current_dir(node.resolve_path(""))
        .env("ATLAS_PROXY_CONTROL_URL", url)
        .env("ATLAS_PROXY_CONTROL_TOKEN", &node.password)
        .env("ATLAS_PROXY_CONTROL_CONFIG", &node.config)
        .stdin(Stdio::null());
    command
}

/// Stores one resource of each kind. Generation 1 is a write that nothing later depends on.
fn seed_resources(node: &Node, origin_port: u16) {
    let CertifiedKey { cert, signing_key } = generate_simple_self_signed([DOMAIN.into()]).unwrap();
    let address = json!({"address": "127.0.0.1", "http_port": origin_port});
    let rules = json!([
        {"path_prefix": "/", "connector": "origin"},
        {"path_prefix": "/static/", "cache": {"behavior": "override", "max_age": 30}},
    ]);
    for (path, body) in [
        ("connectors/unused", json!({"type": "storage"})),
        ("connectors/pages", json!({"type": "storage"})),
        ("connectors/pages/objects/down.html", json!("down")),
        (
            "connectors/origin",
            json!({"addresses": [address], "transport_policy": "force_http"}),
        ),
        (
            "page-sets/down",
            json!({"pages": [{"code": 502, "connector": "pages", "uri": "/down.html"}]}),
        ),
        (
            "applications/shop",
            json!({"rules": rules, "page_set": "down"}),
        ),
        (
            &format!("certificates/{DOMAIN}"),
            json!({"fullchain_pem": cert.pem(), "private_key_pem": signing_key.serialize_pem()}),
        ),
        ("sites", json!({"shop": "application:shop"})),
        ("domains", json!({DOMAIN: "application:shop"})),
    ] {
        node.call_api("PUT", &format!("/v1/{path}"), body)
            .expect(200);
    }
}

fn read_first_watch_event(node: &Node) -> Value {
    let mut command = build_command(node, "watch --since 0");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();
    serde_json::from_str(&line.unwrap().unwrap()).unwrap()
}

#[test]
fn json_output_matches_the_snapshot() {
    let cluster = Cluster::start(1);
    let (node, origin_port) = (&cluster.nodes[0], cluster.allocate_port());
    let _origin = Origin::start_at("main", ("127.0.0.1", origin_port));
    seed_resources(node, origin_port);
    let state_file = STATE_FILE.replace("ORIGIN_PORT", &origin_port.to_string());
    fs::write(node.resolve_path("state.toml"), state_file).unwrap();

    let mut actual = Map::new();
    for &(line, exit_status) in COMMANDS {
        let output = build_command(node, line).output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(exit_status),
            "{line}: {output:?}"
        );
        let value = serde_json::from_slice(&output.stdout).expect(line);
        actual.insert(line.into(), get_shape(&value));
    }
    actual.insert("watch".into(), get_shape(&read_first_watch_event(node)));

    if env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(SNAPSHOT_PATH, format!("{:#}\n", json!(actual))).unwrap();
    }
    let expected: Map<String, Value> =
        serde_json::from_slice(&fs::read(SNAPSHOT_PATH).unwrap()).unwrap();
    for line in BTreeSet::from_iter(actual.keys().chain(expected.keys())) {
        assert_eq!(
            actual.get(line),
            expected.get(line),
            "`waypost {line} --json` differs; if that is intended, run this test with UPDATE_SNAPSHOTS=1"
        );
    }
}

#[test]
fn status_accepts_an_older_node_and_keeps_unknown_fields() {
    // It has no feature levels, as before they existed, and a field that a later version may add.
    let mut status = json!({
        "node_id": "a", "role": "leader", "leader_id": "a", "term": 1, "generation": 1,
        "members": 1, "ready": true, "cluster_id": "1", "digest": "2", "sites": 0, "domains": 0,
        "owner_pid": 1, "problem": "", "unknown_field": 1,
        "nodes": [{"node_id": "a", "address": "", "votes": true, "in_contact": true, "generation": 1}],
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let bodies = [status.to_string(), "{}".into()];
    thread::spawn(move || {
        for body in bodies {
            let (mut stream, _) = listener.accept().unwrap();
            let mut head = BufReader::new(&stream).lines().map(Result::unwrap);
            head.find(String::is_empty).unwrap();
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}").unwrap();
        }
    });

    let arguments = ["status", "--json", "--token", "test", "--url", &url];
    let output = build_waypost_command().args(arguments).output().unwrap();

    assert!(output.status.success(), "{output:?}");
    status["health"] = json!({});
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap(),
        status
    );
}
