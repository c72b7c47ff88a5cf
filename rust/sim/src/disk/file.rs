//! One file's contents, in the page cache and on stable storage.

use std::ops::Range;

const SECTOR_BYTES: usize = 512;
static ZEROS: [u8; 4096] = [0; 4096];

/// Most of a log segment is zeros, which are left out of `bytes` to keep runs fast.
#[derive(Clone, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    pub size: usize,
}

#[derive(Clone, Default)]
pub struct Inode {
    pub cached: Contents,
    pub stored: Contents,
    dirty: Vec<Range<usize>>,
}

impl Contents {
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let existing = self.bytes.get(offset..).unwrap_or_default();
        let mut bytes = Vec::with_capacity(length);
        bytes.extend_from_slice(&existing[..existing.len().min(length)]);
        bytes.resize(length, 0);
        bytes
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let zero_chunks = bytes
            .rchunks(ZEROS.len())
            .take_while(|chunk| **chunk == ZEROS[..chunk.len()]);
        let used = bytes.len() - zero_chunks.map(<[u8]>::len).sum::<usize>();
        if used > 0 && self.bytes.len() < offset + used {
            self.bytes.resize(offset + used, 0);
        }
        if let Some(existing) = self.bytes.get_mut(offset..) {
            let length = existing.len().min(bytes.len());
            existing[..length].copy_from_slice(&bytes[..length]);
        }
        self.size = self.size.max(offset + bytes.len());
    }
}

impl Inode {
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.cached.write(offset, bytes);
        self.dirty
            .push(offset / SECTOR_BYTES..(offset + bytes.len()).div_ceil(SECTOR_BYTES));
    }

    /// Persists the dirty sectors that `is_persisted` selects. As in Linux, the rest are marked
    /// clean.
    pub fn write_back(&mut self, mut is_persisted: impl FnMut() -> bool) {
        let (cached, stored) = (&self.cached, &mut self.stored);
        for sectors in self.dirty.drain(..) {
            let end = cached.bytes.len().min(sectors.end * SECTOR_BYTES);
            for start in (sectors.start * SECTOR_BYTES..end).step_by(SECTOR_BYTES) {
                if is_persisted() {
                    stored.write(start, &cached.bytes[start..end.min(start + SECTOR_BYTES)]);
                }
            }
        }
        if is_persisted() {
            stored.size = cached.size;
        }
    }

    pub fn truncate(&mut self, size: usize) {
        for contents in [&mut self.cached, &mut self.stored] {
            contents.bytes.truncate(size);
            contents.size = contents.size.min(size);
        }
    }

    pub fn flip_random_bit(&mut self, rng: &mut fastrand::Rng) {
        let used = self
            .stored
            .bytes
            .iter()
            .rposition(|&byte| byte != 0)
            .unwrap_or(0);
        self.flip_bit_at(rng.usize(..=used), rng.u8(..8));
    }

    pub fn flip_bit_at(&mut self, position: usize, bit: u8) {
        for contents in [&mut self.cached, &mut self.stored] {
            if let Some(byte) = contents.bytes.get_mut(position) {
                *byte ^= 1 << bit;
            }
        }
    }
}
