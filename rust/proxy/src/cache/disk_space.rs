//! Whether the cache's disk has space for an entry. nginx closes the client's connection if it cannot
//! write one, and evicts only to make space among its own files.

use std::cell::Cell;

use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};
use waypost_config::Local;

/// For entries that are being written, and those of unknown length. nginx starts to evict before this.
const RESERVED_BYTES: u64 = 32 << 20;
const RESERVED_FILES: u64 = 256;

#[derive(Default)]
pub struct DiskSpaceMonitor {
    was_full: Cell<bool>,
}

impl DiskSpaceMonitor {
    pub fn has_space_for(&self, local: &Local, bytes: u64) -> bool {
        // The worker's monitor thread repairs or reports this.
        if access(&local.cache_dir, AccessFlags::W_OK).is_err() {
            return false;
        }
        // File systems with no limit on inodes report 0.
        let free = statvfs(&local.cache_dir)
            .ok()
            .filter(|disk| disk.files() == 0 || disk.files_available() >= RESERVED_FILES)
            .map(|disk| disk.blocks_available() * disk.fragment_size())
            .and_then(|free| free.checked_sub(RESERVED_BYTES));
        if !self.was_full.replace(free.is_none()) && free.is_none() {
            let dir = local.cache_dir.display();
            log::warn!("there is no free space in {dir}, so responses are not cached");
        }
        let capacity = u64::from(local.cache_size_mb.get()) << 20;
        free.is_some_and(|free| bytes <= free.min(capacity))
    }
}
