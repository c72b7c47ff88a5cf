//! The injected faults, in rotation. A restart would hide a leak, so the first node keeps all of
//! its processes for the whole run, and the second keeps its master.

use std::sync::atomic::Ordering::Relaxed;

use waypost_e2e::process::Signal;
use waypost_e2e::{Origin, format_site_host, wait_until};

use crate::Soak;
use crate::clients::Origins;

/// The errors that nginx logs when an origin or a peer stops.
pub const EXPECTED_ERRORS: &[&str] = &[
    "Connection refused",
    "Connection reset by peer",
    "Broken pipe",
    "upstream prematurely closed",
];

pub fn inject_fault(soak: &Soak, origins: &mut Origins, round: usize) {
    let nodes = &soak.cluster.nodes;
    let wait_for_traffic_on = |origin: &str| {
        for node in nodes {
            wait_until(&format!("traffic to move to the {origin}"), || {
                node.fetch_http(&format_site_host("shop"), "/")
                    .expect(200)
                    .origin()
                    == origin
            });
        }
    };
    match round % 6 {
        0 => {
            origins.primary = None;
            wait_for_traffic_on("standby");
        }
        1 => nodes[1].reload(),
        2 => {
            let address = ("127.0.0.1", origins.primary_port);
            origins.primary = Some(Origin::start_at("primary", address));
            wait_for_traffic_on("primary");
        }
        3 => freeze_leader(soak),
        4 => {
            let _out_of_service = soak.in_service[2].write().unwrap();
            nodes[2].kill();
            nodes[2].start();
            nodes[2].wait_until_ready();
        }
        _ => nodes[2].reload(),
    }
    soak.counters.faults.fetch_add(1, Relaxed);
}

/// Requests to the leader block during SIGSTOP, and must succeed after SIGCONT.
fn freeze_leader(soak: &Soak) {
    let leader = soak.cluster.wait_for_leader();
    leader.signal_all(Signal::SIGSTOP);
    wait_until("another leader", || {
        let others = soak.cluster.list_other_nodes(leader);
        others
            .iter()
            .any(|node| node.get_status()["role"] == "leader")
    });
    leader.signal_all(Signal::SIGCONT);
}
