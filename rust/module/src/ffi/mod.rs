//! Access to nginx's internals, without its headers.
//!
//! Each struct here is a prefix of nginx's that is the same in every supported version and build.
//! A field whose offset varies is located at run time, and [`self_test`] checks the layouts at load.

pub mod client_address;
pub mod connection;
pub mod connection_pool;
pub mod directives;
pub mod dumpable;
pub mod exports;
mod headers;
pub mod heap;
pub mod listeners;
pub mod openssl;
pub mod phases;
pub mod process;
mod request;
mod request_state;
pub mod self_test;
pub mod unix_listeners;
pub mod upstream;

use std::ffi::{c_char, c_void};
use std::slice;

pub use self::request::Request;
pub use self::request_state::with_request_state;

/// `ngx_str_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct NgxStr {
    length: usize,
    bytes: *const u8,
}

/// `ngx_module_t`.
#[repr(C)]
struct Module {
    context_index: usize,
    index: usize,
    name: *const c_char,
    spare: [usize; 2],
    version: usize,
    signature: *const c_char,
    context: *const c_void,
    commands: *const directives::Command,
}

/// `ngx_cycle_t`.
#[repr(C)]
struct Cycle {
    configurations: *const *mut c_void,
    pool: *mut Pool,
    log: *mut c_void,
}

/// `ngx_pool_t`.
#[repr(C)]
struct Pool {
    allocator_state: [usize; 8],
    cleanups: *const PoolCleanup,
}

type CleanupHandler = unsafe extern "C" fn(*mut c_void);

/// `ngx_pool_cleanup_t`, and also `ngx_http_cleanup_t`.
#[repr(C)]
struct PoolCleanup {
    handler: Option<CleanupHandler>,
    data: *mut c_void,
    next: *const PoolCleanup,
}

unsafe extern "C" {
    static mut ngx_cycle: *const Cycle;
    static ngx_http_core_module: Module;
    fn ngx_pool_cleanup_add(pool: *mut Pool, size: usize) -> *mut PoolCleanup;
    fn ngx_palloc(pool: *mut Pool, size: usize) -> *mut c_void;
}

impl NgxStr {
    fn new(bytes: &[u8]) -> Self {
        Self {
            length: bytes.len(),
            bytes: bytes.as_ptr(),
        }
    }

    /// # Safety
    ///
    /// The bytes stay allocated and unchanged for `'a`.
    #[inline]
    unsafe fn as_bytes<'a>(self) -> &'a [u8] {
        match self.length {
            0 => &[],
            // SAFETY: the caller's contract.
            length => unsafe { slice::from_raw_parts(self.bytes, length) },
        }
    }
}

impl Module {
    /// The configuration of a top-level module in the current cycle, or null if it has none.
    fn get_configuration(&self) -> *mut c_void {
        // SAFETY: nginx sets the cycle before any Lua runs, with one slot for each module.
        unsafe { *(*ngx_cycle).configurations.add(self.index) }
    }
}
