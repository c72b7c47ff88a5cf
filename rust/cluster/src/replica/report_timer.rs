//! Decides when to send peers a report: periodically, and at once after a significant change.

use super::leadership::LeaderTerm;

const REPORT_INTERVAL_MS: u64 = 100;

/// Changes whenever a node's identity, epoch or membership does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MembershipVersion {
    pub id: u64,
    /// 0 outside a cluster.
    pub epoch: u64,
    pub membership_index: u64,
}

/// The parts of a report whose change is sent immediately.
#[derive(Default, PartialEq)]
pub struct StatusSummary {
    pub membership_version: MembershipVersion,
    pub leader_term: LeaderTerm,
    pub in_sync: Vec<u64>,
    pub shutting_down: bool,
    pub fenced: bool,
}

#[derive(Default)]
pub struct ReportTimer {
    last_sent: StatusSummary,
    next_report_ms: u64,
}

impl ReportTimer {
    /// Returns whether a report is due, and if so schedules the next one.
    pub fn poll_report(&mut self, summary: StatusSummary, now_ms: u64) -> bool {
        let is_due = summary != self.last_sent || now_ms >= self.next_report_ms;
        if is_due {
            (self.last_sent, self.next_report_ms) = (summary, now_ms + REPORT_INTERVAL_MS);
        }
        is_due
    }
}
