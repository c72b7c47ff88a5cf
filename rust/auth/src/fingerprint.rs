//! Cache keys for secrets.

use aws_lc_rs::digest::{SHA256, digest};

/// A secret's SHA-256 digest. As a map key, it keeps a lookup's timing from revealing the secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(secret: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, secret).as_ref());
        Self(bytes)
    }
}
