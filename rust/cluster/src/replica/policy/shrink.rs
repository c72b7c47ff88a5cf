//! Continuing without a quorum, when exactly half of the voters were destroyed and then removed from
//! the config. That half cannot commit alone, so every acknowledged write is on a survivor.
//!
//! Each survivor reports the set of survivors. When all agree, each persists a fence against the old
//! epoch and reports its log position. The survivor with the most up-to-date log starts the next
//! epoch, and the others download its snapshot.

use crate::members::{EpochHistory, Member, MembershipChange};
use crate::replica::consensus::Consensus;
use crate::replica::peers::REACHABLE_MS;
use crate::replica::view::ClusterView;
use crate::store::Fence;

const UNREACHABLE_TIMEOUT_MS: u64 = 10_000;

pub enum ShrinkAction {
    /// Stop taking part in the current epoch, and continue only with these voters.
    Fence(Vec<u64>),
    /// Start the next epoch with these members.
    StartEpoch {
        epoch_history: EpochHistory,
        members: Vec<Member>,
        keeps_cluster_id: bool,
    },
}

/// Whether `survivors` intersect every majority of the applied membership and of each later one in
/// the log.
fn has_every_write(consensus: &Consensus, survivors: &[u64]) -> bool {
    let mut membership = consensus.membership().clone();
    let mut entries = consensus.unapplied_entries();
    loop {
        if membership.has_majority(|voter| !survivors.contains(&voter.id)) {
            return false;
        }
        match entries.find_map(|entry| MembershipChange::from_entry(entry).transpose()) {
            Some(Ok(change)) => membership.apply_change(change, 0),
            Some(Err(_)) => return false,
            None => return true,
        }
    }
}

/// The sorted ids of the voters that this node is ready to continue with. Empty if it is not ready.
pub fn list_survivors(view: &ClusterView) -> Vec<u64> {
    if let Some(fence) = view.get_fence() {
        return fence.survivors.clone();
    }
    let Some(consensus) = view
        .raft
        .consensus()
        .filter(|_| !view.leadership.has_leader())
    else {
        return Vec::new();
    };
    list_survivors_after(view, consensus, UNREACHABLE_TIMEOUT_MS)
}

/// Whether this node will be ready to shrink once `UNREACHABLE_TIMEOUT_MS` has elapsed.
pub fn will_shrink(view: &ClusterView, consensus: &Consensus) -> bool {
    !list_survivors_after(view, consensus, REACHABLE_MS).is_empty()
}

fn list_survivors_after(view: &ClusterView, consensus: &Consensus, timeout_ms: u64) -> Vec<u64> {
    let (now_ms, membership) = (view.now_ms, consensus.membership());
    let is_dropped = |voter: &Member| {
        let last_seen_ms = view.peers.get_last_seen_ms(voter.id);
        voter.id != view.local.id()
            && now_ms >= last_seen_ms + timeout_ms
            && (!view.local.is_listed(&voter.node_id) || view.peers.is_replaced(voter, now_ms))
    };
    let mut survivors: Vec<_> = membership
        .voters()
        .filter(|v| !is_dropped(v))
        .map(|v| v.id)
        .collect();
    survivors.sort_unstable();
    let needed = survivors.contains(&view.local.id())
        && !membership.has_majority(|voter| !is_dropped(voter));
    if needed && has_every_write(consensus, &survivors) {
        survivors
    } else {
        Vec::new()
    }
}

pub fn decide_shrink_action(view: &ClusterView) -> Option<ShrinkAction> {
    let consensus = view.raft.consensus()?;
    let (id, epoch_history) = (view.local.id(), consensus.header().epoch_history.clone());
    let get_state = |id| {
        view.peers
            .get_reachable(id, view.now_ms)?
            .get_state_in(&epoch_history)
    };

    if let Some(Fence { survivors, .. }) = view.get_fence() {
        let mut members = vec![view.local.to_voter()];
        for &other in survivors.iter().filter(|&&other| other != id) {
            let has_older_log = get_state(other).is_some_and(|member_state| {
                member_state.fenced
                    && member_state.survivors == *survivors
                    && ((member_state.last_term, member_state.last_index), other)
                        < (consensus.last_position(), id)
            });
            let peer = view.peers.get(other).filter(|_| has_older_log)?;
            members.push(peer.to_member(true));
        }
        // The other half may be partitioned and continue too. ETags, watch cursors and cache keys
        // assume one history for each cluster id, so only the half with the first voter keeps it.
        let first_voter = (consensus.membership().voters()).min_by_key(|it| (&it.node_id, it.id));
        return Some(ShrinkAction::StartEpoch {
            epoch_history,
            members,
            keeps_cluster_id: first_voter.is_some_and(|voter| survivors.contains(&voter.id)),
        });
    }

    // A fence is irreversible, so once one survivor is fenced the others follow if that is safe.
    let mut fenced = consensus
        .membership()
        .voters()
        .filter_map(|voter| get_state(voter.id))
        .filter(|member_state| member_state.fenced);
    let fenced_peer = fenced.find(|member_state| {
        member_state.survivors.contains(&id) && has_every_write(consensus, &member_state.survivors)
    });
    let survivors = fenced_peer.map_or_else(
        || list_survivors(view),
        |member_state| member_state.survivors.clone(),
    );
    let agrees = |&other: &u64| {
        other == id
            || get_state(other).is_some_and(|member_state| member_state.survivors == survivors)
    };
    let is_log_persisted = consensus.raft().raft_log.unstable_entries().is_empty();
    let is_agreed =
        fenced_peer.is_some() || (!survivors.is_empty() && survivors.iter().all(agrees));
    (is_log_persisted && is_agreed).then_some(ShrinkAction::Fence(survivors))
}
