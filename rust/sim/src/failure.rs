//! Invariants, injectable bugs, and the result of a run.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    Durable,
    Linearizable,
    Live,
    Available,
    Generations,
    Contained,
    Bounded,
    Membership,
    Progress,
    Load,
    NoPanic,
}

impl fmt::Display for Invariant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Durable => {
                "guarantee 1 (an acknowledged write is synced on a majority, and survives)"
            }
            Self::Linearizable => "guarantee 2 (writes are linearizable, and applied once)",
            Self::Live => "guarantee 3 (a write is live when it returns)",
            Self::Available => "guarantee 4 (any node accepts a write)",
            Self::Generations => "guarantee 5 (generations are atomic, consistent and monotonic)",
            Self::Contained => {
                "guarantee 6 (traffic survives replication failures, and corruption bootstraps no cluster)"
            }
            Self::Bounded => "guarantee 7 (storage stays bounded)",
            Self::Membership => "the membership rules",
            Self::Progress => "progress after faults stop",
            Self::Load => "the minimum load",
            Self::NoPanic => "no panic",
        })
    }
}

/// A bug to inject into the simulated host or disk, to verify that a checker detects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    SkippedSync,
    EarlyAcknowledgement,
    /// Forces a recovery whenever the other voters are unlisted and unreachable.
    UnsafeShrink,
    NewIdOnResend,
    /// Clients see each generation only when the next is published.
    LatePublish,
    /// The same, on one node that receives no writes itself.
    LatePublishOnIdleNode,
    NoResend,
    DroppedChange,
    /// The publisher reports no published generation, so it is given older ones.
    UnreportedGeneration,
    UnpublishOnError,
    WipeOnCorruption,
    SkippedRemove,
    /// Snapshots are requested and never written.
    LostCheckpoint,
    /// A reloaded node misses the first peer in its file.
    MisreadList,
    NoRedial,
    /// Every write claims to need feature level 0.
    UncheckedFeature,
}

#[derive(Debug)]
pub struct Failure {
    pub seed: u64,
    pub at_ms: u64,
    pub invariant: Invariant,
    pub detail: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            at_ms,
            invariant,
            detail,
        } = self;
        write!(
            formatter,
            "seed {seed} violated {invariant} at {at_ms} ms: {detail}"
        )
    }
}

/// Ends the run unless `$condition`.
macro_rules! require {
    ($invariant:ident, $condition:expr, $($detail:tt)+) => {
        let condition: bool = $condition;
        if !condition {
            std::panic::resume_unwind(Box::new(($crate::Invariant::$invariant, format!($($detail)+))));
        }
    };
}
pub(crate) use require;
