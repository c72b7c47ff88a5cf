//! The log on disk: a chain of segments, each sealed before the next is used.

use std::collections::VecDeque;
use std::sync::Arc;

use prost::Message;
use raft::eraftpb::{Entry, HardState};

use super::envelope::PREAMBLE_BYTES;
use super::mirror::{Repair, get_primary_name, read_if_present};
use super::segment::{self, Record, SEGMENT_BYTES, SegmentId};
use super::segment_pair::{SegmentWriter, configure_mirrors, list_file_names, read_segment};
use super::snapshot::SnapshotHeader;
use crate::disk::Disk;
use crate::error::ReplicaError;

const RECORD_BYTES_TARGET: usize = SEGMENT_BYTES / 4;
const SEAL_BYTES: usize = 24;

pub struct Log {
    disk: Arc<dyn Disk>,
    /// Oldest first, each with the highest index written to it.
    segments: VecDeque<(SegmentId, u64)>,
    file: SegmentWriter,
    is_mirrored: bool,
    end_offset: usize,
    synced_offset: usize,
    hard_state: HardState,
}

/// The contents of the log after a snapshot, up to any corruption.
#[derive(Default)]
pub struct Replay {
    pub entries: Vec<Entry>,
    pub hard_state: HardState,
    segments: VecDeque<(SegmentId, u64)>,
    end_offset: usize,
    /// For each segment, the offset up to which it is known to be durable, and the bytes that follow.
    unsynced: Vec<(SegmentId, usize, Vec<u8>)>,
}

impl Replay {
    pub fn empty(hard_state: HardState) -> Self {
        Self {
            hard_state,
            ..Self::default()
        }
    }

    /// Reads without writing. After an error, `self` holds the records that precede it.
    pub fn read(
        &mut self,
        disk: &dyn Disk,
        header: &SnapshotHeader,
        repairs: &mut Vec<Repair>,
    ) -> Result<(), ReplicaError> {
        let result = self.read_segments(disk, header, repairs);
        let (last_index, last_term) = self
            .entries
            .last()
            .map_or((header.index, header.term), |e| (e.index, e.term));
        let state = &mut self.hard_state;
        if state.term < last_term {
            (state.term, state.vote) = (last_term, 0);
        }
        let committed = state.commit;
        state.commit = committed.clamp(header.index, last_index);
        result?;
        if committed > last_index {
            return Err(ReplicaError::corruption(
                "the log",
                "committed entries are missing",
            ));
        }
        Ok(())
    }

    fn read_segments(
        &mut self,
        disk: &dyn Disk,
        header: &SnapshotHeader,
        repairs: &mut Vec<Repair>,
    ) -> Result<(), ReplicaError> {
        let mut id = SegmentId {
            log_id: header.log_id,
            number: header.first_segment,
        };
        loop {
            let corruption = |reason| ReplicaError::corruption(&id.name(), reason);
            let (mut bytes, contents) = read_segment(disk, id, repairs)?;
            if !contents.records.is_empty() {
                // A segment is used only once the one before it is synced.
                self.unsynced.clear();
            }
            let (mut highest_index, mut sealed) = (0, false);
            for record in contents.records {
                for entry in record.entries {
                    highest_index = highest_index.max(entry.index);
                    let position = entry.index.saturating_sub(header.index + 1) as usize;
                    if position > self.entries.len() {
                        return Err(corruption("entries are missing"));
                    }
                    self.entries.truncate(position);
                    self.entries
                        .extend((entry.index > header.index).then_some(entry));
                }
                self.hard_state = record.hard_state.unwrap_or(self.hard_state.clone());
                sealed = record.seal;
            }
            self.segments.push_back((id, highest_index));
            contents.corruption.map_or(Ok(()), Err)?;
            if !sealed
                && read_if_present(disk, &id.next().name())?
                    .is_some_and(|next| id.next().has_records(&next))
            {
                return Err(corruption("its end is missing"));
            }
            bytes.truncate(contents.end);
            if contents.torn {
                log::warn!("{} ends in a torn write, which is dropped", id.name());
                bytes.resize(SEGMENT_BYTES, 0);
            }
            self.end_offset = contents.end;
            self.unsynced.push((
                id,
                contents.synced_offset,
                bytes.split_off(contents.synced_offset),
            ));
            if !sealed {
                return Ok(());
            }
            id = id.next();
        }
    }
}

impl Log {
    pub fn create(
        disk: Arc<dyn Disk>,
        header: &SnapshotHeader,
        hard_state: HardState,
    ) -> Result<Self, ReplicaError> {
        let id = SegmentId {
            log_id: header.log_id,
            number: header.first_segment,
        };
        let is_mirrored = header.is_log_mirrored();
        let file = SegmentWriter::create(&*disk, id, is_mirrored)?;
        let mut log = Self {
            disk,
            segments: [(id, 0)].into(),
            file,
            is_mirrored,
            end_offset: PREAMBLE_BYTES,
            synced_offset: PREAMBLE_BYTES,
            hard_state,
        };
        log.rewrite_hard_state()?;
        Ok(log)
    }

    /// The repairs that reading `replay` found must have been applied.
    pub fn resume(
        disk: Arc<dyn Disk>,
        header: &SnapshotHeader,
        replay: &Replay,
    ) -> Result<Self, ReplicaError> {
        let (segments, end_offset) = (replay.segments.clone(), replay.end_offset);
        let is_mirrored = header.is_log_mirrored();
        configure_mirrors(&*disk, segments.iter().map(|it| it.0), is_mirrored)?;
        // Rewritten, because after a failed sync the page cache returns bytes that are never stored.
        for (id, offset, bytes) in &replay.unsynced {
            let file = SegmentWriter::open(&*disk, *id, is_mirrored)?;
            file.write(*offset, bytes)?;
            file.sync()?;
        }
        let last_id = segments.back().expect("a replay has a segment").0;
        let file = SegmentWriter::open(&*disk, last_id, is_mirrored)?;
        let hard_state = replay.hard_state.clone();
        let mut log = Self {
            disk,
            segments,
            file,
            is_mirrored,
            end_offset,
            synced_offset: end_offset,
            hard_state,
        };
        log.rewrite_hard_state()?;
        Ok(log)
    }

    /// Starts or stops mirroring, after the number of voters has changed.
    pub fn set_mirrored(&mut self, is_mirrored: bool) -> Result<(), ReplicaError> {
        if is_mirrored != self.is_mirrored {
            self.sync()?;
            let ids = self.segments.iter().map(|&(id, _)| id);
            configure_mirrors(&*self.disk, ids, is_mirrored)?;
            let last_id = self.segments.back().expect("a log has a segment").0;
            self.file = SegmentWriter::open(&*self.disk, last_id, is_mirrored)?;
            self.is_mirrored = is_mirrored;
        }
        Ok(())
    }

    /// Appends the hard state again, so that older segments can be removed.
    fn rewrite_hard_state(&mut self) -> Result<(), ReplicaError> {
        self.append(&[], Some(self.hard_state.clone()))?;
        self.sync()
    }

    /// Writes without syncing. Each record carries the commit index, capped at its last entry, so
    /// that a torn write never leaves entries without the commits that they imply.
    pub fn append(
        &mut self,
        entries: &[Entry],
        hard_state: Option<HardState>,
    ) -> Result<(), ReplicaError> {
        let (mut record, mut bytes) = (Record::default(), 0);
        for entry in entries {
            if bytes >= RECORD_BYTES_TARGET {
                record.hard_state = hard_state.clone().map(|state| HardState {
                    commit: state.commit.min(entry.index - 1),
                    ..state
                });
                self.append_record(std::mem::take(&mut record))?;
                bytes = 0;
            }
            bytes += entry.encoded_len();
            record.entries.push(entry.clone());
        }
        record.hard_state = hard_state;
        if record == Record::default() {
            Ok(())
        } else {
            self.append_record(record)
        }
    }

    fn append_record(&mut self, record: Record) -> Result<(), ReplicaError> {
        if self.end_offset + segment::compute_record_size(&record) + SEAL_BYTES > SEGMENT_BYTES {
            self.rotate_segment()?;
        }
        self.write(&record)?;
        if let Some(hard_state) = record.hard_state {
            self.hard_state = hard_state;
        }
        Ok(())
    }

    fn write(&mut self, record: &Record) -> Result<(), ReplicaError> {
        let (id, highest_index) = self.segments.back_mut().expect("a log has a segment");
        let bytes = id.encode(self.end_offset, self.synced_offset, record);
        self.file.write(self.end_offset, &bytes)?;
        self.end_offset += bytes.len();
        *highest_index = record
            .entries
            .last()
            .map_or(0, |entry| entry.index)
            .max(*highest_index);
        Ok(())
    }

    fn rotate_segment(&mut self) -> Result<(), ReplicaError> {
        let id = self.segments.back().expect("a log has a segment").0.next();
        let next = SegmentWriter::create(&*self.disk, id, self.is_mirrored)?;
        self.write(&Record {
            seal: true,
            ..Record::default()
        })?;
        self.sync()?;
        self.segments.push_back((id, 0));
        (self.file, self.end_offset, self.synced_offset) = (next, PREAMBLE_BYTES, PREAMBLE_BYTES);
        self.rewrite_hard_state()
    }

    pub fn sync(&mut self) -> Result<(), ReplicaError> {
        if self.synced_offset < self.end_offset {
            self.file.sync()?;
            self.synced_offset = self.end_offset;
        }
        Ok(())
    }

    /// The first segment that a snapshot at `index` still needs.
    pub fn find_first_segment_after(&self, index: u64) -> u64 {
        let needed = self
            .segments
            .iter()
            .find(|&&(_, highest_index)| highest_index > index);
        needed
            .or(self.segments.back())
            .expect("a log has a segment")
            .0
            .number
    }

    /// Drops the segments numbered below `first`, and returns their file names.
    pub fn release_segments_before(&mut self, first: u64) -> Vec<String> {
        let count = self.segments.partition_point(|(id, _)| id.number < first);
        self.segments
            .drain(..count)
            .flat_map(|(id, _)| list_file_names(id, self.is_mirrored))
            .collect()
    }

    pub fn uses_file(&self, file: &str) -> bool {
        let name = get_primary_name(file);
        self.segments.iter().any(|(id, _)| id.name() == name)
    }
}
