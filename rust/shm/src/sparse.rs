//! A sparse shared file, which uses memory only for its reserved ranges.

use std::fs::File;
use std::io;

use crate::control_block::ControlBlock;
use crate::mapping::{self, Atomic, Mapping};

pub struct SparseFile {
    file: File,
    mapping: Mapping,
}

impl SparseFile {
    /// Only the first `reserved_bytes` may be accessed without [`SparseFile::reserve`].
    pub fn open(
        control_block: &ControlBlock,
        name: &str,
        reserved_bytes: usize,
        bytes: usize,
    ) -> io::Result<Self> {
        let (file, _) = control_block.open_shared_file(name, reserved_bytes)?;
        file.set_len(bytes as u64)?;
        let mapping = Mapping::new(&file)?;
        Ok(Self { file, mapping })
    }

    /// `None` if the file system is full.
    pub fn reserve(&self, start: usize, bytes: usize) -> Option<()> {
        mapping::reserve(&self.file, start, bytes).ok()
    }

    #[inline]
    pub fn get_words<A: Atomic>(&self, start: usize, count: usize) -> &[A] {
        self.mapping
            .atomics(start, count)
            .expect("within the length set when opened")
    }
}
