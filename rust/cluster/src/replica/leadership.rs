//! The last observed leader, and the timers that depend on it.

use raft::INVALID_ID;

/// Long enough for an election in progress to finish.
const CAMPAIGN_BACKOFF_MS: u64 = 60;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct LeaderTerm {
    pub term: u64,
    pub leader_id: u64,
}

pub struct Leadership {
    /// The term and leader that the replica's other parts reflect.
    current: LeaderTerm,
    /// When this node last had a leader, or else when it started.
    last_leader_ms: u64,
    campaign_after_ms: u64,
}

impl Leadership {
    pub fn new(now_ms: u64) -> Self {
        Self {
            current: LeaderTerm::default(),
            last_leader_ms: now_ms,
            campaign_after_ms: 0,
        }
    }

    pub fn current(&self) -> LeaderTerm {
        self.current
    }

    pub fn leader_id(&self) -> u64 {
        self.current.leader_id
    }

    pub fn has_leader(&self) -> bool {
        self.current.leader_id != INVALID_ID
    }

    pub fn last_leader_ms(&self) -> u64 {
        self.last_leader_ms
    }

    pub fn tick(&mut self, now_ms: u64) {
        if self.has_leader() {
            self.last_leader_ms = now_ms;
        }
    }

    /// Returns whether `observed` differs from the current term and leader.
    pub fn update_leader(&mut self, observed: LeaderTerm, now_ms: u64) -> bool {
        if self.is_new_term(observed.term) {
            self.delay_campaign(now_ms);
        }
        std::mem::replace(&mut self.current, observed) != observed
    }

    pub fn clear_leader(&mut self) {
        self.current = LeaderTerm::default();
    }

    pub fn delay_campaign(&mut self, now_ms: u64) {
        self.campaign_after_ms = now_ms + CAMPAIGN_BACKOFF_MS;
    }

    pub fn may_campaign(&self, term: u64, now_ms: u64) -> bool {
        !self.is_new_term(term) && now_ms >= self.campaign_after_ms
    }

    fn is_new_term(&self, term: u64) -> bool {
        term != self.current.term && self.current.term != 0
    }
}
