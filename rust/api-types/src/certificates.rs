//! `/v1/certificates`.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A certificate for one domain.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CertificateUpdate {
    /// The domain's certificate and any intermediates, as PEM, in any order.
    #[schema(format = "pem", examples("-----BEGIN CERTIFICATE-----\n…"))]
    pub fullchain_pem: String,
    /// Its key, as PEM. Leave it out to keep the stored key.
    #[schema(format = "pem", examples("-----BEGIN PRIVATE KEY-----\n…"))]
    pub private_key_pem: Option<String>,
    /// Ignored, so that an answer can be sent again.
    #[serde(default, rename = "names")]
    #[schema(value_type = Vec<String>, examples(json!(["www.example.com"])))]
    _names: IgnoredAny,
    /// Ignored, so that an answer can be sent again.
    #[serde(default, rename = "issuer")]
    #[schema(value_type = String, examples("CN=Example CA"))]
    _issuer: IgnoredAny,
    /// Ignored, so that an answer can be sent again.
    #[serde(default, rename = "expires_at")]
    #[schema(value_type = String, examples("2027-04-01T12:00:00Z"))]
    _expires_at: IgnoredAny,
}

/// A stored certificate, without its key.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct CertificateInfo {
    /// The DNS names that it is for.
    #[schema(examples(json!(["www.example.com"])))]
    pub names: Vec<String>,
    /// Who signed it.
    #[schema(examples("CN=Example CA"))]
    pub issuer: String,
    /// When it expires.
    #[schema(format = DateTime, examples("2027-04-01T12:00:00Z"))]
    pub expires_at: String,
    /// The chain, as PEM.
    #[schema(examples("-----BEGIN CERTIFICATE-----\n…"))]
    pub fullchain_pem: String,
}
