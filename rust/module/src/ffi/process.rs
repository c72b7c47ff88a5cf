//! The end of a worker process.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

static EXIT_HANDLER: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

unsafe extern "C" {
    static ngx_exiting: AtomicUsize;
}

/// Whether the worker has been told to exit. Any thread may call it.
pub fn is_exiting() -> bool {
    // SAFETY: nginx exports this aligned word, and only ever stores whole values to it.
    unsafe { ngx_exiting.load(Ordering::Relaxed) != 0 }
}

extern "C" fn run_exit_handler() {
    std::panic::catch_unwind(|| EXIT_HANDLER.get().inspect(|handler| handler())).ok();
}

/// nginx calls `exit` without waiting for the library's threads, on a fast stop as on a graceful one.
pub fn set_exit_handler(handler: impl Fn() + Send + Sync + 'static) {
    EXIT_HANDLER.get_or_init(|| {
        // SAFETY: the function takes no arguments, and the library is never unloaded.
        unsafe { libc::atexit(run_exit_handler) };
        Box::new(handler)
    });
}
