//! Validates a certificate chain and private key for a host name.

mod chain;
mod pem_block;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};
use waypost_model::resource::Certificate;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

use self::chain::{ChainEntry, decode_certificates, order_chain};
use self::pem_block::{PemError, find_certificate_blocks, find_private_key};

/// Clocks differ, and a certificate is often installed the moment that it is issued.
const CLOCK_SKEW: Duration = Duration::minutes(5);

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("{0}")]
    Chain(String),
    #[error("{0}")]
    Key(String),
    #[error("the certificate is for {names:?}, not for {host}")]
    Name { names: Vec<String>, host: String },
}

impl From<PemError> for CertificateError {
    fn from(error: PemError) -> Self {
        Self::Chain(error.to_string())
    }
}

/// Fields of a chain's leaf certificate.
pub struct Summary {
    pub names: Vec<String>,
    pub issuer: String,
    pub not_before: OffsetDateTime,
    pub not_after: OffsetDateTime,
}

pub fn format_rfc3339(time: OffsetDateTime) -> String {
    time.format(&Rfc3339).unwrap_or_else(|_| time.to_string())
}

pub fn summarize_chain(fullchain_pem: &str) -> Option<Summary> {
    let der = CertificateDer::from_pem_slice(fullchain_pem.as_bytes()).ok()?;
    summarize_leaf(&x509_parser::parse_x509_certificate(&der).ok()?.1)
}

fn summarize_leaf(leaf: &X509Certificate<'_>) -> Option<Summary> {
    let alternatives = leaf
        .subject_alternative_name()
        .ok()?
        .map_or(&[][..], |names| &names.value.general_names);
    let names = alternatives.iter().filter_map(|name| {
        if let GeneralName::DNSName(name) = name {
            Some(name.to_string())
        } else {
            None
        }
    });
    let (not_before, not_after) = (
        leaf.validity.not_before.to_datetime(),
        leaf.validity.not_after.to_datetime(),
    );
    Some(Summary {
        names: names.collect(),
        issuer: leaf.issuer.to_string(),
        not_before,
        not_after,
    })
}

fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(
        &pem::Pem::new(label, der),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    )
}

/// Returns every certificate in a bundle of authorities.
pub fn decode_bundle(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let blocks = find_certificate_blocks(pem)?;
    blocks
        .iter()
        .map(|block| Ok(block.decode()?.into()))
        .collect()
}

/// Validates the chain and the key for `host`, and re-encodes both, which drops extraneous text
/// such as a key pasted into the chain. The result has every distinct certificate of
/// `fullchain_pem`: the leaf, its issuers in order, and then any others.
pub fn validate_certificate(
    fullchain_pem: &str,
    private_key_pem: &str,
    host: &str,
) -> Result<Certificate, CertificateError> {
    let entries = decode_certificates(&find_certificate_blocks(fullchain_pem)?)?;
    if entries.is_empty() {
        return Err(CertificateError::Chain("expected PEM certificates".into()));
    }
    let (label, key) = find_private_key(private_key_pem)
        .map_err(|error| CertificateError::Key(error.to_string()))?
        .ok_or_else(|| {
            CertificateError::Key("expected a PEM private key with no passphrase".into())
        })?;
    let private_key_pem = to_pem(label, key.secret_der());
    let signing_key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key).ok();
    let public_key = (signing_key.as_ref())
        .and_then(|key| key.public_key())
        .ok_or_else(|| {
            CertificateError::Key(
                "expected an RSA key of 2048 bits or more, an ECDSA key or an Ed25519 key".into(),
            )
        })?;

    // A renewal may reuse the key, so of several leaves take the valid one that expires last.
    let (leaf_index, expiry) = (entries.iter().enumerate())
        .filter(|(_, entry)| entry.parse().public_key().raw == public_key.as_ref())
        .map(|(index, entry)| (index, check_leaf(entry, host)))
        .rev()
        .max_by_key(|(_, expiry)| expiry.as_ref().ok().copied())
        .ok_or_else(|| {
            CertificateError::Key("the key does not match any certificate in the chain".into())
        })?;
    expiry?;
    entries.iter().try_for_each(ChainEntry::check_strength)?;
    let chain = order_chain(&entries, leaf_index)?.into_iter();
    Ok(Certificate {
        fullchain_pem: chain
            .map(|entry| to_pem("CERTIFICATE", &entry.der))
            .collect(),
        private_key_pem,
    })
}

/// Returns when `leaf` expires, if it can be served for `host` now.
fn check_leaf(leaf: &ChainEntry, host: &str) -> Result<OffsetDateTime, CertificateError> {
    let summary = summarize_leaf(&leaf.parse()).ok_or_else(|| {
        CertificateError::Chain("the certificate's subjectAltName extension is malformed".into())
    })?;
    let der = CertificateDer::from(leaf.der.as_slice());
    let parsed = ParsedCertificate::try_from(&der)
        .map_err(|error| CertificateError::Chain(error.to_string()))?;
    if !ServerName::try_from(host)
        .is_ok_and(|name| rustls::client::verify_server_name(&parsed, &name).is_ok())
    {
        return Err(CertificateError::Name {
            names: summary.names,
            host: host.into(),
        });
    }
    let now = OffsetDateTime::now_utc();
    if now > summary.not_after {
        return Err(CertificateError::Chain(format!(
            "the certificate expired at {}",
            format_rfc3339(summary.not_after)
        )));
    }
    if now + CLOCK_SKEW < summary.not_before {
        return Err(CertificateError::Chain(format!(
            "the certificate is not valid until {}",
            format_rfc3339(summary.not_before)
        )));
    }
    Ok(summary.not_after)
}
