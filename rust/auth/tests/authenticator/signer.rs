//! Creates valid and invalid tokens. The end-to-end tests use it too.

use std::time::UNIX_EPOCH;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

pub const AUDIENCE: &str = "atlas-proxy:42";

pub struct Signer {
    id: &'static str,
    pair: Ed25519KeyPair,
}

impl Signer {
    pub fn new(id: &'static str) -> Self {
        Self {
            id,
            pair: Ed25519KeyPair::generate().unwrap(),
        }
    }

    pub fn jwk(&self) -> Value {
        let x = BASE64.encode(self.pair.public_key());
        json!({"kty": "OKP", "crv": "Ed25519", "kid": self.id, "x": x})
    }

    /// Returns a token that is valid for a year.
    pub fn token(&self) -> String {
        self.token_with(json!({}))
    }

    pub fn token_with(&self, changes: Value) -> String {
        self.sign(json!({"alg": "EdDSA", "kid": self.id}), changes)
    }

    /// A claim that `changes` sets to [`ABSENT`] is omitted.
    pub fn sign(&self, header: Value, changes: Value) -> String {
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let mut claims = json!({
            "iss": "central", "aud": AUDIENCE, "sub": "controller", "scope": "*",
            "iat": now, "exp": now + 365 * 86_400,
        });
        let fields = claims.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| value != ABSENT);
        let message = [header, claims]
            .map(|part| BASE64.encode(part.to_string()))
            .join(".");
        format!(
            "{message}.{}",
            BASE64.encode(self.pair.sign(message.as_bytes()))
        )
    }
}

pub const ABSENT: &str = "(absent)";

/// Each claim, with the values for which a token must be rejected.
pub fn bad_claims() -> Value {
    let invalid_rules = json!([
        null, {}, [], "a", {"prefix": ""}, {"suffix": ""}, {"prefix": null}, {"suffix": 1},
        {"names": []}, {"names": [""]}, {"names": "a"}, {"names": ["a", 1]}, {"names": null},
        {"prefix": "a", "pattern": "b"},
    ]);
    let mut bad_constraints = vec![
        json!(null),
        json!([]),
        json!(""),
        json!({"zone": {"prefix": "a"}}),
    ];
    for rule in invalid_rules.as_array().unwrap() {
        bad_constraints.extend([json!({"site": rule}), json!({"domain": rule})]);
    }
    json!({
        "iss": [ABSENT, null, "atlas:42", "other", "centra", ["central"]],
        "aud": [ABSENT, null, "", "atlas-proxy:43", [AUDIENCE]],
        "sub": [ABSENT, null, "", 7],
        "iat": [ABSENT, null, "1", true],
        "exp": [ABSENT, null, "99999999999"],
        "nbf": [null, "1"],
        "tenant": [null, "", 0, false, "7"],
        "scope": [ABSENT, null, "", " ", "site:read", "* admin", "site:*,domain:*", "SITE:*", ["*"]],
        "constraints": bad_constraints,
    })
}
