//! Publishing generations. The caller makes sure that there is one writer at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::board::{Board, Shelf, private_file};
use crate::key::{Key, NAME_BYTES_MAX};
use crate::mapping;
use crate::segment::{
    COMMIT_BYTES, Field, HEADER_BYTES, Probe, RECORD_HEADER_BYTES, Segment, Stamp, TOMBSTONE, WORD,
    descriptor,
};

const SLOTS_MIN: usize = 2048;
const SPARE_BYTES_MIN: usize = 256 << 10;
const RESERVE_STEP_BYTES: usize = 32 << 10;

/// The segment cannot take this generation: call [`Writer::rebuild`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the route table has no room")]
pub struct Full;

pub struct Writer {
    board: Arc<Board>,
    shelf: Shelf,
    /// `None` when the published segment is missing or cannot be added to.
    open: Option<Open>,
}

struct Open {
    file: File,
    segment: Segment,
    tail: usize,
    reserved: usize,
    slots_used: usize,
}

/// Changes that no reader sees until they are committed.
pub struct Transaction<'a>(&'a mut Open);

fn record_bytes(key: Key<'_>, value: &[u8]) -> usize {
    (RECORD_HEADER_BYTES + key.stored_name_length() + value.len()).next_multiple_of(WORD)
}

impl Writer {
    /// Takes over whatever the last writer published.
    pub fn new(board: Arc<Board>, shelf: Shelf) -> Self {
        Self {
            open: Open::adopt(&board, shelf),
            board,
            shelf,
        }
    }

    /// The published stamp, if [`Writer::update`] can build on it.
    pub fn stamp(&self) -> Option<Stamp> {
        self.open.as_ref().map(|open| open.segment.view().stamp())
    }

    /// Publishes the changes that `change` makes, all at once.
    pub fn update(
        &mut self,
        stamp: Stamp,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<(), Full>,
    ) -> Result<(), Full> {
        let mut open = self.open.take().ok_or(Full)?;
        open.write(stamp, change)?;
        self.open = Some(open);
        Ok(())
    }

    /// Publishes a new segment with just the entries that `list` gives. It is called twice, first
    /// to measure them. On failure the old segment stays as it was.
    pub fn rebuild(
        &mut self,
        stamp: Stamp,
        mut list: impl FnMut(&mut dyn FnMut(Key<'_>, &[u8])),
    ) -> io::Result<()> {
        let (mut count, mut bytes) = (0, 0);
        list(&mut |key, value| {
            count += 1;
            bytes += record_bytes(key, value);
        });
        let published = self.board.segment(self.shelf);
        self.open = None;
        self.board.sweep(self.shelf)?;
        let id = fastrand::u64(1..);
        let file = private_file()
            .create_new(true)
            .open(self.board.segment_path(self.shelf, id))?;
        let built = Open::create(file, count, bytes).and_then(|mut open| {
            let fill = |transaction: &mut Transaction<'_>| {
                let mut outcome = Ok(());
                list(&mut |key, value| {
                    if outcome.is_ok() {
                        outcome = transaction.put(key, Some(value));
                    }
                });
                outcome
            };
            open.write(stamp, fill).map_err(io::Error::other)?;
            published.store(id, Ordering::Release);
            self.open = Some(open);
            Ok(())
        });
        built.and(self.board.sweep(self.shelf))
    }

    /// Leaves readers with no routes.
    pub fn withdraw(&mut self) -> io::Result<()> {
        self.open = None;
        self.board.segment(self.shelf).store(0, Ordering::Release);
        self.board.sweep(self.shelf)
    }
}

impl Open {
    fn adopt(board: &Board, shelf: Shelf) -> Option<Self> {
        let path = board.segment_path(shelf, board.segment(shelf).load(Ordering::Acquire));
        let file = private_file().open(path).ok()?;
        let segment = Segment::map(&file).ok()?;
        let view = segment.view();
        let (tail, slots_used) = (view.head as usize * WORD + COMMIT_BYTES, view.commit().1);
        let clean = segment.field(Field::Dirty).load(Ordering::Acquire) == 0;
        clean.then_some(Self {
            file,
            segment,
            tail,
            reserved: tail,
            slots_used,
        })
    }

    /// Half as much again in slots and bytes makes the cost of rebuilding constant per write.
    fn create(file: File, count: usize, bytes: usize) -> io::Result<Self> {
        let slot_count = (count * 2).max(SLOTS_MIN);
        let tail = HEADER_BYTES + slot_count * WORD;
        let reserved = tail + bytes + COMMIT_BYTES;
        file.set_len((reserved + (bytes / 2).max(SPARE_BYTES_MIN)) as u64)?;
        mapping::reserve(&file, 0, reserved)?;
        for (field, value) in [
            (Field::Seed, fastrand::u32(..)),
            (Field::SlotCount, slot_count as u32),
        ] {
            file.write_all_at(&value.to_ne_bytes(), (field as usize * WORD) as u64)?;
        }
        Ok(Self {
            segment: Segment::map(&file)?,
            file,
            tail,
            reserved,
            slots_used: 0,
        })
    }

    fn write(
        &mut self,
        stamp: Stamp,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<(), Full>,
    ) -> Result<(), Full> {
        self.segment.field(Field::Dirty).store(1, Ordering::SeqCst);
        change(&mut Transaction(self))?;
        let words = [
            stamp.cluster_id,
            stamp.generation,
            stamp.digest,
            self.slots_used as u64,
        ];
        let (position, bytes) = self.allocate(COMMIT_BYTES)?;
        bytes.copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
        self.segment
            .field(Field::Head)
            .store(position, Ordering::Release);
        self.segment.field(Field::Dirty).store(0, Ordering::Release);
        Ok(())
    }

    fn allocate(&mut self, length: usize) -> Result<(u32, &mut [u8]), Full> {
        let (start, end, size) = (self.tail, self.tail + length, self.segment.mapping.size());
        if end > self.reserved && end <= size {
            let reserved = (end + RESERVE_STEP_BYTES).min(size);
            mapping::reserve(&self.file, start, reserved - start).map_err(|_| Full)?;
            self.reserved = reserved;
        }
        self.tail = end;
        Ok((
            (start / WORD) as u32,
            self.segment.mapping.bytes_mut(start, length).ok_or(Full)?,
        ))
    }
}

impl Transaction<'_> {
    /// Sets `key`, or deletes it. A name has at most 255 bytes, and a value under 2 MiB.
    pub fn put(&mut self, key: Key<'_>, value: Option<&[u8]>) -> Result<(), Full> {
        let mut buffer = [0; NAME_BYTES_MAX];
        let key = if key.space.is_inline() {
            key
        } else {
            key.encode_extended(&mut buffer).ok_or(Full)?
        };
        let open = &mut *self.0;
        let Probe {
            index,
            tag,
            position: previous,
        } = open.segment.probe(key).ok_or(Full)?;
        if previous == 0 {
            if value.is_none() {
                return Ok(());
            }
            open.slots_used += 1;
        }
        let (length, value) = value.map_or((TOMBSTONE, &[][..]), |value| (value.len(), value));
        if open.slots_used > open.segment.slots().len() / 4 * 3 || value.len() >= TOMBSTONE {
            return Err(Full);
        }
        let (position, record) = open.allocate(record_bytes(key, value))?;
        let header = u64::from(descriptor(key, length)) << 32 | u64::from(previous);
        let mut rest = record;
        for part in [&header.to_ne_bytes(), key.name, value] {
            rest.split_off_mut(..part.len())
                .ok_or(Full)?
                .copy_from_slice(part);
        }
        open.segment.slots()[index].store(tag | position, Ordering::Release);
        Ok(())
    }
}
