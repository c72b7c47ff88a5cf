//! Real clusters that mix this version with the last released one, which has feature level 0.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::json;
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Node, Origin, build_waypost_command, format_site_host, wait_until};

use crate::durability::power_off;
use crate::features::{
    assert_feature_rejected, put_application, put_connector, read_snapshot_version,
};
use crate::releases::{Release, build_released_command};
use crate::writers::WriteLoad;

const NEWER_VERSION_MESSAGE: &str = "was written by a newer version of Waypost: upgrade this node";

fn start_release(release: &Release, node: &Node, peers: &[&Node]) {
    release.install(node);
    node.set_peers(peers);
    node.start();
}

/// Changes version with a reload, as `setup.sh` does.
fn reload_release(release: &Release, node: &Node, peers: &[&Node]) {
    release.install(node);
    node.set_peers(peers);
    node.reload();
}

fn list_state_files(node: &Node, prefix: &str) -> Vec<String> {
    let entries = node.state_dir.read_dir().unwrap().map(Result::unwrap);
    let names = entries.map(|entry| entry.file_name().into_string().unwrap());
    names.filter(|name| name.starts_with(prefix)).collect()
}

/// Runs `scenario` while clients write to `writable` and request a site from each of `nodes`.
/// No write or request may fail, and `nodes` must end with one digest and every write.
fn run_under_load(nodes: &[&Node], writable: &[&Node], scenario: impl FnOnce(&WriteLoad) + Send) {
    let is_done = AtomicBool::new(false);
    let writes = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                for node in nodes {
                    assert_eq!(
                        node.fetch_http(&format_site_host("shop"), "/")
                            .expect(200)
                            .origin(),
                        "a"
                    );
                }
            }
        });
        let writes = scope
            .spawn(|| WriteLoad::run_during(writable, scenario))
            .join();
        is_done.store(true, Ordering::Relaxed);
        writes.unwrap()
    });
    writes.assert_none_failed();
    wait_until("one digest", || {
        let digests: Vec<_> = nodes
            .iter()
            .map(|node| node.get_status()["digest"].clone())
            .collect();
        digests
            .iter()
            .all(|digest| *digest == digests[0] && digest != "")
    });
    let sites = nodes[0].get("/v1/sites").json();
    let acknowledged = writes.acknowledged.lock().unwrap();
    assert!(acknowledged.iter().all(|(name, _)| sites[name] == "-"));
    println!("{} writes were kept", acknowledged.len());
}

#[test]
#[ignore = "needs a build of the last release: run by `make soak`"]
fn a_cluster_is_upgraded_and_downgraded_under_load_until_it_uses_a_new_feature() {
    let (cluster, origin) = (Cluster::start(4), Origin::start("a"));
    cluster.expect_errors(&[NEWER_VERSION_MESSAGE]);
    let (released, current) = Release::prepare_both(&cluster);
    let all_nodes: Vec<_> = cluster.nodes.iter().collect();
    let (nodes, joining) = (&all_nodes[..3], all_nodes[3]);
    nodes
        .iter()
        .for_each(|node| start_release(&released, node, nodes));
    nodes.iter().for_each(|node| node.wait_until_ready());
    nodes[0].set_site("shop", origin.address).expect(200);
    put_connector(nodes[0]);

    // The first upgraded node follows a leader that does not check feature levels.
    let leader = cluster.wait_for_leader();
    let follower = cluster.list_other_nodes(leader)[0];
    run_under_load(nodes, nodes, |writes| {
        reload_release(&current, follower, nodes);
        writes.wait_for_more_writes();
        let old_nodes = nodes
            .iter()
            .map(|node| &*node.node_id)
            .filter(|&id| id != follower.node_id);
        assert_feature_rejected(
            follower,
            &format!("upgrade {}", old_nodes.collect::<Vec<_>>().join(", ")),
        );
        let status = follower.get_status();
        for member in status["nodes"].as_array().unwrap() {
            let is_upgraded = member["node_id"] == follower.node_id;
            assert_eq!(
                member["feature_level"],
                if is_upgraded {
                    status["feature_level"].clone()
                } else {
                    json!(0)
                }
            );
        }
    });
    for release in [&current, &released, &current] {
        for node in nodes {
            run_under_load(nodes, nodes, |writes| {
                reload_release(release, node, nodes);
                writes.wait_for_more_writes();
            });
        }
    }
    run_under_load(nodes, nodes, |writes| {
        reload_release(&released, nodes[2], nodes);
        assert_feature_rejected(nodes[0], "upgrade proxy-003");
        reload_release(&current, nodes[2], nodes);
        put_application(nodes[0]).expect(200);
        writes.wait_for_more_writes();
    });

    // A downgrade now fails: the node reports the error, keeps its files and serves its routes.
    wait_until("a snapshot of format 2", || {
        read_snapshot_version(nodes[2]) == 2
    });
    let read_identity = || fs::read(nodes[2].state_dir.join("identity")).unwrap();
    let identity = read_identity();
    run_under_load(nodes, &nodes[..2], |writes| {
        reload_release(&released, nodes[2], nodes);
        nodes[2].wait_for_problem(NEWER_VERSION_MESSAGE);
        writes.wait_for_more_writes();
        put_application(nodes[0]).expect(200);
        reload_release(&current, nodes[2], nodes);
    });
    assert!(read_identity() == identity && list_state_files(nodes[2], "damaged.").is_empty());

    run_under_load(nodes, nodes, |writes| {
        start_release(&released, joining, &all_nodes);
        for node in nodes {
            reload_release(&current, node, &all_nodes);
        }
        joining.wait_for_problem(NEWER_VERSION_MESSAGE);
        nodes[0].wait_for_problem("the data uses feature level 1: upgrade proxy-004");
        writes.wait_for_more_writes();
        assert_eq!(nodes[0].get_status()["members"], 3);
        reload_release(&current, joining, &all_nodes);
        nodes[0].wait_for_status("members", 4);
    });
    cluster.wait_until_converged();
}

#[test]
#[ignore = "needs a build of the last release: run by `make soak`"]
fn a_downgrade_leaves_no_stale_mirror() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["is corrupt"]);
    let (released, current) = Release::prepare_both(&cluster);
    let node = &cluster.nodes[0];
    let reboot = |release, corrupt: &dyn Fn()| {
        power_off(node);
        corrupt();
        start_release(release, node, &[node]);
    };
    let remove_log =
        || fs::remove_file(node.state_dir.join(&list_state_files(node, "log.")[0])).unwrap();
    start_release(&current, node, &[node]);
    node.set_site("first", "-").expect(200);
    reboot(&released, &|| ());
    node.set_site("second", "-").expect(200);
    reboot(&current, &|| ());
    node.wait_until_ready();
    reboot(&current, &remove_log);
    node.wait_until_ready();
    assert_eq!(
        node.get("/v1/sites").json(),
        json!({ "first": "-", "second": "-" })
    );

    // A mirror from before this downgrade would silently lack the third write.
    reboot(&released, &|| ());
    node.set_site("third", "-").expect(200);
    reboot(&current, &remove_log);
    node.wait_for_problem("it is missing");
}

#[test]
#[ignore = "needs a build of the last release: run by `make soak`"]
fn a_backup_with_a_new_feature_is_restored_only_once_every_node_is_upgraded() {
    let cluster = Cluster::start(2);
    cluster.expect_errors(&["the backup was not restored"]);
    let nodes = [&cluster.nodes[0], &cluster.nodes[1]];
    put_connector(nodes[0]);
    put_application(nodes[0]).expect(200);
    let digest = nodes[0].get_status()["digest"].clone();
    let with_backup = |mut command: std::process::Command, action, node: &Node| {
        command.arg(action).arg(cluster.dir().join("backup"));
        command.arg("--config").arg(&node.config);
        command
    };
    assert_succeeds(&mut with_backup(
        build_waypost_command(),
        "backup",
        nodes[0],
    ));
    let (released, current) = Release::prepare_both(&cluster);
    start_release(&current, nodes[0], &nodes);
    start_release(&released, nodes[1], &nodes);
    cluster.wait_until_converged();
    for (command, node, expected) in [
        (
            build_waypost_command(),
            nodes[0],
            "upgrade proxy-002. Then restore it again",
        ),
        (
            build_released_command(),
            nodes[1],
            "written by a newer version",
        ),
    ] {
        let output = with_backup(command, "restore", node).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.contains(expected),
            "{message}"
        );
    }
    reload_release(&current, nodes[1], &nodes);
    assert_succeeds(&mut with_backup(
        build_waypost_command(),
        "restore",
        nodes[0],
    ));
    nodes[1].wait_for_status("digest", digest);
}
