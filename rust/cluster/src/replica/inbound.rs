//! Dispatches link events and received frames to the replica's parts.

use raft::INVALID_ID;
use raft::eraftpb::{Message, MessageType};

use super::policy::{recovery, report};
use super::transfer::{ChunkOutcome, stage_download};
use super::{Effect, LinkId, Replica};
use crate::applier::Job;
use crate::error::ReplicaError;
use crate::store::SNAPSHOT_FILE;
use crate::wire::{Body, Chunk, ChunkRequest, Frame, MemberState, Published, Report};

impl Replica {
    pub fn handle_link_up(&mut self, link: LinkId) {
        self.peers.add_link(link);
        self.send_on_link(link, Body::Report(report::build_report(&self.view())));
    }

    pub fn handle_link_down(&mut self, link: LinkId) {
        if let Some(id) = self.peers.remove_link(link) {
            self.handle_link_change(id);
        }
    }

    /// Recovers from the possible loss of frames to and from the peer `id`.
    fn handle_link_change(&mut self, id: u64) {
        let Some(consensus) = self.active_consensus() else {
            return;
        };
        if consensus.is_leader() {
            consensus.probe_follower(id);
        } else if consensus.raft().leader_id == id {
            self.writes.resend_all();
            self.handle_leader_disconnect(id);
        } else {
            consensus.resend_vote_request(id);
        }
    }

    pub fn receive_frame(&mut self, link: LinkId, frame: Frame) -> Result<(), ReplicaError> {
        let is_same_epoch = frame.epoch != 0 && frame.epoch == self.raft.epoch();
        match (frame.body, self.peers.record_frame(link, self.now_ms)) {
            (Some(Body::Report(report)), _) => return self.handle_report(link, report),
            (Some(Body::ChunkRequest(request)), Some(from)) => {
                return self.handle_chunk_request(from, request);
            }
            (Some(Body::Chunk(chunk)), Some(from)) => self.handle_chunk(from, chunk),
            (Some(Body::Raft(message)), Some(_)) if is_same_epoch => {
                return self.handle_raft_message(message);
            }
            (Some(Body::Published(Published { index, awaited })), Some(from)) if is_same_epoch => {
                self.live
                    .iter_mut()
                    .for_each(|live| live.record_published(from, index, awaited));
            }
            (Some(Body::LiveIndex(index)), Some(_)) if is_same_epoch => {
                self.writes.complete_live_writes(index)
            }
            (Some(Body::LostEntries(lost)), Some(_)) => {
                self.raft.restore_lost_entries(lost.epoch, lost.entries)
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_report(&mut self, link: LinkId, report: Report) -> Result<(), ReplicaError> {
        let id = report.id;
        if id == self.local.id() || id == INVALID_ID {
            return Ok(());
        }
        if let Some(member_state) = report
            .member_state
            .as_ref()
            .filter(|member_state| Some(&member_state.epoch_history) == self.raft.epoch_history())
        {
            self.live
                .iter_mut()
                .for_each(|live| live.record_published(id, member_state.published_index, false));
            self.writes.complete_live_writes(member_state.live_index);
            self.detect_step_down(id, member_state);
            if let Some(consensus) = self
                .active_consensus()
                .filter(|c| c.membership().index < member_state.membership.index)
            {
                consensus.advance_commit_index(member_state.commit_index, member_state.commit_term);
            }
        }
        if let Some(entries) = recovery::find_lost_entries(&self.view(), &report) {
            self.send_on_link(link, Body::LostEntries(entries));
        }
        if self.peers.record_report(link, report, self.now_ms) {
            self.handle_link_change(id);
        }
        self.reconcile_state()
    }

    fn handle_raft_message(&mut self, message: Message) -> Result<(), ReplicaError> {
        let Some(consensus) = self
            .active_consensus()
            .filter(|c| message.to == c.raft().id)
        else {
            return Ok(());
        };
        match message.msg_type() {
            MessageType::MsgPropose if consensus.is_leader() => {
                self.proposals.push_entries(message.entries)
            }
            MessageType::MsgPropose => {}
            MessageType::MsgSnapshot => self.handle_snapshot_offer(message),
            // A heartbeat commits only entries that this node acknowledged, so the log has lost some.
            // raft-rs would panic.
            MessageType::MsgHeartbeat
                if message.term >= consensus.raft().term
                    && message.commit > consensus.last_position().1 =>
            {
                return self.quarantine_and_reset(
                    log::Level::Error,
                    "the log lacks entries that it acknowledged, as if restored from an old copy",
                );
            }
            _ => consensus.step(message),
        }
        Ok(())
    }

    /// A closed link suggests that the leader crashed. If it did not, the other voters still reject
    /// vote requests, and its next heartbeat restores `leader_id`.
    fn handle_leader_disconnect(&mut self, leader: u64) {
        if self.peers.get_link(leader).is_none()
            && let Some(consensus) = self.active_consensus()
        {
            consensus.clear_leader();
        }
    }

    /// Detects that the leader stepped down. It may restart under a new owner before its old links
    /// close, or be deposed by a candidate that its followers ignore.
    fn detect_step_down(&mut self, id: u64, member_state: &MemberState) {
        if let Some(consensus) = self.active_consensus()
            && consensus.raft().leader_id == id
            && consensus.raft().term <= member_state.term
            && member_state.leader == INVALID_ID
            && !member_state.campaigning
        {
            consensus.clear_leader();
        }
    }

    /// Passes `offer` to Raft only once the log covers it, so Raft just replies with its log
    /// position.
    fn handle_snapshot_offer(&mut self, offer: Message) {
        let Some(consensus) = self.active_consensus() else {
            return;
        };
        let offered = offer.get_snapshot().get_metadata();
        if consensus.covers_snapshot(offered.index, offered.term) {
            consensus.step(offer);
        } else {
            self.download_snapshot(offer.from);
            self.transfers.defer_offer(offer);
        }
    }

    /// Runs after a snapshot is installed. An offer from another epoch does not apply to the new log.
    pub(super) fn resume_snapshot_offer(&mut self, same_epoch: bool) {
        if let Some(offer) = self.transfers.take_offer().filter(|_| same_epoch) {
            self.handle_snapshot_offer(offer);
        }
    }

    pub(super) fn download_snapshot(&mut self, from: u64) {
        if self.transfers.may_download(self.now_ms) {
            self.transfers
                .start_download(from, self.rng.u64(..), self.now_ms);
            self.request_chunk();
        }
    }

    pub(super) fn request_chunk(&mut self) {
        if let Some((from, request)) = self.transfers.build_request(self.now_ms) {
            self.send_to_peer(from, Body::ChunkRequest(request));
        }
    }

    fn handle_chunk_request(&mut self, to: u64, request: ChunkRequest) -> Result<(), ReplicaError> {
        if self.transfers.is_new_upload(to, &request)
            && let Some(consensus) = self.raft.consensus_mut()
            && consensus.header().membership.get(to).is_some()
        {
            if request.previous_unusable {
                consensus.force_checkpoint();
            }
            let file = self.disk.open(SNAPSHOT_FILE)?;
            self.transfers.start_upload(to, request.transfer_id, file);
        }
        if let Some(chunk) = self.transfers.read_chunk(to, request, self.now_ms)? {
            self.send_to_peer(to, Body::Chunk(chunk));
        }
        Ok(())
    }

    fn handle_chunk(&mut self, from: u64, chunk: Chunk) {
        match self.transfers.append_chunk(chunk, self.now_ms) {
            ChunkOutcome::Ignored => {}
            ChunkOutcome::Incomplete => self.request_chunk(),
            ChunkOutcome::Complete(bytes) => {
                let (disk, member_id, log_id) =
                    (self.disk.clone(), self.local.id(), self.rng.u64(1..));
                self.outbox.push(Effect::Job(Job::new(move || {
                    stage_download(&*disk, bytes, from, member_id, log_id)
                })));
            }
        }
    }
}
