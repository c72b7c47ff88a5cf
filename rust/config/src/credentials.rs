//! The `[auth]` table.

use itertools::Itertools;
use url::{Host, Url};

use crate::diagnostic::Diagnostic;
use crate::file::Auth;
use crate::source::Source;

pub(super) fn validate_table(
    source: &Source<'_>,
    auth: Auth,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Auth, Diagnostic> {
    for (key, hash) in [
        ("auth.password_hash", &auth.password_hash),
        ("auth.previous_password_hash", &auth.previous_password_hash),
    ] {
        if !hash.is_empty() && !is_bcrypt(hash) {
            return Err(source
                .build_diagnostic(key, "expected a bcrypt hash: 60 characters, starting $2b$"));
        }
    }
    if !auth.jwks_url.is_empty() {
        check_key_set(source, &auth)?;
    } else if auth.password_hash.is_empty() {
        let message = "has no password_hash and no jwks_url, so the API accepts no credentials";
        warnings.push(source.build_diagnostic("auth", message));
    }
    Ok(auth)
}

fn is_bcrypt(hash: &str) -> bool {
    let Some(("", version, cost, digest)) = hash.split('$').collect_tuple() else {
        return false;
    };
    matches!(version, "2a" | "2b" | "2y")
        && cost.parse().is_ok_and(|cost: u8| (4..=31).contains(&cost))
        && digest.len() == 53
        && digest
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"./".contains(&byte))
}

fn check_key_set(source: &Source<'_>, auth: &Auth) -> Result<(), Diagnostic> {
    if !Url::parse(&auth.jwks_url).is_ok_and(|url| is_https_or_loopback(&url)) {
        let message = "expected an https:// URL; http:// is accepted for loopback only";
        return Err(source.build_diagnostic("auth.jwks_url", message));
    }
    if auth.jwks_audience_id.is_empty() {
        return Err(source.build_diagnostic("auth.jwks_audience_id", "missing: jwks_url needs it"));
    }
    let key = "auth.jwks_issuers";
    if auth.jwks_issuers.is_empty() || auth.jwks_issuers.iter().any(String::is_empty) {
        return Err(
            source.build_diagnostic(key, "jwks_url needs a list of issuers, none of them empty")
        );
    }
    for (short, long) in auth
        .jwks_issuers
        .iter()
        .cartesian_product(&auth.jwks_issuers)
    {
        if long.starts_with(&format!("{short}:")) {
            let message = format!("key ids of {long:?} would also pass as key ids of {short:?}");
            return Err(source.build_diagnostic(key, message));
        }
    }
    Ok(())
}

fn is_https_or_loopback(url: &Url) -> bool {
    match (url.scheme(), url.host()) {
        ("https", Some(_)) => true,
        ("http", Some(Host::Domain(name))) => waypost_model::name::is_localhost(name),
        ("http", Some(Host::Ipv4(ip))) => ip.is_loopback(),
        ("http", Some(Host::Ipv6(ip))) => ip.is_loopback(),
        _ => false,
    }
}
