//! Shares the owner's sockets among background tasks, so that targets that never respond cannot
//! delay those that do.
//!
//! Each kind of task has its own budget, which is divided into queues by how a task's last attempts
//! went. An attempt that outlasts [`QUICK_TIMEOUT`] moves to a slow queue, or starts again there.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};
use waypost_shm::metrics::{TaskKind, TaskQueue};
use waypost_shm::origins::Origins;

/// Longer than a probe's default timeout.
const QUICK_TIMEOUT: Duration = Duration::from_millis(1500);
/// More than a probe's default `fall`, so that a target that stops responding is marked down on time.
const SUSPECT_TIMEOUTS_MAX: u8 = 3;
/// Each queue's eighths of a budget.
const QUEUE_SHARES: [usize; 6] = [1, 2, 1, 1, 1, 2];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Queue {
    /// The newest task goes first, so that thousands of earlier ones do not delay it.
    #[default]
    Untried,
    Normal,
    /// It responded until recently, and now reaches its own timeout, which is short.
    Suspect,
    /// It keeps doing so.
    TimingOut,
    /// It has responded before, and now outlasts [`QUICK_TIMEOUT`].
    Slow,
    /// It outlasts that, and has never responded.
    Silent,
}

/// How one task's attempts have gone.
#[derive(Default)]
pub struct AttemptHistory {
    queue: Cell<Queue>,
    timeout_count: Cell<u8>,
    has_responded: Cell<bool>,
}

pub struct SocketBudget {
    kind: TaskKind,
    origins: Arc<Origins>,
    /// Indexed by [`Queue`].
    permits: [Semaphore; QUEUE_SHARES.len()],
    untried_released: Notify,
}

struct Permit<'a> {
    _permit: SemaphorePermit<'a>,
    released: Option<&'a Notify>,
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.released.inspect(|released| released.notify_last());
    }
}

impl AttemptHistory {
    /// `has_responded` is whether the target responded to its last attempt, under an earlier task.
    pub fn new(has_responded: bool) -> Self {
        Self {
            queue: Cell::new(if has_responded {
                Queue::Normal
            } else {
                Queue::Untried
            }),
            has_responded: Cell::new(has_responded),
            ..Self::default()
        }
    }

    fn select_slow_queue(&self) -> Queue {
        match self.has_responded.get() {
            true => Queue::Slow,
            false => Queue::Silent,
        }
    }

    fn record_attempt(&self, duration: Duration, has_timed_out: bool) {
        let was_untried = self.queue.get() == Queue::Untried;
        self.timeout_count.update(|count| match has_timed_out {
            true if was_untried => SUSPECT_TIMEOUTS_MAX,
            true => count.saturating_add(1),
            false => 0,
        });
        self.has_responded
            .update(|has_responded| has_responded || !has_timed_out);
        self.queue.set(match self.timeout_count.get() {
            _ if duration >= QUICK_TIMEOUT => self.select_slow_queue(),
            0 => Queue::Normal,
            1..SUSPECT_TIMEOUTS_MAX => Queue::Suspect,
            _ => Queue::TimingOut,
        });
    }
}

impl SocketBudget {
    /// At most about `attempts_max` attempts run at once.
    pub fn new(kind: TaskKind, attempts_max: usize, origins: Arc<Origins>) -> Self {
        Self {
            kind,
            origins,
            permits: QUEUE_SHARES
                .map(|eighths| Semaphore::new((attempts_max * eighths / 8).max(2))),
            untried_released: Notify::new(),
        }
    }

    /// The silent queue lends the permits that it does not use.
    fn try_acquire_permit(&self, queue: Queue) -> Option<Permit<'_>> {
        [queue, Queue::Silent].into_iter().find_map(|source| {
            Some(Permit {
                _permit: self.permits[source as usize].try_acquire().ok()?,
                released: (source == Queue::Untried).then_some(&self.untried_released),
            })
        })
    }

    async fn acquire_permit(&self, queue: Queue) -> Permit<'_> {
        loop {
            if let Some(permit) = self.try_acquire_permit(queue) {
                return permit;
            }
            if queue != Queue::Untried {
                let permit = self.permits[queue as usize].acquire().await;
                return Permit {
                    _permit: permit.expect("it is never closed"),
                    released: None,
                };
            }
            self.untried_released.notified().await;
        }
    }

    /// Runs the attempt that `start_attempt` returns, which was due at `due`. It may drop that
    /// attempt and start another.
    pub async fn run_attempt<F: Future>(
        &self,
        history: &AttemptHistory,
        due: Instant,
        mut start_attempt: impl FnMut() -> F,
        is_timeout: impl Fn(&F::Output) -> bool,
    ) -> F::Output {
        loop {
            let queue = history.queue.get();
            let permit = self.acquire_permit(queue).await;
            let slow_queue = history.select_slow_queue();
            let (kind, is_slow) = (self.kind, queue == slow_queue || queue == Queue::TimingOut);
            (self.origins.metrics).record_task_delay(TaskQueue { kind, is_slow }, due.elapsed());
            let (started, mut attempt) = (Instant::now(), pin!(start_attempt()));
            let output = match timeout(QUICK_TIMEOUT, &mut attempt).await {
                Ok(output) => output,
                Err(_) if queue == slow_queue => attempt.await,
                Err(_) => {
                    drop(permit);
                    let Some(_permit) = self.try_acquire_permit(slow_queue) else {
                        history.queue.set(slow_queue);
                        continue;
                    };
                    attempt.await
                }
            };
            history.record_attempt(started.elapsed(), is_timeout(&output));
            return output;
        }
    }
}
