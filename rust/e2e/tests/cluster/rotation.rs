//! Rotation of the cluster password, with which peers authenticate.

use std::time::SystemTime;

use waypost_e2e::{Cluster, Node, Response, format_site_host};

use crate::writers::WriteLoad;

fn rotate_password(node: &Node, previous: &str, password: &str, valid_for: i64) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    node.set_config_value("cluster", "password", format!("{password:?}"));
    node.set_config_value("cluster", "previous_password", format!("{previous:?}"));
    node.set_config_value("cluster", "previous_password_valid_until", now + valid_for);
    node.reload();
}

fn try_peer_password(node: &Node, password: &str) -> u16 {
    let request = node.https_request("GET", &format_site_host(&node.node_id), "/internal/x");
    Response::fetch(request.header("X-Atlas-Cluster-Password", password)).status
}

#[test]
fn no_write_fails_while_nodes_get_a_new_password_in_any_order() {
    let cluster = Cluster::start(3);
    let mut nodes: Vec<_> = cluster.nodes.iter().collect();
    let writes = WriteLoad::run_during(&nodes.clone(), |writes| {
        for pair in [&nodes[0].password, "second", "third"].windows(2) {
            fastrand::shuffle(&mut nodes);
            for node in &nodes {
                rotate_password(node, pair[0], pair[1], 600);
                node.wait_until_ready();
                writes.wait_for_more_writes();
            }
        }
    });
    writes.assert_none_failed();
    cluster.wait_until_converged();
    writes.assert_applied_once_on(nodes[0]);
    assert_eq!(
        [&nodes[0].password, "second", "third"]
            .map(|password| try_peer_password(nodes[0], password)),
        [401, 404, 404]
    );
}

#[test]
fn an_expired_previous_password_is_neither_accepted_nor_sent() {
    let cluster = Cluster::start(2);
    let node = &cluster.nodes[0];
    rotate_password(node, &node.password, "new", -1);
    assert_eq!(try_peer_password(node, &node.password), 401);
    node.wait_for_problem("does not accept this node's cluster.password");
    assert_eq!(node.get("/readyz").status, 503);
}
