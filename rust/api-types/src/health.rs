//! `/v1/health` and `/v1/connectors/{name}/health`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use waypost_model::resource::Role;

/// Whether an origin receives traffic. `unresolved` is a name for which DNS returned no address.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OriginState {
    Up,
    Down,
    Drained,
    Unresolved,
}

/// One IP address and port, as one node sees it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct OriginHealth {
    /// The address as the connector lists it.
    #[schema(examples("primary.example.com"))]
    pub address: String,
    /// Its role in the connector.
    pub server_role: Role,
    /// One of its IP addresses, or null if it has none.
    #[schema(examples("10.0.0.5"))]
    pub ip: Option<String>,
    /// A port that the transport policy uses.
    #[schema(examples(80))]
    pub port: u16,
    /// Whether it receives traffic.
    pub state: OriginState,
    /// When it last went down or recovered, or null if it has never failed.
    #[schema(format = DateTime, examples("2027-01-02T12:00:00Z"))]
    pub since: Option<String>,
    /// When a request, a probe or a background check last showed its state, or null if none has.
    #[schema(format = DateTime, examples("2027-01-02T12:00:05Z"))]
    pub checked_at: Option<String>,
    /// Why it is down.
    #[schema(examples("connecting failed"))]
    pub reason: Option<String>,
    /// Requests and passed-through connections that are open to it now.
    #[schema(examples(0))]
    pub open_requests: u32,
}

impl OriginHealth {
    pub fn is_unhealthy(&self) -> bool {
        matches!(self.state, OriginState::Down | OriginState::Unresolved)
    }
}

/// The health of a connector's origins.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ConnectorHealth {
    /// By node name. Each node tracks health independently.
    pub nodes: BTreeMap<String, Vec<OriginHealth>>,
    /// The nodes that did not respond in time.
    #[schema(examples(json!(["proxy-003"])))]
    pub missing_nodes: Vec<String>,
}

/// Each node's view of one connector.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct NodeViews {
    /// By the node's name.
    pub nodes: BTreeMap<String, Vec<OriginHealth>>,
}

/// The health of many connectors. One is unhealthy if any node finds an origin down or unresolved.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ClusterHealth {
    /// By name. The limit keeps the unhealthy ones first.
    pub connectors: BTreeMap<String, NodeViews>,
    /// How many connectors have the prefix, listed or not.
    #[schema(examples(12))]
    pub total: usize,
    /// How many of those are unhealthy.
    #[schema(examples(1))]
    pub unhealthy: usize,
    /// The nodes that did not respond in time.
    #[schema(examples(json!(["proxy-003"])))]
    pub missing_nodes: Vec<String>,
}
