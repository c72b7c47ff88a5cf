//! The C allocator, which the library shares with nginx.

use std::hint::black_box;

use waypost_platform::threads;

/// More than the arenas that an owner's threads use.
const ARENA_COUNT: usize = 16;
/// Enough to make `free` trim an arena, and less than the size that gets its own mapping.
const BLOCK_BYTES: usize = 96 << 10;

/// For an exiting worker: returns free heap pages to the system. glibc otherwise keeps them, up to
/// 64 MiB at the end of each thread's arena.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both functions take integers, and lock the arenas that they change.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, BLOCK_BYTES as libc::c_int);
        libc::malloc_trim(0);
    }
    trim_arenas(ARENA_COUNT);
}

/// `malloc_trim` skips the end of a thread's arena, which only a `free` in that arena trims. Each
/// new thread takes over the arena of one that has exited.
fn trim_arenas(arena_count: usize) {
    drop(black_box(Vec::<u8>::with_capacity(BLOCK_BYTES)));
    if arena_count > 1
        && let Ok(thread) = threads::spawn("waypost-trim", move || trim_arenas(arena_count - 1))
    {
        thread.join().ok();
    }
}
