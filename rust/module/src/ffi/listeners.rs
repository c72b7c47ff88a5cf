//! nginx's listening sockets.

use std::os::fd::BorrowedFd;
use std::{fs, io};

use anyhow::{Context, Result};
use socket2::SockRef;

use super::{Cycle, Pool, ngx_cycle};

const WAIT_SECONDS: libc::c_int = 5;

/// More than the offset of `listening` in `ngx_cycle_t` in any build.
const CYCLE_WORDS_MAX: usize = 48;

/// `ngx_array_t`.
#[repr(C)]
struct Array {
    elements: *mut u8,
    count: usize,
    element_size: usize,
    capacity: usize,
    pool: *mut Pool,
}

/// The length of nginx's array of listeners. An exiting worker sets it to 0, and `pass`, which needs
/// only a listener's configuration, then fails with "port not found".
pub struct ListenerCount {
    pub(super) offset: usize,
    count: usize,
}

impl ListenerCount {
    /// For a worker's start. The listeners are the cycle's first array.
    pub fn find() -> Result<Self> {
        // SAFETY: the cycle is larger than the range that is read.
        unsafe {
            let get_array = |offset| &*ngx_cycle.byte_add(offset).cast::<Array>();
            let mut offsets =
                (0..CYCLE_WORDS_MAX).map(|word| size_of::<Cycle>() + word * size_of::<usize>());
            let offset = offsets.find(|&offset| get_array(offset).pool == (*ngx_cycle).pool);
            let offset = offset.context("cannot find nginx's array of listeners")?;
            Ok(Self {
                offset,
                count: get_array(offset).count,
            })
        }
    }

    pub fn restore_during<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: a worker has one cycle, whose listeners stay allocated until the process ends.
        unsafe {
            let count =
                &raw mut (*ngx_cycle.byte_add(self.offset).cast::<Array>().cast_mut()).count;
            let current = count.replace(self.count);
            let outcome = work();
            count.write(current);
            outcome
        }
    }
}

/// Makes the kernel hold a TLS connection back until its first bytes arrive, so that a reload gives
/// it to a new worker. With nginx's own `deferred`, a hello in two packets is never read.
pub fn defer_accepts(port: u16) -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(fd) = entry?.file_name().to_string_lossy().parse() else {
            continue;
        };
        // SAFETY: this runs before the worker has other threads, so the descriptor stays open.
        let borrowed = unsafe { BorrowedFd::borrow_raw(fd) };
        let socket = SockRef::from(&borrowed);
        let address = socket
            .local_addr()
            .ok()
            .and_then(|address| address.as_socket());
        if address.is_some_and(|address| address.port() == port) && socket.is_listener()? {
            let (value, size) = (
                std::ptr::from_ref(&WAIT_SECONDS).cast(),
                size_of::<libc::c_int>() as _,
            );
            // SAFETY: the option takes one int.
            if unsafe {
                libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, size)
            } != 0
            {
                return Err(io::Error::last_os_error());
            }
        }
    }
    Ok(())
}
