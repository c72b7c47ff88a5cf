//! This version must load everything that a released version stored. Each archive holds a node's
//! state directory, a backup, and the API's responses at the time.

mod sample;

use std::fs;
use std::path::Path;
use std::process::Command;

use reqwest::Certificate;
use serde_json::{Value, json};
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Node, Response, build_waypost_command, get_repository_root};

/// Returns all stored state, as the API reports it.
fn get_api_state(node: &Node) -> Value {
    let status = node.get_status();
    json!({
        "cluster_id": status["cluster_id"],
        "digest": status["digest"],
        "export": node.get("/v1/export").expect(200).json(),
        "history": node.get("/v1/history").expect(200).json(),
    })
}

/// Asserts that `actual` equals `expected`, except for fields that a later version added.
#[track_caller]
fn assert_superset(expected: &Value, actual: &Value, field_path: &str) {
    match (expected, actual) {
        (Value::Object(fields), Value::Object(_)) => {
            for (key, value) in fields {
                assert_superset(value, &actual[key], &format!("{field_path}/{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_superset(old, new, &format!("{field_path}/{index}"));
            }
        }
        _ => assert_eq!(expected, actual, "{field_path}"),
    }
}

fn run_tar(dir: &Path, action: &str, archive: &Path, members: &[&str]) {
    let mut tar = Command::new("tar");
    tar.current_dir(dir).arg(action).arg(archive);
    tar.args(["--owner=0", "--group=0", "--no-same-owner"]);
    assert_succeeds(tar.args(members));
}

fn run_on_backup(node: &Node, command: &str) {
    let (backup, config) = (node.resolve_path("backup"), &node.config);
    assert_succeeds(
        build_waypost_command()
            .arg(command)
            .arg(backup)
            .arg("--config")
            .arg(config),
    );
}

/// The request succeeds only if the node has the private key, the application and the object.
fn assert_serves(cluster: &Cluster, export: &Value, round: &str) {
    let host = sample::format_host(round);
    let chain = export["certificates"][&host]["fullchain_pem"].as_str();
    let root = Certificate::from_pem(chain.unwrap().as_bytes()).unwrap();
    let client = cluster.client_builder().tls_certs_only([root]).build();
    let url = format!("https://{host}:{}/", cluster.nodes[0].https_port);
    let response = Response::fetch(client.unwrap().get(url)).expect(200);
    assert_eq!(response.text, sample::format_page(round));
}

fn assert_archive_loads(archive: &Path) {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.destroy();
    run_tar(&node.resolve_path(""), "-xzf", archive, &[]);
    let expected: Value =
        serde_json::from_slice(&fs::read(node.resolve_path("account.json")).unwrap()).unwrap();
    node.start();
    node.wait_until_ready();
    assert_superset(&expected, &get_api_state(node), "");
    for round in sample::ROUNDS {
        assert_serves(&cluster, &expected["export"], round);
    }

    // Rolling back to generation 0 and forward again reads every history record.
    let last = node.get("/v1/sites").generation();
    let roll_back = |generation| {
        node.call_api("POST", "/v1/rollback", json!({ "generation": generation }))
            .expect(200)
    };
    roll_back(0);
    assert_eq!(node.get("/v1/sites").json(), json!({}));
    roll_back(last);
    node.stop();
    fs::remove_dir_all(node.read_run_dir()).unwrap();
    node.start();
    node.wait_until_ready();
    assert_superset(&expected["export"], &get_api_state(node)["export"], "");
    assert_serves(&cluster, &expected["export"], sample::ROUNDS[0]);

    node.destroy();
    run_on_backup(node, "restore");
    node.start();
    node.wait_until_ready();
    let restored = get_api_state(node);
    for part in ["digest", "export", "history"] {
        assert_superset(&expected[part], &restored[part], part);
    }
    assert_serves(&cluster, &expected["export"], sample::ROUNDS[1]);
}

#[test]
fn format_1_loads_completely() {
    assert_archive_loads(&get_repository_root().join("rust/e2e/tests/stored/format-1.tar.gz"));
}

/// When the format changes, commit the archive that this test writes.
#[test]
fn the_current_format_loads_completely() {
    let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stored.tar.gz");
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    sample::store_samples(node);
    fs::write(
        node.resolve_path("account.json"),
        get_api_state(node).to_string(),
    )
    .unwrap();
    run_on_backup(node, "backup");
    node.kill();
    run_tar(
        &node.resolve_path(""),
        "-czf",
        &archive,
        &["state", "backup", "account.json"],
    );
    assert_archive_loads(&archive);
}
