//! What each attempt's progress and outcome mean for its origin's health and counters.

use std::time::Duration;

use waypost_shm::DownCause;
use waypost_shm::metrics::{AttemptError, OriginMetrics};
use waypost_shm::origins::{Failure, Origins, now_us};

use super::{NextAction, RetryState};
use crate::outcome::AttemptOutcome;

/// How long a request waits, while its origin responds to no other, before that origin is checked.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A shorter timeout shows only that the address is too slow for this connector.
const SHARED_CONNECT_TIMEOUT_MIN: Duration = Duration::from_secs(5);

impl RetryState {
    pub(super) fn last_counters(&self) -> Option<&OriginMetrics> {
        let member = &self.pool.members[self.last.as_ref()?.0];
        Some(&member.counters[usize::from(self.uses_tls)])
    }

    /// Counts the current attempt as the one whose response goes to the client.
    #[inline]
    pub fn count_response(&self, origins: &Origins, now_us: u64) {
        if let Some((counters, attempt)) = self.last_counters().zip(self.current_attempt.as_ref()) {
            counters.record_response(&origins.metrics, self.host_key, now_us - attempt.started_us);
        }
    }

    /// Records that the current attempt's response has begun.
    #[inline]
    pub fn record_liveness(&mut self, origins: &Origins, now_ms: u64) {
        if let Some((attempt, (_, host))) = self.current_attempt.as_mut().zip(self.last.as_ref()) {
            attempt.has_responded = true;
            if host.is_response_record_due(self.uses_tls, now_ms) {
                origins.record_liveness(&self.pool.name, host.endpoint(self.uses_tls), now_ms);
            }
        }
    }

    /// Asks for a check of the current origin if the attempt has long been waiting for it, and it has
    /// responded to nothing since. Returns true, once, if the attempt should move to another origin.
    pub fn check_stall(&mut self, origins: &Origins, now_ms: u64) -> bool {
        let is_waiting = (self.current_attempt.as_ref())
            .is_some_and(|attempt| !attempt.has_responded && !attempt.is_abandoned);
        let Some((&endpoint, started_ms)) = self.current_endpoint().filter(|_| is_waiting) else {
            return false;
        };
        let has_waited_since = |time_ms| now_ms >= time_ms + STALL_TIMEOUT.as_millis() as u64;
        if !has_waited_since(started_ms) {
            return false;
        }
        let responded_ms = origins.activity.get_endpoint(endpoint.own_key).responded_ms;
        if !has_waited_since(responded_ms) {
            return false;
        }
        let get_cause = |key| origins.health.get_state(key).down;
        let is_frozen = match endpoint.probe_key {
            Some(key) => get_cause(key) == Some(DownCause::Timeout),
            None => {
                // A slow request asks for no further check once the origin has responded to another.
                if responded_ms <= started_ms {
                    (origins.activity).record_stall(self.pool.key, endpoint.own_key, now_ms);
                }
                get_cause(endpoint.own_key) == Some(DownCause::Unresponsive)
            }
        };
        let should_move = is_frozen
            && self.is_replayable
            && self.filter_up_members(self.find_candidates(origins), origins) != 0;
        if let Some(attempt) = &mut self.current_attempt {
            attempt.is_abandoned = should_move;
        }
        should_move
    }

    /// Counts a failure of the current attempt.
    pub fn count_failure(&self, origins: &Origins, error: AttemptError) {
        if let Some(counters) = self
            .last_counters()
            .filter(|_| self.current_attempt.is_some())
        {
            counters.record_failure(&origins.metrics, error);
        }
    }

    /// Records that a passthrough connection was accepted, which does not show that TLS works.
    pub fn record_connection(&self, origins: &Origins) {
        self.count_response(origins, now_us());
        if let Some((endpoint, started_ms)) = self.current_endpoint()
            && endpoint.probe_key.is_none()
        {
            origins.mark_up(&self.pool.name, endpoint, [endpoint.shared_key], started_ms);
        }
    }

    /// Records a success for the origin's health. The attempt still counts as open.
    pub fn record_success(&self, origins: &Origins) {
        if let Some((endpoint, started_ms)) = self.current_endpoint() {
            origins.record_response(&self.pool.name, endpoint, started_ms);
        }
    }

    /// The outcome of a connection attempt that timed out.
    pub fn classify_connect_timeout(&self, includes_handshake: bool) -> AttemptOutcome {
        let timeout = self.pool.connector.connection_timeout.to_duration();
        match includes_handshake || timeout < SHARED_CONNECT_TIMEOUT_MIN {
            true => AttemptOutcome::ConnectTimedOut,
            false => AttemptOutcome::Unreachable,
        }
    }

    /// Ends the attempt in progress, if there is one.
    pub fn finish_attempt(&mut self, mut outcome: AttemptOutcome, origins: &Origins) {
        let Some((&endpoint, started_ms)) = self.current_endpoint() else {
            return;
        };
        if outcome != AttemptOutcome::Responded {
            let state = origins.get_state(&endpoint);
            self.was_last_origin_down = state.down.is_some() && state.since_ms < started_ms;
            let is_abandoned = self
                .current_attempt
                .as_ref()
                .is_some_and(|attempt| attempt.is_abandoned);
            if is_abandoned && outcome != AttemptOutcome::ClientClosed {
                outcome = AttemptOutcome::TimedOut;
            }
        }
        let attribute_failure = |error, failure| {
            self.count_failure(origins, error);
            origins.record_failure(&self.pool.name, &endpoint, failure, started_ms);
        };
        // A closed idle connection looks like an origin's failure, so only a failed repeat counts.
        let repeat = !self.has_repeated && outcome.should_repeat(self.is_replayable);
        match outcome {
            AttemptOutcome::Responded => self.record_success(origins),
            AttemptOutcome::Unreachable => {
                attribute_failure(AttemptError::Connect, Failure::Unreachable)
            }
            AttemptOutcome::ConnectTimedOut => attribute_failure(
                AttemptError::Connect,
                Failure::Conclusive(DownCause::Unreachable),
            ),
            AttemptOutcome::ConnectFailedInconclusively => {
                self.count_failure(origins, AttemptError::Connect)
            }
            AttemptOutcome::TimedOut => attribute_failure(
                AttemptError::Timeout,
                Failure::Inconclusive(DownCause::Timeout),
            ),
            AttemptOutcome::Closed { .. } | AttemptOutcome::InvalidResponse if !repeat => {
                attribute_failure(AttemptError::Reset, Failure::Inconclusive(DownCause::Reset))
            }
            _ => {}
        }
        self.has_broken_connection |= matches!(
            outcome,
            AttemptOutcome::Closed { .. } | AttemptOutcome::InvalidResponse
        );
        (self.current_attempt, self.has_repeated) = (None, self.has_repeated || repeat);
        self.next_action = match outcome.allows_retry(self.is_replayable) {
            false => NextAction::Stop,
            true if repeat => NextAction::Repeat,
            true => NextAction::TryAnother,
        };
        self.failed_addresses.push(endpoint.address);
    }
}
