//! Applies committed entries and publishes the result. It runs separately from the replica because
//! one command can take longer than an election timeout.

use std::sync::Arc;

use raft::eraftpb::Entry;
use waypost_model::feature::FeatureLevel;
use waypost_model::state::{Change, State};

use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::machine::{ApplySummary, StateMachine, WriteKey, WriteProgress, is_expensive};
use crate::store::{Snapshot, SnapshotHeader, StagedSnapshot, StoredState};

const FAST_TASK_BYTES_MAX: usize = 64 << 10;

/// Makes applied state visible to the proxy.
pub trait Publisher {
    /// The published cluster id and generation, which an earlier process may have published.
    fn get_published_version(&mut self) -> Option<(u64, u64)>;

    /// Publishes `state`. `changes`, if given, are its difference from the last published state.
    fn publish(
        &mut self,
        cluster_id: u64,
        state: &State,
        changes: Option<&[Change]>,
    ) -> Result<(), String>;
}

/// Work for the [`Applier`]. Tasks must run in order.
pub struct Task(pub(crate) ApplyTask);

pub(crate) enum ApplyTask {
    Load {
        header: SnapshotHeader,
        machine: Box<StateMachine>,
        entries: Vec<Entry>,
    },
    Apply(Vec<Entry>),
    /// Stages a snapshot of the applied state.
    Checkpoint {
        header: SnapshotHeader,
        nonce: u64,
    },
    /// Stages the first snapshot of a new epoch: the applied state with `entries` applied to it.
    Bootstrap {
        header: SnapshotHeader,
        entries: Vec<Entry>,
    },
}

impl StoredState {
    /// The applier's first task: loading the snapshot and the committed part of the log.
    pub fn take_load_task(&mut self) -> Option<Task> {
        let (header, machine, entries) = self.take_committed()?;
        Some(Task(ApplyTask::Load {
            header,
            machine,
            entries,
        }))
    }
}

/// The result of a task or job, to be passed to the replica.
pub struct Event(pub(crate) Result<ApplyEvent, ReplicaError>);

pub(crate) enum ApplyEvent {
    Applied(ApplyResult),
    CheckpointStaged(StagedSnapshot),
    /// A snapshot to restart from, or `None` if the downloaded one was unusable.
    SnapshotStaged(Option<(StagedSnapshot, Box<StateMachine>)>),
    NoOp,
}

#[derive(Default)]
pub(crate) struct ApplyResult {
    pub log_id: u64,
    pub index: u64,
    /// Why `index` is not published, or `None` if it is.
    pub publish_error: Option<String>,
    pub writes: Vec<(WriteKey, WriteProgress)>,
    pub command_bytes: usize,
    pub generation: u64,
    pub is_empty: bool,
    pub yielded: bool,
    pub feature_level: FeatureLevel,
}

/// Slow work that can run on any thread.
pub struct Job(Box<dyn FnOnce() -> Result<ApplyEvent, ReplicaError> + Send>);

impl Job {
    pub(crate) fn new(
        work: impl FnOnce() -> Result<ApplyEvent, ReplicaError> + Send + 'static,
    ) -> Self {
        Self(Box::new(work))
    }

    pub fn run(self) -> Event {
        Event((self.0)())
    }
}

pub enum Output {
    Event(Event),
    Job(Job),
}

pub struct Applier {
    disk: Arc<dyn Disk>,
    machine: StateMachine,
    header: SnapshotHeader,
    index: u64,
    /// Whether the published state equals `machine.state`.
    in_sync: bool,
    /// After an error, `machine` may have applied only part of a batch of entries.
    failed: bool,
}

impl Applier {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            machine: StateMachine::default(),
            header: SnapshotHeader::default(),
            index: 0,
            in_sync: false,
            failed: false,
        }
    }

    pub fn applied_index(&self) -> u64 {
        self.index
    }

    /// The highest feature level of the applied commands.
    pub fn get_used_feature_level(&self) -> FeatureLevel {
        self.machine.feature_level
    }

    /// Whether `task` takes at most about a millisecond, excluding publishing.
    pub fn is_fast_task(&self, task: &Task) -> bool {
        let bytes = |entries: &[Entry]| entries.iter().map(|entry| entry.data.len()).sum::<usize>();
        matches!(&task.0, ApplyTask::Apply(entries) if bytes(entries) <= FAST_TASK_BYTES_MAX && !entries.iter().any(is_expensive))
            && !self.machine.is_staging()
    }

    pub fn run_task(&mut self, task: Task, publisher: &mut impl Publisher) -> Output {
        if self.failed {
            return Output::Event(Event(Ok(ApplyEvent::NoOp)));
        }
        self.execute_task(task.0, publisher)
            .unwrap_or_else(|error| {
                self.failed = true;
                Output::Event(Event(Err(error)))
            })
    }

    fn execute_task(
        &mut self,
        task: ApplyTask,
        publisher: &mut impl Publisher,
    ) -> Result<Output, ReplicaError> {
        let disk = self.disk.clone();
        Ok(match task {
            ApplyTask::Load {
                header,
                machine,
                entries,
            } => {
                (self.machine, self.index, self.in_sync) = (*machine, header.index, false);
                self.header = header;
                self.apply(entries, publisher)?
            }
            ApplyTask::Apply(entries) => self.apply(entries, publisher)?,
            ApplyTask::Checkpoint { header, nonce } => {
                let snapshot = Snapshot {
                    header,
                    machine: self.machine.build_snapshot(),
                };
                Output::Job(Job::new(move || {
                    snapshot
                        .stage(&*disk, nonce)
                        .map(ApplyEvent::CheckpointStaged)
                }))
            }
            ApplyTask::Bootstrap {
                mut header,
                mut entries,
            } => {
                let is_new =
                    header.epoch_history.cluster_id != self.header.epoch_history.cluster_id;
                entries.retain(|entry| entry.index > self.index);
                let mut machine = Box::new(self.machine.clone());
                Output::Job(Job::new(move || {
                    machine.apply(entries, &mut ApplySummary::default())?;
                    machine.yielded = false;
                    if is_new {
                        header.epoch_history.first_generation = machine.state.generation();
                    }
                    let nonce = header.log_id;
                    let staged = Snapshot {
                        header,
                        machine: machine.build_snapshot(),
                    }
                    .stage(&*disk, nonce)?;
                    Ok(ApplyEvent::SnapshotStaged(Some((staged, machine))))
                }))
            }
        })
    }

    fn apply(
        &mut self,
        entries: Vec<Entry>,
        publisher: &mut impl Publisher,
    ) -> Result<Output, ReplicaError> {
        self.index = entries.last().map_or(self.index, |entry| entry.index);
        let mut summary = ApplySummary::default();
        self.machine.apply(entries, &mut summary)?;
        self.in_sync &= !summary.is_state_replaced;
        let publish_error = self.publish(&summary.changes, publisher).err();
        self.in_sync = publish_error.is_none();
        Ok(Output::Event(Event(Ok(ApplyEvent::Applied(ApplyResult {
            log_id: self.header.log_id,
            index: self.index,
            publish_error,
            writes: summary.writes,
            command_bytes: summary.command_bytes,
            generation: self.machine.state.generation(),
            is_empty: self.machine.is_empty(),
            yielded: self.machine.yielded,
            feature_level: self.machine.feature_level,
        })))))
    }

    fn publish(&self, changes: &[Change], publisher: &mut impl Publisher) -> Result<(), String> {
        let (cluster_id, state) = (self.header.epoch_history.cluster_id, &self.machine.state);
        if !self.in_sync
            && let Some((published_cluster_id, published_generation)) =
                publisher.get_published_version()
            && published_cluster_id == cluster_id
            && published_generation > state.generation()
        {
            return Err(format!(
                "serving generation {published_generation} until the log has caught up with it"
            ));
        }
        publisher.publish(cluster_id, state, self.in_sync.then_some(changes))
    }
}
