//! The entries since the last snapshot, as raft-rs reads them.

use std::collections::VecDeque;

use prost::Message;
use raft::eraftpb::{Entry, Snapshot, SnapshotMetadata};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use super::snapshot::SnapshotHeader;

/// How much log is retained before a snapshot, so that a slightly lagging follower needs no snapshot.
const TAIL_BYTES: usize = 4 << 20;

pub struct MemoryStorage {
    initial: RaftState,
    /// The index and term of the entry before the first.
    compacted_position: (u64, u64),
    entries: VecDeque<Entry>,
    /// The header of the snapshot on disk.
    pub header: SnapshotHeader,
}

fn compute_entry_size(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.data.len()
}

impl MemoryStorage {
    pub fn new(header: SnapshotHeader, initial: RaftState, entries: Vec<Entry>) -> Self {
        Self {
            initial,
            compacted_position: (header.index, header.term),
            entries: entries.into(),
            header,
        }
    }

    pub fn append(&mut self, entries: Vec<Entry>) {
        if let Some(first) = entries.first() {
            self.entries
                .truncate((first.index - self.compacted_position.0 - 1) as usize);
            self.entries.extend(entries);
        }
    }

    pub fn entries_after(&self, index: u64) -> impl Iterator<Item = &Entry> {
        self.entries
            .range((index - self.compacted_position.0) as usize..)
    }

    pub fn get_entry(&self, index: u64) -> Option<&Entry> {
        self.entries
            .get(index.checked_sub(self.compacted_position.0 + 1)? as usize)
    }

    pub fn compute_size(&self) -> usize {
        self.entries.iter().map(compute_entry_size).sum()
    }

    pub fn compact(&mut self, header: SnapshotHeader) {
        let covered = (header.index - self.compacted_position.0) as usize;
        let mut bytes = 0;
        let retained = self.entries.range(..covered).rev().take_while(|entry| {
            bytes += compute_entry_size(entry);
            bytes <= TAIL_BYTES
        });
        if let Some(last) = self.entries.drain(..covered - retained.count()).next_back() {
            self.compacted_position = (last.index, last.term);
        }
        self.header = header;
    }
}

impl Storage for MemoryStorage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.compacted_position.0 {
            return Err(StorageError::Compacted.into());
        }
        let (limit, mut bytes) = (max_size.into().unwrap_or(u64::MAX), 0);
        let within_limit = self
            .entries_after(low - 1)
            .take((high - low) as usize)
            .take_while(|entry| {
                bytes += entry.encoded_len() as u64;
                entry.index == low || bytes <= limit
            });
        Ok(within_limit.cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index
            .checked_sub(self.compacted_position.0)
            .ok_or(StorageError::Compacted)?
        {
            0 => Ok(self.compacted_position.1),
            position => Ok(self
                .entries
                .get(position as usize - 1)
                .ok_or(StorageError::Unavailable)?
                .term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.compacted_position.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.compacted_position.0 + self.entries.len() as u64)
    }

    /// Returns only the metadata. The follower downloads the file separately.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let SnapshotHeader {
            index,
            term,
            ref membership,
            ..
        } = self.header;
        let metadata = SnapshotMetadata {
            conf_state: Some(membership.to_conf_state()),
            index,
            term,
        };
        Ok(Snapshot {
            data: Vec::new(),
            metadata: Some(metadata),
        })
    }
}
