//! Authenticates an `Authorization` header and returns its [`Permissions`]. The credential is the
//! password, or a JWT signed by a key in a published set.
//!
//! An [`Authenticator`] shares its thread with other tasks, so hashing and file access run on the
//! blocking pool.

#![forbid(unsafe_code)]

mod authenticator;
mod cache_file;
mod claims;
mod clock;
mod error;
mod fingerprint;
mod jwks;
mod key_set;
mod password;
mod password_queue;
mod permissions;
mod settings;
mod token;

pub use authenticator::Authenticator;
pub use clock::Clock;
pub use error::AuthError;
pub use permissions::{Permissions, Resource};
pub use settings::{KeySetSettings, Settings};

/// Fetches the key set at `url`. Returns how many signing keys it has, and how many of them belong
/// to one of `issuers`.
pub async fn count_keys(
    client: &reqwest::Client,
    url: &str,
    issuers: &[String],
) -> Result<(usize, usize), String> {
    let keys = jwks::fetch_key_set(client, url)
        .await
        .map_err(|error| error.to_string())?;
    let has_trusted_issuer = |id: &&String| {
        issuers
            .iter()
            .any(|issuer| claims::is_issuer_of_key(issuer, id))
    };
    Ok((keys.len(), keys.keys().filter(has_trusted_issuer).count()))
}
