//! `waypost check`.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::json;
use waypost_e2e::Cluster;

use crate::credentials::start_cluster_with_key_server;
use crate::signer::Signer;
use crate::support::*;

#[test]
fn check_reports_each_peers_error_with_a_hint() {
    let cluster = Cluster::start(3);
    let [node, stopped, changed] = &cluster.nodes[..] else {
        unreachable!()
    };
    run_cli(node, "check")
        .assert_exit_code(0)
        .assert_output("ok peer proxy-002")
        .assert_output("ok node proxy-001 is ready");
    stopped.stop();
    changed.set_config_value("cluster", "password", json!("another"));
    changed.reload();
    node.wait_for_problem("no quorum");
    run_cli(node, "check")
        .assert_exit_code(1)
        .assert_output("fault node no quorum")
        .assert_output("start nginx there")
        .assert_output("give every node the same one");
    run_cli(stopped, "check")
        .assert_exit_code(0)
        .assert_output("only its files were checked");
}

#[test]
fn check_tests_the_config_the_key_set_and_certificates() {
    let (cluster, keys, _) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let tomorrow = SystemTime::now() + Duration::from_secs(86_400);
    put_resource(
        node,
        &format!("certificates/{WWW_HOST}"),
        issue_certificate_with(WWW_HOST, |params| params.not_after = tomorrow.into()),
    );
    run_cli(node, "check")
        .assert_exit_code(0)
        .assert_output("ok key set 2 usable keys")
        .assert_output(&format!("warning certificate {WWW_HOST} it expires"));

    node.set_config_value("auth", "jwks_issuers", json!(["other"]));
    run_cli(node, "check")
        .assert_exit_code(1)
        .assert_output("correct auth.jwks_issuers");
    keys.publish(&[&Signer::new("other:1")]);
    run_cli(node, "check")
        .assert_exit_code(0)
        .assert_output("1 usable key");
    drop(keys);
    run_cli(node, "check")
        .assert_exit_code(1)
        .assert_output("bring the key server back");

    let text = fs::read_to_string(&node.config).unwrap();
    write_file(
        node,
        "zone.toml",
        text.replace("waypost.localhost", "other.localhost"),
    );
    run_cli(node, "check --config zone.toml")
        .assert_exit_code(1)
        .assert_output("fault zone certificate");
    write_file(node, "bad.toml", "\n[tls\n");
    let findings = run_cli(node, "check --config bad.toml --json")
        .assert_exit_code(2)
        .assert_output("line 2")
        .json();
    assert_eq!(findings[0]["level"], "fault");
}
