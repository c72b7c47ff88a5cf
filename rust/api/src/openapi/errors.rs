//! The error responses that operations share.

use serde_json::{Value, json};
use waypost_api_types::error::{ErrorMessage, Unavailable, ValidationErrors};

use super::{Components, Schema};

pub fn describe_error(status: u16, components: &mut Components) -> Value {
    let schema = match status {
        422 => Schema::from_type::<ValidationErrors>(),
        503 => Schema::from_type::<Unavailable>(),
        _ => Schema::from_type::<ErrorMessage>(),
    };
    let schema = schema.register(components);
    let describe = |description: &str| {
        let content = json!({ "application/json": { "schema": schema } });
        json!({ "description": description, "content": content })
    };
    // These share one schema, whose example would be wrong for most of them.
    let describe_message = |description, detail: &str| {
        let mut response = describe(description);
        response["content"]["application/json"]["example"] = json!({ "detail": detail });
        response
    };
    match status {
        401 => {
            let mut response =
                describe_message("The credential is missing or not valid.", "unauthorized");
            response["headers"]["WWW-Authenticate"] = json!({
                "description": "The scheme to use.",
                "required": true,
                "schema": { "type": "string", "examples": ["Bearer"] },
            });
            response
        }
        403 => describe_message("The credential lacks the permission.", "forbidden"),
        404 => describe_message("There is no such resource.", "there is no site \"erp\""),
        409 => describe_message(
            "The request conflicts with the state: for example, a name is reserved, or a \
                resource is missing or in use.",
            "the site \"proxy\" is reserved",
        ),
        410 => describe_message(
            "The generation is no longer in the history, or is another cluster's.",
            "generation 12 has left the history, which starts at 31",
        ),
        412 => describe_message(
            "If-Match or If-None-Match does not hold.",
            "the condition does not hold: it exists already",
        ),
        413 => describe_message(
            "The body is over the limit.",
            "the limit for this body is 1 MiB",
        ),
        422 => describe("A name, the query or the body is not valid."),
        502 => describe_message(
            "This node cannot apply or return the routes.",
            "the write is stored, but not live here",
        ),
        503 => {
            let description = "The node is not ready, or could not replicate. A retry is safe.";
            let mut response = describe(description);
            response["headers"]["Retry-After"] = json!({
                "description": "How many seconds to wait.",
                "required": true,
                "schema": { "type": "integer", "minimum": 1, "examples": [1] },
            });
            response
        }
        _ => unreachable!("no ApiError has the status {status}"),
    }
}
