//! Joining and leaving a cluster. Raft runs only on a node whose snapshot includes it as a member, so
//! bootstrapping, joining and catching up all end in [`Replica::install_snapshot`].

use std::sync::Arc;

use raft::eraftpb::HardState;

use super::consensus::Consensus;
use super::leadership::Leadership;
use super::local_node::LocalNode;
use super::peers::Peers;
use super::policy::leave::{self, LeaveReason};
use super::policy::membership::{self, MembershipAction};
use super::policy::shrink::{self, ShrinkAction};
use super::policy::{election, join, recovery};
use super::progress::ApplyProgress;
use super::raft_slot::RaftSlot;
use super::{Effect, Replica, Settings};
use crate::applier::{ApplyEvent, ApplyTask, Job};
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::{EntryPayload, StateMachine};
use crate::members::{EpochHistory, Member, Membership};
use crate::store::{
    self, Fence, Identity, Log, RecoveredLog, Replay, SnapshotHeader, StagedSnapshot, StoredState,
};

impl Replica {
    /// The applier must already have `stored`'s load task.
    pub fn start(
        settings: Settings,
        disk: Arc<dyn Disk>,
        stored: StoredState,
        seed: u64,
        now_ms: u64,
    ) -> Result<Self, ReplicaError> {
        let StoredState {
            identity,
            header,
            snapshot_bytes,
            replay,
            corruption,
            repairs,
            feature_level,
            published_snapshot,
            ..
        } = stored;
        let mut replica = Self {
            disk: disk.clone(),
            rng: fastrand::Rng::with_seed(seed),
            now_ms,
            local: LocalNode::new(settings, identity.unwrap_or_default(), &*disk),
            raft: RaftSlot::new(header),
            progress: ApplyProgress::new(feature_level),
            leadership: Leadership::new(now_ms),
            live: None,
            peers: Peers::new(now_ms),
            writes: Default::default(),
            proposals: Default::default(),
            transfers: Default::default(),
            report_timer: Default::default(),
            outbox: Default::default(),
        };
        // The previous owner may have crashed between a rename and its sync.
        disk.sync()?;
        store::remove_temporary_files(&*disk)?;
        repairs.iter().try_for_each(|repair| repair.apply(&*disk))?;
        let Identity {
            id,
            joined,
            ref reset_reason,
            ..
        } = *replica.local.identity();
        let owns_snapshot = replica
            .raft
            .detached_snapshot()
            .is_some_and(|header| header.member_id == id && id != 0);
        match corruption {
            // These files were quarantined when the corruption was first detected.
            Some(_) if reset_reason.is_some() && !joined && !owns_snapshot => {}
            Some(corruption) => {
                replica.quarantine_and_reset(log::Level::Error, &corruption.to_string())?
            }
            None if id == 0 => replica
                .local
                .persist_first_id(replica.rng.u64(1..), &*disk)?,
            None => {
                if owns_snapshot && let Some(header) = replica.raft.take_detached_snapshot() {
                    let log = Log::resume(disk, &header, &replay)?;
                    replica.start_consensus(header, snapshot_bytes, log, replay)?;
                }
            }
        }
        // Shared memory has writes that the corrupt files lack, and a reboot would clear it.
        if let Some(snapshot) = published_snapshot {
            let nonce = replica.rng.u64(..);
            snapshot
                .stage(&*replica.disk, nonce)?
                .install(&*replica.disk)?;
        }
        replica.raft.load_detached_log(&*replica.disk)?;
        replica.reconcile_state()?;
        Ok(replica)
    }

    fn start_consensus(
        &mut self,
        header: SnapshotHeader,
        snapshot_bytes: usize,
        log: Log,
        replay: Replay,
    ) -> Result<(), ReplicaError> {
        self.local.persist_joined(&*self.disk)?;
        store::remove_other_logs(&*self.disk, &log)?;
        self.reset_raft_state();
        self.raft
            .attach_consensus(Consensus::start(header, snapshot_bytes, log, replay)?);
        Ok(())
    }

    /// Drops the state of the current log. Writes already applied on this node succeed.
    fn reset_raft_state(&mut self) {
        self.raft.detach_consensus();
        self.progress.reset_log_position();
        self.live = None;
        self.leadership.clear_leader();
        self.writes.complete_live_writes(u64::MAX);
    }

    /// Evaluates each policy against the current time and peer reports, and executes its decision.
    pub(super) fn reconcile_state(&mut self) -> Result<(), ReplicaError> {
        self.leave_cluster_if_needed()?;
        if let Some(peer_id) = join::find_join_source(&self.view()) {
            self.download_snapshot(peer_id);
        } else if let Some(members) = join::select_bootstrap_members(&self.view()) {
            let epoch_history = EpochHistory {
                cluster_id: self.rng.u64(1..),
                ..EpochHistory::default()
            };
            self.start_epoch(epoch_history, members, RecoveredLog::default());
        }
        self.shrink_if_needed()?;
        if election::should_campaign(&self.view()) {
            self.leadership.delay_campaign(self.now_ms);
            if let Some(consensus) = self.active_consensus() {
                consensus.campaign();
            }
        }
        if self.local.is_shutting_down() {
            self.transfer_leadership()
        } else {
            self.reconcile_membership()
        }
        Ok(())
    }

    fn reconcile_membership(&mut self) {
        match membership::decide_membership_action(&self.view(), !self.proposals.is_empty()) {
            Some(MembershipAction::Yield) => self
                .proposals
                .push_entries([EntryPayload::Yield(()).into_entry()]),
            Some(MembershipAction::TransferLeadership) => self.transfer_leadership(),
            Some(MembershipAction::Propose(change)) => {
                log::info!("changing the membership: {change:?}");
                if let Some(consensus) = self.active_consensus() {
                    consensus.propose_change(&change);
                }
            }
            None => {}
        }
    }

    fn shrink_if_needed(&mut self) -> Result<(), ReplicaError> {
        match shrink::decide_shrink_action(&self.view()) {
            Some(ShrinkAction::Fence(survivors)) => {
                log::warn!(
                    "half of the voters are unreachable and unlisted: continuing with the other {}",
                    survivors.len()
                );
                let fence = Fence {
                    epoch: self.raft.epoch(),
                    survivors,
                };
                self.local.persist_fence(fence, &*self.disk)?;
            }
            Some(ShrinkAction::StartEpoch {
                mut epoch_history,
                members,
                keeps_cluster_id,
            }) => {
                if !keeps_cluster_id {
                    epoch_history.cluster_id = self.rng.u64(1..);
                }
                self.start_epoch(epoch_history, members, self.raft.copy_remaining_log())
            }
            None => {}
        }
        Ok(())
    }

    fn leave_cluster_if_needed(&mut self) -> Result<(), ReplicaError> {
        let reason = match leave::find_leave_reason(&self.view()) {
            None => return Ok(()),
            Some(LeaveReason::Superseded) => {
                return self
                    .quarantine_and_reset(log::Level::Warn, "the cluster continued without it");
            }
            Some(LeaveReason::Yielded) => {
                self.local.set_yielded_epoch(self.raft.epoch());
                "its cluster was empty, and yielded to another"
            }
            Some(LeaveReason::Excluded(reason)) => reason,
        };
        log::warn!("this node leaves its cluster: {reason}");
        self.reset_identity(reason.to_owned())
    }

    /// Resets the identity, and quarantines the files, which may hold writes that the cluster lacks.
    pub(super) fn quarantine_and_reset(
        &mut self,
        level: log::Level,
        reason: &str,
    ) -> Result<(), ReplicaError> {
        log::log!(
            level,
            "{reason}; the files are kept as damaged.*, and this node rejoins as a new member"
        );
        store::quarantine_files(&*self.disk)?;
        self.reset_identity(reason.to_owned())
    }

    /// Discards this identity. The old routes are served until a cluster supplies new ones.
    fn reset_identity(&mut self, reason: String) -> Result<(), ReplicaError> {
        if let Some(consensus) = self.raft.consensus_mut() {
            consensus.log_mut().sync()?;
        }
        self.reset_raft_state();
        self.local
            .replace_identity(self.rng.u64(1..), reason, &*self.disk)?;
        self.raft.load_detached_log(&*self.disk)
    }

    /// What [`Replica::recover_cluster`] would keep and what it may lose, or why it would fail.
    pub fn describe_recovery_risks(&self) -> Result<String, String> {
        let view = self.view();
        let (_, recovered_log) = recovery::plan_recovery(&view, self.transfers.is_staging())?;
        Ok(recovery::describe_risks(&view, &recovered_log))
    }

    /// Starts a single-node cluster with all of this node's data. Recovery is complete when the node
    /// is ready. The other nodes rejoin as new members.
    pub fn recover_cluster(&mut self) -> Result<(), String> {
        let (mut epoch_history, recovered_log) =
            recovery::plan_recovery(&self.view(), self.transfers.is_staging())?;
        log::warn!("recovering: this node continues as a single-node cluster");
        epoch_history.cluster_id = self.rng.u64(1..);
        self.start_epoch(epoch_history, vec![self.local.to_voter()], recovered_log);
        Ok(())
    }

    /// Starts a new epoch of `epoch_history`, from the applier's state followed by `recovered_log`.
    fn start_epoch(
        &mut self,
        mut epoch_history: EpochHistory,
        members: Vec<Member>,
        recovered_log: RecoveredLog,
    ) {
        if !self.transfers.begin_staging() {
            return;
        }
        self.raft.set_bootstrapping(true);
        epoch_history.epochs.push(self.rng.u64(1..));
        let RecoveredLog {
            entries,
            last_position: (term, index),
            ..
        } = recovered_log;
        let header = SnapshotHeader {
            epoch_history,
            membership: Membership {
                members,
                index: index + 1,
            },
            index: index + 1,
            term: term + 1,
            member_id: self.local.id(),
            log_id: self.rng.u64(1..),
            first_segment: 0,
            import: None,
        };
        self.outbox
            .push_task(ApplyTask::Bootstrap { header, entries });
    }

    /// Restarts Raft from a staged snapshot, unless the snapshot is obsolete.
    pub(super) fn install_snapshot(
        &mut self,
        staged_snapshot: Option<(StagedSnapshot, Box<StateMachine>)>,
    ) -> Result<(), ReplicaError> {
        self.raft.set_bootstrapping(false);
        self.transfers
            .end_staging(staged_snapshot.is_some(), self.now_ms);
        let Some((staged, machine)) = staged_snapshot else {
            return Ok(());
        };
        let header = staged.header.clone();
        let mut hard_state = HardState {
            term: header.term,
            vote: 0,
            commit: header.index,
        };
        let is_usable = match self.raft.consensus() {
            _ if header.member_id != self.local.id() => false,
            None => true,
            Some(consensus) if consensus.header().epoch_history == header.epoch_history => {
                let raft = consensus.raft();
                if raft.term >= header.term {
                    (hard_state.term, hard_state.vote) = (raft.term, raft.vote);
                }
                !self.view().is_fenced() && !consensus.covers_snapshot(header.index, header.term)
            }
            Some(consensus) => header
                .epoch_history
                .descends_from(&consensus.header().epoch_history),
        };
        if !is_usable {
            return staged.discard(&*self.disk);
        }
        let log = Log::create(self.disk.clone(), &header, hard_state.clone())?;
        staged.install(&*self.disk)?;
        log::info!(
            "starting from a snapshot at index {} of cluster {:016x}",
            header.index,
            header.epoch_history.cluster_id
        );
        let same_epoch = header.epoch() == self.raft.epoch();
        self.start_consensus(header.clone(), staged.bytes, log, Replay::empty(hard_state))?;
        self.outbox.push_task(ApplyTask::Load {
            header,
            machine,
            entries: Vec::new(),
        });
        self.resume_snapshot_offer(same_epoch);
        self.reconcile_state()
    }

    pub(super) fn begin_checkpoint(&mut self) -> Result<(), ReplicaError> {
        if let Some(header) = self
            .raft
            .consensus_mut()
            .map(Consensus::begin_checkpoint)
            .transpose()?
            .flatten()
        {
            self.outbox.push_task(ApplyTask::Checkpoint {
                header,
                nonce: self.rng.u64(..),
            });
        }
        Ok(())
    }

    pub(super) fn finish_checkpoint(&mut self, staged: StagedSnapshot) -> Result<(), ReplicaError> {
        let Some(consensus) = self
            .raft
            .consensus_mut()
            .filter(|c| c.header().log_id == staged.header.log_id)
        else {
            return staged.discard(&*self.disk);
        };
        staged.install(&*self.disk)?;
        let (obsolete, disk) = (consensus.end_checkpoint(staged)?, self.disk.clone());
        self.outbox.push(Effect::Job(Job::new(move || {
            // A file that cannot be removed now is removed at the next start.
            obsolete.iter().for_each(|name| drop(disk.remove(name)));
            Ok(ApplyEvent::NoOp)
        })));
        self.begin_checkpoint()
    }
}
