//! The bodies of error responses.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The body of any error response.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum ErrorBody {
    Message(ErrorMessage),
    Invalid(ValidationErrors),
    Unavailable(Unavailable),
}

impl ErrorBody {
    pub fn get_cause(&self) -> Option<&str> {
        match self {
            Self::Message(body) => Some(&body.detail),
            Self::Invalid(body) => Some(&body.detail.first()?.msg),
            Self::Unavailable(body) => Some(&body.detail.error),
        }
    }
}

/// An error that has only a message.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorMessage {
    /// The cause. It is exactly `unauthorized` for 401 and `forbidden` for 403.
    #[schema(examples("unauthorized"))]
    pub detail: String,
    /// Only for a batch's 409 or 413: the operation that caused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub operation: Option<OperationError>,
}

/// The operation for which a batch was rejected.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OperationError {
    /// Its index in `operations`, starting at 0.
    #[schema(examples(1))]
    pub index: usize,
    /// Only if it uses a reserved name: that name, in stored form.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples("proxy"))]
    pub reserved_name: Option<String>,
    /// The cause, as the operation would report it if it were sent alone.
    #[schema(examples("the site \"proxy\" is reserved"))]
    pub cause: String,
}

impl fmt::Display for OperationError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "operation {}: {}", self.index, self.cause)
    }
}

/// A request that failed validation.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = HTTPValidationError)]
pub struct ValidationErrors {
    /// Each error and its location.
    pub detail: Vec<ValidationError>,
}

/// One validation error.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = ValidationError)]
pub struct ValidationError {
    /// The kind of error.
    #[serde(rename = "type")]
    #[schema(examples("value_error"))]
    pub kind: String,
    /// Its location: `body`, `path` or `query`, then the keys that lead to it.
    #[schema(examples(json!(["body", "address"])))]
    pub loc: Vec<PathSegment>,
    /// The cause.
    #[schema(examples("a port is a number from 1 to 65535"))]
    pub msg: String,
    /// Only some errors have a code.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples(28005))]
    pub code: Option<u32>,
}

/// An object's key or a list's index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
#[schema(as = ValidationStep)]
pub enum PathSegment {
    Key(String),
    Index(usize),
}

/// The cluster is not ready, or could not replicate. A write may or may not have been applied.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Unavailable {
    /// The cause, and whether to retry.
    #[schema(inline)]
    pub detail: UnavailableDetail,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UnavailableDetail {
    /// The cause.
    #[schema(examples("no leader is elected yet"))]
    pub error: String,
    /// Always true: a retry is safe.
    #[schema(examples(true))]
    pub retryable: bool,
    /// Only from `/readyz`, and true: the node is applying a backup or an import to its cluster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(examples(true))]
    pub bootstrapping: bool,
}
