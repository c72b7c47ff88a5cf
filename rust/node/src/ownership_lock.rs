//! The lock that makes one worker the owner.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// An anonymous file that the workers of every reload inherit. The lock on the run directory alone
/// would give a second owner once that directory has been deleted and recreated.
static MASTER_FILE: OnceLock<OwnedFd> = OnceLock::new();

/// For the master, before it forks workers.
pub(crate) fn create_master_file() -> io::Result<()> {
    if MASTER_FILE.get().is_none() {
        let file = memfd_create("waypost-ownership", MFdFlags::MFD_CLOEXEC)?;
        MASTER_FILE.set(file).ok();
    }
    Ok(())
}

/// Released when it is dropped, or when its process dies.
pub struct OwnershipLock {
    /// Excludes the workers of another master, or of another version of the library.
    _run_dir: File,
    _master_file: File,
}

/// Opens `path` anew, since an inherited descriptor would give every worker the lock.
fn lock_path(path: &Path) -> Result<File> {
    File::open(path)
        .and_then(|file| file.lock().map(|()| file))
        .with_context(|| format!("cannot lock {}", path.display()))
}

impl OwnershipLock {
    /// Blocks until no other worker is the owner.
    pub fn acquire(run_dir: &Path) -> Result<Self> {
        let master_file = MASTER_FILE.get().context("the master has not prepared")?;
        let master_path = format!("/proc/self/fd/{}", master_file.as_raw_fd());
        Ok(Self {
            _master_file: lock_path(master_path.as_ref())?,
            _run_dir: lock_path(run_dir)?,
        })
    }
}
