//! Generates certificates and passwords.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

/// A wildcard certificate for a zone, and the single-use CA that signed it.
#[derive(Serialize, Deserialize)]
pub struct Wildcard {
    pub ca_pem: String,
    pub fullchain_pem: String,
    pub private_key_pem: String,
}

fn build_params(common_name: &str, names: &[String]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    Ok(params)
}

pub fn generate_wildcard(zone: &str) -> Result<Wildcard> {
    let mut ca = build_params("Waypost local authority", &[])?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let (mut leaf, key) = (
        build_params("Waypost zone", &[format!("*.{zone}")])?,
        KeyPair::generate()?,
    );
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let fullchain_pem = leaf.signed_by(&key, &ca)?.pem();
    Ok(Wildcard {
        ca_pem: ca.pem(),
        fullchain_pem,
        private_key_pem: key.serialize_pem(),
    })
}

/// Generates a self-signed certificate for an `.invalid` name, followed by its key.
pub fn generate_placeholder() -> Result<String> {
    let key = KeyPair::generate()?;
    let certificate = build_params("Domain not configured", &["not-configured.invalid".into()])?
        .self_signed(&key)?;
    Ok(certificate.pem() + &key.serialize_pem())
}

pub fn generate_password() -> Result<String> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
