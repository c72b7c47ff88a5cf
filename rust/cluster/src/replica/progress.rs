//! How far the applier has applied and published the log.

use waypost_model::feature::FeatureLevel;

use crate::applier::ApplyResult;

pub struct ApplyProgress {
    /// The applier's latest result for the current log.
    applied: ApplyResult,
    published_index: u64,
    /// Of the applier's state, which may come from a detached snapshot.
    generation: u64,
    /// The highest feature level in the applier's state.
    used_feature_level: FeatureLevel,
}

impl ApplyProgress {
    pub fn new(used_feature_level: FeatureLevel) -> Self {
        Self {
            applied: ApplyResult::default(),
            published_index: 0,
            generation: 0,
            used_feature_level,
        }
    }

    pub fn applied(&self) -> &ApplyResult {
        &self.applied
    }

    /// Whether the cluster is known to hold a write or an import.
    pub fn has_data(&self) -> bool {
        self.applied.index != 0 && !self.applied.is_empty
    }

    pub fn published_index(&self) -> u64 {
        self.published_index
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn used_feature_level(&self) -> FeatureLevel {
        self.used_feature_level
    }

    /// Records a result for any log. Returns whether the feature level increased.
    pub fn record_state(&mut self, applied: &ApplyResult) -> bool {
        self.generation = applied.generation;
        std::mem::replace(&mut self.used_feature_level, applied.feature_level)
            < applied.feature_level
    }

    /// Records a result for the current log.
    pub fn record_log_position(&mut self, applied: ApplyResult) {
        if applied.publish_error.is_none() {
            self.published_index = applied.index;
        }
        self.applied = applied;
    }

    pub fn reset_log_position(&mut self) {
        (self.applied, self.published_index) = (ApplyResult::default(), 0);
    }
}
