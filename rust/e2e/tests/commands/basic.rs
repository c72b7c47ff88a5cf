//! Status, routes, connectors, purge, and what all commands share.

use std::process::Stdio;

use serde_json::json;
use waypost_e2e::{Cluster, Origin, build_waypost_command, format_site_host, wait_until};

use crate::credentials::start_cluster_with_key_server;
use crate::support::*;

#[test]
fn routes_are_set_listed_deleted_and_undone() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    for (map, input_name, name) in [
        ("sites", "ERP", "erp"),
        ("domains", "WWW.Customer.test.", WWW_HOST),
    ] {
        let (before, list) = (get_generation(node), format!("{map} list --json"));
        run_cli(node, &format!("{map} set {input_name} 127.0.0.2 --dry-run"))
            .assert_exit_code(0)
            .assert_output(&format!("+ {map}/{name} 127.0.0.2\nWould make 1 change"));
        assert_eq!(get_generation(node), before);
        let created =
            run_cli(node, &format!("{map} set {input_name} 127.0.0.2")).assert_exit_code(0);
        let moved = run_cli(node, &format!("{map} set {input_name} [::1]:81"))
            .assert_output("127.0.0.2 -> [::1]:81");
        let deleted = run_cli(node, &format!("{map} delete {input_name}")).assert_exit_code(0);
        assert_eq!(run_cli(node, &list).json(), json!({}));
        deleted.run_undo(node);
        run_cli(node, &format!("{map} list")).assert_output(&format!("TARGET\n{name} [::1]:81\n"));
        moved.run_undo(node);
        assert_eq!(run_cli(node, &list).json(), json!({name: "127.0.0.2"}));
        created.run_undo(node);
        assert_eq!(run_cli(node, &list).json(), json!({}));
    }
    put_resource(node, "sites", build_sites(30));
    assert_eq!(
        run_cli(node, "sites get SITE7").assert_exit_code(0).stdout,
        "127.0.0.1\n"
    );
    assert_eq!(
        run_cli(node, "sites")
            .assert_exit_code(0)
            .stdout
            .lines()
            .count(),
        31
    );
    run_cli(node, "sites get absent")
        .assert_exit_code(5)
        .assert_output("no site");
    run_cli(node, "sites delete absent")
        .assert_exit_code(0)
        .assert_output("there is no site");
    run_cli(node, "sites set a.test -")
        .assert_exit_code(2)
        .assert_output("waypost domains");
    let page = run_cli(
        node,
        "sites list --prefix site2 --after site20 --limit 2 --json",
    );
    assert_eq!(
        page.json(),
        json!({"site21": "127.0.0.1", "site22": "127.0.0.1"})
    );
    assert_eq!(
        run_cli(node, "sites set site1 - --json").json()["undo"],
        format!("waypost revert {}", get_generation(node))
    );
}

#[test]
fn each_kind_of_failure_has_its_exit_code_and_hint() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    run_cli(node, "sites set erp nowhere").assert_exit_code(2);
    run_cli(node, "sites delete ..").assert_exit_code(2);
    run_cli(node, "sites list --url localhost:9000")
        .assert_exit_code(2)
        .assert_output("give a URL such as");
    run_cli_as(node, "wrong", "sites list")
        .assert_exit_code(4)
        .assert_output("ATLAS_PROXY_CONTROL_TOKEN");
    run_cli_as(node, " ", "sites list")
        .assert_exit_code(4)
        .assert_output("set ATLAS_PROXY_CONTROL_TOKEN");
    run_cli(node, "sites set proxy 127.0.0.1")
        .assert_exit_code(5)
        .assert_output("reserved");
    let closed = format!("status --url http://127.0.0.1:{}", cluster.allocate_port());
    run_cli(node, &closed)
        .assert_exit_code(6)
        .assert_output("start nginx there");
    let traffic_port_command = format!("status --url http://127.0.0.1:{}", node.http_port);
    run_cli(node, &traffic_port_command)
        .assert_exit_code(1)
        .assert_output("is not Waypost's API");
    let secure = format!(
        "status --url https://{}:{}",
        format_site_host(&node.node_id),
        node.https_port
    );
    run_cli(node, &secure)
        .assert_exit_code(6)
        .assert_output("--ca-file");
    run_cli(
        node,
        &format!("{secure} --ca-file {}", cluster.ca_file.display()),
    )
    .assert_exit_code(0);
    let mut local = build_command(node, "status");
    local
        .env("ATLAS_PROXY_CONTROL_URL", "")
        .env_remove("ATLAS_PROXY_CONTROL_TOKEN");
    CommandOutput::from(&mut local)
        .assert_exit_code(0)
        .assert_output("proxy-001 is ready");
}

#[test]
fn a_closed_pipe_stops_no_command() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    write_file(
        node,
        "all.json",
        json!({"sites": build_sites(3)}).to_string(),
    );
    for line in [
        "apply all.json",
        "sites list",
        "export",
        "history",
        "status",
        "completions bash",
        "watch --since 0",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = CommandOutput::from(
            build_command(node, line)
                .stdout(writer)
                .stderr(Stdio::piped()),
        )
        .assert_exit_code(0);
        assert_eq!(output.stderr, "", "{line}");
    }
    assert_eq!(node.get_status()["sites"], 3);
    let full = std::fs::File::options()
        .write(true)
        .open("/dev/full")
        .unwrap();
    CommandOutput::from(build_command(node, "export").stdout(full))
        .assert_exit_code(1)
        .assert_output("cannot write");
}

#[test]
fn control_characters_in_user_text_are_escaped() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let (node, subject) = (&cluster.nodes[0], "a\u{1b}[2J\u{9b}\u{202e}\nb");
    seed_resources(node, cluster.allocate_port());
    run_cli_as(
        node,
        &signer.token_with(json!({"sub": subject})),
        "sites set erp 192.0.2.1",
    )
    .assert_exit_code(0);
    write_file(
        node,
        "bad.json",
        json!({"sites": {subject: "-"}}).to_string(),
    );
    for line in [
        "history",
        "history --json",
        "export",
        "export --json",
        "diff bad.json",
        "rollback --dry-run",
    ] {
        let CommandOutput { stdout, stderr, .. } = run_cli(node, line);
        assert!(
            !(stdout + &stderr).contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
            "{line}"
        );
    }
    run_cli(node, "history").assert_output(r"a\u001b[2J\u009b\u202e\u000ab + sites/erp");
    assert_eq!(
        run_cli(node, "history --json").json()["entries"][0]["subject"],
        subject
    );
}

#[test]
fn draining_moves_traffic_and_never_empties_a_pool_by_accident() {
    let cluster = Cluster::start(1);
    let (node, ports) = (&cluster.nodes[0], [(); 2].map(|()| cluster.allocate_port()));
    let _origins = [("main", ports[0]), ("spare", ports[1])]
        .map(|(name, port)| Origin::start_at(name, ("127.0.0.1", port)));
    put_resource(node, "connectors/shop", build_connector(&ports));
    node.set_site("shop", "connector:shop").expect(200);
    let [main, spare] = ports.map(|port| format!("connectors drain shop 127.0.0.1:{port}"));
    let get_origin = || {
        node.fetch_http(&format_site_host("shop"), "/")
            .origin()
            .to_owned()
    };

    run_cli(node, "connectors drain shop 127.0.0.1")
        .assert_exit_code(2)
        .assert_output("more than once");
    run_cli(node, "connectors drain shop 127.0.0.9")
        .assert_exit_code(5)
        .assert_output("it has [127.0.0.1:");
    run_cli(node, &format!("{main} --dry-run"))
        .assert_output("addresses.0(127.0.0.1).active: true -> false");
    assert_eq!(get_origin(), "main");
    let drained = run_cli(node, &main).assert_exit_code(0);
    assert_eq!(get_origin(), "spare");
    run_cli(node, "connectors list")
        .assert_output(&format!("shop 127.0.0.1:{} primary 1 0 drained", ports[0]));
    run_cli(node, &spare)
        .assert_exit_code(5)
        .assert_output("--force");
    drained.run_undo(node);
    assert_eq!(get_origin(), "main");
    assert_eq!(
        run_cli(node, "connectors list --json").json(),
        node.get("/v1/connectors").json()
    );
}

#[test]
fn the_only_origin_that_is_up_is_not_drained_by_accident() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["upstream", "is down"]);
    let (node, ports) = (&cluster.nodes[0], [(); 2].map(|()| cluster.allocate_port()));
    let _spare = Origin::start_at("spare", ("127.0.0.1", ports[1]));
    put_resource(node, "connectors/shop", build_connector(&ports));
    put_resource(node, "connectors/other", build_connector(&ports[1..]));
    node.set_site("shop", "connector:shop").expect(200);
    assert_eq!(
        node.fetch_http(&format_site_host("shop"), "/").origin(),
        "spare"
    );
    let [unreachable, spare] = ports.map(|port| format!("connectors drain shop 127.0.0.1:{port}"));
    run_cli(node, &spare)
        .assert_exit_code(5)
        .assert_output("the only address that is up");
    run_cli(node, &unreachable).assert_exit_code(0);
    assert_eq!(
        run_cli(node, "connectors list --prefix SH")
            .stdout
            .lines()
            .count(),
        3
    );
}

#[test]
fn concurrent_drains_all_take_effect() {
    let cluster = Cluster::start(1);
    let (node, ports) = (&cluster.nodes[0], [(); 5].map(|()| cluster.allocate_port()));
    put_resource(node, "connectors/shop", build_connector(&ports));
    std::thread::scope(|scope| {
        for port in &ports[1..] {
            scope.spawn(move || {
                run_cli(node, &format!("connectors drain shop 127.0.0.1:{port}"))
                    .assert_exit_code(0)
            });
        }
    });
    assert_eq!(
        run_cli(node, "connectors list")
            .stdout
            .matches("drained")
            .count(),
        4
    );
}

#[test]
fn purge_invalidates_a_host_or_one_url() {
    let cluster = Cluster::start(1);
    let (node, port, host) = (
        &cluster.nodes[0],
        cluster.allocate_port(),
        format_site_host("shop"),
    );
    let _origin = Origin::start_at("main", ("127.0.0.1", port));
    seed_resources(node, port);
    let get_cache_status = || {
        node.fetch_http(&host, "/static/a.css")
            .header("X-Cache-Status")
            .to_owned()
    };
    for target in [
        host.clone(),
        "shop".into(),
        format!("{host}/static/a.css"),
        format!("http://{host}/static/a.css"),
    ] {
        wait_until("a cache hit", || get_cache_status() == "HIT");
        run_cli(node, &format!("purge {target} --dry-run")).assert_exit_code(0);
        assert_eq!(get_cache_status(), "HIT");
        run_cli(node, &format!("purge {target}"))
            .assert_exit_code(0)
            .assert_output(if target.contains('/') {
                "! purge single URLs"
            } else {
                "! purge sites/shop"
            });
        assert_eq!(get_cache_status(), "MISS");
    }
    run_cli(node, "purge mistyped.test")
        .assert_exit_code(5)
        .assert_output("has no route");
}

#[test]
fn status_shows_lag_lost_members_and_origins_that_are_down() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream", "is down"]);
    let (node, port) = (cluster.wait_for_leader(), cluster.allocate_port());
    let others = cluster.list_other_nodes(node);
    run_cli(node, "status")
        .assert_exit_code(0)
        .assert_output(&format!("{} leader yes 0 0", node.node_id))
        .assert_output("No origin is down");
    others[0].kill();
    put_resource(node, "connectors/shop", build_connector(&[port]));
    node.set_site("shop", "connector:shop").expect(200);
    node.fetch_http(&format_site_host("shop"), "/").expect(502);
    wait_until("the status to show the lost member", || {
        run_cli(node, "status").stdout.contains(" NO ")
    });
    let down = format!("down on {}: connecting failed", node.node_id);
    run_cli(node, "status")
        .assert_output(&format!("{} follower NO 0 2", others[0].node_id))
        .assert_output(&format!("shop 127.0.0.1 {port} {down}"));
    run_cli(node, "connectors list").assert_output(&down);
    assert_eq!(
        run_cli(node, "status --json").json()["health"]["unhealthy"],
        1
    );
    others[1].kill();
    node.wait_for_problem("no quorum");
    run_cli(node, "status")
        .assert_exit_code(6)
        .assert_output("NOT READY")
        .assert_output("waypost cluster recover");
    run_cli(node, "sites set erp -")
        .assert_exit_code(6)
        .assert_output("may yet be applied");
    run_cli(node, "cluster recover")
        .assert_exit_code(5)
        .assert_output("--yes");
}

#[test]
fn every_command_has_help_and_completions() {
    let script = CommandOutput::from(build_waypost_command().args(["completions", "bash"]))
        .assert_exit_code(0)
        .stdout;
    let names = "status sites domains connectors purge explain export diff apply history revert rollback watch check backup restore";
    for name in names.split(' ') {
        CommandOutput::from(build_waypost_command().args([name, "--help"]))
            .assert_exit_code(0)
            .assert_output(&format!("waypost {name}"))
            .assert_output("Examples:");
        assert!(script.contains(&format!("waypost,{name})")), "{name}");
    }
}

#[test]
fn status_shows_no_lag_once_a_write_has_returned() {
    let cluster = Cluster::start(3);
    for node in &cluster.nodes {
        let generation = node.set_site("erp", "-").generation();
        let status = run_cli(node, "status --json").assert_exit_code(0).json();
        for member in 0..3 {
            assert_eq!(status["nodes"][member]["generation"], generation);
        }
    }
}
