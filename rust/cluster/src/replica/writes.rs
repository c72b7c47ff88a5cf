//! The pending writes of this node's clients. Raft may drop a proposal silently, so each is resent
//! until it is applied.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use raft::eraftpb::Entry;
use waypost_model::feature::FeatureLevel;

use crate::applier::ApplyResult;
use crate::machine::{
    EntryPayload, PART_BYTES, Part, WriteId, WriteKey, WriteOutcome, WriteProgress,
};

const RESEND_TIMEOUT_MS: u64 = 500;
const PARTS_IN_FLIGHT_MAX: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteResponse {
    /// Committed and, unless rejected, live.
    Completed(WriteOutcome),
    /// Committed, but not published on this node, for the given reason.
    Unpublished(String),
    /// Not proposed, because some node could not apply it. The message names those nodes.
    Unsupported(String),
    /// It may or may not be applied.
    TimedOut,
}

/// The extra time allowed for a write of `bytes`: 1 s for each MiB, which three nodes that
/// share two slow cores still achieve with a map of small entries.
pub fn compute_size_allowance_ms(bytes: usize) -> u64 {
    bytes as u64 * 1000 / (1 << 20)
}

#[derive(Default)]
pub struct Writes {
    pending: BTreeMap<WriteKey, PendingWrite>,
    /// Writes that are not sent until every member is known to support their feature level.
    gated: BTreeMap<WriteKey, FeatureLevel>,
    /// Writes with parts to send.
    due: BTreeSet<WriteKey>,
    /// Multi-part writes, which are sent one at a time in this order.
    large: VecDeque<WriteKey>,
    /// Writes applied on this node that are not yet live, in log order.
    applied: VecDeque<AppliedWrite>,
    responses: Vec<(WriteKey, WriteResponse)>,
}

struct PendingWrite {
    id: WriteId,
    command: Bytes,
    /// It gives an import or a backup to an empty cluster.
    is_bootstrap: bool,
    checksum: u32,
    parts_applied: u32,
    parts_sent: u32,
    resend_ms: u64,
    deadline_ms: u64,
}

struct AppliedWrite {
    key: WriteKey,
    index: u64,
    outcome: WriteOutcome,
    deadline_ms: u64,
}

impl PendingWrite {
    fn part_count(&self) -> u32 {
        self.command.len().div_ceil(PART_BYTES).max(1) as u32
    }

    fn build_entry(&self, number: u32) -> Entry {
        let start = number as usize * PART_BYTES;
        let bytes = self
            .command
            .slice(start..self.command.len().min(start + PART_BYTES));
        let more = number + 1 < self.part_count();
        EntryPayload::Write(Part {
            id: self.id,
            bytes,
            number,
            more,
            checksum: self.checksum,
        })
        .into_entry()
    }
}

impl Writes {
    pub fn add_write(
        &mut self,
        id: WriteId,
        command: Bytes,
        level: FeatureLevel,
        is_bootstrap: bool,
        deadline_ms: u64,
    ) {
        let key = id.key();
        self.remove(key);
        let large = command.len() > PART_BYTES;
        let checksum = if large { crc32fast::hash(&command) } else { 0 };
        let resend_ms = u64::MAX;
        let pending = PendingWrite {
            id,
            command,
            is_bootstrap,
            checksum,
            parts_applied: 0,
            parts_sent: 0,
            resend_ms,
            deadline_ms,
        };
        self.pending.insert(key, pending);
        if level == 0 {
            self.release_write(key);
        } else {
            self.gated.insert(key, level);
        }
    }

    pub fn drain_responses(&mut self) -> impl Iterator<Item = (WriteKey, WriteResponse)> {
        self.responses.drain(..)
    }

    pub fn list_gated(&self) -> Vec<(WriteKey, FeatureLevel)> {
        self.gated
            .iter()
            .map(|(&key, &level)| (key, level))
            .collect()
    }

    /// Queues a pending write to be proposed.
    pub fn release_write(&mut self, key: WriteKey) {
        self.gated.remove(&key);
        match &self.pending[&key] {
            write if write.part_count() == 1 => {}
            // The writes before it may be waiting for it.
            write if write.is_bootstrap => self.large.push_front(key),
            _ => self.large.push_back(key),
        }
        self.due.insert(key);
    }

    pub fn reject_write(&mut self, key: WriteKey, message: String) {
        self.remove(key);
        self.responses
            .push((key, WriteResponse::Unsupported(message)));
    }

    fn remove(&mut self, key: WriteKey) -> Option<PendingWrite> {
        let pending = self.pending.remove(&key)?;
        self.gated.remove(&key);
        self.large.retain(|&other| other != key);
        self.due.extend(self.large.front());
        Some(pending)
    }

    /// Resends every pending write, after a change of leader or of the link to it.
    pub fn resend_all(&mut self) {
        self.resend_due(u64::MAX);
    }

    fn resend_due(&mut self, now_ms: u64) {
        for (&key, write) in self
            .pending
            .iter_mut()
            .filter(|(_, write)| write.resend_ms <= now_ms)
        {
            write.parts_sent = write.parts_applied;
            self.due.insert(key);
        }
    }

    pub fn take_proposals(
        &mut self,
        now_ms: u64,
        is_import_pending: bool,
        entries: &mut Vec<Entry>,
    ) {
        for key in std::mem::take(&mut self.due) {
            let Some(write) = self.pending.get_mut(&key) else {
                continue;
            };
            if is_import_pending && !write.is_bootstrap {
                self.due.insert(key);
                continue;
            }
            if self.gated.contains_key(&key)
                || (write.part_count() > 1 && self.large.front() != Some(&key))
            {
                continue;
            }
            let end = write
                .part_count()
                .min(write.parts_applied + PARTS_IN_FLIGHT_MAX);
            entries.extend((write.parts_sent..end).map(|number| write.build_entry(number)));
            write.parts_sent = write.parts_sent.max(end);
            write.resend_ms =
                now_ms + RESEND_TIMEOUT_MS + compute_size_allowance_ms(write.command.len());
        }
    }

    pub fn handle_apply_result(&mut self, applied: &mut ApplyResult) {
        for (key, progress) in applied.writes.drain(..) {
            match progress {
                WriteProgress::ExpectsPart(number) => {
                    if let Some(write) = self
                        .pending
                        .get_mut(&key)
                        .filter(|w| w.parts_applied != number)
                    {
                        write.parts_applied = number;
                        write.parts_sent =
                            write.parts_sent.clamp(number, number + PARTS_IN_FLIGHT_MAX);
                        self.due.insert(key);
                    }
                }
                WriteProgress::Completed(outcome) => {
                    let Some(PendingWrite { deadline_ms, .. }) = self.remove(key) else {
                        continue;
                    };
                    match &applied.publish_error {
                        _ if outcome.error.is_some() => self
                            .responses
                            .push((key, WriteResponse::Completed(outcome))),
                        Some(reason) => self
                            .responses
                            .push((key, WriteResponse::Unpublished(reason.clone()))),
                        None => self.applied.push_back(AppliedWrite {
                            key,
                            index: applied.index,
                            outcome,
                            deadline_ms,
                        }),
                    }
                }
            }
        }
    }

    pub fn has_applied_writes(&self) -> bool {
        !self.applied.is_empty()
    }

    /// Completes the applied writes up to the live `index`.
    pub fn complete_live_writes(&mut self, index: u64) {
        while let Some(write) = self.applied.pop_front_if(|write| write.index <= index) {
            self.responses
                .push((write.key, WriteResponse::Completed(write.outcome)));
        }
    }

    pub fn tick(&mut self, now_ms: u64) {
        self.resend_due(now_ms);
        // A committed write succeeds at its deadline even if no leader has reported it live.
        if let Some(overdue) = self
            .applied
            .iter()
            .rfind(|write| write.deadline_ms <= now_ms)
        {
            self.complete_live_writes(overdue.index);
        }
        let overdue = self
            .pending
            .iter()
            .filter(|(_, write)| write.deadline_ms <= now_ms);
        for key in overdue.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.remove(key);
            self.responses.push((key, WriteResponse::TimedOut));
        }
    }
}
