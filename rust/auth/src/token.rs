//! Verifies JWTs, and caches those that passed.

use std::num::NonZeroUsize;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::claims::{Claims, Grant, is_issuer_of_key};
use crate::fingerprint::Fingerprint;
use crate::jwks::PublicKey;
use crate::key_set::KeySet;
use crate::{AuthError, Clock, KeySetSettings, Permissions};

const VERIFIED_CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
const LOGGED_KEY_ID_CHARS: usize = 100;

/// Whether `value` has three parts, of which the first is an encoded JSON object. Such a value is
/// never treated as a password.
pub fn has_token_shape(value: &[u8]) -> bool {
    let mut parts = value.splitn(3, |byte| *byte == b'.');
    let (Some(header), Some(_)) = (parts.next(), parts.nth(1)) else {
        return false;
    };
    (BASE64_URL_SAFE_NO_PAD.decode(header))
        .is_ok_and(|json| matches!(json.trim_ascii(), [b'{', .., b'}']))
}

/// A grant that is valid for as long as the key set maps `key_id` to `key`.
struct VerifiedToken {
    key_id: String,
    key: PublicKey,
    grant: Grant,
}

pub struct TokenVerifier {
    settings: KeySetSettings,
    clock: Clock,
    keys: Arc<KeySet>,
    verified: Mutex<LruCache<Fingerprint, VerifiedToken>>,
}

impl TokenVerifier {
    pub fn start(settings: KeySetSettings, clock: Clock, tasks: &mut JoinSet<()>) -> Self {
        Self {
            keys: KeySet::start(settings.clone(), clock.clone(), tasks),
            verified: Mutex::new(LruCache::sparse(VERIFIED_CAPACITY)),
            settings,
            clock,
        }
    }

    pub async fn verify(&self, token: &[u8]) -> Result<Arc<Permissions>, AuthError> {
        let fingerprint = Fingerprint::of(token);
        if let Some(cached) = self.verified.lock().get(&fingerprint)
            && self.keys.get(&cached.key_id) == Some(cached.key)
        {
            return cached
                .grant
                .get_permissions_at(self.clock.get_unix_seconds());
        }
        let verified = self.verify_uncached(token).await?;
        let result = verified
            .grant
            .get_permissions_at(self.clock.get_unix_seconds());
        self.verified.lock().put(fingerprint, verified);
        result
    }

    async fn verify_uncached(&self, token: &[u8]) -> Result<VerifiedToken, AuthError> {
        let header = jsonwebtoken::decode_header(token).ok();
        let header = header.filter(|header| header.alg == Algorithm::EdDSA);
        let key_id = header.ok_or(AuthError::Malformed)?.kid.unwrap_or_default();
        let truncate_key_id = || key_id.chars().take(LOGGED_KEY_ID_CHARS).collect();
        if !self
            .settings
            .issuers
            .iter()
            .any(|issuer| is_issuer_of_key(issuer, &key_id))
        {
            return Err(AuthError::UnknownIssuer(truncate_key_id()));
        }
        let key = match self.keys.get_or_fetch(&key_id).await {
            Some(key) => key,
            None if self.keys.is_available() => {
                return Err(AuthError::UnknownKey(truncate_key_id()));
            }
            None => return Err(AuthError::KeySetUnavailable),
        };
        let grant =
            Grant::from_claims(&decode_signed_claims(token, &key)?, &key_id, &self.settings)?;
        Ok(VerifiedToken { key_id, key, grant })
    }
}

fn decode_signed_claims(token: &[u8], key: &PublicKey) -> Result<Claims, AuthError> {
    let mut signature_only = Validation::new(Algorithm::EdDSA);
    signature_only.required_spec_claims.clear();
    signature_only.validate_exp = false;
    signature_only.validate_aud = false;
    // Despite its name, `from_ed_der` takes the raw key.
    match jsonwebtoken::decode(token, &DecodingKey::from_ed_der(key), &signature_only) {
        Ok(token) => Ok(token.claims),
        Err(error) if matches!(error.kind(), ErrorKind::InvalidSignature) => {
            Err(AuthError::WrongSignature)
        }
        Err(_) => Err(AuthError::Malformed),
    }
}
