//! The objects of a storage connector in the API.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use utoipa::ToSchema;
use waypost_model::resource::{Connector, Object};

use super::{ApiKind, KindDocs, KindSchemas};
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::openapi::Schema;

/// A stored object, without its bytes.
#[derive(Serialize, ToSchema)]
struct ObjectInfo<'a> {
    /// The Content-Type that clients receive.
    #[schema(examples("text/html; charset=utf-8"))]
    content_type: &'a str,
    /// Its size in bytes.
    #[schema(examples(1834))]
    size: usize,
}

/// An object, in the form of an operation in a batch.
#[derive(Serialize, ToSchema)]
struct ExportedObject<'a> {
    /// The Content-Type that clients receive.
    #[schema(examples("text/html; charset=utf-8"))]
    content_type: &'a str,
    /// Its bytes, if they are UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples("<h1>Back soon</h1>"))]
    body: Option<&'a str>,
    /// Its bytes otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, examples("iVBORw0KGgo="))]
    body_base64: Option<String>,
}

impl ApiKind for Object {
    const DOCS: KindDocs = KindDocs {
        get_description: "Returns the object as an attachment.",
        put_description: "Up to 1 MiB, of any media type. Clients receive it with this request's \
            Content-Type, or with one guessed from its name.",
        delete_description: "Also succeeds if it does not exist.",
        export_description: "Keyed by connector name and path, such as \
            `error-pages/errors/503.html`.",
        ..KindDocs::new(Connector::DOCS.tag, "error-pages")
    };

    fn describe_schemas() -> KindSchemas {
        KindSchemas {
            request: None,
            view: Schema::from_type::<ObjectInfo>(),
            export: Schema::from_type::<ExportedObject>(),
        }
    }

    fn parse_body(
        _: &RequestContext<'_>,
        name: &str,
        body: &[u8],
        content_type: &[u8],
    ) -> Result<Self, ApiError> {
        Ok(Self {
            content_type: resolve_content_type(content_type, name)?,
            body: body.to_vec().into(),
        })
    }

    fn to_view(&self) -> impl Serialize {
        ObjectInfo {
            content_type: &self.content_type,
            size: self.body.len(),
        }
    }

    fn to_export(&self) -> impl Serialize {
        let body = str::from_utf8(&self.body).ok();
        ExportedObject {
            content_type: &self.content_type,
            body,
            body_base64: body.is_none().then(|| BASE64_STANDARD.encode(&self.body)),
        }
    }
}

/// Guesses the type from `name` if `header` is empty or is curl's default, the form type.
fn resolve_content_type(header: &[u8], name: &str) -> Result<String, ApiError> {
    let invalid = |cause| ApiError::invalid("value_error", &["header", "content-type"], cause);
    let header = String::from_utf8_lossy(header.trim_ascii());
    let parsed = header
        .parse::<mime_guess::Mime>()
        .ok()
        .filter(|_| header.len() <= 255);
    let essence = parsed.as_ref().map(|parsed| parsed.essence_str());
    match essence.or(header.is_empty().then_some("")) {
        Some("" | "application/x-www-form-urlencoded") => {
            let guessed = mime_guess::from_path(name).first_or_octet_stream();
            Ok(if guessed.type_() == "text" {
                format!("{guessed}; charset=utf-8")
            } else {
                guessed.to_string()
            })
        }
        Some("multipart/form-data") => Err(invalid(
            "send the file itself as the body, not a form: with curl, --data-binary @FILE",
        )),
        Some(_) => Ok(header.into_owned()),
        None => Err(invalid("expected a media type such as text/html")),
    }
}
