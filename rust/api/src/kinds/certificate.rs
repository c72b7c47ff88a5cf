//! Certificates in the API. No response contains a private key.

use serde::Serialize;
use utoipa::ToSchema;
use waypost_api_types::certificates::{CertificateInfo, CertificateUpdate};
use waypost_certificate::{
    CertificateError, format_rfc3339, summarize_chain, validate_certificate,
};
use waypost_model::name::MapKind;
use waypost_model::resource::{Certificate, Collection, Resource};
use waypost_model::version::{Condition, Part};

use super::{ApiKind, KindDocs, KindSchemas};
use crate::body;
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::openapi::{Schema, Tag};

/// A certificate, in the form of a PUT that keeps the stored key.
#[derive(Serialize, ToSchema)]
struct ExportedCertificate<'a> {
    /// The chain, as PEM.
    #[schema(examples("-----BEGIN CERTIFICATE-----\n…"))]
    fullchain_pem: &'a str,
}

impl ApiKind for Certificate {
    const DOCS: KindDocs = KindDocs {
        name_description: "The domain that it is for.",
        delete_description: "The domain's TLS then passes through. Also succeeds if it does \
            not exist.",
        export_description: "Keyed by domain.",
        ..KindDocs::new(
            Tag::new(
                "Certificates",
                "Certificates with which the node terminates customers' TLS.",
            ),
            "www.example.com",
        )
    };

    fn describe_schemas() -> KindSchemas {
        KindSchemas {
            request: Some(Schema::from_type::<CertificateUpdate>()),
            view: Schema::from_type::<CertificateInfo>(),
            export: Schema::from_type::<ExportedCertificate>(),
        }
    }

    fn parse_body(
        context: &RequestContext<'_>,
        name: &str,
        body: &[u8],
        _: &[u8],
    ) -> Result<Self, ApiError> {
        let certificate = validate_update(context, name, body::parse_json(body)?)?;
        context.check_not_reserved(MapKind::Domains, &context.parse_name(MapKind::Domains)?)?;
        Ok(certificate)
    }

    fn to_view(&self) -> impl Serialize {
        summarize_chain(&self.fullchain_pem).map(|summary| CertificateInfo {
            names: summary.names,
            issuer: summary.issuer,
            expires_at: format_rfc3339(summary.not_after),
            fullchain_pem: self.fullchain_pem.clone(),
        })
    }

    fn to_export(&self) -> impl Serialize {
        ExportedCertificate {
            fullchain_pem: &self.fullchain_pem,
        }
    }
}

/// Makes the write conditional on the certificate that the key came from. Otherwise a concurrent
/// replacement, or one that this node has not applied yet, would be overwritten with the old key.
fn read_stored_key(context: &RequestContext<'_>, name: &str) -> Option<String> {
    let state = context.get_state().ok()?;
    let stored = state.resources().get(Collection::Certificates, name)?;
    let Resource::Certificate(certificate) = &stored.resource else {
        return None;
    };
    let part = Part::Resource(Collection::Certificates, name);
    context.preconditions.lock().push(Condition {
        part: part.into(),
        versions: state.get_version(part).into_iter().collect(),
        ..Condition::default()
    });
    Some(certificate.private_key_pem.clone())
}

fn validate_update(
    context: &RequestContext<'_>,
    name: &str,
    update: CertificateUpdate,
) -> Result<Certificate, ApiError> {
    let stored_key = || read_stored_key(context, name);
    let key = update.private_key_pem.or_else(stored_key);
    let key = key.ok_or_else(|| {
        ApiError::invalid(
            "missing",
            &["body", "private_key_pem"],
            "a new certificate needs its key",
        )
    })?;
    // Checking a large RSA key takes milliseconds.
    tokio::task::block_in_place(|| validate_certificate(&update.fullchain_pem, &key, name)).map_err(
        |error| {
            let field = if matches!(error, CertificateError::Key(_)) {
                "private_key_pem"
            } else {
                "fullchain_pem"
            };
            ApiError::invalid("value_error", &["body", field], error)
        },
    )
}
