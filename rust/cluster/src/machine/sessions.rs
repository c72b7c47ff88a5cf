//! Caches outcomes, so that a retried write returns its first outcome and is not applied again.

use std::collections::BTreeMap;

use waypost_model::command::{CommandError, CommandErrorKind};

const SESSIONS_MAX: usize = 1024;
const OUTCOMES_MAX: usize = 16_384;

/// Assigned by the worker that received the write, before the first attempt.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct WriteId {
    /// Random, one for each worker process.
    #[prost(fixed64, tag = "1")]
    pub session: u64,
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// The worker will not retry any sequence below this.
    #[prost(uint64, tag = "3")]
    pub sequence_floor: u64,
    /// A log index that was applied before this write was created.
    #[prost(uint64, tag = "4")]
    pub created_after_index: u64,
}

pub type WriteKey = (u64, u64);

impl WriteId {
    pub fn key(&self) -> WriteKey {
        (self.session, self.sequence)
    }
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct WriteOutcome {
    /// The generation that the write produced, or 0 if it was rejected.
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    #[prost(message, optional, tag = "2")]
    pub error: Option<CommandError>,
}

impl From<CommandError> for WriteOutcome {
    fn from(error: CommandError) -> Self {
        Self {
            generation: 0,
            error: Some(error),
        }
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Sessions {
    #[prost(btree_map = "fixed64, message", tag = "1")]
    sessions: BTreeMap<u64, Session>,
    /// Outcomes of writes applied up to this index may have been evicted with their session.
    #[prost(uint64, tag = "2")]
    evicted_index: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Session {
    #[prost(uint64, tag = "1")]
    sequence_floor: u64,
    #[prost(uint64, tag = "2")]
    last_index: u64,
    #[prost(btree_map = "uint64, message", tag = "3")]
    outcomes: BTreeMap<u64, WriteOutcome>,
}

impl Sessions {
    /// The outcome of a write that must not be applied: a duplicate, or one too old to deduplicate.
    pub fn find_outcome(&self, id: &WriteId) -> Option<WriteOutcome> {
        let session = self.sessions.get(&id.session);
        if let Some(outcome) = session.and_then(|session| session.outcomes.get(&id.sequence)) {
            return Some(outcome.clone());
        }
        let too_old = id.created_after_index < self.evicted_index
            || session.is_some_and(|session| id.sequence < session.sequence_floor);
        let reason = "the write is too old to tell whether it was applied";
        too_old.then(|| CommandError::new(CommandErrorKind::Unavailable, reason).into())
    }

    pub fn record_outcome(&mut self, id: &WriteId, index: u64, outcome: WriteOutcome) {
        let session = self.sessions.entry(id.session).or_default();
        session.last_index = index;
        session.sequence_floor = session.sequence_floor.max(id.sequence_floor);
        session.outcomes.insert(id.sequence, outcome);
        while let Some((&oldest, _)) = session.outcomes.first_key_value()
            && (oldest < session.sequence_floor || session.outcomes.len() > OUTCOMES_MAX)
        {
            session.outcomes.pop_first();
            session.sequence_floor = session.sequence_floor.max(oldest + 1);
        }
        if self.sessions.len() > SESSIONS_MAX
            && let Some((last_index, idle)) = self
                .sessions
                .iter()
                .map(|(&id, s)| (s.last_index, id))
                .min()
        {
            self.sessions.remove(&idle);
            self.evicted_index = last_index;
        }
    }
}
