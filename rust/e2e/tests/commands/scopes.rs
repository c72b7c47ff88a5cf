//! Commands with a token that is constrained to some names.

use serde_json::json;

use crate::credentials::start_cluster_with_key_server;
use crate::support::*;

#[test]
fn a_scoped_token_reads_and_changes_nothing_outside_its_names() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    seed_resources(node, cluster.allocate_port());
    let claims = json!({"scope": "site:*", "constraints": {"site": {"prefix": "team-"}}});
    let (token, original) = (signer.token_with(claims), get_digest(node));
    let run_scoped = |line: &str| run_cli_as(node, &token, line);
    write_file(
        node,
        "own.toml",
        "[sites]\nteam-a = '192.0.2.1'\nteam-b = '192.0.2.1'\n",
    );
    run_scoped("apply own.toml --prune")
        .assert_exit_code(0)
        .assert_output("Made 2 changes, as");

    for line in [
        "export",
        "export --json",
        "sites list",
        "history",
        "history --full --json",
    ] {
        let output = run_scoped(line)
            .assert_exit_code(0)
            .assert_output("team-a")
            .stdout;
        for secret in ["shop", "off", "origin", WWW_HOST, "down"] {
            assert!(!output.contains(secret), "{line} shows {secret}:\n{output}");
        }
    }
    // Existing and absent names produce the same output.
    for line in [
        "sites get NAME",
        "sites set NAME -",
        "sites delete NAME --dry-run",
        "explain NAME",
        "purge NAME",
        "connectors drain NAME 127.0.0.1",
        "domains get NAME.test",
        "sites set team-c application:NAME",
    ] {
        let [present, absent] = ["shop", "absent"]
            .map(|name| run_scoped(&line.replace("NAME", name)).assert_exit_code(4));
        assert_eq!(
            (present.stdout, present.stderr),
            (absent.stdout, absent.stderr),
            "{line}"
        );
    }
    for line in [
        "status",
        "connectors list",
        "domains list",
        "revert 1",
        "rollback",
        "rollback 1 --dry-run",
    ] {
        assert!(
            !run_scoped(line).assert_exit_code(4).stdout.contains("shop"),
            "{line}"
        );
    }
    assert!(
        !run_scoped("history sites/shop")
            .stdout
            .contains("application")
    );
    write_file(
        node,
        "other.toml",
        "[sites]\nteam-c = '-'\nzoo = '-'\nteam-d = '-'\n",
    );
    run_scoped("apply other.toml")
        .assert_exit_code(4)
        .assert_output("other.toml:3: site \"zoo\"");

    // The token may reapply an unchanged route that it could not have set.
    node.set_site("team-e", "application:shop").expect(200);
    run_scoped("export -o own.toml").assert_exit_code(0);
    run_scoped("apply own.toml")
        .assert_exit_code(0)
        .assert_output("Nothing differs");
    write_file(node, "none.toml", "[sites]\n");
    run_scoped("apply none.toml --prune --yes").assert_exit_code(0);
    assert_eq!(get_digest(node), original);
}

#[test]
fn a_scoped_token_is_offered_an_undo_that_keeps_a_later_write() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let token = signer.token_with(json!({"scope": "site:*"}));
    let run_scoped = |line: &str| run_cli_as(node, &token, line);
    let get_undo = |line: &str| {
        let outcome = run_scoped(&format!("{line} --json"))
            .assert_exit_code(0)
            .json();
        outcome["undo"]
            .as_str()
            .unwrap()
            .replace("waypost ", "")
            .replace('\'', "")
    };
    let undos = ["sites set a 2001:db8::1", "sites set a -", "sites delete a"].map(get_undo);
    node.set_site("a", "192.0.2.9").expect(200);
    for undo in &undos {
        run_scoped(undo)
            .assert_exit_code(5)
            .assert_output("the target of sites/a is 192.0.2.9");
    }
    run_scoped("sites delete a --if-target 192.0.2")
        .assert_exit_code(2)
        .assert_output("--if-target");
    run_scoped("sites delete a --if-target 192.0.2.9").assert_exit_code(0);
    let expected_maps = [json!({"a": "-"}), json!({"a": "2001:db8::1"}), json!({})];
    for (undo, expected) in undos.iter().rev().zip(expected_maps) {
        run_scoped(undo).assert_exit_code(0);
        assert_eq!(node.get("/v1/sites").json(), expected);
    }
}
