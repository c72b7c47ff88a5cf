//! A set-associative array of slots that any process may claim for a key. An idle slot is evicted
//! on demand, so no cleanup is needed.

use std::sync::atomic::{AtomicU64, Ordering};

/// Each key is a well-mixed hash. 0 marks a free slot. A lookup reads `WAYS` keys, which by default
/// fill one cache line.
pub struct KeySlots<'a, const WAYS: usize = 8>(pub &'a [AtomicU64]);

impl<const WAYS: usize> KeySlots<'_, WAYS> {
    #[inline]
    fn iter_ways(&self, key: u64) -> impl Iterator<Item = (usize, u64)> + Clone {
        let first = (key >> 32) as usize % (self.0.len() / WAYS) * WAYS;
        (first..first + WAYS).map(|slot| (slot, self.0[slot].load(Ordering::Acquire)))
    }

    /// The slots that could hold `key`.
    pub fn list_slots(&self, key: u64) -> impl Iterator<Item = usize> {
        self.iter_ways(key).map(|(slot, _)| slot)
    }

    #[inline]
    pub fn find(&self, key: u64) -> Option<usize> {
        self.iter_ways(key)
            .find(|&(_, stored_key)| stored_key == key | 1)
            .map(|(slot, _)| slot)
    }

    /// `None` if every slot that could hold `key` is in use.
    pub fn claim(&self, key: u64, is_idle: impl Fn(usize) -> bool) -> Option<usize> {
        // Concurrent claims for one key pick the same slot, so the loser finds it on its next
        // iteration.
        for _ in 0..WAYS {
            let ways = self.iter_ways(key);
            let matching_or_free = ways
                .clone()
                .find(|&(_, stored_key)| stored_key == key | 1 || stored_key == 0);
            let (slot, stored_key) =
                matching_or_free.or_else(|| ways.clone().find(|&(slot, _)| is_idle(slot)))?;
            if stored_key == key | 1
                || self.0[slot]
                    .compare_exchange(stored_key, key | 1, Ordering::AcqRel, Ordering::Acquire)
                    .is_ok()
            {
                return Some(slot);
            }
        }
        None
    }
}
