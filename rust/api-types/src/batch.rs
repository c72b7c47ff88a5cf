//! `/v1/batch`.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

/// The schema of [`BatchRequest`] repeats this value.
pub const OPERATIONS_MAX: usize = 100_000;

/// Writes to apply together.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchRequest<'a> {
    /// In order, so a resource comes before those that reference it.
    #[serde(borrow)]
    #[schema(value_type = Vec<BatchOperation>, min_items = 1, max_items = 100000)]
    pub operations: Vec<&'a RawValue>,
}

/// One write, as it would be sent alone.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchOperation {
    /// `PUT`, `PATCH` or `DELETE`, or `POST` for a purge.
    #[schema(value_type = String, format = "write-method", examples("PATCH"))]
    pub method: String,
    /// Its path, with no query.
    #[schema(value_type = String, format = "write-path", examples("/v1/sites/erp"))]
    pub path: String,
    /// Its body. For an object, that is a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>, examples(json!({"address": "10.0.0.5"})))]
    pub body: Option<Box<RawValue>>,
    /// Instead of `body`, for an object that is not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(examples("iVBORw0KGgo="))]
    pub body_base64: Option<String>,
    /// An object's type. Without it, the type is guessed from the name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(examples("text/html; charset=utf-8"))]
    pub content_type: Option<String>,
    /// A generation. The batch gets 412 if a later write has changed what `path` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(examples(1041))]
    pub if_unchanged_since: Option<u64>,
}

/// A batch that is live on every reachable node.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct BatchApplied {
    /// The one generation that it made.
    #[schema(examples(1042))]
    pub generation: u64,
    /// How many operations it had.
    #[schema(examples(2))]
    pub operations: usize,
}
