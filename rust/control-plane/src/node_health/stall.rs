//! Distinguishes a stuck task from a slow one.

use std::time::Duration;

pub const CHECK_INTERVAL: Duration = Duration::from_millis(200);
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const STALLED_CHECKS_MAX: u128 = STALL_TIMEOUT.as_millis() / CHECK_INTERVAL.as_millis();

/// A task has made no progress for [`STALL_TIMEOUT`].
#[derive(Debug, PartialEq, Eq)]
pub enum Stall {
    /// It was running or waiting for the disk, so it may yet continue.
    Busy,
    /// It was doing neither.
    Stuck,
}

/// Counts checks instead of reading a clock, so that a pause of the whole node counts as one check.
#[derive(Default)]
pub struct StallDetector {
    last_progress: u64,
    busy_check_count: u128,
    idle_check_count: u128,
}

impl StallDetector {
    /// For each [`CHECK_INTERVAL`]. `progress` changes while the task works, and is 0 while there is
    /// no task. Each kind of stall is returned once.
    pub fn check(&mut self, progress: u64, is_busy: impl FnOnce() -> bool) -> Option<Stall> {
        if progress == 0 || progress != self.last_progress {
            *self = Self {
                last_progress: progress,
                ..Self::default()
            };
            return None;
        }
        let (count, stall) = if is_busy() {
            (&mut self.busy_check_count, Stall::Busy)
        } else {
            (&mut self.idle_check_count, Stall::Stuck)
        };
        *count += 1;
        (*count == STALLED_CHECKS_MAX).then_some(stall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_checks(detector: &mut StallDetector, progress: u64, is_busy: bool) -> Vec<Stall> {
        let checks = 0..10 * STALLED_CHECKS_MAX;
        checks
            .filter_map(|_| detector.check(progress, || is_busy))
            .collect()
    }

    #[test]
    fn only_an_idle_task_is_stuck_and_each_stall_is_reported_once() {
        let detector = &mut StallDetector::default();
        assert_eq!(run_checks(detector, 0, false), []);
        assert_eq!(run_checks(detector, 1, true), [Stall::Busy]);
        assert_eq!(run_checks(detector, 1, false), [Stall::Stuck]);
        assert_eq!(run_checks(detector, 2, false), [Stall::Stuck]);
    }

    #[test]
    fn progress_restarts_the_timeout() {
        let mut detector = StallDetector::default();
        for progress in 1..4 {
            for _ in 0..STALLED_CHECKS_MAX {
                assert_eq!(detector.check(progress, || false), None);
            }
        }
    }
}
