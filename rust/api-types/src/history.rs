//! `/v1/history`, `/v1/watch`, `/v1/revert`, `/v1/rollback` and dry runs.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// One route or resource that a write left different.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Change {
    /// Its path in this API.
    #[schema(examples("/v1/sites/erp"))]
    pub resource: String,
    /// A route's target, or what GET gave for a resource. Null if there was none.
    pub before: Value,
    /// Likewise, after the write.
    pub after: Value,
}

/// One write.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct HistoryEntry {
    /// The generation that it made.
    #[schema(examples(1041))]
    pub generation: u64,
    /// By the clock of the node that took it.
    #[schema(format = DateTime, examples("2027-01-02T12:00:00.123Z"))]
    pub time: String,
    /// The token's `sub`, or `password`.
    #[schema(examples("deploy-bot"))]
    pub subject: String,
    /// Only for a rollback: the generation that it restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples(1039))]
    pub rolled_back_to: Option<u64>,
    /// Only for a revert: the generation whose write it undid.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples(1040))]
    pub reverted: Option<u64>,
}

/// A [`HistoryEntry`] with its changes, which the node streams after the entry's other fields.
#[derive(Serialize, Deserialize)]
pub struct HistoryRecord {
    #[serde(flatten)]
    pub entry: HistoryEntry,
    /// Those that the credential may read.
    pub changes: Vec<Change>,
    /// With `brief`, how many more changes there are.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub omitted: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// The latest writes.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct History {
    /// The latest generation on this node.
    #[schema(examples(1041))]
    pub generation: u64,
    /// The lowest generation that a rollback or a watch takes.
    #[schema(examples(0))]
    pub oldest_generation: u64,
    /// Whether the credential may call `/v1/revert`.
    #[serde(default)] // Older nodes omit it.
    #[schema(examples(true))]
    pub may_revert: bool,
    /// Newest first.
    #[schema(value_type = Vec<HistoryEntry>)]
    pub entries: Vec<HistoryRecord>,
}

/// What a write would change.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    /// Always true.
    #[schema(examples(true))]
    pub dry_run: bool,
    /// The generation that it was tried on.
    #[schema(examples(1041))]
    pub generation: u64,
    /// Those that the credential may read. A write that changed nothing has none.
    pub changes: Vec<Change>,
}

/// The state to go back to.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// The last good generation. Every write after it is undone.
    #[schema(examples(1039))]
    pub generation: u64,
}

/// A rollback that is live on every reachable node.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct RolledBack {
    /// The new generation.
    #[schema(examples(1042))]
    pub generation: u64,
    /// The one whose state it has.
    #[schema(examples(1039))]
    pub rolled_back_to: u64,
}

/// The write to undo.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevertRequest {
    /// The generation that the write made. Every other write is kept.
    #[schema(minimum = 1, examples(1040))]
    pub generation: u64,
}

/// A revert that is live on every reachable node.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Reverted {
    /// The new generation.
    #[schema(examples(1042))]
    pub generation: u64,
    /// The generation whose write it undid.
    #[schema(examples(1040))]
    pub reverted: u64,
}
