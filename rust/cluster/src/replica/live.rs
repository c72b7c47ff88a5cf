//! Tracks the live index on a leader: the highest index published by every in-sync member.

use std::collections::{BTreeMap, VecDeque};

use super::writes::compute_size_allowance_ms;

const PUBLISH_TIMEOUT_MS: u64 = 250;

pub struct LiveIndexTracker {
    followers: BTreeMap<u64, Follower>,
    /// Each applied index that is not yet live, with its deadline in ms.
    deadlines: VecDeque<(u64, u64)>,
    applied_index: u64,
    index: u64,
    /// An index, and the deadline in ms by which a follower must publish it to be in sync again.
    /// Under continuous writes a high-latency follower never reaches the leader's last index.
    catch_up_target: (u64, u64),
}

#[derive(Default)]
struct Follower {
    published_index: u64,
    in_sync: bool,
    /// The highest index that one of its clients waits for, and the highest live index sent to it.
    awaited: u64,
    notified_index: u64,
}

impl LiveIndexTracker {
    /// `followers` gives the id and published index of each recently seen follower. They count as in
    /// sync until they miss a deadline.
    pub fn new(
        followers: impl Iterator<Item = (u64, u64)>,
        applied_index: u64,
        now_ms: u64,
    ) -> Self {
        let follower = |(id, published_index)| {
            (
                id,
                Follower {
                    published_index,
                    in_sync: true,
                    ..Follower::default()
                },
            )
        };
        let deadlines = [(applied_index, now_ms + PUBLISH_TIMEOUT_MS)].into();
        Self {
            followers: followers.map(follower).collect(),
            deadlines,
            applied_index,
            index: 0,
            catch_up_target: (applied_index, now_ms + PUBLISH_TIMEOUT_MS),
        }
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    pub fn list_in_sync(&self) -> impl Iterator<Item = u64> {
        self.followers
            .iter()
            .filter(|(_, follower)| follower.in_sync)
            .map(|(&id, _)| id)
    }

    pub fn record_applied(&mut self, index: u64, command_bytes: usize, now_ms: u64) {
        // A small write cannot be published before a large one that precedes it.
        let previous_deadline_ms = self
            .deadlines
            .back()
            .map_or(0, |&(_, deadline_ms)| deadline_ms);
        let deadline_ms = now_ms + PUBLISH_TIMEOUT_MS + compute_size_allowance_ms(command_bytes);
        self.deadlines
            .push_back((index, deadline_ms.max(previous_deadline_ms)));
        self.applied_index = index;
    }

    pub fn record_published(&mut self, id: u64, index: u64, awaited: bool) {
        let follower = self.followers.entry(id).or_default();
        follower.published_index = follower.published_index.max(index);
        follower.in_sync |= index >= self.index.min(self.catch_up_target.0);
        if awaited {
            follower.awaited = follower.awaited.max(index);
        }
    }

    /// Advances the live index, and calls `notify` for each follower that is waiting for it.
    pub fn advance_index(
        &mut self,
        now_ms: u64,
        is_expected: impl Fn(u64) -> bool,
        mut notify: impl FnMut(u64, u64),
    ) {
        self.followers.retain(|&id, _| is_expected(id));
        while let Some((index, _)) = self.deadlines.pop_front_if(|deadline| deadline.1 <= now_ms) {
            self.catch_up_target.0 = self.catch_up_target.0.max(index);
            self.followers
                .values_mut()
                .for_each(|follower| follower.in_sync &= follower.published_index >= index);
        }
        if now_ms >= self.catch_up_target.1 {
            self.catch_up_target = (self.applied_index, now_ms + PUBLISH_TIMEOUT_MS);
        }
        let in_sync = self.followers.values().filter(|follower| follower.in_sync);
        self.index = in_sync
            .map(|follower| follower.published_index)
            .fold(self.applied_index, u64::min)
            .max(self.index);
        while self
            .deadlines
            .pop_front_if(|deadline| deadline.0 <= self.index)
            .is_some()
        {}
        for (&id, follower) in &mut self.followers {
            if follower.notified_index < follower.awaited.min(self.index) {
                follower.notified_index = self.index;
                notify(id, self.index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advance_to(live: &mut LiveIndexTracker, now_ms: u64) -> u64 {
        live.advance_index(now_ms, |_| true, |_, _| ());
        live.index()
    }

    #[test]
    fn a_slow_follower_is_out_of_sync_until_it_catches_up() {
        let mut live = LiveIndexTracker::new([(2, 1), (3, 1)].into_iter(), 1, 0);
        live.record_applied(2, 0, 0);
        live.record_published(2, 2, false);
        assert_eq!(
            (advance_to(&mut live, 249), advance_to(&mut live, 250)),
            (1, 2)
        );
        live.record_applied(3, 0, 250);
        live.record_published(2, 3, false);
        assert_eq!(advance_to(&mut live, 250), 3);
        live.record_published(3, 3, false);
        live.record_applied(4, 0, 300);
        live.record_published(2, 4, false);
        assert_eq!(advance_to(&mut live, 300), 3);
    }

    #[test]
    fn a_large_write_extends_its_deadline_and_those_of_later_writes() {
        let mut live = LiveIndexTracker::new([(2, 1)].into_iter(), 1, 0);
        live.record_applied(2, 2 << 20, 0);
        live.record_applied(3, 0, 10);
        assert_eq!(
            (advance_to(&mut live, 2249), advance_to(&mut live, 2250)),
            (1, 3)
        );
    }
}
