//! nginx's listeners on unix sockets.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, umask};
use socket2::SockRef;

/// Returns each listener's descriptor, and the path to which it was bound. The process must have
/// no other thread of the library.
pub fn list_listeners() -> io::Result<Vec<(RawFd, PathBuf)>> {
    let find_path = |fd| {
        // SAFETY: no other thread closes descriptors.
        let borrowed = unsafe { BorrowedFd::borrow_raw(fd) };
        let socket = SockRef::from(&borrowed);
        let path = socket.local_addr().ok()?.as_pathname()?.to_owned();
        socket.is_listener().ok()?.then_some((fd, path))
    };
    let listeners = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| find_path(entry.ok()?.file_name().to_str()?.parse().ok()?));
    Ok(listeners.collect())
}

/// For the master: replaces each listener whose file in `run_dir` was deleted. A reload keeps
/// nginx's descriptors, so otherwise only a restart would create those files again.
pub fn rebind_deleted_listeners(run_dir: &Path) -> Result<()> {
    for (fd, path) in list_listeners()? {
        if path.parent() == Some(run_dir) && !path.exists() {
            rebind_listener(fd, &path)
                .with_context(|| format!("cannot listen on {}", path.display()))?;
            log::info!("recreated {}", path.display());
        }
    }
    Ok(())
}

fn rebind_listener(fd: RawFd, path: &Path) -> io::Result<()> {
    // The mode is 0666, as nginx sets it. A chmod could follow a link that the workers' user made.
    let previous_mask = umask(Mode::from_bits_truncate(0o111));
    let bound = UnixListener::bind(path);
    umask(previous_mask);
    let listener = bound?;
    listener.set_nonblocking(true)?;
    // SAFETY: `fd` stays a listener with the same address, and the master does not poll it.
    match unsafe { libc::dup2(listener.as_raw_fd(), fd) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
