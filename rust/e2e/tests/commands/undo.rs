//! History, revert, rollback and watch.

use std::fs::{self, File};
use std::process::Child;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, wait_until};

use crate::support::*;

#[test]
fn one_command_undoes_the_loss_of_100_000_sites() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    run_cli(node, "rollback")
        .assert_exit_code(5)
        .assert_output("no change to undo");
    put_resource(node, "sites", build_sites(100_000));
    let original = get_digest(node);
    put_resource(node, "sites", json!({}));
    put_resource(node, "sites", json!({}));
    run_cli(node, "history --limit 2")
        .assert_output("password no change\n2 ")
        .assert_output("and 99990 more");

    let undone = run_cli(node, "rollback")
        .assert_exit_code(0)
        .assert_output("The last change is generation 2, by password");
    assert_eq!((get_generation(node), get_digest(node)), (4, original));
    undone.assert_output("To undo: waypost revert 4");
    run_cli(node, "rollback")
        .assert_exit_code(5)
        .assert_output("itself a rollback");
    assert_eq!(node.get_status()["sites"], 100_000);
}

#[test]
fn the_printed_undo_keeps_later_writes_or_names_the_conflict() {
    let cluster = Cluster::start(1);
    let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
    seed_resources(node, port);
    let original = node.get("/v1/connectors/origin").json();
    let mut connector = original.clone();
    connector["addresses"][0]["weight"] = 5.into();
    write_file(
        node,
        "weight.json",
        json!({"connectors": {"origin": connector}}).to_string(),
    );
    let applied = run_cli(node, "apply weight.json").assert_exit_code(0);
    let bad_generation = get_generation(node);
    let tenant = run_cli(node, "sites set tenant 127.0.0.1").assert_exit_code(0);
    let renewed = issue_certificate_with(WWW_HOST, |_| ());
    put_resource(node, &format!("certificates/{WWW_HOST}"), renewed.clone());

    run_cli(node, &format!("revert {bad_generation} --dry-run"))
        .assert_exit_code(0)
        .assert_output("weight: 5 -> 1\nWould make 1 change");
    applied
        .assert_output(&format!("To undo: waypost revert {bad_generation}\n"))
        .run_undo(node);
    assert_eq!(node.get("/v1/connectors/origin").json(), original);
    node.get("/v1/sites/tenant").expect(200);
    let stored = node.get(&format!("/v1/certificates/{WWW_HOST}")).json();
    assert_eq!(stored["fullchain_pem"], renewed["fullchain_pem"]);
    run_cli(node, "history --limit 1")
        .assert_output(&format!("reverted generation {bad_generation}"));
    run_cli(node, "rollback")
        .assert_exit_code(5)
        .assert_output("itself a revert");

    let moved = node.set_site("tenant", "127.0.0.2").generation();
    let undo = format!("revert {}", bad_generation + 1);
    tenant.assert_output(&undo);
    run_cli(node, &undo)
        .assert_exit_code(5)
        .assert_output(&format!(
            "site \"tenant\" was changed in generation {moved} by \"password\""
        ));
    run_cli(node, "revert 999")
        .assert_exit_code(2)
        .assert_output("no write has generation 999");
    assert_eq!(get_generation(node), moved);
}

#[test]
fn rollback_returns_to_a_generation_that_history_shows() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    for (name, target) in [
        ("erp", "127.0.0.1"),
        ("crm", "127.0.0.2"),
        ("erp", "127.0.0.3"),
    ] {
        node.set_site(name, target).expect(200);
    }
    let history =
        run_cli(node, "history sites/ERP").assert_output("~ sites/erp 127.0.0.1 -> 127.0.0.3");
    assert_eq!(history.stdout.lines().count(), 3);
    assert_eq!(run_cli(node, "history Site/erp").stdout, history.stdout);
    run_cli(node, "history erp")
        .assert_exit_code(2)
        .assert_output("as in sites/erp");
    assert_eq!(
        run_cli(node, "history --before 3 --json").json()["entries"][0]["generation"],
        2
    );
    run_cli(node, "rollback 1 --dry-run")
        .assert_output("- sites/crm")
        .assert_output("Would make 2 changes");
    run_cli(node, "rollback 9").assert_exit_code(2);
    let undone = run_cli(node, "rollback 1").assert_output("as generation 4");
    assert_eq!(node.get("/v1/sites").json(), json!({"erp": "127.0.0.1"}));
    undone.run_undo(node);
    assert_eq!(node.get_status()["sites"], 2);
}

#[test]
fn history_shows_a_change_of_any_length() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    put_resource(node, "connectors/pages", json!({"type": "storage"}));
    for cache in [false, true] {
        let build_rule = |n| json!({"path_prefix": format!("/{n:0400}"), "cache": cache});
        let rules = [json!({"path_prefix": "/", "connector": "pages"})]
            .into_iter()
            .chain((1..200).map(build_rule));
        put_resource(
            node,
            "applications/shop",
            json!({"rules": rules.collect::<Vec<_>>()}),
        );
    }
    assert!(run_cli(node, "history").assert_exit_code(0).stdout.len() > usize::from(u16::MAX));
}

struct ChildGuard(Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[test]
fn watch_prints_each_change_once_across_a_reload_and_a_crash() {
    let cluster = Cluster::start(3);
    let (node, other) = (&cluster.nodes[0], &cluster.nodes[1]);
    let stdout = File::create(node.resolve_path("seen")).unwrap();
    let _watch = ChildGuard(
        build_command(node, "watch --since 0 --json")
            .stdout(stdout)
            .spawn()
            .unwrap(),
    );
    let read_generations = || -> Vec<u64> {
        let text = fs::read_to_string(node.resolve_path("seen")).unwrap();
        let entries = text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries
            .map(|entry| entry["generation"].as_u64().unwrap())
            .collect()
    };
    let write_sites = |name| other.set_site(name, "127.0.0.1").expect(200).generation();
    write_sites("a");
    wait_until("the first change", || read_generations() == [1]);
    node.reload();
    write_sites("b");
    wait_until("the second change", || read_generations() == [1, 2]);
    node.kill();
    write_sites("c");
    node.start();
    write_sites("d");
    wait_until("the remaining changes", || read_generations().len() >= 4);
    assert_eq!(read_generations(), [1, 2, 3, 4]);
    run_cli(other, "watch --since 0123456789abcdef-1")
        .assert_exit_code(5)
        .assert_output("changes have been missed");
}
