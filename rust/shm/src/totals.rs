//! A fixed array of counters, sharded by process id to reduce cache line contention.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::control_block::ControlBlock;
use crate::sparse::SparseFile;

const SHARDS: usize = 13;

pub struct Totals {
    file: SparseFile,
    shard_index: usize,
}

impl Totals {
    pub const COUNTERS: usize = 1536;

    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        let bytes = SHARDS * Self::COUNTERS * 8;
        Ok(Self {
            file: SparseFile::open(control_block, "totals", bytes, bytes)?,
            shard_index: std::process::id() as usize % SHARDS,
        })
    }

    #[inline]
    fn shard(&self, shard: usize) -> &[AtomicU64] {
        self.file
            .get_words(shard * Self::COUNTERS * 8, Self::COUNTERS)
    }

    #[inline]
    pub fn add(&self, counter_index: usize, amount: u64) {
        self.shard(self.shard_index)[counter_index].fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self, counter_index: usize) -> u64 {
        (0..SHARDS)
            .map(|shard| self.shard(shard)[counter_index].load(Ordering::Relaxed))
            .sum()
    }
}
