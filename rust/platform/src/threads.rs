//! Threads inside an nginx process.

use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// Spawns a thread with all signals blocked, a mask that its child threads inherit. nginx's signals
/// must interrupt its own event loop, or a worker never detects that it should exit.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = Builder::new().name(name.to_owned()).spawn(run);
    mask.thread_set_mask()?;
    spawned
}

/// Drops a large `value` on a new thread, so that the caller is not blocked.
pub fn drop_in_background(value: Box<dyn Send>) {
    spawn("waypost-discard", move || drop(value)).ok();
}
