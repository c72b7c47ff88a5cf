//! Checks and describes a forced recovery, in which an operator restarts the cluster from one node
//! after a permanent loss of quorum.

use std::cmp::Reverse;

use raft::INVALID_ID;

use crate::members::EpochHistory;
use crate::replica::view::ClusterView;
use crate::store::RecoveredLog;
use crate::wire::{LogSummary, LostEntries, MemberState, Report};

const LOST_INDEXES_MAX: usize = 256;
const LOST_ENTRY_BYTES_MAX: usize = 1 << 20;

pub fn summarize_detached_log(view: &ClusterView) -> Option<LogSummary> {
    let log = view.raft.detached_log()?;
    Some(LogSummary {
        epoch: view.raft.stored_epoch()?,
        last_term: log.last_position.0,
        last_index: log.last_position.1,
        lost_count: log.lost_count,
        lost_indexes: log.list_lost_indexes().take(LOST_INDEXES_MAX).collect(),
    })
}

/// This node's copies of the entries that corruption has destroyed in the log of `report`'s sender.
/// A cluster that has a leader sends that node a snapshot instead.
pub fn find_lost_entries(view: &ClusterView, report: &Report) -> Option<LostEntries> {
    let log = report.detached_log.as_ref()?;
    if view.leadership.has_leader() || view.raft.stored_epoch() != Some(log.epoch) {
        return None;
    }
    let mut byte_count = 0;
    let entries: Vec<_> = (log.lost_indexes.iter())
        .filter_map(|&index| view.raft.get_committed_entry(index))
        .take_while(|entry| {
            byte_count += entry.data.len();
            byte_count <= LOST_ENTRY_BYTES_MAX
        })
        .cloned()
        .collect();
    (!entries.is_empty()).then_some(LostEntries {
        epoch: log.epoch,
        entries,
    })
}

/// Whether a recovery on `report`'s sender would keep more than one from `local_log`.
fn has_more_data(view: &ClusterView, report: &Report, local_log: &RecoveredLog) -> bool {
    let (last_position, lost_count) = match (&report.member_state, &report.detached_log) {
        (Some(state), _) => ((state.last_term, state.last_index), 0),
        (_, Some(log)) if view.raft.stored_epoch() == Some(log.epoch) => {
            ((log.last_term, log.last_index), log.lost_count)
        }
        _ => return report.generation > view.progress.generation(),
    };
    (last_position, Reverse(lost_count)) > (local_log.last_position, Reverse(local_log.lost_count))
}

/// Describes what a recovery from `recovered_log` keeps and what it may lose.
pub fn describe_risks(view: &ClusterView, recovered_log: &RecoveredLog) -> String {
    let mut lines = vec![match view.raft.stored_header() {
        Some(_) => format!(
            "{} will continue alone under a new cluster id, with generation {} and every later write that its log holds.",
            view.local.settings().node_id,
            view.progress.generation()
        ),
        None => {
            "This node's snapshot cannot be read, so it will continue alone with no routes at all."
                .to_owned()
        }
    }];
    if recovered_log.lost_count > 0 {
        let entries = if recovered_log.lost_count == 1 {
            "entry"
        } else {
            "entries"
        };
        lines.push(format!(
            "Corruption has destroyed {} log {entries}, each at most one write. Later writes are kept.",
            recovered_log.lost_count
        ));
    }
    for report in list_configured_reports(view) {
        if has_more_data(view, report, recovered_log) {
            lines.push(format!(
                "{} holds more (generation {}), which will be lost: recover there instead.",
                report.node_id, report.generation
            ));
        }
    }
    let listed = view.local.settings().peers.iter().map(|peer| &peer.node_id);
    let mut unreachable: Vec<_> = listed
        .chain(
            view.raft
                .stored_header()
                .iter()
                .flat_map(|header| &header.membership.members)
                .map(|member| &member.node_id),
        )
        .filter(|&name| {
            *name != view.local.settings().node_id
                && view.peers.find_by_node_id(name, view.now_ms).is_none()
        })
        .map(String::as_str)
        .collect();
    unreachable.sort_unstable();
    unreachable.dedup();
    if !unreachable.is_empty() {
        lines.push(format!(
            "Any write that reached only {} will be lost, even if it was acknowledged.",
            unreachable.join(", ")
        ));
    }
    lines.join("\n")
}

fn list_configured_reports<'a>(view: &'a ClusterView) -> impl Iterator<Item = &'a Report> {
    let reports = view
        .peers
        .list_reachable(view.now_ms)
        .map(|peer| &peer.report);
    reports.filter(|report| view.local.is_listed(&report.node_id))
}

fn has_quorum(view: &ClusterView, member_state: &MemberState) -> bool {
    member_state.membership.has_majority(|voter| {
        let peer = view.peers.get_reachable(voter.id, view.now_ms);
        peer.and_then(|peer| peer.get_state_in(&member_state.epoch_history))
            .is_some_and(|remote| !remote.fenced)
    })
}

/// Returns the epoch history to extend and the log to keep, or why recovery is not allowed.
pub fn plan_recovery(
    view: &ClusterView,
    is_staging: bool,
) -> Result<(EpochHistory, RecoveredLog), String> {
    if view.leadership.has_leader() {
        return Err("the cluster has a leader, so there is nothing to recover".to_owned());
    }
    if view.may_bootstrap() {
        return Err("this node has never been in a cluster: recover on one that has".to_owned());
    }
    if is_staging {
        return Err("this node is currently joining a cluster".to_owned());
    }
    let mut epoch_history = view
        .raft
        .stored_header()
        .map(|header| header.epoch_history.clone())
        .unwrap_or_default();
    for report in list_configured_reports(view) {
        let (Some(member_state), name) = (&report.member_state, &report.node_id) else {
            continue;
        };
        if member_state.leader != INVALID_ID {
            return Err(format!(
                "the cluster of {name} has a leader, so there is nothing to recover"
            ));
        }
        // Old nodes follow only a descendant of their own epoch.
        if !epoch_history.epochs.is_empty()
            && member_state.epoch_history.descends_from(&epoch_history)
        {
            // That cluster may elect a leader at any time, and the recovery would discard its new
            // writes.
            if has_quorum(view, member_state) {
                return Err(format!(
                    "the cluster has continued with {name} and has a quorum, so there is nothing to recover"
                ));
            }
            epoch_history = member_state.epoch_history.clone();
        } else if view.raft.consensus().is_none()
            && member_state.epoch_history != epoch_history
            && !epoch_history.descends_from(&member_state.epoch_history)
        {
            return Err(format!(
                "this node holds nothing of the cluster of {name}: recover there"
            ));
        }
    }
    Ok((epoch_history, view.raft.copy_remaining_log()))
}
