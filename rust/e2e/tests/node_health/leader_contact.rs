//! The metric that shows a cut-off node.

use waypost_e2e::{Cluster, Node, wait_until};

use crate::metrics::{assert_metrics, scrape_metrics};
use crate::network::Network;

const CONTACT_AGE: &str = "raft_leader_contact_age_seconds";

fn get_contact_age(node: &Node) -> f64 {
    scrape_metrics(node)[CONTACT_AGE]
}

#[test]
fn a_cut_off_node_exports_the_time_since_it_heard_from_a_leader() {
    let cluster = Cluster::start(3);
    let network = Network::interpose(&cluster);
    // The leader is the hardest case, since it must first step down.
    let node = cluster.wait_for_leader();
    let is_cut_off = |other: &Node| other.node_id == node.node_id;
    let index = cluster.nodes.iter().position(is_cut_off).unwrap();
    let peers = [(index + 1) % 3, (index + 2) % 3];
    network.block(
        peers
            .into_iter()
            .flat_map(|peer| [(index, peer), (peer, index)]),
    );

    wait_until("the age to grow", || get_contact_age(node) >= 3.0);
    assert_metrics(node, &[("raft_lag_generations", 0)]);
    for peer in peers {
        assert_metrics(&cluster.nodes[peer], &[(CONTACT_AGE, 0)]);
    }
    node.reload();
    assert!(get_contact_age(node) >= 3.0);

    network.heal();
    assert_metrics(node, &[(CONTACT_AGE, 0)]);
}
