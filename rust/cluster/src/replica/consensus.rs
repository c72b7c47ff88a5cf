//! A raft-rs node and its log. Installing a snapshot replaces both.

use prost::Message as _;
use raft::eraftpb::{Entry, Message, MessageType};
use raft::{RaftState, RawNode, Ready, SnapshotStatus, StateRole};

use super::TICK_MS;
use crate::error::ReplicaError;
use crate::members::{Membership, MembershipChange};
use crate::store::{Log, MemoryStorage, Replay, SnapshotHeader, StagedSnapshot};

const HEARTBEAT_TICKS: usize = (50 / TICK_MS) as usize;
const ELECTION_TICKS: usize = (300 / TICK_MS) as usize;
const MESSAGE_BYTES_TARGET: usize = 512 << 10;
const CHECKPOINT_BYTES_MIN: usize = 512 << 10;
const CHECKPOINT_FRESH_TICKS: usize = (60_000 / TICK_MS) as usize;

pub struct Consensus {
    node: RawNode<MemoryStorage>,
    log: Log,
    /// As of the last entry passed to the applier.
    membership: Membership,
    /// Between `prepare` and `persist`.
    ready: Option<Ready>,
    election_ticks: usize,
    snapshot_bytes: usize,
    bytes_since_checkpoint: usize,
    ticks_since_checkpoint: usize,
    checkpointing: bool,
}

impl Consensus {
    /// The applier must already have the committed part of `replay`.
    pub fn start(
        header: SnapshotHeader,
        snapshot_bytes: usize,
        log: Log,
        replay: Replay,
    ) -> Result<Self, ReplicaError> {
        let Replay {
            entries,
            hard_state,
            ..
        } = replay;
        let (mut membership, mut bytes_since_checkpoint) = (header.membership.clone(), 0);
        for entry in entries
            .iter()
            .take_while(|entry| entry.index <= hard_state.commit)
        {
            bytes_since_checkpoint += entry.encoded_len();
            if let Some(change) = MembershipChange::from_entry(entry)? {
                membership.apply_change(change, entry.index);
            }
        }
        let config = raft::Config {
            id: header.member_id,
            applied: hard_state.commit,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: MESSAGE_BYTES_TARGET as u64,
            max_inflight_msgs: 32,
            check_quorum: true,
            pre_vote: true,
            ..raft::Config::default()
        };
        let storage = MemoryStorage::new(
            header,
            RaftState::new(hard_state, membership.to_conf_state()),
            entries,
        );
        let node = RawNode::new(
            &config,
            storage,
            &slog::Logger::root(slog::Discard, slog::o!()),
        )?;
        Ok(Self {
            node,
            log,
            membership,
            ready: None,
            election_ticks: ELECTION_TICKS,
            snapshot_bytes,
            bytes_since_checkpoint,
            ticks_since_checkpoint: 0,
            checkpointing: false,
        })
    }

    pub fn raft(&self) -> &raft::Raft<MemoryStorage> {
        &self.node.raft
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn header(&self) -> &SnapshotHeader {
        &self.node.store().header
    }

    pub fn log_mut(&mut self) -> &mut Log {
        &mut self.log
    }

    pub fn is_leader(&self) -> bool {
        self.raft().state == StateRole::Leader
    }

    /// The term and index of the last entry.
    pub fn last_position(&self) -> (u64, u64) {
        (
            self.raft().raft_log.last_term(),
            self.raft().raft_log.last_index(),
        )
    }

    /// The stored entries not yet passed to the applier.
    pub fn unapplied_entries(&self) -> impl Iterator<Item = &Entry> {
        self.node
            .store()
            .entries_after(self.raft().raft_log.applied)
    }

    /// Whether a leader must delay writes. raft-rs would commit entries that follow a membership
    /// change with a majority of the old voters, which need not intersect half of the new voters.
    pub fn is_changing_members(&self) -> bool {
        let mut entries = self
            .unapplied_entries()
            .chain(self.raft().raft_log.unstable_entries());
        self.is_leader()
            && self.raft().has_pending_conf()
            && entries.any(MembershipChange::is_change_entry)
    }

    /// Whether the log makes a snapshot at `index` and `term` redundant.
    pub fn covers_snapshot(&self, index: u64, term: u64) -> bool {
        let log = &self.raft().raft_log;
        index <= log.committed || log.match_term(index, term)
    }

    pub fn tick(&mut self, rng: &mut fastrand::Rng) {
        // raft-rs draws its own timeout from an unseeded source, which no simulation could replay.
        if self.raft().election_elapsed == 0 {
            self.election_ticks = rng.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.node
            .raft
            .set_randomized_election_timeout(self.election_ticks);
        self.node.tick();
        self.ticks_since_checkpoint += 1;
    }

    /// Ignores Raft's errors, which indicate stale or misdirected messages.
    pub fn step(&mut self, message: Message) {
        self.node.step(message).ok();
    }

    /// Appends as a leader, and forwards as a follower.
    pub fn propose(&mut self, entries: Vec<Entry>) {
        let mut entries = entries.into_iter().peekable();
        while entries.peek().is_some() {
            let (mut message, mut bytes) = (
                Message {
                    from: self.raft().id,
                    ..Message::default()
                },
                0,
            );
            message.set_msg_type(MessageType::MsgPropose);
            while let Some(entry) = entries.next_if(|_| bytes < MESSAGE_BYTES_TARGET) {
                bytes += entry.encoded_len();
                message.entries.push(entry);
            }
            self.step(message);
        }
    }

    pub fn propose_change(&mut self, change: &MembershipChange) {
        self.node
            .propose_conf_change(Vec::new(), change.to_conf_change())
            .ok();
    }

    pub fn campaign(&mut self) {
        if self.raft().promotable() {
            self.node.campaign().ok();
        }
    }

    /// Repeats a candidate's vote request to `id`. raft-rs sends it once, and it may have been lost
    /// while `id` was changing owner.
    pub fn resend_vote_request(&mut self, id: u64) {
        let is_voter = self
            .membership
            .get(id)
            .is_some_and(|member| member.is_voter);
        if is_voter && self.raft().state == StateRole::Candidate {
            let ((log_term, index), raft) = (self.last_position(), &mut self.node.raft);
            let msg_type = MessageType::MsgRequestVote.into();
            let (from, term) = (raft.id, raft.term);
            raft.msgs.push(Message {
                msg_type,
                to: id,
                from,
                term,
                log_term,
                index,
                ..Message::default()
            });
        }
    }

    /// Without a leader, accepts a peer's report that a membership change is committed.
    pub fn advance_commit_index(&mut self, index: u64, term: u64) {
        let raft = &mut self.node.raft;
        if raft.leader_id == raft::INVALID_ID && raft.raft_log.maybe_commit(index, term) {
            // The votes so far were counted against the previous set of voters.
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    /// Ends the leader lease, during which this node rejects vote requests.
    pub fn clear_leader(&mut self) {
        self.node.raft.leader_id = raft::INVALID_ID;
    }

    pub fn transfer_leadership(&mut self, to: u64) {
        self.node.transfer_leader(to);
    }

    /// Makes a leader probe the log of follower `id`, because frames to it may have been lost.
    pub fn probe_follower(&mut self, id: u64) {
        self.node.report_unreachable(id);
        self.node.report_snapshot(id, SnapshotStatus::Failure);
        self.node.ping();
    }

    /// Makes a leader repeat its snapshot offers, which may be lost or obsolete.
    pub fn resend_snapshot_offers(&mut self) {
        for id in self.membership.members.iter().map(|member| member.id) {
            self.node.report_snapshot(id, SnapshotStatus::Failure);
        }
    }

    /// Returns the messages that may be sent before the log is synced, or `None` if there is no work.
    pub fn prepare(&mut self) -> Option<Vec<Message>> {
        let ready = self.node.has_ready().then(|| self.node.ready())?;
        Some(self.ready.insert(ready).take_messages())
    }

    pub fn must_sync(&self) -> bool {
        self.ready.as_ref().is_some_and(Ready::must_sync)
    }

    /// Syncs the `Ready` from `prepare`. Returns the messages that depend on the sync, and the
    /// entries to apply.
    pub fn persist(&mut self) -> Result<(Vec<Message>, Vec<Entry>), ReplicaError> {
        let Some(mut ready) = self.ready.take() else {
            return Ok(Default::default());
        };
        assert!(
            ready.snapshot().is_empty(),
            "snapshots are installed outside Raft"
        );
        let entries = ready.take_entries();
        self.log.append(&entries, ready.hs().cloned())?;
        let synced = ready.must_sync();
        if synced {
            self.log.sync()?;
        }
        self.node.mut_store().append(entries);
        let (mut messages, mut committed) = (
            ready.take_persisted_messages(),
            ready.take_committed_entries(),
        );
        let mut light_ready = self.node.advance_append(ready);
        messages.append(&mut light_ready.take_messages());
        committed.append(&mut light_ready.take_committed_entries());
        // The commit index is written before it is published, so that a restart never reverts it. A
        // record that follows a sync also proves that the earlier entries were durable.
        if synced || light_ready.commit_index().is_some() {
            self.log.append(&[], Some(self.raft().hard_state()))?;
        }
        for entry in &committed {
            self.bytes_since_checkpoint += entry.encoded_len();
            if let Some(change) = MembershipChange::from_entry(entry)? {
                // Losing this commit in a power failure could leave the node two changes behind.
                self.log.sync()?;
                self.node.apply_conf_change(&change.to_conf_change())?;
                self.membership.apply_change(change, entry.index);
            }
        }
        if let Some(last) = committed.last() {
            self.node.advance_apply_to(last.index);
        }
        if self.is_leader() && !self.raft().promotable() {
            let term = self.raft().term;
            self.node.raft.become_follower(term, raft::INVALID_ID);
        }
        Ok((messages, committed))
    }

    /// Makes a checkpoint due, for a snapshot file that is corrupt or understates its feature level.
    pub fn force_checkpoint(&mut self) {
        self.bytes_since_checkpoint += CHECKPOINT_BYTES_MIN + self.snapshot_bytes;
    }

    /// Returns the header for a checkpoint if one is due. The threshold grows with the snapshot,
    /// which keeps the amortized cost of a write constant. A membership change also makes one due,
    /// because a new member needs a snapshot that includes it.
    pub fn begin_checkpoint(&mut self) -> Result<Option<SnapshotHeader>, ReplicaError> {
        // Each reload replays the log, which is much slower per byte than reading a snapshot. The
        // higher threshold therefore applies only during a burst of writes.
        let is_fresh = self.ticks_since_checkpoint < CHECKPOINT_FRESH_TICKS;
        let allowed_bytes = self.snapshot_bytes / if is_fresh { 4 } else { 64 };
        let due = self.bytes_since_checkpoint >= CHECKPOINT_BYTES_MIN.max(allowed_bytes)
            || self.membership.index > self.header().index;
        if self.checkpointing || !due {
            return Ok(None);
        }
        self.checkpointing = true;
        (self.bytes_since_checkpoint, self.ticks_since_checkpoint) = (0, 0);
        let index = self.raft().raft_log.applied;
        Ok(Some(SnapshotHeader {
            index,
            term: self.raft().raft_log.term(index)?,
            membership: self.membership.clone(),
            first_segment: self.log.find_first_segment_after(index),
            ..self.header().clone()
        }))
    }

    /// Records an installed checkpoint, and returns the names of the obsolete files.
    pub fn end_checkpoint(&mut self, staged: StagedSnapshot) -> Result<Vec<String>, ReplicaError> {
        (self.checkpointing, self.snapshot_bytes) = (false, staged.bytes);
        let obsolete = self
            .log
            .release_segments_before(staged.header.first_segment);
        self.log.set_mirrored(staged.header.is_log_mirrored())?;
        self.node.mut_store().compact(staged.header);
        Ok(obsolete)
    }
}
