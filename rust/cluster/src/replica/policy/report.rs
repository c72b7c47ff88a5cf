//! Builds the report that a replica sends to its peers.

use raft::StateRole;

use super::import::get_local_rank;
use super::recovery::summarize_detached_log;
use super::shrink::list_survivors;
use crate::members::Member;
use crate::replica::consensus::Consensus;
use crate::replica::report_timer::{MembershipVersion, StatusSummary};
use crate::replica::view::ClusterView;
use crate::wire::{MemberState, Report};

/// The address of each other node that is listed or is a member.
pub fn list_peer_addresses(view: &ClusterView) -> Vec<String> {
    let listed = view
        .local
        .settings()
        .peers
        .iter()
        .map(|peer| (&peer.node_id, &peer.address));
    let unlisted = view
        .raft
        .members()
        .iter()
        .filter(|member| !view.local.is_listed(&member.node_id));
    listed
        .chain(unlisted.map(|member| (&member.node_id, &member.address)))
        .filter(|(node_id, address)| {
            **node_id != view.local.settings().node_id && !address.is_empty()
        })
        .map(|(_, address)| address.clone())
        .collect()
}

fn list_in_sync(view: &ClusterView) -> Vec<u64> {
    view.live
        .iter()
        .flat_map(|live| live.list_in_sync())
        .collect()
}

pub fn get_membership_version(view: &ClusterView) -> MembershipVersion {
    MembershipVersion {
        id: view.local.id(),
        epoch: view.raft.epoch(),
        membership_index: view
            .raft
            .consensus()
            .map_or(0, |consensus| consensus.membership().index),
    }
}

pub fn build_status_summary(view: &ClusterView) -> StatusSummary {
    StatusSummary {
        membership_version: get_membership_version(view),
        leader_term: view.leadership.current(),
        in_sync: list_in_sync(view),
        shutting_down: view.local.is_shutting_down(),
        fenced: view.is_fenced(),
    }
}

pub fn build_report(view: &ClusterView) -> Report {
    let Member {
        id,
        node_id,
        address,
        ..
    } = view.local.to_voter();
    let mut listed: Vec<_> = view
        .local
        .settings()
        .peers
        .iter()
        .map(|peer| peer.node_id.clone())
        .collect();
    listed.sort();
    Report {
        id,
        node_id,
        address,
        listed,
        shutting_down: view.local.is_shutting_down(),
        member_state: view
            .raft
            .consensus()
            .map(|consensus| build_member_state(view, consensus)),
        may_bootstrap: view.may_bootstrap(),
        import: get_local_rank(view),
        yielded_epoch: view.local.identity().yielded_epoch,
        generation: view.progress.generation(),
        feature_level: view.local.settings().feature_level,
        detached_log: summarize_detached_log(view),
    }
}

fn build_member_state(view: &ClusterView, consensus: &Consensus) -> MemberState {
    let (last_term, last_index) = consensus.last_position();
    let (commit_index, commit_term) = consensus.raft().raft_log.commit_info();
    MemberState {
        epoch_history: consensus.header().epoch_history.clone(),
        membership: consensus.membership().clone(),
        term: consensus.raft().term,
        leader: view.leadership.leader_id(),
        campaigning: consensus.raft().state == StateRole::Candidate,
        last_term,
        last_index,
        commit_index,
        commit_term,
        published_index: view.progress.published_index(),
        // Until the applier's first result, reporting data could make both clusters yield.
        is_empty: !view.progress.has_data(),
        in_sync: list_in_sync(view),
        live_index: view.live.map_or(0, |live| live.index()),
        survivors: list_survivors(view),
        fenced: view.is_fenced(),
    }
}
