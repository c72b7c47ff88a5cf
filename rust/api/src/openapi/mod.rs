//! Assembles the OpenAPI document from the endpoints' operations. Schemas derive from the Rust
//! types that the operations name.

mod errors;
mod operation;
mod parameter;
mod schema;

use serde_json::{Value, json};
use utoipa::OpenApi;

pub use self::operation::{Operation, Tag};
pub use self::parameter::Parameter;
pub use self::schema::{Components, Schema};

#[derive(OpenApi)]
#[openapi(info(
    title = "Waypost",
    description = "Changes the routes of a replicated edge router. Any node accepts a write, \
            and when it responds the change is live on every reachable node."
))]
struct BaseDocument;

/// An operation with the properties of its endpoint that the document shows.
pub struct PathOperation<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub is_public: bool,
    pub operation: &'a Operation,
}

/// `tags` are in the order in which the reference page lists them.
pub fn build_document<'a>(
    tags: &[Tag],
    operations: impl Iterator<Item = PathOperation<'a>>,
) -> Value {
    let mut document = json!(BaseDocument::openapi());
    document["tags"] = json!(tags);
    document["components"]["securitySchemes"]["BearerAuth"] = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "The password, or a JWT signed with EdDSA by a key in the configured set.",
    });
    let mut components = Components::new();
    for item in operations {
        document["paths"][item.path][item.method.to_lowercase()] =
            item.operation.to_json(item.is_public, &mut components);
    }
    let schemas = &mut document["components"]["schemas"];
    *schemas = components.into();
    // utoipa drops the examples of a field that may hold any JSON.
    for (name, field, example) in [
        ("BatchOperation", "body", json!({ "address": "10.0.0.7" })),
        ("Change", "before", json!("10.0.0.6")),
        ("Change", "after", json!("10.0.0.7")),
    ] {
        schemas[name]["properties"][field]["examples"] = json!([example]);
    }
    document
}
