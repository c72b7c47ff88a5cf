//! Decides when to campaign before the election timeout, and where to transfer leadership.

use raft::{INVALID_ID, StateRole};

use crate::replica::view::ClusterView;

/// When a majority report no leader, the voter with the most up-to-date log campaigns immediately.
pub fn should_campaign(view: &ClusterView) -> bool {
    let (id, now_ms) = (view.local.id(), view.now_ms);
    let Some(consensus) = view.raft.consensus().filter(|_| !view.is_fenced()) else {
        return false;
    };
    let raft = consensus.raft();
    if raft.leader_id != INVALID_ID
        || view.local.is_shutting_down()
        || !view.leadership.may_campaign(raft.term, now_ms)
    {
        return false;
    }
    let leaderless = |id| {
        let peer = view
            .peers
            .get_reachable(id, now_ms)
            .filter(|peer| !peer.report.shutting_down)?;
        peer.get_state_in(&consensus.header().epoch_history)
            .filter(|member_state| member_state.leader == INVALID_ID && !member_state.fenced)
    };
    let others = || {
        consensus
            .membership()
            .voters()
            .filter_map(|voter| Some((voter.id, leaderless(voter.id)?)))
    };
    // Two candidates in one term have split the vote, and can retry without waiting for the timeout.
    let is_candidate = raft.state == StateRole::Candidate;
    let is_split_vote = is_candidate
        && others()
            .any(|(_, member_state)| member_state.campaigning && member_state.term == raft.term);
    let outranked = others().any(|(other, member_state)| {
        let last = (member_state.last_term, member_state.last_index);
        (member_state.campaigning && !is_split_vote && last >= consensus.last_position())
            || (last, other) > (consensus.last_position(), id)
    });
    !outranked
        && is_candidate == is_split_vote
        && consensus
            .membership()
            .has_majority(|voter| voter.id == id || leaderless(voter.id).is_some())
}

/// The most up-to-date voter that is reachable and not shutting down.
fn select_successor(view: &ClusterView) -> Option<u64> {
    let consensus = view.raft.consensus()?;
    let is_available = |id| {
        view.peers
            .get_reachable(id, view.now_ms)
            .is_some_and(|peer| !peer.report.shutting_down)
    };
    let candidates = consensus
        .membership()
        .voters()
        .map(|voter| voter.id)
        .filter(|&id| is_available(id));
    candidates.max_by_key(|&id| {
        let progress = consensus
            .raft()
            .prs()
            .get(id)
            .map(|progress| progress.matched);
        (view.is_in_sync(id), progress)
    })
}

/// The voter to transfer leadership to, unless a transfer to an available one is in progress.
pub fn choose_transferee(view: &ClusterView) -> Option<u64> {
    let target = view
        .raft
        .consensus()
        .and_then(|consensus| consensus.raft().lead_transferee);
    let is_target_available = target
        .and_then(|id| view.peers.get_reachable(id, view.now_ms))
        .is_some_and(|p| !p.report.shutting_down);
    if is_target_available {
        None
    } else {
        select_successor(view)
    }
}

/// Whether another node leads, or none could.
pub fn may_stop(view: &ClusterView) -> bool {
    let has_other_leader = ![INVALID_ID, view.local.id()].contains(&view.leadership.leader_id());
    has_other_leader || select_successor(view).is_none()
}
