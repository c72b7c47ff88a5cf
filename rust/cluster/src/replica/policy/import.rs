//! Makes an existing empty cluster take the highest-ranked import, as a bootstrap does. The host
//! proposes a node's import once the node has joined, so only the node with that import joins, and
//! other writes wait for it.

use std::cmp::Reverse;

use crate::replica::view::ClusterView;
use crate::store::ImportRank;
use crate::wire::{MemberState, Report};

/// How long writes wait for an unreachable node's import, so that its restart lets none through.
const REPORT_TIMEOUT_MS: u64 = 10_000;

/// The rank of the state that this node would give to a new or empty cluster.
pub fn get_local_rank(view: &ClusterView) -> Option<ImportRank> {
    if view.may_bootstrap() {
        view.raft.detached_snapshot()?.import
    } else {
        view.local.staged_rank()
    }
}

/// Whether `report`'s sender precedes this node, by import rank and then by name.
pub fn is_outranked_by(view: &ClusterView, report: &Report) -> bool {
    (report.import, Reverse(&report.node_id))
        > (
            get_local_rank(view),
            Reverse(&view.local.settings().node_id),
        )
}

/// A listed node that has or may have a better import, for which this node waits before it joins
/// the cluster of `member_state`. An initial voter does not wait, since the bootstrap chose already.
pub fn find_awaited_node<'a>(view: &'a ClusterView, member_state: &MemberState) -> Option<&'a str> {
    let is_learner = !member_state.membership.get(view.local.id())?.is_voter;
    let has_import = get_local_rank(view).is_some_and(|rank| !rank.is_backup());
    if !(has_import && is_learner && member_state.is_empty) {
        return None;
    }
    let settings = view.local.settings();
    let mut node_ids = settings.peers.iter().map(|peer| peer.node_id.as_str());
    node_ids.find(|&node_id| {
        node_id != settings.node_id
            && (view.peers.find_by_node_id(node_id, view.now_ms))
                .is_none_or(|peer| is_outranked_by(view, &peer.report))
    })
}

/// A node whose import or backup the cluster has yet to take. Any other write would discard it.
pub fn find_pending_import<'a>(view: &'a ClusterView) -> Option<&'a str> {
    if view.progress.has_data() {
        return None;
    }
    let local = get_local_rank(view).map(|_| view.local.settings().node_id.as_str());
    local.or_else(|| {
        (view
            .peers
            .list_seen_since(view.now_ms.saturating_sub(REPORT_TIMEOUT_MS)))
        .map(|peer| &peer.report)
        .find(|report| report.import.is_some() && view.local.is_listed(&report.node_id))
        .map(|report| report.node_id.as_str())
    })
}
