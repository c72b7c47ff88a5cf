//! Queries that a node, or the `waypost` command, sends to another node. The serde names are part
//! of the peer protocol.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

/// The `question` parameter is a [`PeerQuery`] in JSON, since nginx forwards no body for this path.
pub const PATH: &str = "/internal/survey";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerQuery {
    /// Returns request counts.
    Traffic(TrafficWindow),
    /// Returns the names of the connectors that have an origin down or unresolved.
    Unhealthy { prefix: String },
    /// Returns each origin's health.
    Health { connectors: Vec<String> },
    /// Returns the generation, or null if the node has no data.
    #[serde(rename = "holding")]
    Generation,
}

impl PeerQuery {
    pub fn build_url(&self, address: &str) -> Result<String> {
        let query: String = form_urlencoded::byte_serialize(&serde_json::to_vec(self)?).collect();
        Ok(format!("{address}{PATH}?question={query}"))
    }
}

/// It identifies the responding node, since a peer's address may be misconfigured or load-balanced.
#[derive(Serialize, Deserialize)]
pub struct PeerResponse<T> {
    pub node_id: String,
    #[serde(rename = "answer")]
    pub body: T,
}

/// The caller chooses the time buckets, so that all nodes' responses are aligned.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrafficWindow {
    pub host: Option<String>,
    #[serde(rename = "first")]
    pub first_bucket: u32,
    #[serde(rename = "steps")]
    pub bucket_count: u32,
}
