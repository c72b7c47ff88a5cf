//! Records in the control block when this node last heard from a leader, so that the time survives
//! a change of owner.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use waypost_metrics::ClusterState;

use crate::owner::Owner;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub async fn track_leader_contact(owner: Arc<Owner>) {
    let control_block = &owner.control_block;
    // A node that has never had a leader counts from its first start.
    if control_block.get_leader_contact_age().is_none() {
        control_block.record_leader_contact();
    }
    loop {
        let status = owner.cluster.get_status().await;
        // A learner keeps its leader's id for as long as it is cut off.
        let mut reachable = status.members.iter().filter(|member| member.is_reachable);
        if reachable.any(|member| Some(&member.node_id) == status.leader.as_ref()) {
            control_block.record_leader_contact();
        }
        sleep(POLL_INTERVAL).await;
    }
}
