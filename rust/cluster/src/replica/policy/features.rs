//! Keeps a command out of the log until every member can apply it. The node that receives the write
//! checks this, because the leader may run a version without the check.

use waypost_model::feature::FeatureLevel;

use crate::members::MembershipChange;
use crate::replica::consensus::Consensus;
use crate::replica::peers::FRESH_MS;
use crate::replica::view::ClusterView;

/// How long a member may be unreachable, as during a restart, before a write that needs it is
/// rejected.
const REPORT_TIMEOUT_MS: u64 = 2000;

/// Whether the cluster can accept a command of a given feature level.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FeatureSupport {
    /// The cluster has used the level, so a member below it has stopped replicating already.
    InUse,
    /// Every member supports the level, and none can be downgraded below it after this command.
    Available,
    /// This node is catching up, or a member's report is due.
    Unknown,
    /// The message names the nodes to upgrade or to start.
    Unsupported(String),
}

fn join_names(mut names: Vec<&str>) -> Option<String> {
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| names.join(", "))
}

pub fn check_feature_level(view: &ClusterView, level: FeatureLevel) -> FeatureSupport {
    if level <= view.progress.used_feature_level()
        && (level == 0 || view.progress.applied().index != 0)
    {
        return FeatureSupport::InUse;
    }
    let Some(consensus) = view.raft.consensus().filter(|c| is_caught_up(view, c)) else {
        return FeatureSupport::Unknown;
    };
    let (mut outdated, mut unreachable, mut is_report_due) = (Vec::new(), Vec::new(), false);
    let nodes = list_affected_nodes(view, consensus);
    for (id, node_id) in &nodes {
        let peer = view.peers.get(*id);
        let last_seen_ms = view.peers.get_last_seen_ms(*id);
        // A node that is down or reloading may come back as an older version.
        let current = peer.filter(|peer| {
            peer.is_linked() && !peer.report.shutting_down && view.now_ms < last_seen_ms + FRESH_MS
        });
        match current {
            Some(peer) if peer.report.feature_level < level => outdated.push(&**node_id),
            Some(_) => {}
            None if view.now_ms < last_seen_ms + REPORT_TIMEOUT_MS => is_report_due = true,
            None => unreachable.push(&**node_id),
        }
    }
    let actions = [
        join_names(outdated).map(|names| format!("upgrade {names}")),
        join_names(unreachable)
            .map(|names| format!("start or remove {names} (unreachable, level unknown)")),
    ];
    let actions: Vec<_> = actions.into_iter().flatten().collect();
    if is_report_due {
        FeatureSupport::Unknown
    } else if actions.is_empty() {
        FeatureSupport::Available
    } else {
        FeatureSupport::Unsupported(format!(
            "this write needs feature level {level} on every node: {}",
            actions.join("; ")
        ))
    }
}

/// The id and name of each other node that is a member or may soon be one.
fn list_affected_nodes(view: &ClusterView, consensus: &Consensus) -> Vec<(u64, String)> {
    let added =
        consensus.unapplied_entries().filter_map(|entry| {
            match MembershipChange::from_entry(entry) {
                Ok(Some(MembershipChange::Set(member))) => Some(member),
                _ => None,
            }
        });
    let joining = (view.peers.list_reachable(view.now_ms))
        .filter(|peer| {
            peer.report.member_state.is_none() && view.local.is_listed(&peer.report.node_id)
        })
        .map(|peer| peer.to_member(false));
    let members = consensus.membership().members.iter().cloned();
    (members.chain(added).chain(joining))
        .filter(|member| member.id != view.local.id())
        .map(|member| (member.id, member.node_id))
        .collect()
}

/// Whether this node has applied all that the leader is known to have committed.
fn is_caught_up(view: &ClusterView, consensus: &Consensus) -> bool {
    let raft = consensus.raft();
    let commit_index = if consensus.is_leader() {
        (raft.commit_to_current_term()).then_some(raft.raft_log.committed)
    } else {
        (view.peers.get_reachable(raft.leader_id, view.now_ms))
            .and_then(|leader| leader.get_state_in(&consensus.header().epoch_history))
            .filter(|member_state| member_state.commit_term == raft.term)
            .map(|member_state| member_state.commit_index)
    };
    commit_index.is_some_and(|index| index <= view.progress.applied().index)
}

/// Names the members and listed nodes that cannot read this node's state.
pub fn describe_outdated_nodes(view: &ClusterView) -> Option<String> {
    let members = view
        .raft
        .members()
        .iter()
        .map(|member| (member.id, &member.node_id));
    let listed = (view.peers.list_reachable(view.now_ms))
        .map(|peer| (peer.report.id, &peer.report.node_id))
        .filter(|(_, node_id)| view.local.is_listed(node_id));
    let outdated = members
        .chain(listed)
        .filter(|&(id, _)| view.is_outdated(id));
    let names = join_names(outdated.map(|(_, node_id)| node_id.as_str()).collect())?;
    let level = view.progress.used_feature_level();
    Some(format!(
        "the data uses feature level {level}: upgrade {names}"
    ))
}
