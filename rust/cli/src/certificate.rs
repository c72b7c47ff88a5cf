//! Validates the zone's certificate. nginx would load one that is expired or has the wrong names.

use std::fs;

use anyhow::{Context, Result, anyhow};
use waypost_certificate::{self as certificate, CertificateError};
use waypost_config::{Config, Pem};
use waypost_model::resource::Certificate;

pub fn read_pem(pem: &Pem) -> Result<String> {
    match pem {
        Pem::Inline(text) => Ok(text.clone()),
        Pem::File(path) => {
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        }
    }
}

/// Returns the certificate as re-encoded PEM. nginx cannot read indented PEM, and a key that shares
/// a file with the chain must not be copied into the public file.
pub fn check_zone_certificate(config: &Config) -> Result<Certificate> {
    let (chain, key) = (read_pem(&config.fullchain)?, read_pem(&config.private_key)?);
    let zone = config.zone.name();
    let wildcard = format!("*.{zone}");
    let make_name_error = |names: Vec<String>| {
        anyhow!(
            "tls: the certificate names {names:?} but not {wildcard}; get one that does, or correct tls.wildcard_domain"
        )
    };
    let checked = match certificate::validate_certificate(&chain, &key, &format!("site.{zone}")) {
        Err(CertificateError::Name { names, .. }) => return Err(make_name_error(names)),
        result => result.context("tls")?,
    };
    let summary = certificate::summarize_chain(&checked.fullchain_pem);
    let names = summary.map_or_else(Vec::new, |summary| summary.names);
    if names
        .iter()
        .any(|name| name.eq_ignore_ascii_case(&wildcard))
    {
        Ok(checked)
    } else {
        Err(make_name_error(names))
    }
}
