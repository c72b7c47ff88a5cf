//! The schema of a body.

use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// Named schemas, for the document's `components`.
pub type Components = Map<String, Value>;

#[derive(Clone)]
pub struct Schema {
    json: Value,
    /// Adds the schemas that `json` refers to. It is deferred, since every worker builds the
    /// endpoints and only the owner builds the document.
    add_components: fn(&mut Components),
}

impl Schema {
    pub fn from_type<T: ToSchema>() -> Self {
        Self::from_component(&T::name(), |components| {
            let mut schemas = vec![(T::name().into_owned(), T::schema())];
            T::schemas(&mut schemas);
            for (name, schema) in schemas {
                components.entry(name).or_insert_with(|| json!(schema));
            }
        })
    }

    pub fn from_json(json: Value) -> Self {
        Self {
            json,
            add_components: |_| {},
        }
    }

    /// Refers to the component `name`, which `add_components` must add.
    pub fn from_component(name: &str, add_components: fn(&mut Components)) -> Self {
        Self {
            json: json!({ "$ref": format!("#/components/schemas/{name}") }),
            add_components,
        }
    }

    /// Adds the schemas that this one references to `components`, and returns its JSON.
    pub fn register(&self, components: &mut Components) -> Value {
        (self.add_components)(components);
        self.json.clone()
    }

    /// Returns the schema of a map from names to values of this schema.
    pub fn into_map(mut self) -> Self {
        self.json = json!({
            "type": "object",
            "description": "Keyed by name.",
            "additionalProperties": self.json,
        });
        self
    }

    /// Returns the JSON schema of a string that is trimmed and normalized before validation, so
    /// that no pattern can state its rules exactly.
    pub fn describe_string(format: &str) -> Value {
        json!({ "type": "string", "format": format, "minLength": 1 })
    }
}
