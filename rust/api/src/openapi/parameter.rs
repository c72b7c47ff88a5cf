//! The parameters of an operation.

use std::fmt::Display;

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::openapi::path::ParameterIn;

use super::Schema;

/// The reference page fills its form with each parameter's example, and sends it. So the example of
/// an optional parameter goes in its description, which leaves its row empty.
///
/// Do not use `x-disabled` instead: such a row shows a value that is not sent, even once edited.
#[derive(Clone, Serialize)]
pub struct Parameter {
    pub(super) name: &'static str,
    #[serde(rename = "in")]
    pub(super) location: ParameterIn,
    description: String,
    schema: Value,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    required: bool,
    #[serde(skip_serializing_if = "Value::is_null")]
    example: Value,
}

impl Parameter {
    fn new(name: &'static str, location: ParameterIn, description: &str, schema: Value) -> Self {
        Self {
            name,
            location,
            description: description.to_owned(),
            schema,
            required: false,
            example: Value::Null,
        }
    }

    pub fn path(name: &'static str, format: &str, description: &str, example: &str) -> Self {
        Self {
            required: true,
            example: example.into(),
            ..Self::new(
                name,
                ParameterIn::Path,
                description,
                Schema::describe_string(format),
            )
        }
    }

    pub fn header(name: &'static str, description: &str) -> Self {
        Self::new(
            name,
            ParameterIn::Header,
            description,
            json!({ "type": "string" }),
        )
    }

    pub fn query_string(name: &'static str, description: &str) -> Self {
        Self::new(
            name,
            ParameterIn::Query,
            description,
            json!({ "type": "string" }),
        )
    }

    pub fn query_flag(name: &'static str, description: &str) -> Self {
        Self::new(
            name,
            ParameterIn::Query,
            description,
            json!({ "type": "boolean" }),
        )
    }

    pub fn query_number(name: &'static str, description: &str) -> Self {
        let schema = json!({ "type": "integer", "minimum": 0, "maximum": i64::MAX });
        Self::new(name, ParameterIn::Query, description, schema)
    }

    pub fn limit(description: &str) -> Self {
        let schema = json!({ "type": "integer", "minimum": 1, "maximum": u32::MAX });
        Self::new("limit", ParameterIn::Query, description, schema).with_example(100)
    }

    /// The form starts with `dry_run` set, since its body is only an example.
    pub fn dry_run(description: &str) -> Self {
        Self {
            example: true.into(),
            ..Self::query_flag("dry_run", description)
        }
    }

    pub fn with_format(mut self, format: &str) -> Self {
        self.schema = Schema::describe_string(format);
        self
    }

    pub fn with_example(mut self, example: impl Display) -> Self {
        self.description += &format!(" Example: `{example}`.");
        self
    }

    pub fn into_required(mut self, example: &str) -> Self {
        self.required = true;
        self.schema["examples"] = json!([example]);
        self
    }
}
