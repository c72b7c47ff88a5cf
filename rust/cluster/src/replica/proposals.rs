//! Batches entries so that they share one round of replication.

use raft::eraftpb::Entry;

#[derive(Default)]
pub struct ProposalQueue {
    entries: Vec<Entry>,
    /// On a leader, the last index proposed since the last tick.
    proposed_index: u64,
}

impl ProposalQueue {
    pub fn push_entries(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn take_entries(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.entries)
    }

    pub fn start_round(&mut self, last_index: u64) {
        self.proposed_index = last_index;
    }

    /// A round costs each node a sync, so writes that arrive during one share the next.
    pub fn is_round_in_flight(&self, live_index: u64) -> bool {
        live_index < self.proposed_index
    }

    /// Limits the batching delay to one tick, which keeps high-latency links pipelined.
    pub fn tick(&mut self) {
        self.proposed_index = 0;
    }
}
