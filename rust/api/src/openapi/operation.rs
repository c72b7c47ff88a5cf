//! The builder for an endpoint's OpenAPI operation.

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::path::ParameterIn;
use waypost_api_types::GENERATION_HEADER;
use waypost_api_types::history::DryRun;

use super::errors::describe_error;
use super::schema::Components;
use super::{Parameter, Schema};
use crate::response::DRY_RUN_MEDIA_TYPE;

const JSON_MEDIA_TYPE: &str = "application/json";
/// An object may have any media type, but client generators support only this one.
const BINARY_MEDIA_TYPE: &str = "application/octet-stream";
const ETAG_EXAMPLE: &str = "\"5f0c2a9d41b7e863-1041-c41d8cd98f00b204\"";

/// A group of operations on the reference page.
#[derive(Clone, Copy, Serialize)]
pub struct Tag {
    pub name: &'static str,
    pub description: &'static str,
    /// Whether successful responses are documented with [`GENERATION_HEADER`].
    #[serde(skip)]
    pub has_generation: bool,
}

impl Tag {
    pub const fn new(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            has_generation: true,
        }
    }

    pub const fn without_generation(mut self) -> Self {
        self.has_generation = false;
        self
    }
}

pub struct Operation {
    tag: Tag,
    id: String,
    summary: String,
    description: &'static str,
    parameters: Vec<Parameter>,
    query_keys: Vec<&'static str>,
    body: Option<(&'static str, Schema)>,
    /// The media types of a 200 response. If there are none, the status is 204.
    response: Vec<(&'static str, Schema)>,
    error_statuses: Vec<u16>,
    has_etag: bool,
    is_paginated: bool,
    is_write: bool,
}

fn describe_binary() -> Schema {
    Schema::from_json(json!({ "type": "string", "format": "binary" }))
}

fn describe_content<'a>(
    media_types: impl IntoIterator<Item = &'a (&'static str, Schema)>,
    components: &mut Components,
) -> Value {
    let mut content = Map::new();
    for (media_type, schema) in media_types {
        content.insert(
            (*media_type).to_owned(),
            json!({ "schema": schema.register(components) }),
        );
    }
    content.into()
}

impl Operation {
    pub fn new(tag: Tag, id: impl Into<String>, summary: impl Into<String>) -> Self {
        Self {
            tag,
            id: id.into(),
            summary: summary.into(),
            description: "",
            parameters: Vec::new(),
            query_keys: Vec::new(),
            body: None,
            response: Vec::new(),
            error_statuses: Vec::new(),
            has_etag: false,
            is_paginated: false,
            is_write: false,
        }
    }

    pub fn with_description(mut self, description: &'static str) -> Self {
        self.description = description;
        self
    }

    pub fn with_parameters(mut self, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        for parameter in parameters {
            if parameter.location == ParameterIn::Query {
                self.query_keys.push(parameter.name);
            }
            self.parameters.push(parameter);
        }
        self
    }

    pub fn with_body<T: ToSchema>(self) -> Self {
        self.with_body_schema(Schema::from_type::<T>())
    }

    pub fn with_body_schema(mut self, schema: Schema) -> Self {
        self.body = Some((JSON_MEDIA_TYPE, schema));
        self
    }

    pub fn with_binary_body(mut self) -> Self {
        self.body = Some((BINARY_MEDIA_TYPE, describe_binary()));
        self
    }

    pub fn with_response<T: ToSchema>(self) -> Self {
        self.with_response_schema(Schema::from_type::<T>())
    }

    pub fn with_response_schema(mut self, schema: Schema) -> Self {
        self.response.push((JSON_MEDIA_TYPE, schema));
        self
    }

    pub fn with_text_response(mut self, media_type: &'static str, example: &str) -> Self {
        let schema = Schema::from_json(json!({ "type": "string", "examples": [example] }));
        self.response.push((media_type, schema));
        self
    }

    pub fn with_binary_response(mut self) -> Self {
        self.response
            .extend([BINARY_MEDIA_TYPE, "*/*"].map(|media_type| (media_type, describe_binary())));
        self
    }

    /// Adds to the errors that every operation has, and to the 413 and 422 that a body implies.
    pub fn with_errors(mut self, statuses: &[u16]) -> Self {
        self.error_statuses.extend(statuses);
        self
    }

    /// Marks a read that returns an ETag, and so may return 304 or 412.
    pub fn with_etag(mut self) -> Self {
        self.has_etag = true;
        self.with_errors(&[412])
    }

    /// Marks a read that may return a Link to the next page.
    pub fn with_pagination(mut self) -> Self {
        self.is_paginated = true;
        self
    }

    /// Marks a replicated write, which takes `dry_run`, If-Match and If-None-Match.
    pub fn with_write_options(mut self) -> Self {
        self.is_write = true;
        let if_match =
            "Apply the write only if this ETag, from a read of the same URL, is still current.";
        let if_none_match =
            "`*` applies the write only if the route or resource does not exist yet.";
        self.with_errors(&[412, 422]).with_parameters([
            Parameter::dry_run("Change nothing, and return what would change."),
            Parameter::header("If-Match", if_match).with_example(ETAG_EXAMPLE),
            Parameter::header("If-None-Match", if_none_match).with_example(ETAG_EXAMPLE),
        ])
    }

    pub fn has_body(&self) -> bool {
        self.body.is_some()
    }

    pub fn has_binary_body(&self) -> bool {
        matches!(self.body, Some((BINARY_MEDIA_TYPE, _)))
    }

    pub fn query_keys(&self) -> &[&'static str] {
        &self.query_keys
    }

    /// Also adds the schemas that the operation references to `components`.
    pub(super) fn to_json(&self, is_public: bool, components: &mut Components) -> Value {
        let mut operation = json!({
            "operationId": self.id,
            "tags": [self.tag.name],
            "summary": self.summary,
            "description": self.description,
            "security": if is_public { json!([]) } else { json!([{ "BearerAuth": [] }]) },
            "responses": self.describe_successes(components),
        });
        let mut error_statuses = [&self.error_statuses[..], &[503]].concat();
        if !is_public {
            error_statuses.extend([401, 403, 502]);
        }
        if !self.parameters.is_empty() {
            operation["parameters"] = json!(self.parameters);
        }
        if let Some(body) = &self.body {
            // An object may be empty.
            let is_required = !self.has_binary_body();
            operation["requestBody"] =
                json!({ "required": is_required, "content": describe_content([body], components) });
            error_statuses.extend([413, 422]);
        }
        for status in error_statuses {
            operation["responses"][status.to_string()] = describe_error(status, components);
        }
        operation
    }

    fn describe_successes(&self, components: &mut Components) -> Value {
        let (mut responses, mut success) = (json!({}), json!({ "description": "Success." }));
        if self.tag.has_generation {
            success["headers"][GENERATION_HEADER] = json!({
                "description": "The generation that was read or written. Each applied write increments it.",
                "required": true,
                "schema": { "type": "integer", "minimum": 0, "examples": [1041] },
            });
        }
        if self.has_etag {
            success["headers"]["ETag"] = json!({
                "description": "For If-Match on a write to this URL. A partial map has none.",
                "schema": { "type": "string", "examples": [ETAG_EXAMPLE] },
            });
            responses["304"] = json!({
                "description": "If-None-Match has the current ETag.",
                "headers": success["headers"],
            });
        }
        if self.is_write && self.has_body() {
            success["headers"]["ETag"] = json!({
                "description": "Only for a conditional write that no other write has followed: the new ETag.",
                "schema": { "type": "string", "examples": [ETAG_EXAMPLE] },
            });
        }
        if self.is_paginated {
            success["headers"]["Link"] = json!({
                "description": "The next page, if more items follow.",
                "schema": { "type": "string", "examples": ["</v1/sites?prefix=&limit=100&after=erp>; rel=\"next\""] },
            });
        }
        if self.response.is_empty() {
            responses["204"] = success;
        } else {
            success["content"] = describe_content(&self.response, components);
            responses["200"] = success;
        }
        if self.is_write {
            let schema = Schema::from_type::<DryRun>().register(components);
            responses["200"]["content"][DRY_RUN_MEDIA_TYPE] = json!({ "schema": schema });
            let description = if self.response.is_empty() {
                "A dry run."
            } else {
                "Success, or a dry run."
            };
            responses["200"]["description"] = description.into();
        }
        responses
    }
}
