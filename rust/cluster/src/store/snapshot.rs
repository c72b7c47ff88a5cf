//! The snapshot file. Renaming a staged snapshot over it is the atomic step by which a node joins a
//! cluster, catches up or compacts its log.

use bytes::Bytes;

use super::envelope::{self, FileKind};
use super::mirror;
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::{StateMachine, StateMachineSnapshot};
use crate::members::{EpochHistory, Membership};

pub const FILE: &str = "snapshot";

/// Orders the states that nodes imported from the daemon they replace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct ImportRank {
    #[prost(uint64, tag = "1")]
    pub mutation_term: u64,
    #[prost(uint64, tag = "2")]
    pub generation: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SnapshotHeader {
    #[prost(message, required, tag = "1")]
    pub epoch_history: EpochHistory,
    #[prost(message, required, tag = "2")]
    pub membership: Membership,
    #[prost(uint64, tag = "3")]
    pub index: u64,
    #[prost(uint64, tag = "4")]
    pub term: u64,
    /// The Raft id of the node that wrote it. Under any other id it only supplies routes to serve.
    #[prost(fixed64, tag = "5")]
    pub member_id: u64,
    /// The log that follows this snapshot, and its first segment. Both are 0 in an import.
    #[prost(fixed64, tag = "6")]
    pub log_id: u64,
    #[prost(uint64, tag = "7")]
    pub first_segment: u64,
    #[prost(message, optional, tag = "8")]
    pub import: Option<ImportRank>,
}

impl SnapshotHeader {
    pub fn epoch(&self) -> u64 {
        self.epoch_history.epochs.last().copied().unwrap_or(0)
    }

    /// Whether the log after this snapshot has a mirror: only if no other voter holds a copy.
    pub fn is_log_mirrored(&self) -> bool {
        self.membership
            .voters()
            .map(|voter| voter.id)
            .eq([self.member_id])
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Snapshot {
    #[prost(message, required, tag = "1")]
    pub header: SnapshotHeader,
    #[prost(message, required, tag = "2")]
    pub machine: StateMachineSnapshot,
}

/// A snapshot that is synced under a temporary name.
pub struct StagedSnapshot {
    pub header: SnapshotHeader,
    pub name: String,
    pub bytes: usize,
}

impl Snapshot {
    pub fn decode(bytes: Bytes) -> Result<Self, ReplicaError> {
        envelope::decode_file(FileKind::Snapshot, FILE, bytes)
    }

    pub fn encode(&self) -> Vec<u8> {
        envelope::encode_file(FileKind::Snapshot, self.machine.feature_level, self)
    }

    pub fn restore_machine(&self) -> Result<StateMachine, ReplicaError> {
        StateMachine::from_snapshot(self.machine.clone())
            .map_err(|error| ReplicaError::corruption(FILE, error))
    }

    pub fn stage(&self, disk: &dyn Disk, nonce: u64) -> Result<StagedSnapshot, ReplicaError> {
        let (name, bytes) = (
            format!("{}{nonce:016x}", super::TEMPORARY_PREFIX),
            self.encode(),
        );
        mirror::write_temporary_pair(disk, &name, &bytes)?;
        Ok(StagedSnapshot {
            header: self.header.clone(),
            name,
            bytes: bytes.len(),
        })
    }
}

impl StagedSnapshot {
    pub fn install(&self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        mirror::rename_temporary_pair(disk, &self.name, FILE)
    }

    pub fn discard(&self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        mirror::remove_temporary_pair(disk, &self.name)
    }
}
