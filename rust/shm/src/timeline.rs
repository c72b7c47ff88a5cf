//! Counts by key and time bucket, in a ring buffer of cells. The first count of a key in a bucket
//! allocates the next cell, so idle keys and buckets use no space, and nothing needs clearing.
//!
//! An index points to the current bucket's cells. Two racing processes may each allocate a cell for
//! one key, which is harmless because readers sum the cells.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::control_block::ControlBlock;
use crate::sparse::SparseFile;

/// The file starts with the number of cells ever allocated, and the number backed by memory.
const INDEX_START: usize = 64;
const CELLS_PER_INDEX_ENTRY: usize = 8;
const WAYS: usize = 16;
const CELL_BYTES: usize = 16;
const RESERVE_CELLS: usize = 4096;

pub struct Timeline {
    file: SparseFile,
    /// A power of two.
    cells: usize,
}

/// An index entry is a time bucket and a cell index. A cell is a key, then a time bucket and a
/// count.
#[inline]
fn pack_word(time_bucket: u32, low: u32) -> u64 {
    u64::from(time_bucket) << 32 | u64::from(low)
}

#[inline]
fn unpack_word(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl Timeline {
    pub fn open(control_block: &ControlBlock, name: &str, cells: usize) -> io::Result<Self> {
        assert!(cells.is_power_of_two() && cells >= RESERVE_CELLS);
        let start = Self::cells_start(cells);
        let file = SparseFile::open(control_block, name, start, start + cells * CELL_BYTES)?;
        Ok(Self { file, cells })
    }

    #[inline]
    fn cells_start(cells: usize) -> usize {
        INDEX_START + cells / CELLS_PER_INDEX_ENTRY * 8
    }

    fn allocated(&self) -> &AtomicU64 {
        &self.file.get_words(0, 1)[0]
    }

    fn reserved(&self) -> &AtomicU64 {
        &self.file.get_words(8, 1)[0]
    }

    #[inline]
    fn get_cell(&self, cell_index: usize) -> (&AtomicU64, &AtomicU64) {
        let start = Self::cells_start(self.cells) + cell_index * CELL_BYTES;
        let words = self.file.get_words(start, 2);
        (&words[0], &words[1])
    }

    /// Adds one. Returns false if `time_bucket` has too many keys, or there is no memory.
    #[inline]
    pub fn increment(&self, key: u64, time_bucket: u32) -> bool {
        let entries = self.cells / CELLS_PER_INDEX_ENTRY;
        let index: &[AtomicU64] = self.file.get_words(INDEX_START, entries);
        let first = ((key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        for way in first..first + WAYS {
            let entry = &index[way & (entries - 1)];
            let (entry_bucket, cell_index) = unpack_word(entry.load(Ordering::Acquire));
            if entry_bucket != time_bucket {
                return self.allocate_cell(entry, key, time_bucket).is_some();
            }
            let (stored_key, count) = self.get_cell(cell_index as usize);
            if stored_key.load(Ordering::Acquire) == key {
                count.fetch_add(1, Ordering::Relaxed);
                return true;
            }
        }
        false
    }

    #[cold]
    fn allocate_cell(&self, entry: &AtomicU64, key: u64, time_bucket: u32) -> Option<()> {
        let cell_index = loop {
            let allocated = self.allocated().load(Ordering::Acquire);
            let cell_index = allocated as usize % self.cells;
            if cell_index as u64 >= self.reserved().load(Ordering::Acquire) {
                let start = Self::cells_start(self.cells) + cell_index * CELL_BYTES;
                self.file.reserve(start, RESERVE_CELLS * CELL_BYTES)?;
                let end = (cell_index + RESERVE_CELLS) as u64;
                self.reserved().fetch_max(end, Ordering::AcqRel);
            }
            let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
            let swapped =
                self.allocated()
                    .compare_exchange(allocated, allocated + 1, success, failure);
            if swapped.is_ok() {
                break cell_index;
            }
        };
        let (stored_key, count) = self.get_cell(cell_index);
        count.store(0, Ordering::Release);
        stored_key.store(key, Ordering::Release);
        count.store(pack_word(time_bucket, 1), Ordering::Release);
        entry.store(pack_word(time_bucket, cell_index as u32), Ordering::Release);
        Some(())
    }

    /// Calls `callback` with each key, time bucket and count from `first_bucket` on. Returns the first
    /// complete bucket, which is a later one if the ring buffer has wrapped since.
    pub fn read(&self, first_bucket: u32, mut callback: impl FnMut(u64, u32, u32)) -> u32 {
        // An allocated cell holds its previous bucket until it is written, and a process may be
        // descheduled between reading the clock and counting. So one old cell does not end the
        // scan.
        const OLD_CELLS_AT_END: usize = 1024;
        let allocated = self.allocated().load(Ordering::Acquire) as usize;
        let (mut old_cells, mut last_bucket) = (0, 0);
        for position in (allocated.saturating_sub(self.cells)..allocated).rev() {
            let (stored_key, count) = self.get_cell(position % self.cells);
            let before = unpack_word(count.load(Ordering::Acquire)).0;
            let key = stored_key.load(Ordering::Acquire);
            let (time_bucket, count) = unpack_word(count.load(Ordering::Acquire));
            if time_bucket != before || count == 0 {
                continue;
            }
            last_bucket = time_bucket;
            if time_bucket >= first_bucket {
                old_cells = 0;
                callback(key, time_bucket, count);
            } else if old_cells == OLD_CELLS_AT_END {
                break;
            } else {
                old_cells += 1;
            }
        }
        if allocated > self.cells {
            first_bucket.max(last_bucket + 1)
        } else {
            first_bucket
        }
    }
}
