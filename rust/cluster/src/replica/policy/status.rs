//! Builds the status that a replica shows to operators.

use raft::{INVALID_ID, StateRole};
use waypost_model::feature::FeatureLevel;

use super::features::describe_outdated_nodes;
use super::import::{find_awaited_node, find_pending_import};
use super::join::{can_join, find_join_source};
use super::report::build_report;
use super::shrink::{list_survivors, will_shrink};
use crate::members::Member;
use crate::replica::consensus::Consensus;
use crate::replica::view::ClusterView;
use crate::wire::Report;

const RECOVERY_HINT: &str = "run `waypost cluster recover`";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    Leader,
    Follower,
    Candidate,
    /// Also a node that is in no cluster yet.
    #[default]
    Learner,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub role: Role,
    pub leader: Option<String>,
    pub term: u64,
    pub members: Vec<MemberStatus>,
    /// This node is a voter, has a leader and is in sync.
    pub ready: bool,
    /// This node serves imported routes and waits for its peers to bootstrap a cluster.
    pub imported: bool,
    /// The highest feature level that the cluster has used.
    pub used_feature_level: FeatureLevel,
    /// Why this node is not ready, or what needs an operator's attention.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    pub node_id: String,
    pub address: String,
    pub is_voter: bool,
    pub is_reachable: bool,
    /// As last reported.
    pub generation: Option<u64>,
    /// The highest level that it applies, as last reported.
    pub feature_level: Option<FeatureLevel>,
}

pub fn get_status(view: &ClusterView) -> Status {
    let Some(consensus) = view.raft.consensus() else {
        let imported = view.may_bootstrap() && view.raft.detached_snapshot().is_some();
        return Status {
            imported,
            used_feature_level: view.progress.used_feature_level(),
            problem: (describe_outdated_nodes(view)).or_else(|| Some(explain_not_joined(view))),
            ..Status::default()
        };
    };
    let (raft, membership) = (consensus.raft(), consensus.membership());
    let role = match raft.state {
        _ if !raft.promotable() => Role::Learner,
        StateRole::Leader => Role::Leader,
        StateRole::Follower => Role::Follower,
        StateRole::Candidate | StateRole::PreCandidate => Role::Candidate,
    };
    let not_ready_reason = explain_not_ready(view, consensus);
    let conflict = view.list_foreign_peers().find(|(_, member_state)| {
        !member_state.is_empty && !view.progress.applied().is_empty && !can_join(view, member_state)
    });
    let is_staying = view.leadership.has_leader() || view.find_successor_cluster().is_none();
    let conflict = conflict.filter(|_| is_staying).map(|(peer, _)| {
        let name = &peer.report.node_id;
        format!(
            "{name} is in another cluster that also holds data, and the two never merge: \
             wipe the state directory of the one to discard"
        )
    });
    Status {
        role,
        leader: membership
            .get(view.leadership.leader_id())
            .map(|leader| leader.node_id.clone()),
        term: raft.term,
        members: membership
            .members
            .iter()
            .map(|member| build_member_status(view, member))
            .collect(),
        ready: not_ready_reason.is_none(),
        imported: false,
        used_feature_level: view.progress.used_feature_level(),
        problem: conflict
            .or(not_ready_reason)
            .or_else(|| describe_outdated_nodes(view))
            .or_else(|| {
                let node_id = find_pending_import(view)?;
                Some(format!(
                    "writes wait for the import or backup of {node_id}: see its status"
                ))
            }),
    }
}

fn is_reachable(view: &ClusterView, member: &Member) -> bool {
    member.id == view.local.id() || view.peers.get_reachable(member.id, view.now_ms).is_some()
}

fn build_member_status(view: &ClusterView, member: &Member) -> MemberStatus {
    let (generation, feature_level) = if member.id == view.local.id() {
        Some((
            view.progress.generation(),
            view.local.settings().feature_level,
        ))
    } else {
        let report = view.peers.get(member.id).map(|peer| &peer.report);
        report.map(|report| (report.generation, report.feature_level))
    }
    .unzip();
    MemberStatus {
        node_id: member.node_id.clone(),
        address: member.address.clone(),
        is_voter: member.is_voter,
        is_reachable: is_reachable(view, member),
        generation,
        feature_level,
    }
}

fn explain_no_leader(view: &ClusterView, consensus: &Consensus) -> String {
    if let Some((successor, _)) = view.find_successor_cluster() {
        return format!(
            "the cluster of {} continued without this node, which is about to rejoin it",
            successor.report.node_id
        );
    }
    if view.raft.is_bootstrapping() || find_join_source(view).is_some() {
        return "continuing without the lost voters".to_owned();
    }
    let (membership, survivors) = (consensus.membership(), list_survivors(view));
    let is_present = |voter: &Member| {
        voter.id == view.local.id()
            || view
                .list_cluster_peers()
                .any(|(peer, _)| peer.report.id == voter.id)
    };
    let is_unfenced = |voter: &Member| {
        view.list_cluster_peers()
            .all(|(peer, member_state)| peer.report.id != voter.id || !member_state.fenced)
    };
    if !view.is_fenced() && membership.has_majority(|voter| is_present(voter) && is_unfenced(voter))
    {
        return "no leader is elected yet".to_owned();
    }
    let lost = membership
        .voters()
        .filter(|voter| !is_present(voter) && (!view.is_fenced() || survivors.contains(&voter.id)));
    let lost = lost
        .map(|voter| voter.node_id.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    if lost.is_empty() {
        format!(
            "no quorum: the voters have not agreed which of them continue; if this persists, {RECOVERY_HINT}"
        )
    } else if !view.is_fenced() && will_shrink(view, consensus) {
        format!(
            "no quorum: cannot reach {lost}; the cluster continues by itself once they have been unreachable for 10 s and no survivor lists them; failing that, {RECOVERY_HINT}"
        )
    } else {
        format!("no quorum: cannot reach {lost}; if they are permanently lost, {RECOVERY_HINT}")
    }
}

fn explain_not_ready(view: &ClusterView, consensus: &Consensus) -> Option<String> {
    let (raft, id) = (consensus.raft(), view.local.id());
    if !view.leadership.has_leader() {
        return Some(explain_no_leader(view, consensus));
    }
    if let Some(reason) = &view.progress.applied().publish_error {
        return Some(reason.clone());
    }
    let caught_up = if consensus.is_leader() {
        let term = raft.raft_log.term(view.progress.published_index());
        term.is_ok_and(|term| term == raft.term) || consensus.header().term == raft.term
    } else {
        let leader = view
            .peers
            .get_reachable(view.leadership.leader_id(), view.now_ms);
        let member_state =
            leader.and_then(|peer| peer.get_state_in(&consensus.header().epoch_history));
        view.progress.published_index() != 0
            && member_state.is_some_and(|member_state| member_state.in_sync.contains(&id))
    };
    (!caught_up || !raft.promotable()).then(|| "catching up with the cluster".to_owned())
}

fn explain_not_joined(view: &ClusterView) -> String {
    let local_report = build_report(view);
    let others = local_report
        .listed
        .iter()
        .filter(|&node_id| *node_id != local_report.node_id);
    let peers: Vec<_> = others
        .map(|node_id| (node_id, view.peers.find_by_node_id(node_id, view.now_ms)))
        .collect();
    let join_matching_names = |predicate: &dyn Fn(Option<&Report>) -> bool| {
        let matching = peers
            .iter()
            .filter(|(_, peer)| predicate(peer.map(|peer| &peer.report)));
        Some(
            matching
                .map(|(name, _)| name.as_str())
                .collect::<Vec<_>>()
                .join(", "),
        )
        .filter(|s| !s.is_empty())
    };
    let reset_reason = view
        .local
        .identity()
        .reset_reason
        .as_ref()
        .map_or(String::new(), |reset_reason| {
            format!(" (this node reset its identity: {reset_reason})")
        });
    let has_leader = |report: &Report| {
        report
            .member_state
            .as_ref()
            .map(|member_state| member_state.leader != INVALID_ID)
    };
    let hint = if local_report.may_bootstrap {
        String::new()
    } else {
        format!("; if they are permanently lost, {RECOVERY_HINT}")
    };
    if view.raft.is_bootstrapping() || find_join_source(view).is_some() {
        "downloading or writing its first snapshot".to_owned()
    } else if let Some(node_id) = (view.list_peer_states())
        .find_map(|(_, member_state)| find_awaited_node(view, member_state))
    {
        format!(
            "waiting for {node_id}, which may have a newer import: start Waypost there, or remove it from cluster.peers"
        )
    } else if let Some(joined_nodes) =
        join_matching_names(&|report| report.and_then(has_leader) == Some(true))
    {
        format!(
            "waiting for the cluster of {joined_nodes} to list this node and add it{reset_reason}"
        )
    } else if let Some(joined_nodes) =
        join_matching_names(&|report| report.and_then(has_leader) == Some(false))
    {
        format!(
            "the cluster has no leader to add this node; if this persists, {RECOVERY_HINT} on {joined_nodes}{reset_reason}"
        )
    } else if let Some(unreachable) = join_matching_names(&|report| report.is_none()) {
        format!("waiting to hear from {unreachable}{hint}{reset_reason}")
    } else if !local_report.may_bootstrap {
        format!("no listed node is still in the cluster: {RECOVERY_HINT}{reset_reason}")
    } else if let Some(former_members) =
        join_matching_names(&|report| report.is_some_and(|report| !report.may_bootstrap))
    {
        format!("no listed node is still in the cluster: {RECOVERY_HINT} on {former_members}")
    } else if let Some(differing) = join_matching_names(&|report| {
        report.is_some_and(|report| report.listed != local_report.listed)
    }) {
        format!("waiting for {differing} to hold the same list of peers")
    } else {
        "bootstrapping the cluster".to_owned()
    }
}
