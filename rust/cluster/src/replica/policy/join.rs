//! Decides whether to join a peer's cluster or to bootstrap a new one.

use super::import::{find_awaited_node, is_outranked_by};
use super::report::build_report;
use crate::members::Member;
use crate::replica::view::ClusterView;
use crate::wire::MemberState;

pub fn can_join(view: &ClusterView, member_state: &MemberState) -> bool {
    member_state.membership.get(view.local.id()).is_some()
        && view
            .raft
            .epoch_history()
            .is_none_or(|local_history| member_state.epoch_history.descends_from(local_history))
}

/// The id of a peer, preferably the leader, whose membership includes this node before it has joined.
pub fn find_join_source(view: &ClusterView) -> Option<u64> {
    let sources = view.list_peer_states().filter(|(_, member_state)| {
        can_join(view, member_state) && find_awaited_node(view, member_state).is_none()
    });
    sources
        .max_by_key(|(peer, member_state)| member_state.leader == peer.report.id)
        .map(|(peer, _)| peer.report.id)
}

/// The initial members, if all listed nodes are new, list the same peers, and rank below this node.
pub fn select_bootstrap_members(view: &ClusterView) -> Option<Vec<Member>> {
    if !view.may_bootstrap() {
        return None;
    }
    let local_report = build_report(view);
    let mut members = vec![view.local.to_voter()];
    for node_id in local_report
        .listed
        .iter()
        .filter(|&node_id| *node_id != local_report.node_id)
    {
        let peer = view.peers.find_by_node_id(node_id, view.now_ms)?;
        let remote = &peer.report;
        let outranks = is_outranked_by(view, remote);
        let is_outdated = view.is_outdated(remote.id);
        if !remote.may_bootstrap || remote.listed != local_report.listed || outranks || is_outdated
        {
            return None;
        }
        members.push(peer.to_member(true));
    }
    Some(members)
}
