//! A few timestamps for each key, which any process may write. When the table is full, the key that was
//! written longest ago is evicted.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::control_block::ControlBlock;
use crate::mapping::Mapping;
use crate::slots::KeySlots;

const WAYS: usize = 32;
const COLUMNS: usize = 3;

/// The keys, and then each slot's timestamps.
pub struct TimestampTable {
    mapping: Mapping,
    slot_count: usize,
}

impl TimestampTable {
    pub fn open(control_block: &ControlBlock, name: &str, slot_count: usize) -> io::Result<Self> {
        let (_, mapping) = control_block.open_shared_file(name, (1 + COLUMNS) * slot_count * 8)?;
        Ok(Self {
            mapping,
            slot_count,
        })
    }

    fn get_words(&self, start: usize, count: usize) -> &[AtomicU64] {
        let words = self.mapping.atomics(start * 8, count);
        words.expect("reserved when opened")
    }

    fn keys(&self) -> KeySlots<'_, WAYS> {
        KeySlots(self.get_words(0, self.slot_count))
    }

    fn get_row(&self, slot: usize) -> &[AtomicU64] {
        self.get_words(self.slot_count + slot * COLUMNS, COLUMNS)
    }

    fn read_row(&self, slot: usize) -> [u64; COLUMNS] {
        std::array::from_fn(|column| self.get_row(slot)[column].load(Ordering::Relaxed))
    }

    /// A timestamp that was never set is 0.
    pub fn get(&self, key: u64) -> [u64; COLUMNS] {
        let slot = self.keys().find(key);
        slot.map(|slot| self.read_row(slot)).unwrap_or_default()
    }

    pub fn set(&self, key: u64, column: usize, time_ms: u64) {
        if let Some(slot) = self.keys().find(key).or_else(|| self.claim_slot(key)) {
            self.get_row(slot)[column].store(time_ms, Ordering::Relaxed);
        }
    }

    #[cold]
    fn claim_slot(&self, key: u64) -> Option<usize> {
        let keys = self.keys();
        let oldest =
            (keys.list_slots(key)).min_by_key(|&slot| self.read_row(slot).into_iter().max());
        let slot = keys.claim(key, |slot| Some(slot) == oldest)?;
        for word in self.get_row(slot) {
            word.store(0, Ordering::Relaxed);
        }
        Some(slot)
    }
}
