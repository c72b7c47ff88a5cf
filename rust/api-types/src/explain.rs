//! `/v1/explain`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use waypost_model::resource::Cache;

/// What a GET would get from this node.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    /// The URL, as a browser would send it.
    #[schema(examples("https://www.example.com/static/app.css"))]
    pub url: String,
    /// The node that responded. Each node tracks origin health separately.
    #[schema(examples("proxy-001"))]
    pub node_id: String,
    /// The generation that was evaluated.
    #[schema(examples(1041))]
    pub generation: u64,
    /// What handles the request.
    pub handling: Handling,
    /// The status, where no origin decides it.
    #[schema(examples(404))]
    pub status: Option<u16>,
    /// The index of the application's rule that gives the connector.
    #[schema(examples(0))]
    pub connector_rule: Option<usize>,
    /// The index of the rule that gives the cache setting.
    #[schema(examples(1))]
    pub cache_rule: Option<usize>,
    /// The cache's settings, if it is used.
    pub cache: Option<Cache>,
    /// The origins that would be tried, in order.
    #[schema(examples(json!(["10.0.0.6:443"])))]
    pub origins: Vec<String>,
    /// Each decision, in words.
    pub steps: Vec<Decision>,
}

/// An origin behind the `proxy` or a TLS `passthrough`, a `storage` connector, a `refusal` page, or
/// the node's `own` servers.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Handling {
    #[default]
    Proxy,
    Passthrough,
    Storage,
    Refusal,
    Own,
}

/// One decision.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// What was decided.
    #[schema(examples("origin"))]
    pub step: String,
    /// The choice.
    #[schema(examples("10.0.0.6:443"))]
    pub result: String,
    /// The reason for it.
    #[schema(examples("primary 10.0.0.6 is up"))]
    pub why: String,
}
