//! The rules for a token's claims.
//!
//! jsonwebtoken's own validation accepts arrays for `aud` and `iss`, rounds times, skips `iat` and
//! has one leeway for all. Derived deserializers treat `null` as absent and accept an array for an
//! object. Either would widen a token's permissions, so the rules read plain JSON values.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::permissions::{Constraint, Permissions, Resource, Scope};
use crate::{AuthError, KeySetSettings};

const CLOCK_SKEW_SECONDS: f64 = 30.0;

pub type Claims = Map<String, Value>;

/// A token's permissions, and their validity period in Unix seconds.
#[derive(Clone)]
pub struct Grant {
    permissions: Arc<Permissions>,
    valid_from: f64,
    valid_until: f64,
}

impl Grant {
    /// Applies every rule that does not depend on the time.
    pub fn from_claims(
        claims: &Claims,
        key_id: &str,
        settings: &KeySetSettings,
    ) -> Result<Self, AuthError> {
        read_required_claim(claims, "iss", "the issuer of its key", |iss| {
            settings
                .issuers
                .iter()
                .find(|issuer| iss == *issuer && is_issuer_of_key(issuer, key_id))
        })?;
        read_required_claim(
            claims,
            "aud",
            "the configured audience, as a string",
            |aud| aud.as_str().filter(|aud| *aud == settings.audience),
        )?;
        read_optional_claim(claims, "tenant", "absent", |_| None::<()>)?;

        let issued_at = read_required_claim(claims, "iat", "a number", Value::as_f64)?;
        let not_before = read_optional_claim(claims, "nbf", "a number", Value::as_f64)?;
        let valid_until = read_required_claim(claims, "exp", "a number", Value::as_f64)?;
        let permissions = Permissions {
            subject: read_required_claim(
                claims,
                "sub",
                "a non-empty string",
                parse_non_empty_string,
            )?,
            expires_at: Some(valid_until as u64),
            scopes: read_required_claim(
                claims,
                "scope",
                "a space-separated list of known scopes",
                parse_scopes,
            )?,
            constraints: read_optional_claim(
                claims,
                "constraints",
                "an object that gives site or domain a non-empty prefix, suffix or names",
                parse_constraints,
            )?
            .unwrap_or_default(),
        };
        Ok(Self {
            permissions: Arc::new(permissions),
            valid_from: issued_at.max(not_before.unwrap_or(issued_at)) - CLOCK_SKEW_SECONDS,
            valid_until,
        })
    }

    pub fn get_permissions_at(&self, unix_seconds: f64) -> Result<Arc<Permissions>, AuthError> {
        if unix_seconds >= self.valid_until {
            Err(AuthError::Expired)
        } else if unix_seconds < self.valid_from {
            Err(AuthError::NotYetValid)
        } else {
            Ok(self.permissions.clone())
        }
    }
}

pub fn is_issuer_of_key(issuer: &str, key_id: &str) -> bool {
    key_id
        .strip_prefix(issuer)
        .is_some_and(|rest| rest.starts_with(':'))
}

fn read_required_claim<'a, T>(
    claims: &'a Claims,
    claim: &'static str,
    expected: &'static str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<T, AuthError> {
    claims
        .get(claim)
        .and_then(read)
        .ok_or(AuthError::Claim { claim, expected })
}

fn read_optional_claim<'a, T>(
    claims: &'a Claims,
    claim: &'static str,
    expected: &'static str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>, AuthError> {
    claims
        .contains_key(claim)
        .then(|| read_required_claim(claims, claim, expected, read))
        .transpose()
}

fn parse_non_empty_string(value: &Value) -> Option<String> {
    value
        .as_str()
        .filter(|text| !text.is_empty())
        .map(str::to_owned)
}

fn parse_scopes(value: &Value) -> Option<Vec<Scope>> {
    let words = value.as_str()?.split(' ').filter(|word| !word.is_empty());
    let scopes = words.map(|word| match word {
        "*" => Some(Scope::Everything),
        "site:*" => Some(Scope::Routes(Resource::Site)),
        "domain:*" => Some(Scope::Routes(Resource::Domain)),
        "metrics:read" => Some(Scope::ReadMetrics),
        _ => None,
    });
    scopes
        .collect::<Option<Vec<_>>>()
        .filter(|scopes| !scopes.is_empty())
}

fn parse_constraints(value: &Value) -> Option<Vec<(Resource, Constraint)>> {
    let entries = value
        .as_object()?
        .iter()
        .map(|(key, value)| match key.as_str() {
            "site" => Some((Resource::Site, parse_constraint(value)?)),
            "domain" => Some((Resource::Domain, parse_constraint(value)?)),
            _ => None,
        });
    entries.collect()
}

fn parse_constraint(value: &Value) -> Option<Constraint> {
    let mut constraint = Constraint::default();
    for (key, value) in value.as_object().filter(|fields| !fields.is_empty())? {
        match key.as_str() {
            "prefix" => constraint.prefix = Some(parse_non_empty_string(value)?),
            "suffix" => constraint.suffix = Some(parse_non_empty_string(value)?),
            "names" => {
                let names = value.as_array().filter(|names| !names.is_empty())?;
                constraint.names = names
                    .iter()
                    .map(parse_non_empty_string)
                    .collect::<Option<_>>()?;
            }
            _ => return None,
        }
    }
    Some(constraint)
}
