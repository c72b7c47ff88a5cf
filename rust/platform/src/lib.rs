//! Operating system services for code that runs inside an nginx process.
#![forbid(unsafe_code)]

pub mod files;
pub mod log_buffer;
pub mod threads;

use std::io;

use nix::errno::Errno::{self, EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM};
use nix::sys::resource::{Resource, getrlimit};

/// It also bounds the memory and the local ports that background tasks use.
const BACKGROUND_DESCRIPTORS_MAX: usize = 8192;

/// Reads from the kernel, since forked workers would share a user-space generator's state.
pub fn generate_random_u64() -> u64 {
    getrandom::u64().expect("Linux always has random bytes")
}

/// Whether a socket operation failed because this machine ran out of ports, descriptors or memory.
pub fn is_resource_exhausted(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error().map(Errno::from_raw),
        Some(EADDRNOTAVAIL | EADDRINUSE | EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM)
    )
}

/// How a worker's file descriptors are divided.
pub struct DescriptorBudget {
    pub traffic: usize,
    /// For the owner's probes, lookups and page fetches.
    pub background: usize,
}

impl DescriptorBudget {
    pub fn read() -> Self {
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).expect("Linux has this limit");
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let background = (limit / 4).min(BACKGROUND_DESCRIPTORS_MAX);
        Self {
            traffic: limit - background,
            background,
        }
    }
}
