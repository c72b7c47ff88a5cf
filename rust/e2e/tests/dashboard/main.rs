//! The dashboard in Chromium, against real nodes. The scripts here drive the browser, and print a
//! line to request an action on the cluster.

#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
#[allow(dead_code)]
#[path = "../credentials/support.rs"]
mod support;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use waypost_e2e::process::Signal;
use waypost_e2e::{Cluster, Node, Origin, format_site_host, get_repository_root};

const MARKUP: &str = "<img src=x onerror=alert(1)>\u{202e}<script>alert(2)</script>&amp;";

fn build_tool_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(get_repository_root().join(".ci/reference-tools"));
    command
        .args(arguments)
        .current_dir(get_repository_root().join("rust/e2e/tests/dashboard"));
    command
}

/// Runs `script` against `node`, and calls `apply_action` with each action that it requests.
fn run_browser_script(
    script: &str,
    node: &Node,
    mut parameters: Value,
    mut apply_action: impl FnMut(&str),
) {
    parameters["url"] = json!(format!("http://127.0.0.1:{}", node.control_port));
    parameters["password"] = json!(node.password);
    parameters["screenshot_directory"] = json!(env!("CARGO_TARGET_TMPDIR"));
    let mut browser =
        build_tool_command(&["--chromium", "python", script, &parameters.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
    let mut browser_stdin = browser.stdin.take().unwrap();
    for action in BufReader::new(browser.stdout.take().unwrap()).lines() {
        apply_action(&action.unwrap());
        writeln!(browser_stdin).unwrap();
    }
    assert!(browser.wait().unwrap().success(), "{script} failed");
}

#[test]
fn shows_a_failover_a_stopped_peer_and_an_unresponsive_node() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream"]);
    let leader = cluster.wait_for_leader();
    let [node, peer] = cluster.list_other_nodes(leader)[..] else {
        unreachable!()
    };
    let start_origin = |name| Origin::start_at(name, ("127.0.0.1", cluster.allocate_port()));
    let (primary, standby) = (start_origin("primary"), start_origin("standby"));
    let address = |origin: &Origin, role| json!({"address": "127.0.0.1", "http_port": origin.address.port(), "server_role": role});
    // `archive` sorts first until `shop` is unhealthy.
    for (name, addresses) in [
        ("archive", json!([address(&standby, "primary")])),
        (
            "shop",
            json!([address(&primary, "primary"), address(&standby, "backup")]),
        ),
    ] {
        let connector = json!({"addresses": addresses, "transport_policy": "force_http"});
        node.call_api("PUT", &format!("/v1/connectors/{name}"), connector)
            .expect(200);
        node.set_site(name, format!("connector:{name}")).expect(200);
    }

    let parameters = json!({"node": node.node_id, "peer": peer.node_id});
    let mut primary = Some(primary);
    let apply_action = |action: &str| match action {
        "stop the primary" => drop(primary.take()),
        "stop the peer" => peer.stop(),
        "suspend the node" => node.signal_all(Signal::SIGSTOP),
        "resume the node" => node.signal_all(Signal::SIGCONT),
        _ => panic!("unknown action: {action}"),
    };
    thread::scope(|scope| {
        let browser_thread =
            scope.spawn(|| run_browser_script("incident.py", node, parameters, apply_action));
        for target_node in cluster.nodes.iter().cycle() {
            if browser_thread.is_finished() {
                break;
            }
            let request = target_node.http_request("GET", &format_site_host("shop"), "/");
            request.timeout(Duration::from_secs(1)).send().ok();
            thread::sleep(Duration::from_millis(20));
        }
        node.signal_all(Signal::SIGCONT);
    });
}

#[test]
fn searches_routes_escapes_markup_and_limits_panels_to_the_token_scope() {
    let (cluster, keys, signer) = support::start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let names = (0..25).map(|number| number.to_string());
    let sites = names.chain(["erp".into(), "erp-test".into()]);
    let sites = sites.map(|name| (name, "127.0.0.1")).collect();
    node.call_api("PUT", "/v1/sites", sites).expect(200);
    for name in ["bücher.example", "erp.example.com"] {
        node.set_domain(name, "127.0.0.1").expect(200);
    }
    let markup_token = signer.token_with(json!({"sub": MARKUP}));
    let (storage, target) = (json!({"type": "storage"}), json!({"address": "-"}));
    support::call_api_as(node, &markup_token, "PUT /v1/connectors/pages", storage).expect(200);
    let object = "PUT /v1/connectors/pages/objects/%3Cimg%20src=x%3E.html";
    support::call_api_as(node, &markup_token, object, json!(MARKUP)).expect(200);
    let change =
        support::call_api_as(node, &markup_token, "PATCH /v1/sites/erp", target).expect(200);

    let scope = json!({"scope": "site:*", "constraints": {"site": {"prefix": "erp"}}});
    let parameters = json!({
        "markup": MARKUP,
        "generation": change.generation(),
        "token": signer.token_with(scope),
    });
    run_browser_script("routes_and_access.py", node, parameters, |action| {
        if let Some(arguments) = action.strip_prefix("waypost ") {
            let url = format!("http://127.0.0.1:{}", node.control_port);
            let mut command = waypost_e2e::build_waypost_command();
            command
                .args(arguments.split(' '))
                .args(["--url", &url, "--token", &node.password]);
            waypost_e2e::process::assert_succeeds(&mut command);
            return;
        }
        assert_eq!(action, "revoke the key");
        let next_signer = signer::Signer::new("central:2");
        keys.publish(&[&next_signer]);
        // An unknown key makes the node fetch the set again.
        waypost_e2e::wait_until("the new key", || {
            support::get_auth_status(node, &next_signer.token()) == 200
        });
    });
}

#[test]
fn python_scripts_pass_ruff_check_and_format() {
    for arguments in [&["ruff", "check"][..], &["ruff", "format", "--diff"]] {
        assert!(build_tool_command(arguments).status().unwrap().success());
    }
}
