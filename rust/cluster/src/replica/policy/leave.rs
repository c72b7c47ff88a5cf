//! Decides when a node leaves its cluster and resets its identity.

use raft::INVALID_ID;

use crate::members::Membership;
use crate::replica::consensus::Consensus;
use crate::replica::view::ClusterView;

/// Longer than any election in a cluster that has a quorum.
const LEADERLESS_TIMEOUT_MS: u64 = 3000;

pub enum LeaveReason {
    /// The cluster is empty and yields to another.
    Yielded,
    /// A successor cluster excludes this node, whose files may hold writes that it lacks.
    Superseded,
    /// This node is no longer a member, for the given reason.
    Excluded(&'static str),
}

pub fn find_leave_reason(view: &ClusterView) -> Option<LeaveReason> {
    let consensus = view.raft.consensus()?;
    let epoch = view.raft.epoch();
    let yielded = view.progress.applied().yielded
        || view
            .peers
            .list_reachable(view.now_ms)
            .any(|peer| peer.report.yielded_epoch == epoch);
    Some(if yielded {
        LeaveReason::Yielded
    } else if is_superseded(view) {
        LeaveReason::Superseded
    } else if is_removed(view, consensus) {
        LeaveReason::Excluded("it was removed")
    } else if is_bootstrap_aborted(view, consensus) {
        LeaveReason::Excluded("one of the initial members joined another cluster")
    } else if is_fence_obsolete(view, consensus) {
        LeaveReason::Excluded("the cluster regained a quorum without it")
    } else {
        return None;
    })
}

/// Old nodes that restart together may elect a leader, and must still join the successor cluster. But
/// a cluster that has a leader, and writes that the successor lacks, is never abandoned.
fn is_superseded(view: &ClusterView) -> bool {
    view.find_successor_cluster().is_some_and(|(_, successor)| {
        let generations = view
            .list_cluster_peers()
            .map(|(peer, _)| peer.report.generation);
        let generation = generations.fold(view.progress.generation(), u64::max);
        (view.progress.applied().index != 0
            && generation <= successor.epoch_history.first_generation)
            || view.now_ms >= view.leadership.last_leader_ms() + LEADERLESS_TIMEOUT_MS
    })
}

/// False until the reachable voters have applied the removal, because they may need this node's vote.
fn is_removed(view: &ClusterView, consensus: &Consensus) -> bool {
    let omits = |membership: &Membership| membership.get(view.local.id()).is_none();
    let memberships = view
        .list_cluster_peers()
        .map(|(_, member_state)| &member_state.membership);
    let newest = memberships.fold(consensus.membership(), |a, b| {
        if b.index > a.index { b } else { a }
    });
    omits(newest)
        && view.list_cluster_peers().all(|(peer, member_state)| {
            omits(&member_state.membership)
                || member_state.fenced
                || newest
                    .get(peer.report.id)
                    .is_none_or(|member| !member.is_voter)
        })
}

fn is_bootstrap_aborted(view: &ClusterView, consensus: &Consensus) -> bool {
    let local_history = &consensus.header().epoch_history;
    consensus.last_position().1 == 1
        && view.list_peer_states().any(|(peer, member_state)| {
            let related = member_state.epoch_history.epochs.first() == local_history.epochs.first();
            // A cluster with imported data must not dissolve for an empty one, which yields instead.
            let has_more_local_data = member_state.is_empty
                && (view.progress.applied().index == 0 || !view.progress.applied().is_empty);
            !related && !has_more_local_data && consensus.membership().get(peer.report.id).is_some()
        })
}

fn is_fence_obsolete(view: &ClusterView, consensus: &Consensus) -> bool {
    view.get_fence().is_some_and(|fence| {
        view.list_cluster_peers().any(|(peer, member_state)| {
            fence.survivors.contains(&peer.report.id)
                && member_state.membership.index > consensus.membership().index
                && member_state.leader != INVALID_ID
        })
    })
}
