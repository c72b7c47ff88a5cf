//! Export, diff and apply.

use std::fs;

use serde_json::json;
use waypost_e2e::Cluster;

use crate::support::*;

#[test]
fn an_export_applies_as_a_no_op_and_rebuilds_what_was_pruned() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let pair = seed_resources(node, cluster.allocate_port());
    let original = get_digest(node);
    for file in ["all.toml", "all.json"] {
        let before = get_generation(node);
        run_cli(node, &format!("export -o {file}")).assert_exit_code(0);
        let text = fs::read_to_string(node.resolve_path(file)).unwrap();
        assert!(text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY"));
        write_file(
            node,
            "windows",
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        );
        for line in [
            format!("diff {file} --prune"),
            format!("apply {file} --prune"),
            "apply windows --prune".into(),
        ] {
            run_cli(node, &line)
                .assert_exit_code(0)
                .assert_output("Nothing differs");
        }
        assert_eq!(get_generation(node), before);

        write_file(
            node,
            "key.json",
            json!({"certificates": {WWW_HOST: pair}}).to_string(),
        );
        run_cli(node, "apply key.json --prune --yes")
            .assert_exit_code(0)
            .assert_output("12 changes, 12 of them deleting");
        run_cli(node, &format!("diff {file}"))
            .assert_exit_code(3)
            .assert_output("+ sites/shop application:shop");
        run_cli(node, &format!("apply {file} --dry-run"))
            .assert_exit_code(0)
            .assert_output("Would make 12 changes");
        run_cli(node, &format!("apply {file}")).assert_exit_code(0);
        assert_eq!(
            (get_generation(node), get_digest(node)),
            (before + 2, original.clone())
        );
    }
}

#[test]
fn apply_deletes_only_with_prune_and_prints_its_undo() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    put_resource(node, "sites", json!({"a": "127.0.0.1", "b": "127.0.0.1"}));
    let original = get_digest(node);
    write_file(
        node,
        "a.toml",
        "[sites]\na = 'connector:p'\n[connectors.p]\naddresses = [{ address = '127.0.0.1' }]\n",
    );
    let applied = run_cli(node, "apply a.toml")
        .assert_exit_code(0)
        .assert_output("Made 2 changes, as generation 2");
    assert_eq!(
        node.get("/v1/sites").json(),
        json!({"a": "connector:p", "b": "127.0.0.1"})
    );
    // The stored connector has its defaults filled in, and is still the same.
    run_cli(node, "apply a.toml").assert_output("Nothing differs at generation 2");
    let pruned = run_cli(node, "apply a.toml --prune")
        .assert_exit_code(0)
        .assert_output("- sites/b 127.0.0.1");
    assert_eq!(node.get("/v1/sites").json(), json!({"a": "connector:p"}));
    pruned.run_undo(node);
    applied.run_undo(node);
    assert_eq!(get_digest(node), original);
}

#[test]
fn an_empty_or_truncated_file_prunes_nothing_without_confirmation() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    put_resource(node, "sites", build_sites(100));
    let full_export = run_cli(node, "export").stdout;
    let lines: Vec<_> = full_export.lines().collect();
    for (text, warning) in [
        ("{}".into(), "100 of 100 sites"),
        (
            json!({"sites": build_sites(60)}).to_string(),
            "40 of 100 sites",
        ),
        (lines[..lines.len() - 6].join("\n"), "lost its last line"),
    ] {
        write_file(node, "cut", text);
        run_cli(node, "diff cut --prune")
            .assert_exit_code(3)
            .assert_output(warning);
        run_cli(node, "apply cut --prune")
            .assert_exit_code(5)
            .assert_output(warning)
            .assert_output("--yes");
    }
    run_cli(node, "apply -")
        .assert_exit_code(2)
        .assert_output("is empty");
    assert_eq!(get_generation(node), 1);
}

#[test]
fn more_routes_than_the_batch_limit_apply_as_one_generation() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("kept", "127.0.0.1").expect(200);
    let sites: String = (0..100_001)
        .map(|n| format!("s{n} = '127.0.0.2'\n"))
        .collect();
    write_file(node, "bad.toml", format!("[sites]\nproxy = '-'\n{sites}"));
    run_cli(node, "apply bad.toml")
        .assert_exit_code(5)
        .assert_output("bad.toml:2: the site \"proxy\" is reserved");
    let references =
        "[connectors.new]\ntype = 'storage'\n[sites]\na = 'connector:new'\nb = 'connector:gone'";
    write_file(node, "bad.toml", format!("{references}\n{sites}"));
    run_cli(node, "apply bad.toml")
        .assert_exit_code(5)
        .assert_output("bad.toml:5: site \"b\" names connector:gone");
    write_file(node, "big.toml", format!("[sites]\n{sites}"));
    run_cli(node, "apply big.toml")
        .assert_exit_code(0)
        .assert_output("Made 100001 changes, as generation 2");
    assert_eq!(node.get_status()["sites"], 100_002);
}

#[test]
fn pruning_succeeds_while_a_controller_writes_continuously() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    put_resource(node, "sites", json!({"kept": "-", "stray": "-"}));
    write_file(node, "a.toml", "[sites]\nkept = '-'\n");
    std::thread::scope(|scope| {
        let pruning = scope.spawn(|| run_cli(node, "apply a.toml --prune"));
        while !pruning.is_finished() {
            node.set_site("kept", "-").expect(200);
        }
        pruning
            .join()
            .unwrap()
            .assert_exit_code(0)
            .assert_output("- sites/stray");
    });
}
