use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use waypost_e2e::process::Signal;
use waypost_e2e::{Cluster, Node, Origin, format_site_host};

use crate::writers::WriteLoad;

/// Simulates a reboot, so that routes can come only from the state directory.
pub fn remove_shared_memory(node: &Node) {
    std::fs::remove_dir_all(node.read_run_dir()).unwrap();
}

pub fn power_off(node: &Node) {
    node.kill();
    remove_shared_memory(node);
}

#[test]
fn no_acknowledged_write_is_lost_when_every_node_is_killed() {
    let cluster = Cluster::start(3);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    for _ in 0..3 {
        let writes = WriteLoad::run_during(&nodes, |_| {
            nodes
                .iter()
                .for_each(|node| node.signal_all(Signal::SIGSTOP));
            nodes.iter().for_each(|node| node.kill());
        });
        for node in &nodes {
            remove_shared_memory(node);
            node.start();
        }
        cluster.wait_until_converged();
        nodes
            .iter()
            .for_each(|node| writes.assert_applied_once_on(node));
    }
}

#[test]
fn acknowledged_writes_survive_the_loss_of_the_leaders_disk() {
    let cluster = Cluster::start(3);
    let leader = cluster.wait_for_leader();
    let writes = WriteLoad::run_during(&[leader], |_| leader.kill());
    std::fs::remove_dir_all(&leader.state_dir).unwrap();
    leader.start();
    writes.assert_applied_once_on_all(&cluster);
}

#[test]
fn a_node_that_restarts_alone_serves_its_routes_from_the_first_request() {
    let cluster = Cluster::start(3);
    let origin = Origin::start("a");
    cluster.nodes[0].set_site("erp", "-").expect(200);
    cluster.nodes[1].set_site("erp", origin.address).expect(200);
    cluster.nodes.iter().for_each(Node::kill);
    for node in &cluster.nodes {
        remove_shared_memory(node);
        node.start();
        assert_eq!(node.fetch_http(&format_site_host("erp"), "/").origin(), "a");
        assert_eq!(
            node.fetch_https(&format_site_host("erp"), "/").origin(),
            "a"
        );
        assert_eq!(
            (node.get("/healthz").status, node.get("/readyz").status),
            (204, 503)
        );
        let sites = node.get("/v1/sites");
        assert_eq!(
            (sites.generation(), sites.json()),
            (2, json!({ "erp": origin.address }))
        );
        node.kill();
    }
}

#[test]
fn stored_files_are_private() {
    let cluster = Cluster::start(1);
    let dir = &cluster.nodes[0].state_dir;
    let paths: Vec<_> = dir
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([dir.clone()])
        .collect();
    assert!(paths.len() >= 4);
    for path in paths {
        assert_eq!(
            path.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{path:?}"
        );
    }
}
