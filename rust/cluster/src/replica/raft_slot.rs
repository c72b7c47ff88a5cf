//! The Raft instance, which exists only while this node is a member of a cluster.

use raft::eraftpb::Entry;

use super::consensus::Consensus;
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::members::{EpochHistory, Member};
use crate::store::{RecoveredLog, SnapshotHeader};

const SYNC_INTERVAL_MS: u64 = 500;

pub struct RaftSlot {
    /// `None` outside a cluster.
    consensus: Option<Consensus>,
    /// Outside a cluster, the snapshot whose routes are still served.
    detached_snapshot: Option<SnapshotHeader>,
    /// The log that follows `detached_snapshot`, for a forced recovery.
    detached_log: Option<RecoveredLog>,
    /// The next epoch's snapshot is being built from the log, which must not change.
    bootstrapping: bool,
    next_sync_ms: u64,
}

impl RaftSlot {
    pub fn new(detached_snapshot: Option<SnapshotHeader>) -> Self {
        Self {
            consensus: None,
            detached_snapshot,
            detached_log: None,
            bootstrapping: false,
            next_sync_ms: 0,
        }
    }

    pub fn consensus(&self) -> Option<&Consensus> {
        self.consensus.as_ref()
    }

    pub fn consensus_mut(&mut self) -> Option<&mut Consensus> {
        self.consensus.as_mut()
    }

    pub fn detached_snapshot(&self) -> Option<&SnapshotHeader> {
        self.detached_snapshot.as_ref()
    }

    pub fn take_detached_snapshot(&mut self) -> Option<SnapshotHeader> {
        self.detached_snapshot.take()
    }

    pub fn detached_log(&self) -> Option<&RecoveredLog> {
        self.detached_log.as_ref()
    }

    /// Reads the log once after the node has left its cluster.
    pub fn load_detached_log(&mut self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        if let (Some(header), None) = (&self.detached_snapshot, &self.detached_log) {
            self.detached_log = Some(RecoveredLog::read(disk, header)?);
        }
        Ok(())
    }

    pub fn restore_lost_entries(&mut self, epoch: u64, entries: Vec<Entry>) {
        if self.stored_epoch() == Some(epoch)
            && let Some(log) = &mut self.detached_log
        {
            entries
                .into_iter()
                .for_each(|entry| log.restore_entry(entry));
        }
    }

    pub fn get_committed_entry(&self, index: u64) -> Option<&Entry> {
        let Some(raft) = self.consensus.as_ref().map(Consensus::raft) else {
            return self.detached_log.as_ref()?.get_committed_entry(index);
        };
        raft.store()
            .get_entry(index)
            .filter(|_| index <= raft.raft_log.applied)
    }

    pub fn is_bootstrapping(&self) -> bool {
        self.bootstrapping
    }

    pub fn set_bootstrapping(&mut self, bootstrapping: bool) {
        self.bootstrapping = bootstrapping;
    }

    pub fn attach_consensus(&mut self, consensus: Consensus) {
        (self.consensus, self.detached_snapshot) = (Some(consensus), None);
        self.detached_log = None;
    }

    pub fn detach_consensus(&mut self) {
        if let Some(consensus) = self.consensus.take() {
            self.detached_snapshot = Some(consensus.header().clone());
        }
    }

    /// Returns the instance if its periodic sync is due, and schedules the next one.
    pub fn poll_sync(&mut self, now_ms: u64) -> Option<&mut Consensus> {
        let consensus = self
            .consensus
            .as_mut()
            .filter(|_| now_ms >= self.next_sync_ms)?;
        self.next_sync_ms = now_ms + SYNC_INTERVAL_MS;
        Some(consensus)
    }

    pub fn epoch_history(&self) -> Option<&EpochHistory> {
        self.consensus
            .as_ref()
            .map(|consensus| &consensus.header().epoch_history)
    }

    pub fn epoch(&self) -> u64 {
        self.consensus
            .as_ref()
            .map_or(0, |consensus| consensus.header().epoch())
    }

    pub fn members(&self) -> &[Member] {
        self.consensus
            .as_ref()
            .map_or(&[], |consensus| &consensus.membership().members)
    }

    /// The header of the snapshot on disk.
    pub fn stored_header(&self) -> Option<&SnapshotHeader> {
        self.consensus
            .as_ref()
            .map(Consensus::header)
            .or(self.detached_snapshot.as_ref())
    }

    /// The epoch of the snapshot on disk, unless it belongs to none.
    pub fn stored_epoch(&self) -> Option<u64> {
        Some(self.stored_header()?.epoch()).filter(|&epoch| epoch != 0)
    }

    /// The log, committed or not, with which a new epoch continues the applier's state.
    pub fn copy_remaining_log(&self) -> RecoveredLog {
        match &self.consensus {
            Some(consensus) => RecoveredLog {
                entries: consensus.unapplied_entries().cloned().collect(),
                last_position: consensus.last_position(),
                ..RecoveredLog::default()
            },
            None => self.detached_log.clone().unwrap_or_default(),
        }
    }
}
