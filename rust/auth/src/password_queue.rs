//! The priority queue of passwords that await bcrypt.
//!
//! The correct password cannot be distinguished from a guess before it is hashed. But a legitimate
//! client repeats its password, so the one with the most attempts has priority. Ties go to the
//! newest, so that no client waits behind a flood of earlier guesses.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;

use lru::LruCache;
use tokio::sync::watch;

use crate::fingerprint::Fingerprint;

const MAX_ENTRIES: usize = 1024;
const ATTEMPT_COUNTS_CAPACITY: NonZeroUsize = NonZeroUsize::new(32 * 1024).unwrap();

/// Closes when its password leaves the queue, whether verified or evicted.
pub type CompletionReceiver = watch::Receiver<()>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    attempt_count: u32,
    sequence: u64,
}

struct QueueEntry {
    password: Vec<u8>,
    priority: Priority,
    completion: watch::Sender<()>,
}

pub struct PasswordQueue {
    entries: HashMap<Fingerprint, QueueEntry>,
    order: BTreeMap<Priority, Fingerprint>,
    /// Outlives the queue entry, so that an evicted password returns with a higher priority.
    attempt_counts: LruCache<Fingerprint, u32>,
    last_sequence: u64,
}

impl PasswordQueue {
    pub fn new() -> Self {
        Self {
            entries: HashMap::new(),
            order: BTreeMap::new(),
            attempt_counts: LruCache::sparse(ATTEMPT_COUNTS_CAPACITY),
            last_sequence: 0,
        }
    }

    pub fn push(&mut self, password: &[u8]) -> CompletionReceiver {
        let fingerprint = Fingerprint::of(password);
        let attempt_count = self
            .attempt_counts
            .get(&fingerprint)
            .map_or(1, |attempt_count| attempt_count.saturating_add(1));
        self.attempt_counts.put(fingerprint, attempt_count);
        self.last_sequence += 1;
        let priority = Priority {
            attempt_count,
            sequence: self.last_sequence,
        };

        let entry = self
            .entries
            .entry(fingerprint)
            .or_insert_with(|| QueueEntry {
                password: password.to_vec(),
                priority,
                completion: watch::Sender::new(()),
            });
        self.order.remove(&entry.priority);
        self.order.insert(priority, fingerprint);
        entry.priority = priority;
        let completion = entry.completion.subscribe();

        if self.order.len() > MAX_ENTRIES
            && let Some((_, evicted)) = self.order.pop_first()
        {
            self.entries.remove(&evicted);
        }
        completion
    }

    /// The password stays in the queue, so that concurrent requests with it share one verification.
    pub fn peek(&self) -> Option<Vec<u8>> {
        let (_, fingerprint) = self.order.last_key_value()?;
        Some(self.entries[fingerprint].password.clone())
    }

    pub fn remove(&mut self, password: &[u8]) {
        if let Some(entry) = self.entries.remove(&Fingerprint::of(password)) {
            self.order.remove(&entry.priority);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_evicted_password_returns_ahead_of_newer_guesses() {
        let mut queue = PasswordQueue::new();
        let flood = |queue: &mut PasswordQueue, round: u8| {
            for guess in 0..2 * MAX_ENTRIES {
                queue.push(format!("{round}-{guess}").as_bytes());
            }
        };
        let completion = queue.push(b"right");
        flood(&mut queue, 1);
        assert!(completion.has_changed().is_err());

        queue.push(b"right");
        flood(&mut queue, 2);
        assert_eq!(queue.peek().unwrap(), b"right");
        assert_eq!(queue.entries.len(), MAX_ENTRIES);
    }
}
