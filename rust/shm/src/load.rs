//! The number of open requests to each origin, over all workers. Each process counts in its own
//! shard, which it holds by a file lock, so a killed worker's counts can be cleared exactly.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};

use nix::fcntl::{FcntlArg, fcntl};

use crate::control_block::ControlBlock;
use crate::mapping::Mapping;
use crate::slots::KeySlots;

const SLOTS: usize = 4096;
const SHARDS: usize = 256;
/// After the keys come an in-use flag for each shard, an upper bound on used shards, and the
/// counts.
const FLAGS_START: usize = SLOTS * 8;
const BOUND_START: usize = FLAGS_START + SHARDS * 2;
const COUNTS_START: usize = BOUND_START + 64;

pub struct Load {
    file: File,
    mapping: Mapping,
    /// `None` if every shard was in use, and then this process's requests are not counted.
    shard: Option<usize>,
}

/// Counts as one open request until dropped.
pub struct OpenRequest {
    load: Arc<Load>,
    counter: usize,
}

impl Load {
    pub fn open(control_block: &ControlBlock) -> io::Result<Arc<Self>> {
        let (file, mapping) =
            control_block.open_shared_file("load", COUNTS_START + SLOTS * SHARDS * 2)?;
        let mut load = Self {
            file,
            mapping,
            shard: None,
        };
        load.clear_dead_shards();
        load.shard = (0..SHARDS).find(|&shard| load.set_shard_lock(shard, libc::F_WRLCK));
        if let Some(shard) = load.shard {
            load.clear_shard(shard);
            load.get_words(FLAGS_START, SHARDS)[shard].store(1, Ordering::Release);
            load.get_words(BOUND_START, 1)[0].fetch_max(shard as u16 + 1, Ordering::AcqRel);
        }
        Ok(Arc::new(load))
    }

    fn set_shard_lock(&self, shard: usize, kind: libc::c_int) -> bool {
        let range = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: shard as _,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&range)).is_ok()
    }

    #[inline]
    fn get_words(&self, start: usize, count: usize) -> &[AtomicU16] {
        self.mapping
            .atomics(start, count)
            .expect("reserved when opened")
    }

    #[inline]
    fn keys(&self) -> KeySlots<'_> {
        KeySlots(
            self.mapping
                .atomics::<AtomicU64>(0, SLOTS)
                .expect("reserved when opened"),
        )
    }

    #[inline]
    fn counts(&self) -> &[AtomicU16] {
        self.get_words(COUNTS_START, SLOTS * SHARDS)
    }

    /// Zeroes a shard that this process has locked.
    fn clear_shard(&self, shard: usize) {
        let flag = &self.get_words(FLAGS_START, SHARDS)[shard];
        if flag.load(Ordering::Acquire) != 0 {
            let used = (0..SLOTS).filter(|&slot| self.keys().0[slot].load(Ordering::Relaxed) != 0);
            used.for_each(|slot| self.counts()[slot * SHARDS + shard].store(0, Ordering::Relaxed));
            flag.store(0, Ordering::Release);
        }
    }

    pub fn clear_dead_shards(&self) {
        for (shard, flag) in self.get_words(FLAGS_START, SHARDS).iter().enumerate() {
            if flag.load(Ordering::Acquire) != 0
                && Some(shard) != self.shard
                && self.set_shard_lock(shard, libc::F_WRLCK)
            {
                self.clear_shard(shard);
                self.set_shard_lock(shard, libc::F_UNLCK);
            }
        }
    }

    fn sum_shards(&self, slot: usize) -> u32 {
        let shard_count =
            usize::from(self.get_words(BOUND_START, 1)[0].load(Ordering::Acquire)).min(SHARDS);
        self.counts()[slot * SHARDS..][..shard_count]
            .iter()
            .map(|count| u32::from(count.load(Ordering::SeqCst)))
            .sum()
    }

    pub fn count_open_requests(&self, key: u64) -> u32 {
        self.keys()
            .find(key)
            .map_or(0, |slot| self.sum_shards(slot))
    }

    pub fn begin_request(self: &Arc<Self>, key: u64) -> Option<OpenRequest> {
        let counter =
            self.shard? + self.keys().claim(key, |slot| self.sum_shards(slot) == 0)? * SHARDS;
        self.counts()[counter].fetch_add(1, Ordering::SeqCst);
        Some(OpenRequest {
            load: self.clone(),
            counter,
        })
    }
}

impl OpenRequest {
    /// The open requests to its origin, this one included. Of two concurrent callers, at least one
    /// sees the other's request, so checking a limit with this never exceeds it.
    pub fn count_all(&self) -> u32 {
        self.load.sum_shards(self.counter / SHARDS)
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.load.counts()[self.counter].fetch_sub(1, Ordering::Relaxed);
    }
}
