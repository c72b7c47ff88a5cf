//! Reads a log past its corrupt records. Only a forced recovery does this, because the result may be
//! a state that never existed: each later write is validated again, without the lost ones.

use std::ops::RangeInclusive;

use prost::Message;
use raft::eraftpb::Entry;

use super::mirror::{get_mirror_name, read_if_present};
use super::segment::{Record, SegmentId};
use super::snapshot::SnapshotHeader;
use crate::disk::Disk;
use crate::error::ReplicaError;

#[derive(Clone, Default)]
pub struct RecoveredLog {
    /// In index order, possibly with gaps.
    pub entries: Vec<Entry>,
    /// The term and index of the last entry that is known to have existed.
    pub last_position: (u64, u64),
    /// How many entries up to `last_position` are unreadable.
    pub lost_count: u64,
    pub commit_index: u64,
}

impl RecoveredLog {
    pub fn read(disk: &dyn Disk, header: &SnapshotHeader) -> Result<Self, ReplicaError> {
        let names = disk.list()?;
        let (mut entries, mut commit_index) = (Vec::<Entry>::new(), header.index);
        let mut last_term = header.term;
        // Scanning more numbers than there are files skips over missing segments.
        for number in (header.first_segment..).take(2 * names.len()) {
            let id = SegmentId {
                log_id: header.log_id,
                number,
            };
            let mirror = read_if_present(disk, &get_mirror_name(&id.name())).unwrap_or_default();
            let copies =
                [read_if_present(disk, &id.name())?, mirror].map(Option::unwrap_or_default);
            for record in id.scan_valid_bodies(&copies).flat_map(Record::decode) {
                commit_index = commit_index.max(record.hard_state.map_or(0, |state| state.commit));
                for entry in record.entries {
                    last_term = entry.term.max(header.term);
                    entries
                        .truncate(entries.partition_point(|previous| previous.index < entry.index));
                    entries.extend((entry.index > header.index).then_some(entry));
                }
            }
        }
        let last_index = entries.last().map_or(0, |it| it.index).max(commit_index);
        Ok(Self {
            lost_count: last_index - header.index - entries.len() as u64,
            last_position: (last_term, last_index),
            commit_index,
            entries,
        })
    }

    fn find_entry(&self, index: u64) -> Result<usize, usize> {
        self.entries
            .binary_search_by_key(&index, |entry| entry.index)
    }

    /// The indexes that follow the snapshot, whether or not their entries are readable.
    fn list_indexes(&self) -> RangeInclusive<u64> {
        let (count, last_index) = (
            self.entries.len() as u64 + self.lost_count,
            self.last_position.1,
        );
        last_index - count + 1..=last_index
    }

    pub fn list_lost_indexes(&self) -> impl Iterator<Item = u64> {
        let lost = self
            .list_indexes()
            .filter(|&index| self.find_entry(index).is_err());
        lost.take(self.lost_count as usize)
    }

    pub fn get_committed_entry(&self, index: u64) -> Option<&Entry> {
        (self.entries.get(self.find_entry(index).ok()?)).filter(|_| index <= self.commit_index)
    }

    /// Inserts a peer's copy of a committed entry, if it is a lost one.
    pub fn restore_entry(&mut self, entry: Entry) {
        if self.list_indexes().contains(&entry.index)
            && let Err(position) = self.find_entry(entry.index)
        {
            self.entries.insert(position, entry);
            self.lost_count -= 1;
        }
    }
}
