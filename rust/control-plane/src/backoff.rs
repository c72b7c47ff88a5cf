//! Retry delays for tasks that never give up.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// An endless sequence of delays that double from `min_delay` to `max_delay`.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(min_delay: Duration, max_delay: Duration) -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(min_delay)
            .with_max_delay(max_delay)
            .without_max_times();
        Self {
            builder,
            delays: builder.build(),
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("attempts are unlimited")
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_until_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(6));
        let delays = [(); 6].map(|()| backoff.next_delay().as_secs());
        assert_eq!(delays, [1, 2, 4, 6, 6, 6]);

        backoff.reset();
        assert_eq!(backoff.next_delay(), Duration::from_secs(1));
    }
}
