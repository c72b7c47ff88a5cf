//! The system's time, which tests can move forward.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

/// The system's clocks plus an offset, which clones share.
#[derive(Clone, Default)]
pub struct Clock {
    offset: watch::Sender<Duration>,
}

impl Clock {
    /// Moves the clock forward by `duration`, waking sleepers whose deadline has passed.
    pub fn advance(&self, duration: Duration) {
        self.offset.send_modify(|offset| *offset += duration);
    }

    pub fn get_unix_seconds(&self) -> f64 {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (since_epoch + *self.offset.borrow()).as_secs_f64()
    }

    /// Monotonic time, for intervals that a step of the wall clock must not affect.
    pub(crate) fn get_instant(&self) -> Instant {
        Instant::now() + *self.offset.borrow()
    }

    pub(crate) async fn sleep_until(&self, deadline: Instant) {
        let mut offset_changes = self.offset.subscribe();
        while let Some(remaining) = deadline.checked_duration_since(self.get_instant()) {
            let _ = tokio::time::timeout(remaining, offset_changes.changed()).await;
        }
    }
}
