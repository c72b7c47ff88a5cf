//! Feature levels among nodes of this version. `upgrades.rs` mixes in the released one.

use std::fs;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Response, build_waypost_command, wait_until};

pub const APPLICATION_PATH: &str = "/v1/applications/static";

/// An application that needs feature level 1, and the connector `files`.
pub fn build_application() -> Value {
    let cache = json!({ "ignore_cookies": true });
    json!({ "rules": [{ "path_prefix": "/", "connector": "files", "cache": cache }] })
}

pub fn put_connector(node: &Node) {
    let connector =
        json!({ "addresses": [{ "address": "127.0.0.1", "http_port": node.http_port }] });
    node.call_api("PUT", "/v1/connectors/files", connector)
        .expect(200);
}

pub fn put_application(node: &Node) -> Response {
    node.call_api("PUT", APPLICATION_PATH, build_application())
}

/// Each new feature, a dry run and a batch must get a 409 that ends with `expected`.
#[track_caller]
pub fn assert_feature_rejected(node: &Node, expected: &str) {
    let operation =
        json!({ "method": "PUT", "path": APPLICATION_PATH, "body": build_application() });
    let dry_run_path = format!("{APPLICATION_PATH}?dry_run=true");
    let address = json!({ "address": "127.0.0.1", "http_port": node.http_port });
    let mut limited = address.clone();
    limited["max_open_requests"] = 1.into();
    let put_connector = |connector| node.call_api("PUT", "/v1/connectors/new", connector);
    for response in [
        put_application(node),
        put_connector(json!({ "addresses": [limited] })),
        put_connector(json!({ "addresses": [address], "idle_timeout": 4 })),
        node.call_api(
            "POST",
            "/v1/revert",
            json!({ "generation": node.get_status()["generation"] }),
        ),
        node.call_api("PUT", &dry_run_path, build_application()),
        node.call_api("POST", "/v1/batch", json!({ "operations": [operation] })),
    ] {
        assert_eq!(
            response.expect(409).json()["detail"],
            format!("this write needs feature level 1 on every node: {expected}")
        );
    }
    assert_eq!(node.get_status()["used_feature_level"], 0);
}

pub fn read_snapshot_version(node: &Node) -> u8 {
    fs::read(node.state_dir.join("snapshot")).unwrap()[8]
}

#[test]
fn an_unreachable_member_blocks_only_the_first_use_of_a_feature_level() {
    let cluster = Cluster::start(3);
    let (node, stopped) = (&cluster.nodes[0], &cluster.nodes[2]);
    put_connector(node);
    stopped.stop();
    assert_feature_rejected(
        node,
        "start or remove proxy-003 (unreachable, level unknown)",
    );
    stopped.start();
    cluster.wait_until_converged();
    put_application(node).expect(200);
    stopped.stop();
    node.reload();
    node.call_api("PUT", "/v1/applications/second", build_application())
        .expect(200);
    stopped.start();
    cluster.wait_until_converged();
    let status = stopped.get_status();
    let members = status["nodes"].as_array().unwrap();
    assert!(
        members
            .iter()
            .all(|member| member["feature_level"] == status["feature_level"])
    );
    assert_eq!(status["used_feature_level"], 1);
}

#[test]
fn only_a_write_that_succeeds_raises_the_used_feature_level() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    assert!(put_application(node).expect(409).text.contains("files"));
    put_connector(node);
    let dry_run_path = format!("{APPLICATION_PATH}?dry_run=true");
    node.call_api("PUT", &dry_run_path, build_application())
        .expect(200);
    assert_eq!(node.get_status()["used_feature_level"], 0);
    assert_eq!(read_snapshot_version(node), 1);

    put_application(node).expect(200);
    wait_until("a snapshot of format 2", || {
        read_snapshot_version(node) == 2
    });
    node.call_api("DELETE", APPLICATION_PATH, Value::Null)
        .expect(204);
    node.reload();
    assert_eq!(node.get_status()["used_feature_level"], 1);

    // A rollback could restore the application, so the backup needs level 1 too.
    let mut command = build_waypost_command();
    let backup = command
        .args(["backup", "-", "--config"])
        .arg(&node.config)
        .output();
    assert_eq!(backup.unwrap().stdout[8], 2);
    let mut command = build_waypost_command();
    command.arg("status");
    command.env(
        "ATLAS_PROXY_CONTROL_URL",
        format!("http://127.0.0.1:{}", node.control_port),
    );
    let output = command
        .env("ATLAS_PROXY_CONTROL_TOKEN", &node.password)
        .output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(
        text.contains("It uses feature level 1") && text.contains("LEVEL"),
        "{text}"
    );
}
