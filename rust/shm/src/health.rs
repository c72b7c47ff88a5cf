//! The health of origins as this node observes it. An origin that has never failed uses no slot.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use crate::control_block::ControlBlock;
use crate::mapping::Mapping;
use crate::slots::KeySlots;

const SLOTS: usize = 1 << 16;
const HALF_OPEN_INTERVAL_MS: u64 = 2000;
/// Set in a half-open timestamp when a request that cannot be retried was denied the attempt.
const DEFERRED: u64 = 1 << 63;

/// Why an origin is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DownCause {
    Unreachable,
    Timeout,
    Reset,
    /// Requests were waiting, and it did not respond to a liveness request either.
    Unresponsive,
    Handshake,
    UntrustedCertificate,
    ExpiredCertificate,
    WrongCertificateName,
    InvalidCertificate,
    Status(u16),
}

/// A cause is stored as its position here, from 1, or as a status. So only append.
const CAUSES: [(DownCause, &str); 9] = [
    (DownCause::Unreachable, "connecting failed"),
    (DownCause::Timeout, "it timed out"),
    (
        DownCause::Reset,
        "it closed the connection or sent a bad reply",
    ),
    (DownCause::Unresponsive, "it has stopped responding"),
    (DownCause::Handshake, "the TLS handshake failed"),
    (
        DownCause::UntrustedCertificate,
        "its certificate is not trusted",
    ),
    (
        DownCause::ExpiredCertificate,
        "its certificate has expired or is not valid yet",
    ),
    (
        DownCause::WrongCertificateName,
        "its certificate is for another name",
    ),
    (
        DownCause::InvalidCertificate,
        "its certificate is not valid",
    ),
];

impl DownCause {
    fn encode(self) -> u16 {
        match self {
            Self::Status(status) => status.clamp(100, 1023),
            _ => 1 + CAUSES.iter().take_while(|known| known.0 != self).count() as u16,
        }
    }

    fn decode(code: u16) -> Option<Self> {
        let known = CAUSES.get(usize::from(code).checked_sub(1)?);
        Some(known.map_or(Self::Status(code), |known| known.0))
    }
}

impl fmt::Display for DownCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(formatter, "it returned {status}"),
            _ => formatter.write_str(CAUSES[usize::from(self.encode()) - 1].1),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HealthState {
    pub down: Option<DownCause>,
    /// The time of its last transition between up and down, or 0.
    pub since_ms: u64,
    /// It has failed once since its last response.
    has_recent_failure: bool,
}

impl HealthState {
    fn pack(self) -> u64 {
        let cause = self.down.map_or(0, DownCause::encode);
        self.since_ms << 11 | u64::from(self.has_recent_failure) << 10 | u64::from(cause)
    }

    fn unpack(word: u64) -> Self {
        let down = DownCause::decode(word as u16 & 1023);
        Self {
            down,
            since_ms: word >> 11,
            has_recent_failure: word >> 10 & 1 == 1,
        }
    }
}

/// Three columns of words: keys, states, and the time of each origin's last half-open request.
/// Times are on the system's monotonic clock.
///
/// Each outcome carries its request's start time, and is ignored if the state has changed since: a
/// slow response from before an outage says nothing about the origin now. Each method that changes
/// the state returns true to exactly one caller.
pub struct Health(Mapping);

impl Health {
    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        Ok(Self(
            control_block.open_shared_file("health", 3 * SLOTS * 8)?.1,
        ))
    }

    #[inline]
    fn get_column(&self, index: usize) -> &[AtomicU64] {
        self.0
            .atomics(index * SLOTS * 8, SLOTS)
            .expect("reserved when opened")
    }

    #[inline]
    fn keys(&self) -> KeySlots<'_> {
        KeySlots(self.get_column(0))
    }

    fn read_state(&self, slot: usize) -> HealthState {
        HealthState::unpack(self.get_column(1)[slot].load(Ordering::Acquire))
    }

    #[inline]
    pub fn get_state(&self, key: u64) -> HealthState {
        self.keys()
            .find(key)
            .map(|slot| self.read_state(slot))
            .unwrap_or_default()
    }

    /// Returns whether the origin went from up to down or back.
    fn update(
        &self,
        slot: usize,
        start_ms: u64,
        change: impl Fn(HealthState) -> HealthState,
    ) -> bool {
        let change = |word| {
            let old = HealthState::unpack(word);
            Some(change(old).pack()).filter(|&new| new != word && start_ms >= old.since_ms)
        };
        let old = self.get_column(1)[slot].try_update(Ordering::AcqRel, Ordering::Acquire, change);
        old.is_ok_and(|old| {
            let is_down = |word| HealthState::unpack(word).down.is_some();
            change(old).is_some_and(|new| is_down(new) != is_down(old))
        })
    }

    /// Unless `is_conclusive`, two consecutive failures are needed to mark an origin down, and
    /// the cause of one that is down already stays.
    pub fn record_failure(
        &self,
        key: u64,
        cause: DownCause,
        is_conclusive: bool,
        start_ms: u64,
        now_ms: u64,
    ) -> bool {
        // Origins that were removed from DNS while down would otherwise hold their slots forever.
        let is_idle = |slot| {
            self.read_state(slot).down.is_none()
                || self.read_state(slot).since_ms + 86_400_000 < now_ms
        };
        let keys = self.keys();
        let Some(slot) = keys.find(key).or_else(|| {
            let slot = keys.claim(key, is_idle)?;
            Some(slot).inspect(|_| self.clear_evicted_state(slot, now_ms))
        }) else {
            return false;
        };
        self.update(slot, start_ms, |old| match old.down {
            Some(_) if is_conclusive => HealthState {
                down: Some(cause),
                ..old
            },
            Some(_) => old,
            None if is_conclusive || old.has_recent_failure => HealthState {
                down: Some(cause),
                since_ms: now_ms,
                has_recent_failure: false,
            },
            None => HealthState {
                has_recent_failure: true,
                ..old
            },
        })
    }

    /// Clears the state of the slot's previous key, but not a concurrent write for the same key.
    fn clear_evicted_state(&self, slot: usize, now_ms: u64) {
        let clear = |word| {
            (HealthState::unpack(word).since_ms + HALF_OPEN_INTERVAL_MS < now_ms).then_some(0)
        };
        self.get_column(1)[slot]
            .try_update(Ordering::AcqRel, Ordering::Acquire, clear)
            .ok();
    }

    /// A response resets the failure count. If `can_mark_up`, it also marks a down origin up.
    #[inline]
    pub fn record_response(
        &self,
        key: u64,
        can_mark_up: bool,
        start_ms: u64,
        now_ms: impl Fn() -> u64,
    ) -> bool {
        self.keys().find(key).is_some_and(|slot| {
            self.update(slot, start_ms, |old| match old.down {
                Some(_) if can_mark_up => HealthState {
                    since_ms: now_ms(),
                    ..HealthState::default()
                },
                _ => HealthState {
                    has_recent_failure: false,
                    ..old
                },
            })
        })
    }

    /// Grants one request every two seconds. A request that cannot be retried is granted only if no
    /// retriable one has arrived for another two seconds.
    pub fn claim_half_open_request(&self, key: u64, retriable: bool, now_ms: u64) -> bool {
        let Some(slot) = self.keys().find(key) else {
            return false;
        };
        let (word, since_ms) = (&self.get_column(2)[slot], self.read_state(slot).since_ms);
        let old = word.load(Ordering::Acquire);
        let is_deferred = old & DEFERRED != 0 && old & !DEFERRED >= since_ms;
        let due = now_ms >= (old & !DEFERRED).max(since_ms) + HALF_OPEN_INTERVAL_MS;
        let (new, granted) = match (retriable, is_deferred) {
            (true, true) => (now_ms, true),
            _ if !due => return false,
            (false, false) => (now_ms | DEFERRED, false),
            _ => (now_ms, true),
        };
        word.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
            && granted
    }
}
