//! Counts pending operations on the state directory, so that a slow disk is never taken for a stuck
//! thread. A thread's state does not show that wait on every file system.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use waypost_cluster::{Disk, DiskFile};

static PENDING_OPERATION_COUNT: AtomicUsize = AtomicUsize::new(0);

struct PendingOperation;

impl Drop for PendingOperation {
    fn drop(&mut self) {
        PENDING_OPERATION_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

pub fn track_disk_operation<T>(operation: impl FnOnce() -> T) -> T {
    PENDING_OPERATION_COUNT.fetch_add(1, Ordering::Relaxed);
    let _pending = PendingOperation;
    operation()
}

pub fn is_disk_operation_pending() -> bool {
    PENDING_OPERATION_COUNT.load(Ordering::Relaxed) != 0
}

/// Tracks every operation on a disk and on its files.
pub struct TrackedDisk<D>(pub D);

struct TrackedFile(Box<dyn DiskFile>);

fn open_tracked_file(
    open: impl FnOnce() -> io::Result<Box<dyn DiskFile>>,
) -> io::Result<Box<dyn DiskFile>> {
    Ok(Box::new(TrackedFile(track_disk_operation(open)?)))
}

impl<D: Disk> Disk for TrackedDisk<D> {
    fn list(&self) -> io::Result<Vec<String>> {
        track_disk_operation(|| self.0.list())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        open_tracked_file(|| self.0.open(name))
    }

    fn open_to_write(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        open_tracked_file(|| self.0.open_to_write(name))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        open_tracked_file(|| self.0.create(name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        track_disk_operation(|| self.0.rename(from, to))
    }

    fn link(&self, from: &str, to: &str) -> io::Result<()> {
        track_disk_operation(|| self.0.link(from, to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        track_disk_operation(|| self.0.remove(name))
    }

    fn sync(&self) -> io::Result<()> {
        track_disk_operation(|| self.0.sync())
    }
}

impl DiskFile for TrackedFile {
    fn size(&self) -> io::Result<usize> {
        track_disk_operation(|| self.0.size())
    }

    fn read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        track_disk_operation(|| self.0.read(offset, length))
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        track_disk_operation(|| self.0.write(offset, bytes))
    }

    fn sync(&self) -> io::Result<()> {
        track_disk_operation(|| self.0.sync())
    }
}
