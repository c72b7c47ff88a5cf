//! Membership changes that follow from a controller's edits of `cluster.peers`.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::json;
use waypost_e2e::{
    Cluster, Node, Origin, Response, build_waypost_command, format_site_host, wait_until,
};

use crate::writers::WriteLoad;

/// Returns stopped nodes without state.
fn create_empty_nodes(count: usize) -> Cluster {
    let cluster = Cluster::with_workers(count, 1);
    cluster.nodes.iter().for_each(Node::destroy);
    cluster
}

fn push_peers(nodes: &[&Node], peers: &[&Node]) {
    for node in nodes {
        node.set_peers(peers);
        node.reload();
    }
}

fn start_with_peers(node: &Node, peers: &[&Node]) {
    node.set_peers(peers);
    node.start();
}

pub fn run_recover_command(node: &Node, stdin_text: &str) -> Output {
    let mut command = build_waypost_command();
    command
        .args(["cluster", "recover"])
        .env("ATLAS_PROXY_CONTROL_CONFIG", &node.config);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(stdin_text.as_bytes())
        .ok();
    child.wait_with_output().unwrap()
}

#[test]
fn a_cluster_grows_from_one_node_to_three_without_failing_a_write() {
    let cluster = create_empty_nodes(3);
    let [a, b, c] = [0, 1, 2].map(|n| &cluster.nodes[n]);
    start_with_peers(a, &[a]);
    a.wait_until_ready();
    let writes = WriteLoad::run_during(&[a], |writes| {
        push_peers(&[a], &[a, b]);
        writes.wait_for_more_writes();
        assert_eq!(
            a.get_status()["members"],
            1,
            "a listed node that does not run does not vote"
        );
        start_with_peers(b, &[a, b]);
        a.wait_for_status("members", 2);

        start_with_peers(c, &[a, b, c]);
        c.wait_for_problem("to list this node");
        assert_eq!(
            (
                c.get("/healthz").status,
                c.fetch_http(&format_site_host("any"), "/").status
            ),
            (503, 503)
        );
        push_peers(&[b, a], &[a, b, c]);
        c.wait_until_ready();
        writes.wait_for_more_writes();
    });
    writes.assert_none_failed();
    cluster.wait_until_converged();
    writes.assert_applied_once_on(c);
    assert_eq!(c.get_status()["members"], 3);
}

#[test]
fn empty_nodes_do_not_bootstrap_until_every_listed_peer_has_responded() {
    let cluster = create_empty_nodes(3);
    cluster.nodes[..2].iter().for_each(Node::start);
    cluster.nodes[0].wait_for_problem("waiting to hear from proxy-003");
    assert_eq!(cluster.nodes[0].get_status()["cluster_id"], "");
    cluster.nodes[2].start();
    cluster.wait_until_converged();
}

#[test]
fn an_empty_cluster_joins_one_with_data_and_two_with_data_never_merge() {
    let cluster = create_empty_nodes(3);
    let [a, b, c] = [0, 1, 2].map(|n| &cluster.nodes[n]);
    for node in [a, b, c] {
        start_with_peers(node, &[node]);
        node.wait_until_ready();
    }
    b.set_site("from-b", "-").expect(200);
    c.set_site("from-c", "-").expect(200);
    push_peers(&[a, b], &[a, b]);
    b.wait_for_status("members", 2);
    a.wait_until_ready();
    assert_eq!(a.get("/v1/sites").json(), json!({ "from-b": "-" }));

    push_peers(&[a, b, c], &[a, b, c]);
    [a, c]
        .iter()
        .for_each(|node| node.wait_for_problem("never merge"));
    assert_eq!(
        (c.get("/v1/sites").json(), &b.get_status()["members"]),
        (json!({ "from-c": "-" }), &json!(2))
    );
}

#[test]
fn destroyed_nodes_are_removed_down_to_the_last_one() {
    let cluster = Cluster::with_workers(3, 1);
    let leader = cluster.wait_for_leader();
    let [a, b] = cluster.list_other_nodes(leader)[..] else {
        unreachable!()
    };
    let writes = WriteLoad::run_during(&[a], |writes| {
        leader.destroy();
        push_peers(&[a, b], &[a, b]);
        a.wait_for_status("members", 2);
        writes.wait_for_more_writes();
    });
    writes.assert_none_failed();
    let cluster_id = a.get_status()["cluster_id"].clone();
    // No quorum is left to commit this removal.
    b.destroy();
    push_peers(&[a], &[a]);
    a.wait_for_status("members", 1);
    a.wait_until_ready();
    a.set_site("alone", "-").expect(200);
    writes.assert_applied_once_on(a);
    assert_eq!(a.get_status()["cluster_id"], cluster_id);
}

#[test]
fn halves_that_remove_each_other_reject_each_others_etags_and_watch_cursors() {
    let cluster = Cluster::with_workers(2, 1);
    let [a, b] = [0, 1].map(|n| &cluster.nodes[n]);
    a.set_site("shared", "-").expect(200);
    let original_id = a.get_status()["cluster_id"].clone();
    // Each shrinks while the other is down, which it cannot distinguish from a partition.
    cluster.nodes.iter().for_each(Node::kill);
    for node in [a, b] {
        start_with_peers(node, &[node]);
        node.wait_for_status("members", 1);
        node.wait_until_ready();
        assert_eq!(
            node.set_site(&format!("of-{}", node.node_id), "-")
                .generation(),
            2
        );
        node.stop();
    }
    cluster.nodes.iter().for_each(Node::start);
    cluster.nodes.iter().for_each(Node::wait_until_ready);
    assert_eq!(a.get_status()["cluster_id"], original_id);
    for (source, target) in [(a, b), (b, a)] {
        let fetch_with_header = |path, name, value: &str| {
            let request = target
                .api_request("GET", path)
                .bearer_auth(&target.password);
            Response::fetch(request.header(name, value))
        };
        let cursor = format!("{}-2", source.get_status()["cluster_id"].as_str().unwrap());
        let export = source.get("/v1/export");
        fetch_with_header("/v1/export", "If-Match", export.header("etag")).expect(412);
        fetch_with_header("/v1/watch", "Last-Event-ID", &cursor).expect(410);
    }
}

#[test]
fn a_removed_node_with_an_old_config_keeps_serving_and_rejoins() {
    let cluster = Cluster::with_workers(3, 1);
    let (dropped, origin) = (cluster.wait_for_leader(), Origin::start("a"));
    let (rest, all): (_, Vec<_>) = (
        cluster.list_other_nodes(dropped),
        cluster.nodes.iter().collect(),
    );
    dropped.set_site("erp", origin.address).expect(200);
    push_peers(&rest, &rest);
    rest[0].wait_for_status("members", 2);
    dropped.wait_for_status("ready", false);
    rest[0].set_site("later", "-").expect(200);
    let term = rest[0].get_status()["term"].clone();
    dropped.reload();
    assert_eq!(
        (
            dropped.fetch_http(&format_site_host("erp"), "/").origin(),
            dropped.get("/healthz").status
        ),
        ("a", 204)
    );
    assert_eq!(rest[0].get_status()["term"], term);

    push_peers(&rest, &all);
    cluster.wait_until_converged();
    assert_eq!(dropped.get("/v1/sites/later").status, 200);
}

#[test]
fn a_wiped_follower_returns_under_its_old_name_as_a_new_member() {
    let cluster = Cluster::with_workers(3, 1);
    let leader = cluster.wait_for_leader();
    let wiped = cluster.list_other_nodes(leader)[0];
    let writes = WriteLoad::run_during(&[leader], |_| {
        wiped.destroy();
        wiped.start();
        wiped.wait_until_ready();
    });
    writes.assert_none_failed();
    // This write commits only if the wiped node is a voter.
    leader.kill();
    wiped.set_site("after", "-").expect(200);
    writes.assert_applied_once_on(wiped);
}

#[test]
fn a_minority_node_rejects_writes_until_recovered_and_then_the_others_rejoin() {
    let cluster = Cluster::with_workers(3, 1);
    let [a, b, c] = [0, 1, 2].map(|n| &cluster.nodes[n]);
    a.set_site("kept", "-").expect(200);
    let (old_id, to_text) = (a.get_status()["cluster_id"].clone(), |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).into_owned()
    });
    assert!(to_text(&run_recover_command(a, "y\n").stderr).contains("has a leader"));

    [b, c].iter().for_each(|node| node.kill());
    push_peers(&[a], &[a]);
    a.wait_for_problem("waypost cluster recover");
    assert!(
        a.set_site("rejected", "-")
            .expect(503)
            .text
            .contains("waypost cluster recover")
    );
    let declined = run_recover_command(a, "\n");
    assert!(to_text(&declined.stdout).contains("only proxy-002, proxy-003 will be lost"));
    assert_eq!(
        (declined.status.code(), &a.get_status()["ready"]),
        (Some(5), &json!(false))
    );
    assert_eq!(
        a.call_api(
            "POST",
            "/v1/cluster/recovery",
            json!({ "node_id": b.node_id })
        )
        .status,
        409
    );

    assert!(run_recover_command(a, "yes\n").status.success());
    assert_eq!(a.set_site("new", "-").generation(), 2);
    assert_ne!(a.get_status()["cluster_id"], old_id);
    push_peers(&[a], &[a, b, c]);
    [b, c].iter().for_each(|node| node.start());
    wait_until("the old nodes to rejoin", || a.get_status()["members"] == 3);
    cluster.wait_until_converged();
    assert_eq!(
        c.get("/v1/sites").json(),
        json!({ "kept": "-", "new": "-" })
    );
}
