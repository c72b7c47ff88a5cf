//! The initial state of a new cluster: an import or a backup. Both are snapshots without a cluster.

use bytes::Bytes;
use waypost_model::state::State;

use super::{ImportRank, Snapshot, StoredState, encode_import_file, mirror};
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::ApplySummary;

/// Ranks a backup above every import.
const BACKUP_TERM: u64 = u64::MAX;

impl ImportRank {
    pub(crate) fn is_backup(self) -> bool {
        self.mutation_term == BACKUP_TERM
    }
}

pub struct BootstrapState {
    pub state: State,
    pub rank: ImportRank,
}

impl BootstrapState {
    /// The file's name in the state directory, until a cluster has applied it.
    pub const FILE_NAME: &str = "seed";

    /// Reads the committed state from a node's files, or `None` if there is no snapshot. It writes
    /// nothing. A concurrent writer can make valid files appear corrupt.
    pub fn read_backup(disk: &dyn Disk) -> Result<Option<Self>, ReplicaError> {
        let mut stored = StoredState::read(disk)?;
        stored.corruption.take().map_or(Ok(()), Err)?;
        let Some((_, mut machine, entries)) = stored.take_committed() else {
            return Ok(None);
        };
        machine.apply(entries, &mut ApplySummary::default())?;
        let state = machine.state;
        let rank = ImportRank {
            mutation_term: BACKUP_TERM,
            generation: state.generation(),
        };
        Ok(Some(Self { state, rank }))
    }

    /// The rank of the staged state, if there is a valid one.
    pub(crate) fn read_rank(disk: &dyn Disk) -> Option<ImportRank> {
        let snapshot =
            mirror::read_mirrored(disk, Self::FILE_NAME, &mut Vec::new(), Snapshot::decode);
        snapshot.ok()??.header.import
    }

    /// Returns `None` for a cluster's own snapshot, which lacks the entries in its log.
    pub fn decode(bytes: Bytes) -> Result<Option<Self>, ReplicaError> {
        let snapshot = Snapshot::decode(bytes)?;
        let build_state = |rank| {
            Ok(Self {
                state: snapshot.restore_machine()?.state,
                rank,
            })
        };
        snapshot.header.import.map(build_state).transpose()
    }

    /// The name and bytes of a file that makes an empty node serve this state and bootstrap a cluster
    /// with it.
    pub fn encode(&self) -> (&'static str, Vec<u8>) {
        encode_import_file(self.state.clone(), self.rank)
    }

    pub fn is_backup(&self) -> bool {
        self.rank.is_backup()
    }
}
