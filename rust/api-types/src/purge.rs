//! `/v1/purge`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Also the `resource` of a purge in the history.
pub const PURGE_PATH: &str = "/v1/purge";

/// What to remove from every node's cache, including stale entries.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(examples(json!({"urls": ["https://www.example.com/static/app.css"]})))]
pub struct PurgeRequest {
    /// Entire hosts, each by its full name.
    #[schema(examples(json!(["www.example.com"])))]
    pub hosts: Vec<String>,
    /// Single URLs, query included. Each is purged for both schemes.
    #[schema(examples(json!(["https://www.example.com/static/app.css"])))]
    pub urls: Vec<String>,
}

/// A purge that has taken effect on every reachable node.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Purged {
    /// How many hosts were purged.
    #[schema(examples(1))]
    pub hosts: usize,
    /// How many URLs were purged.
    #[schema(examples(0))]
    pub urls: usize,
}

/// A purge's `after` value in the history.
#[derive(Default, Serialize, Deserialize)]
pub struct PurgeChange {
    pub sites: Vec<String>,
    pub domains: Vec<String>,
    /// How many URL slots it invalidated.
    pub urls: usize,
}
