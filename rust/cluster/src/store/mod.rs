//! A node's files: its identity, one snapshot, and the log that continues it.

mod bootstrap;
mod envelope;
mod identity;
mod log;
mod memory;
mod mirror;
mod recovered_log;
pub mod relocation;
mod segment;
mod segment_pair;
mod snapshot;
#[cfg(test)]
mod tests;

use raft::eraftpb::Entry;
use waypost_model::feature::FeatureLevel;
use waypost_model::state::State;

pub use self::bootstrap::BootstrapState;
pub(crate) use self::identity::{Fence, Identity};
pub(crate) use self::log::{Log, Replay};
pub(crate) use self::memory::MemoryStorage;
pub use self::mirror::get_mirror_name;
use self::mirror::{Repair, get_primary_name};
pub(crate) use self::recovered_log::RecoveredLog;
pub use self::snapshot::ImportRank;
pub(crate) use self::snapshot::{FILE as SNAPSHOT_FILE, Snapshot, SnapshotHeader, StagedSnapshot};
use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::StateMachine;
use crate::members::EpochHistory;

const TEMPORARY_PREFIX: &str = "draft.";
const QUARANTINE_PREFIX: &str = "damaged.";

/// The contents of a state directory. Reading it writes nothing, so a node with a full disk still
/// serves its routes.
#[derive(Default)]
pub struct StoredState {
    pub(crate) identity: Option<Identity>,
    pub(crate) header: Option<SnapshotHeader>,
    pub(crate) snapshot_bytes: usize,
    pub(crate) replay: Replay,
    pub(crate) corruption: Option<ReplicaError>,
    /// A repair for each file that differs from its mirror.
    pub(crate) repairs: Vec<Repair>,
    /// The snapshot's feature level.
    pub(crate) feature_level: FeatureLevel,
    /// The state from shared memory, if it replaces that of corrupt files.
    pub(crate) published_snapshot: Option<Snapshot>,
    machine: Option<StateMachine>,
}

impl StoredState {
    /// Corruption is recorded and is not an error, so that the state read before it can be served.
    pub fn read(disk: &dyn Disk) -> Result<Self, ReplicaError> {
        let mut stored = Self::default();
        let names = disk.list()?;
        let has_started = (names.iter())
            .any(|name| is_log_file(name) || get_primary_name(name) == identity::FILE);
        let identity = Identity::read(disk, &mut stored.repairs);
        stored.identity = stored.record_corruption(identity)?.flatten();
        let result = stored.read_state(disk, has_started);
        stored.record_corruption(result)?;
        let member_id = stored.header.as_ref().map_or(0, |header| header.member_id);
        let missing = match &stored.identity {
            Some(identity) => {
                (identity.joined && member_id != identity.id).then_some(snapshot::FILE)
            }
            None => (member_id != 0 || names.iter().any(|name| is_log_file(name)))
                .then_some(identity::FILE),
        };
        stored.record_corruption(missing.map_or(Ok(()), |file| {
            Err(ReplicaError::corruption(file, "it is missing"))
        }))?;
        Ok(stored)
    }

    fn record_corruption<T>(
        &mut self,
        result: Result<T, ReplicaError>,
    ) -> Result<Option<T>, ReplicaError> {
        match result {
            Err(corruption @ ReplicaError::Corruption { .. }) => {
                self.corruption.get_or_insert(corruption);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn read_state(&mut self, disk: &dyn Disk, has_started: bool) -> Result<(), ReplicaError> {
        let decode = |bytes: bytes::Bytes| {
            let (byte_count, snapshot) = (bytes.len(), Snapshot::decode(bytes)?);
            Ok((byte_count, snapshot.restore_machine()?, snapshot.header))
        };
        let snapshot = match mirror::read_mirrored(disk, snapshot::FILE, &mut self.repairs, decode)
        {
            // Until a node first starts, the bootstrap file is the only other copy of its snapshot.
            Err(corruption @ ReplicaError::Corruption { .. }) if !has_started => {
                let bootstrap_bytes = mirror::read_required(disk, BootstrapState::FILE_NAME);
                let Ok(snapshot) = bootstrap_bytes.and_then(|bytes| decode(bytes.into())) else {
                    return Err(corruption);
                };
                self.repairs.extend([
                    Repair::restore_primary(
                        snapshot::FILE,
                        BootstrapState::FILE_NAME.into(),
                        Some(corruption),
                    ),
                    Repair::update_mirror(snapshot::FILE),
                ]);
                Some(snapshot)
            }
            result => result?,
        };
        let Some((byte_count, machine, header)) = snapshot else {
            return Ok(());
        };
        (self.snapshot_bytes, self.feature_level) = (byte_count, machine.feature_level);
        self.machine = Some(machine);
        let header = self.header.insert(header);
        if header.log_id == 0 {
            Ok(())
        } else {
            self.replay.read(disk, header, &mut self.repairs)
        }
    }

    /// Whether the directory is new or was wiped, in which case the routes in shared memory are
    /// stale.
    pub fn is_empty(&self) -> bool {
        self.header.is_none()
            && self.corruption.is_none()
            && self
                .identity
                .as_ref()
                .is_none_or(|i| i.reset_reason.is_none())
    }

    pub fn is_corrupt(&self) -> bool {
        self.corruption.is_some()
    }

    /// Replaces the state read from corrupt files with `state`, which the node published at log
    /// `index`, unless the files reach that index. A recovery still applies the entries after it.
    pub fn restore_published_state(&mut self, cluster_id: u64, index: u64, state: State) {
        let epoch_history = EpochHistory {
            cluster_id,
            ..EpochHistory::default()
        };
        let header = self.header.get_or_insert(SnapshotHeader {
            epoch_history,
            ..SnapshotHeader::default()
        });
        let is_newer =
            self.machine.is_none() || index > self.replay.hard_state.commit.max(header.index);
        if header.epoch_history.cluster_id == cluster_id && is_newer {
            header.index = index;
            self.published_snapshot = Some(Snapshot {
                header: header.clone(),
                machine: self.machine.insert(state.into()).build_snapshot(),
            });
            self.replay.entries.clear();
        }
    }

    /// The snapshot's header and state machine, and the committed entries that follow it.
    pub(crate) fn take_committed(
        &mut self,
    ) -> Option<(SnapshotHeader, Box<StateMachine>, Vec<Entry>)> {
        let (header, machine) = (self.header.clone()?, Box::new(self.machine.take()?));
        let committed = |entry: &&Entry| entry.index <= self.replay.hard_state.commit;
        let entries = self
            .replay
            .entries
            .iter()
            .take_while(committed)
            .cloned()
            .collect();
        Some((header, machine, entries))
    }
}

fn is_log_file(name: &str) -> bool {
    get_primary_name(name).starts_with(segment::FILE_PREFIX)
}

fn is_state_file(name: &str) -> bool {
    [identity::FILE, snapshot::FILE].contains(&get_primary_name(name)) || is_log_file(name)
}

/// Whether a node has started on this directory, or it holds an import.
pub fn has_state_files(disk: &dyn Disk) -> std::io::Result<bool> {
    Ok(disk.list()?.iter().any(|name| is_state_file(name)))
}

/// The name and bytes of a file that makes an empty node serve `state` and bootstrap a cluster with
/// it.
pub fn encode_import_file(state: State, rank: ImportRank) -> (&'static str, Vec<u8>) {
    let header = SnapshotHeader {
        import: Some(rank),
        ..SnapshotHeader::default()
    };
    (
        snapshot::FILE,
        Snapshot {
            header,
            machine: StateMachine::from(state.into_bootstrap_state()).build_snapshot(),
        }
        .encode(),
    )
}

/// Fails while the disk has no free space for two segments, so that a node does not rejoin only to
/// stop again.
pub fn probe_free_space(disk: &dyn Disk) -> Result<(), ReplicaError> {
    let name = format!("{TEMPORARY_PREFIX}probe");
    envelope::write_synced(disk, &name, &vec![0; 2 * segment::SEGMENT_BYTES])?;
    Ok(disk.remove(&name)?)
}

/// Hard-links each state file under `QUARANTINE_PREFIX`, replacing any earlier such links.
pub(crate) fn quarantine_files(disk: &dyn Disk) -> Result<(), ReplicaError> {
    remove_matching_files(disk, |name| name.starts_with(QUARANTINE_PREFIX))?;
    for name in disk.list()?.iter().filter(|name| is_state_file(name)) {
        disk.link(name, &format!("{QUARANTINE_PREFIX}{name}"))?;
    }
    Ok(disk.sync()?)
}

pub(crate) fn remove_temporary_files(disk: &dyn Disk) -> Result<(), ReplicaError> {
    remove_matching_files(disk, |name| {
        name.starts_with(TEMPORARY_PREFIX) && !mirror::is_mirror(name)
    })
}

pub(crate) fn remove_other_logs(disk: &dyn Disk, log: &Log) -> Result<(), ReplicaError> {
    remove_matching_files(disk, |name| is_log_file(name) && !log.uses_file(name))
}

fn remove_matching_files(
    disk: &dyn Disk,
    predicate: impl Fn(&str) -> bool,
) -> Result<(), ReplicaError> {
    for name in disk.list()?.iter().filter(|name| predicate(name)) {
        match disk.remove(name) {
            // The job that follows a checkpoint may be removing the same files.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            result => result?,
        }
    }
    Ok(())
}
