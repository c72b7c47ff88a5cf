//! `/v1/cluster/recovery`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Leave to recover.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RecoveryConsent)]
pub struct Consent {
    /// The node that gave the risks. A name that several nodes share could lead to another.
    #[schema(examples("proxy-002"))]
    pub node_id: String,
}

/// What going on alone keeps, and what it may lose.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = RecoveryRisks)]
pub struct Risks {
    /// The node that answered.
    #[schema(examples("proxy-002"))]
    pub node_id: String,
    /// For a person to read, a sentence a line.
    #[schema(examples(
        "Any write that reached only proxy-001 will be lost, even if it was acknowledged."
    ))]
    pub risks: String,
}
