//! The replicated state machine: the users' state, and the sessions that apply each write exactly
//! once.

mod sessions;
mod staging;
#[cfg(test)]
mod tests;

use prost::Message;
use raft::eraftpb::Entry;
use waypost_model::command::{Action, Command, CommandError, CommandErrorKind};
use waypost_model::feature::FeatureLevel;
use waypost_model::routes::MalformedData;
use waypost_model::state::{ApplyError, Change, State, StateSnapshot};

use self::sessions::Sessions;
pub use self::sessions::{WriteId, WriteKey, WriteOutcome};
use self::staging::Staging;
pub use self::staging::{PART_BYTES, Part};
use crate::error::ReplicaError;
use crate::members::MembershipChange;

/// The data of a log entry.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Proposal {
    #[prost(oneof = "EntryPayload", tags = "1, 2")]
    pub payload: Option<EntryPayload>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum EntryPayload {
    #[prost(message, tag = "1")]
    Write(Part),
    /// Dissolves the cluster in favour of another, unless a write was applied first.
    #[prost(message, tag = "2")]
    Yield(()),
}

impl EntryPayload {
    pub fn into_entry(self) -> Entry {
        Entry {
            data: Proposal {
                payload: Some(self),
            }
            .encode_to_vec(),
            ..Entry::default()
        }
    }
}

/// Whether `entry` holds a command whose cost can grow with the size of the state.
pub fn is_expensive(entry: &Entry) -> bool {
    match Proposal::decode(&entry.data[..]).map(|proposal| proposal.payload) {
        Ok(Some(EntryPayload::Write(part))) => {
            Command::decode(part.bytes).is_ok_and(|command| command.is_expensive())
        }
        _ => false,
    }
}

#[derive(Clone, Default)]
pub struct StateMachine {
    pub state: State,
    pub yielded: bool,
    /// The highest level of any command so far, rejected ones included. It never decreases.
    pub feature_level: FeatureLevel,
    sessions: Sessions,
    staging: Staging,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct StateMachineSnapshot {
    #[prost(message, required, tag = "1")]
    state: StateSnapshot,
    #[prost(message, required, tag = "2")]
    sessions: Sessions,
    #[prost(message, required, tag = "3")]
    staging: Staging,
    #[prost(bool, tag = "4")]
    yielded: bool,
    #[prost(uint32, tag = "5")]
    pub feature_level: FeatureLevel,
}

/// The state of a write after one of its entries was applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteProgress {
    ExpectsPart(u32),
    Completed(WriteOutcome),
}

/// The results of applying a batch of entries.
#[derive(Default)]
pub struct ApplySummary {
    pub changes: Vec<Change>,
    /// The whole state was replaced, which `changes` does not record.
    pub is_state_replaced: bool,
    pub writes: Vec<(WriteKey, WriteProgress)>,
    pub command_bytes: usize,
}

impl From<State> for StateMachine {
    fn from(mut state: State) -> Self {
        Self {
            feature_level: state.build_snapshot().required_feature_level(),
            state,
            ..Self::default()
        }
    }
}

impl StateMachine {
    pub fn from_snapshot(snapshot: StateMachineSnapshot) -> Result<Self, MalformedData> {
        let StateMachineSnapshot {
            state,
            sessions,
            staging,
            yielded,
            feature_level,
        } = snapshot;
        Ok(Self {
            state: State::from_snapshot(state)?,
            sessions,
            staging,
            yielded,
            feature_level,
        })
    }

    pub fn build_snapshot(&mut self) -> StateMachineSnapshot {
        let (sessions, staging) = (self.sessions.clone(), self.staging.clone());
        StateMachineSnapshot {
            state: self.state.build_snapshot(),
            sessions,
            staging,
            yielded: self.yielded,
            feature_level: self.feature_level,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.state.is_empty()
    }

    /// Whether the next entry, however small, might complete a large command.
    pub fn is_staging(&self) -> bool {
        !self.staging.is_empty()
    }

    pub fn apply(
        &mut self,
        entries: Vec<Entry>,
        summary: &mut ApplySummary,
    ) -> Result<(), ReplicaError> {
        let proposals = entries
            .into_iter()
            .filter(|entry| !MembershipChange::is_change_entry(entry) && !entry.data.is_empty());
        for Entry { index, data, .. } in proposals {
            let proposal = Proposal::decode(bytes::Bytes::from(data)).ok();
            let applied = proposal.and_then(|proposal| match proposal.payload? {
                EntryPayload::Write(part) => self.apply_write(part, index, summary),
                EntryPayload::Yield(()) => {
                    self.yielded |= self.is_empty();
                    Some(())
                }
            });
            applied.ok_or_else(|| ReplicaError::NewerVersion(format!("log entry {index}")))?;
        }
        Ok(())
    }

    /// Returns `None` if this version cannot decode the command.
    fn apply_write(&mut self, part: Part, index: u64, summary: &mut ApplySummary) -> Option<()> {
        let id = part.id;
        let progress = match self.sessions.find_outcome(&id) {
            Some(outcome) => WriteProgress::Completed(outcome),
            None => match self.staging.add_part(part, index) {
                Err(expected) => WriteProgress::ExpectsPart(expected),
                Ok(bytes) => {
                    summary.command_bytes += bytes.len();
                    let outcome = self.execute_command(Command::decode(bytes).ok()?, summary)?;
                    self.sessions.record_outcome(&id, index, outcome.clone());
                    WriteProgress::Completed(outcome)
                }
            },
        };
        summary.writes.push((id.key(), progress));
        Some(())
    }

    fn execute_command(
        &mut self,
        command: Command,
        summary: &mut ApplySummary,
    ) -> Option<WriteOutcome> {
        self.feature_level = self.feature_level.max(command.required_feature_level());
        if self.yielded {
            return Some(
                CommandError::new(
                    CommandErrorKind::Unavailable,
                    "this node is joining another cluster",
                )
                .into(),
            );
        }
        let applied = match command.operations.first().and_then(|it| it.action.as_ref()) {
            Some(Action::Bootstrap(snapshot)) => {
                let result = self.state.install_bootstrap_state((**snapshot).clone());
                result.map(|()| summary.is_state_replaced = true)
            }
            _ => (self.state.apply(command)).map(|changes| summary.changes.extend(changes)),
        };
        match applied {
            Ok(()) => Some(WriteOutcome {
                generation: self.state.generation(),
                error: None,
            }),
            Err(ApplyError::Rejected(error)) => Some(error.into()),
            Err(ApplyError::Unreadable) => None,
        }
    }
}
