//! The latest writes, one record for each generation. It is replicated with the state, so watches,
//! rollbacks and conditional writes have the same result on every node.

use std::sync::Arc;

use bytes::Bytes;
use imbl::Vector;

use super::State;
use super::record::{Record, get_bloom_bits};
use crate::routes::MalformedData;
use crate::version::{Condition, Part};

pub const RECORDS_MAX: usize = 10_000;
pub const RECORD_BYTES_MAX: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Oldest first, each with its Bloom filter, so that a search reads few of the records.
    records: Vector<(u64, Arc<Record>)>,
    bytes: usize,
}

impl History {
    pub(super) fn from_snapshot(
        snapshot: Vec<Bytes>,
        generation: u64,
    ) -> Result<Self, MalformedData> {
        let first = generation
            .checked_sub(snapshot.len() as u64)
            .ok_or(MalformedData)?;
        let mut history = Self::default();
        for (previous, bytes) in (first..generation).zip(snapshot) {
            let record = Record::decode(Bytes::copy_from_slice(&bytes))?;
            if record.data.generation != previous + 1 {
                return Err(MalformedData);
            }
            history.push(record);
        }
        Ok(history)
    }

    pub(super) fn build_snapshot(&self) -> Vec<Bytes> {
        self.iter().map(|record| record.bytes.clone()).collect()
    }

    /// The newest record is retained whatever its size, so that the last write can always be
    /// undone.
    pub(super) fn push(&mut self, record: Record) {
        self.bytes += record.bytes.len();
        self.records
            .push_back((record.build_bloom_filter(), Arc::new(record)));
        while (self.len() > RECORDS_MAX || self.bytes > RECORD_BYTES_MAX && self.len() > 1)
            && let Some((_, oldest)) = self.records.pop_front()
        {
            self.bytes -= oldest.bytes.len();
        }
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
        self.records.iter().map(|(_, record)| record)
    }

    pub fn get(&self, generation: u64) -> Option<&Arc<Record>> {
        let first = self.records.front()?.1.data.generation;
        let index = usize::try_from(generation.checked_sub(first)?).ok()?;
        self.records.get(index).map(|(_, record)| record)
    }

    /// Returns the generation that last wrote `part`, or 0 if no retained record did.
    pub(super) fn find_last_write(&self, part: Part<'_>) -> u64 {
        let expected_bits = get_bloom_bits(part);
        let mut newest_first = self
            .records
            .leaves()
            .rev()
            .flat_map(|leaf| leaf.iter().rev());
        newest_first
            .find(|(filter, record)| {
                filter & expected_bits == expected_bits && record.has_written(part)
            })
            .map_or(0, |(_, record)| record.data.generation)
    }
}

impl State {
    /// A condition that holds until `part` next changes. `None` if `part` has changed since
    /// `generation`, or if the history no longer covers every write since then.
    pub fn build_unchanged_condition(&self, part: Part<'_>, generation: u64) -> Option<Condition> {
        let version = self.get_version(part);
        let last_write =
            version.map_or_else(|| self.history.find_last_write(part), |it| it.generation);
        (last_write.max(self.oldest_generation()) <= generation).then(|| Condition {
            part: part.into(),
            versions: version.into_iter().collect(),
            any: version.is_none(),
            negated: version.is_none(),
        })
    }
}
