//! A file mapped into several processes, with every access checked against its bounds.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::slice;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

pub struct Mapping(MmapRaw);

/// Allocates the pages of a range of `file`. Otherwise a store on a full disk raises SIGBUS.
pub fn reserve(file: &File, start: usize, length: usize) -> io::Result<()> {
    Ok(nix::fcntl::posix_fallocate(file, start as _, length as _)?)
}

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        MmapOptions::new().map_raw(file).map(Self)
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn get_pointer<T>(&self, start: usize, count: usize) -> Option<*mut T> {
        let end = start.checked_add(count.checked_mul(size_of::<T>())?)?;
        let fits = end <= self.0.len() && start.is_multiple_of(align_of::<T>());
        fits.then(|| self.0.as_mut_ptr().wrapping_add(start).cast())
    }

    /// Returns bytes that the writer has published.
    #[inline]
    pub fn bytes(&self, start: usize, length: usize) -> Option<&[u8]> {
        let pointer = self.get_pointer(start, length)?;
        // SAFETY: in bounds, and the writer never stores to bytes that it has made reachable.
        Some(unsafe { slice::from_raw_parts(pointer, length) })
    }

    /// Bytes that no reader can reach yet.
    pub fn bytes_mut(&mut self, start: usize, length: usize) -> Option<&mut [u8]> {
        let pointer = self.get_pointer(start, length)?;
        // SAFETY: in bounds; there is one writer, and it links bytes only after filling them.
        Some(unsafe { slice::from_raw_parts_mut(pointer, length) })
    }

    #[inline]
    pub fn atomics<A: Atomic>(&self, start: usize, count: usize) -> Option<&[A]> {
        let pointer = self.get_pointer(start, count)?;
        // SAFETY: in bounds and aligned, and every process reaches these words as atomics.
        Some(unsafe { slice::from_raw_parts(pointer, count) })
    }
}

/// A type for which every bit pattern is valid, and which may change under a shared reference.
pub trait Atomic {}

impl Atomic for AtomicU16 {}
impl Atomic for AtomicU32 {}
impl Atomic for AtomicU64 {}
