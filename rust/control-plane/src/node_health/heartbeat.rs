//! Replaces a frozen owner. Only its death releases the ownership lock, so it is killed.
//!
//! A thread of the owner that does no I/O advances a word in the control block, and the other
//! workers kill an owner whose word has stopped. The same thread watches the Raft thread, and kills
//! its own process if that is stuck, which also works with one worker.

use std::io;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};
use tokio::runtime::Runtime;
use waypost_platform::threads;
use waypost_shm::metrics::Total;

use super::disk_activity::is_disk_operation_pending;
use super::stall::{CHECK_INTERVAL, STALL_TIMEOUT, Stall, StallDetector};
use crate::control_thread::{ControlContext, RAFT_THREAD_NAME};

/// How long the event loop gets to write buffered lines to the error log.
const LOG_FLUSH_DELAY: Duration = Duration::from_millis(500);

/// Advances the heartbeat until it is dropped.
pub struct Heartbeat {
    raft_progress: Arc<AtomicU64>,
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Heartbeat {
    /// For a worker that holds the ownership lock.
    pub fn start(context: Arc<ControlContext>) -> io::Result<Self> {
        let (raft_progress, (stop, stopped)) = (Arc::<AtomicU64>::default(), mpsc::channel());
        let progress = raft_progress.clone();
        let run = move || {
            let word = context.control_block.owner_heartbeat();
            let (mut count, mut detector) = (0_u32, StallDetector::default());
            loop {
                count = count.wrapping_add(1);
                let heartbeat = u64::from(std::process::id()) << 32 | u64::from(count);
                word.store(heartbeat, Ordering::Release);
                if stopped.recv_timeout(CHECK_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return word.store(0, Ordering::Release);
                }
                if let Some(stall) = detector.check(progress.load(Ordering::Relaxed), is_raft_busy)
                {
                    handle_raft_stall(&context, stall);
                }
            }
        };
        Ok(Self {
            raft_progress,
            stop,
            thread: Some(threads::spawn("waypost-heartbeat", run)?),
        })
    }

    /// Watches the thread that runs the tasks of `runtime`. Long work is not a stall, since
    /// `block_in_place` moves the tasks to another thread.
    pub fn watch_raft_runtime(&self, runtime: &Runtime) {
        let progress = self.raft_progress.clone();
        runtime.spawn(async move {
            loop {
                progress.fetch_add(1, Ordering::Relaxed);
                tokio::time::sleep(CHECK_INTERVAL / 2).await;
            }
        });
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.stop.send(()).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Whether a thread of `process` that `filter` selects is runnable or waits for a device. `None` if
/// that cannot be read.
fn has_busy_thread(process: &Process, filter: impl Fn(&Stat) -> bool) -> Option<bool> {
    let mut stats = process.tasks().ok()?.flat_map(|task| task?.stat());
    Some(stats.any(|stat| filter(&stat) && matches!(stat.state, 'R' | 'D')))
}

fn is_raft_busy() -> bool {
    let is_raft_thread = |stat: &Stat| stat.comm == RAFT_THREAD_NAME;
    let read_state = || has_busy_thread(&Process::myself().ok()?, is_raft_thread);
    is_disk_operation_pending() || read_state().unwrap_or(true)
}

fn handle_raft_stall(context: &ControlContext, stall: Stall) {
    match stall {
        Stall::Busy => log::warn!(
            "the Raft thread has been waiting for the disk or computing for {STALL_TIMEOUT:?}; \
             until it continues, this node does not replicate or serve the API"
        ),
        Stall::Stuck => {
            log::error!(
                "the Raft thread has been stuck for {STALL_TIMEOUT:?}, so the owner (process {}) \
                 is killed and replaced",
                std::process::id()
            );
            context.origins.metrics.add(Total::ReplacedOwners, 1);
            std::thread::sleep(LOG_FLUSH_DELAY);
            kill(Pid::this(), Signal::SIGKILL).ok();
        }
    }
}

/// Watches the owner's heartbeat from another worker.
#[derive(Default)]
pub struct OwnerWatchdog(StallDetector);

/// Whether the process `pid` is another child of this worker's master, and has no busy thread.
fn is_idle_sibling(pid: i32) -> Option<bool> {
    let process = Process::new(pid).ok()?;
    let is_sibling = process.stat().ok()?.ppid.cast_unsigned() == parent_id();
    Some(is_sibling && pid != Pid::this().as_raw() && !has_busy_thread(&process, |_| true)?)
}

impl OwnerWatchdog {
    /// For each [`CHECK_INTERVAL`].
    pub fn check(&mut self, context: &ControlContext) {
        let word = context.control_block.owner_heartbeat();
        let heartbeat = word.load(Ordering::Acquire);
        let pid = (heartbeat >> 32) as i32;
        // Of several workers, only the one that clears the word kills the owner.
        let claim = || word.compare_exchange(heartbeat, 0, Ordering::AcqRel, Ordering::Acquire);
        match self
            .0
            .check(heartbeat, || is_idle_sibling(pid) != Some(true))
        {
            Some(Stall::Busy) => {
                log::warn!("the owner (process {pid}) has sent no heartbeat for {STALL_TIMEOUT:?}");
            }
            Some(Stall::Stuck) if claim().is_ok() => {
                log::error!(
                    "the owner (process {pid}) has been frozen for {STALL_TIMEOUT:?}, so it is \
                     killed and replaced"
                );
                context.origins.metrics.add(Total::ReplacedOwners, 1);
                if let Err(error) = kill(Pid::from_raw(pid), Signal::SIGKILL) {
                    log::error!("cannot kill process {pid}: {error}");
                }
            }
            _ => {}
        }
    }
}
