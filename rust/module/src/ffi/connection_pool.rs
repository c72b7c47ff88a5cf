//! How many of its `worker_connections` a worker has free.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use waypost_proxy::ConnectionPool;

use super::listeners::ListenerCount;
use super::{Module, ngx_cycle, ngx_http_core_module};

/// The fields of `ngx_cycle_t` that directly precede its listeners.
#[repr(C)]
struct CycleCounts {
    free_count: AtomicUsize,
    modules: *const *const Module,
    module_count: usize,
    are_modules_used: usize,
    reusable_queue: [*const c_void; 2],
    reusable_count: AtomicUsize,
    reuse_time: libc::time_t,
}

static COUNTS: OnceLock<[&AtomicUsize; 2]> = OnceLock::new();

fn count_free() -> usize {
    COUNTS
        .wait()
        .iter()
        .map(|count| count.load(Ordering::Relaxed))
        .sum()
}

/// For a worker's start.
pub fn find_connection_pool() -> Result<ConnectionPool> {
    let offset = ListenerCount::find()?.offset - size_of::<CycleCounts>();
    // SAFETY: a worker's cycle lasts until the process ends, and nginx stores only whole aligned
    // words to the counts. The modules are read only if their number is plausible.
    unsafe {
        let counts = ngx_cycle.byte_add(offset).cast::<CycleCounts>();
        let core = &raw const ngx_http_core_module;
        ensure!(
            (*counts).are_modules_used == 1
                && ((*core).index..4096).contains(&(*counts).module_count)
                && (0..(*counts).module_count).any(|index| *(*counts).modules.add(index) == core),
            "this build of nginx is not supported: its ngx_cycle_t is not as Waypost expects"
        );
        COUNTS.get_or_init(|| [&(*counts).free_count, &(*counts).reusable_count]);
    }
    Ok(ConnectionPool {
        capacity: count_free(),
        count_free,
    })
}
