//! One node's replication state.
//!
//! The host passes in link events, frames, writes, events and ticks. Then, while
//! [`Replica::prepare_round`] returns true, it executes the effects, calls [`Replica::persist_round`]
//! and executes the remaining effects.
//!
//! Each part owns its fields. `policy` computes decisions from a read-only `view` of the parts, and
//! [`Replica`] coordinates them: here for each round, in `inbound` for received frames, and in
//! `lifecycle` for joining and leaving a cluster.

mod consensus;
mod inbound;
mod leadership;
mod lifecycle;
mod live;
mod local_node;
mod outbox;
mod peers;
mod policy;
mod progress;
mod proposals;
mod raft_slot;
mod report_timer;
mod transfer;
mod view;
mod writes;

use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;
use raft::eraftpb::Message;
use waypost_model::command::Command;
use waypost_model::feature::FeatureLevel;

use self::consensus::Consensus;
use self::leadership::{LeaderTerm, Leadership};
use self::live::LiveIndexTracker;
use self::local_node::LocalNode;
pub use self::local_node::Settings;
pub use self::outbox::Effect;
use self::outbox::Outbox;
pub use self::peers::LinkId;
use self::peers::{FRESH_MS, Peers};
pub use self::policy::features::FeatureSupport;
pub use self::policy::status::{MemberStatus, Role, Status};
use self::policy::{election, features, import, report, status};
use self::progress::ApplyProgress;
use self::proposals::ProposalQueue;
use self::raft_slot::RaftSlot;
pub use self::report_timer::MembershipVersion;
use self::report_timer::ReportTimer;
use self::transfer::Transfers;
use self::view::ClusterView;
use self::writes::Writes;
pub use self::writes::{WriteResponse, compute_size_allowance_ms};
use crate::applier::{ApplyEvent, ApplyResult, ApplyTask, Event};
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::WriteId;
use crate::wire::{Body, Frame, Published};

/// How often the host calls [`Replica::tick`].
pub const TICK_MS: u64 = 10;

pub struct Replica {
    disk: Arc<dyn Disk>,
    rng: fastrand::Rng,
    now_ms: u64,
    local: LocalNode,
    raft: RaftSlot,
    progress: ApplyProgress,
    leadership: Leadership,
    /// `Some` on a leader.
    live: Option<LiveIndexTracker>,
    peers: Peers,
    writes: Writes,
    proposals: ProposalQueue,
    transfers: Transfers,
    report_timer: ReportTimer,
    outbox: Outbox,
}

impl Replica {
    fn view(&self) -> ClusterView<'_> {
        ClusterView {
            now_ms: self.now_ms,
            local: &self.local,
            raft: &self.raft,
            progress: &self.progress,
            leadership: &self.leadership,
            live: self.live.as_ref(),
            peers: &self.peers,
        }
    }

    /// The Raft instance, unless this node is outside a cluster, fenced, or starting a new epoch.
    fn active_consensus(&mut self) -> Option<&mut Consensus> {
        let is_stopped = self.view().is_fenced() || self.raft.is_bootstrapping();
        self.raft.consensus_mut().filter(|_| !is_stopped)
    }

    pub fn get_status(&self) -> Status {
        status::get_status(&self.view())
    }

    pub fn get_membership_version(&self) -> MembershipVersion {
        report::get_membership_version(&self.view())
    }

    /// The addresses to keep a link to: those of the listed nodes and of the members.
    pub fn list_peer_addresses(&self) -> Vec<String> {
        report::list_peer_addresses(&self.view())
    }

    pub fn check_feature_level(&self, level: FeatureLevel) -> FeatureSupport {
        features::check_feature_level(&self.view(), level)
    }

    /// The size of the log entries in memory.
    pub fn get_log_bytes(&self) -> usize {
        self.raft
            .consensus()
            .map_or(0, |consensus| consensus.raft().store().compute_size())
    }

    /// Tells peers that this replica is about to stop, and transfers leadership if it leads.
    pub fn begin_shutdown(&mut self) {
        self.local.begin_shutdown();
        self.transfer_leadership();
    }

    /// Whether stopping now avoids an election, or waiting could not avoid one.
    pub fn may_stop(&self) -> bool {
        election::may_stop(&self.view())
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        for (key, response) in self.writes.drain_responses() {
            self.outbox.push(Effect::Respond(key, response));
        }
        self.outbox.take_effects()
    }

    /// Sets the time for subsequent calls. `now_ms` must not decrease.
    pub fn set_time(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
    }

    /// Queues a write. An [`Effect::Respond`] follows within `timeout_ms`. `level` is the feature
    /// level that `command` requires.
    pub fn submit_write(
        &mut self,
        id: WriteId,
        command: Bytes,
        level: FeatureLevel,
        timeout_ms: u64,
    ) {
        let is_bootstrap = !self.progress.has_data()
            && Command::decode(command.clone()).is_ok_and(|command| command.is_bootstrap());
        self.writes
            .add_write(id, command, level, is_bootstrap, self.now_ms + timeout_ms);
    }

    pub fn handle_event(&mut self, event: Event) -> Result<(), ReplicaError> {
        match event.0? {
            ApplyEvent::Applied(applied) => self.handle_apply_result(applied),
            ApplyEvent::CheckpointStaged(staged) => self.finish_checkpoint(staged),
            ApplyEvent::SnapshotStaged(staged_snapshot) => self.install_snapshot(staged_snapshot),
            ApplyEvent::NoOp => Ok(()),
        }
    }

    pub fn tick(&mut self) -> Result<(), ReplicaError> {
        let now_ms = self.now_ms;
        let mut rng = self.rng.fork();
        if let Some(consensus) = self.active_consensus() {
            consensus.tick(&mut rng);
        }
        self.local.refresh_staged_rank(&*self.disk);
        self.leadership.tick(now_ms);
        self.proposals.tick();
        self.outbox.release_deferred();
        self.writes.tick(now_ms);
        self.transfers
            .expire_transfers(now_ms, |id| self.peers.get_link(id).is_some());
        if self.transfers.is_retry_due(now_ms) {
            self.request_chunk();
        }
        if let Some(consensus) = self.raft.poll_sync(now_ms) {
            consensus.log_mut().sync()?;
            consensus.resend_snapshot_offers();
            if self.progress.applied().publish_error.is_some() {
                self.outbox.push_task(ApplyTask::Apply(Vec::new()));
            }
            if self.active_consensus().is_some() {
                self.begin_checkpoint()?;
            }
        }
        self.reconcile_state()
    }

    /// Starts a round, and returns whether [`Replica::persist_round`] must finish it. The effects so
    /// far may be executed first, so that the followers and the leader sync in parallel.
    pub fn prepare_round(&mut self) -> bool {
        self.track_leader_change();
        self.advance_live_index();
        self.broadcast_report();
        self.resolve_gated_writes();
        let mut proposals = Vec::new();
        if !self.should_delay_proposals() {
            proposals = self.proposals.take_entries();
            if self.leadership.has_leader() {
                let is_import_pending = import::find_pending_import(&self.view()).is_some();
                self.writes
                    .take_proposals(self.now_ms, is_import_pending, &mut proposals);
            }
        }
        let Some(consensus) = self.active_consensus() else {
            return false;
        };
        let is_leader_round = consensus.is_leader() && !proposals.is_empty();
        consensus.propose(proposals);
        let (messages, last_index) = (consensus.prepare(), consensus.last_position().1);
        if is_leader_round {
            self.proposals.start_round(last_index);
        }
        messages
            .map(|messages| self.send_raft_messages(messages))
            .is_some()
    }

    fn should_delay_proposals(&self) -> bool {
        (self.live.as_ref()).is_some_and(|live| self.proposals.is_round_in_flight(live.index()))
            || self
                .raft
                .consensus()
                .is_some_and(Consensus::is_changing_members)
    }

    /// Whether the next [`Replica::persist_round`] will block on a disk sync.
    pub fn must_sync(&self) -> bool {
        self.raft.consensus().is_some_and(Consensus::must_sync)
    }

    pub fn persist_round(&mut self) -> Result<(), ReplicaError> {
        let Some(consensus) = self.raft.consensus_mut() else {
            return Ok(());
        };
        let is_commit_only = !consensus.is_leader() && !consensus.must_sync();
        let (messages, committed) = consensus.persist()?;
        let start_index = self.outbox.effect_count();
        self.send_raft_messages(messages);
        if is_commit_only && !committed.is_empty() {
            self.outbox.defer_from(start_index);
        }
        if !committed.is_empty() {
            self.outbox.push_task(ApplyTask::Apply(committed));
        }
        self.begin_checkpoint()
    }

    fn handle_apply_result(&mut self, mut applied: ApplyResult) -> Result<(), ReplicaError> {
        let is_level_raised = self.progress.record_state(&applied);
        self.outbox.release_deferred();
        let Some(consensus) = self
            .raft
            .consensus_mut()
            .filter(|consensus| consensus.header().log_id == applied.log_id)
        else {
            return Ok(());
        };
        if is_level_raised {
            // The snapshot's format version is what makes an older version leave the files untouched.
            consensus.force_checkpoint();
        }
        self.writes.handle_apply_result(&mut applied);
        if let Some(live) = &mut self.live {
            live.record_applied(applied.index, applied.command_bytes, self.now_ms);
        }
        let (is_published, has_yielded) = (applied.publish_error.is_none(), applied.yielded);
        self.progress.record_log_position(applied);
        if is_published {
            self.send_published_index();
        }
        if has_yielded {
            self.reconcile_state()
        } else {
            Ok(())
        }
    }

    fn send_published_index(&mut self) {
        let published = Published {
            index: self.progress.published_index(),
            awaited: self.writes.has_applied_writes(),
        };
        self.send_to_peer(self.leadership.leader_id(), Body::Published(published));
    }

    fn track_leader_change(&mut self) {
        let now_ms = self.now_ms;
        let observed = self
            .active_consensus()
            .map_or_default(|consensus| LeaderTerm {
                term: consensus.raft().term,
                leader_id: consensus.raft().leader_id,
            });
        if !self.leadership.update_leader(observed, now_ms) {
            return;
        }
        let LeaderTerm { term, leader_id } = observed;
        if let Some(leader) = self
            .raft
            .members()
            .iter()
            .find(|member| member.id == leader_id)
        {
            log::info!("{} leads in term {term}", leader.node_id);
        }
        self.writes.resend_all();
        self.live = self
            .raft
            .epoch_history()
            .filter(|_| leader_id == self.local.id())
            .map(|epoch_history| {
                let members = self
                    .raft
                    .members()
                    .iter()
                    .filter_map(|member| self.peers.get(member.id));
                let fresh = members.filter(|peer| now_ms < peer.last_seen_ms + FRESH_MS);
                let progress = fresh.filter_map(|peer| {
                    Some((
                        peer.report.id,
                        peer.get_state_in(epoch_history)?.published_index,
                    ))
                });
                LiveIndexTracker::new(progress, self.progress.applied().index, now_ms)
            });
        self.send_published_index();
    }

    fn advance_live_index(&mut self) {
        let Some(live) = &mut self.live else {
            return;
        };
        let is_expected = |id| {
            self.raft.members().iter().any(|member| member.id == id)
                && self
                    .peers
                    .get(id)
                    .is_some_and(|peer| peer.is_expected(self.now_ms))
        };
        let mut notifications = Vec::new();
        live.advance_index(self.now_ms, is_expected, |id, index| {
            notifications.push((id, index))
        });
        self.writes.complete_live_writes(live.index());
        for (id, index) in notifications {
            self.send_to_peer(id, Body::LiveIndex(index));
        }
    }

    fn transfer_leadership(&mut self) {
        if let Some(transferee) = election::choose_transferee(&self.view())
            && let Some(consensus) = self
                .active_consensus()
                .filter(|consensus| consensus.is_leader())
        {
            consensus.transfer_leadership(transferee);
        }
    }

    /// Releases or rejects the writes that wait for a feature level.
    fn resolve_gated_writes(&mut self) {
        for (key, level) in self.writes.list_gated() {
            match self.check_feature_level(level) {
                FeatureSupport::InUse | FeatureSupport::Available => self.writes.release_write(key),
                FeatureSupport::Unsupported(message) => self.writes.reject_write(key, message),
                FeatureSupport::Unknown => {}
            }
        }
    }

    fn broadcast_report(&mut self) {
        let summary = report::build_status_summary(&self.view());
        if self.report_timer.poll_report(summary, self.now_ms) {
            let report = report::build_report(&self.view());
            for link in self.peers.links().collect::<Vec<_>>() {
                self.send_on_link(link, Body::Report(report.clone()));
            }
        }
    }

    fn send_raft_messages(&mut self, messages: Vec<Message>) {
        messages
            .into_iter()
            .for_each(|message| self.send_to_peer(message.to, Body::Raft(message)));
    }

    fn send_to_peer(&mut self, to: u64, body: Body) {
        if let Some(link) = self.peers.get_link(to) {
            self.send_on_link(link, body);
        }
    }

    fn send_on_link(&mut self, link: LinkId, body: Body) {
        self.outbox.push(Effect::Send(
            link,
            Frame {
                epoch: self.raft.epoch(),
                body: Some(body),
            },
        ));
    }
}
