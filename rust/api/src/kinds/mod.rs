//! How each resource kind appears in the API.
//!
//! A new kind whose JSON is the same in requests, responses and exports needs one `impl JsonKind`
//! here. Any other implements [`ApiKind`] in its own file. Without either, this crate does not
//! compile. The kind's endpoints, batch operations, history, export and OpenAPI operations follow.

mod certificate;
mod object;

use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;
use waypost_model::dispatch_resource;
use waypost_model::resource::{Application, Connector, PageSet, Resource, ResourceKind};

use crate::body;
use crate::context::{RequestContext, block_if_large};
use crate::error::ApiError;
use crate::openapi::{Parameter, Schema, Tag};

impl JsonKind for Connector {
    const JSON_DOCS: KindDocs = KindDocs {
        delete_description: "Also deletes its objects. Rejected while anything references it. Also \
            succeeds if it does not exist.",
        ..KindDocs::new(
            Tag::new(
                "Connectors",
                "Pools of origins with failover, and object stores.",
            ),
            "app-origin",
        )
    };
}

impl JsonKind for Application {
    const JSON_DOCS: KindDocs = KindDocs::new(
        Tag::new(
            "Applications",
            "Rules that assign a connector and cache settings to paths.",
        ),
        "shop",
    );
}

impl JsonKind for PageSet {
    const JSON_DOCS: KindDocs = KindDocs::new(
        Tag::new("Page sets", "Custom error pages for when origins fail."),
        "origin-down",
    );
}

pub trait ApiKind: ResourceKind {
    const DOCS: KindDocs;

    fn describe_schemas() -> KindSchemas;

    /// Validates the body of a PUT to the resource whose stored name is `name`.
    fn parse_body(
        context: &RequestContext<'_>,
        name: &str,
        body: &[u8],
        content_type: &[u8],
    ) -> Result<Self, ApiError>;

    /// Returns the form in responses and in the history. It must contain no secret.
    fn to_view(&self) -> impl Serialize;

    /// Returns the form in an export. It must contain no secret.
    fn to_export(&self) -> impl Serialize;

    fn describe_name_parameter() -> Parameter {
        let format = format!("{}-name", Self::NAME_FORM.noun());
        Parameter::path(
            "name",
            &format,
            Self::DOCS.name_description,
            Self::DOCS.name_example,
        )
    }
}

/// A kind that the API accepts and returns as its own JSON, so it must have no secret field.
trait JsonKind: ResourceKind + Serialize + DeserializeOwned + ToSchema {
    const JSON_DOCS: KindDocs;
}

impl<K: JsonKind> ApiKind for K {
    const DOCS: KindDocs = K::JSON_DOCS;

    fn describe_schemas() -> KindSchemas {
        let schema = Schema::from_type::<K>();
        KindSchemas {
            request: Some(schema.clone()),
            view: schema.clone(),
            export: schema,
        }
    }

    fn parse_body(
        _: &RequestContext<'_>,
        _: &str,
        json: &[u8],
        _: &[u8],
    ) -> Result<Self, ApiError> {
        block_if_large(json.len(), || {
            let mut resource: K = body::parse_json(json)?;
            body::check_shape(&body::parse_json(json)?, &serde_json::json!(resource))?;
            resource.normalize()?;
            Ok(resource)
        })
    }

    fn to_view(&self) -> impl Serialize {
        self
    }

    fn to_export(&self) -> impl Serialize {
        self
    }
}

/// A kind's text in the OpenAPI document.
pub struct KindDocs {
    pub tag: Tag,
    name_example: &'static str,
    name_description: &'static str,
    pub get_description: &'static str,
    pub put_description: &'static str,
    pub delete_description: &'static str,
    pub export_description: &'static str,
}

impl KindDocs {
    const fn new(tag: Tag, name_example: &'static str) -> Self {
        Self {
            tag,
            name_example,
            name_description: "One label: 1 to 63 letters, digits, `-` or `_`, stored in \
                lower case.",
            get_description: "Returns it as this node serves it.",
            put_description: "Creates or replaces it. The response has the defaults filled in, and \
                is valid as a request.",
            delete_description: "Rejected while anything references it. Also succeeds if it \
                does not exist.",
            export_description: "Keyed by name.",
        }
    }
}

pub struct KindSchemas {
    /// `None` if the body is binary.
    pub request: Option<Schema>,
    pub view: Schema,
    pub export: Schema,
}

/// Serializes a resource of any kind with [`ApiKind::to_view`].
pub struct ResourceView<'a>(pub &'a Resource);

impl Serialize for ResourceView<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        dispatch_resource!(self.0, value => value.to_view().serialize(serializer))
    }
}

/// Serializes a resource of any kind with [`ApiKind::to_export`].
pub struct ResourceExport<'a>(pub &'a Resource);

impl Serialize for ResourceExport<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        dispatch_resource!(self.0, value => value.to_export().serialize(serializer))
    }
}
