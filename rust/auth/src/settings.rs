//! The configuration of authentication.

use std::path::PathBuf;

/// Which credentials are accepted. It holds secrets, and so has no `Debug`.
#[derive(Clone)]
pub struct Settings {
    /// A bcrypt hash, or empty for no password.
    pub password_hash: String,
    pub previous_password_hash: String,
    /// Unix seconds.
    pub previous_password_valid_until: u64,
    /// Verified against the hashes at start, before any client's password.
    pub candidate_passwords: Vec<String>,
    /// Saves the next authenticator from running bcrypt again. It belongs in a private directory on
    /// tmpfs.
    pub password_cache_file: PathBuf,
    /// If `None`, every token is rejected.
    pub key_set: Option<KeySetSettings>,
}

/// The source of signing keys, and the issuers and audience that tokens must have.
#[derive(Clone)]
pub struct KeySetSettings {
    /// HTTPS, or plain HTTP on loopback.
    pub url: String,
    pub audience: String,
    pub issuers: Vec<String>,
    /// Stores the last valid key set across restarts.
    pub cache_file: PathBuf,
    pub client: reqwest::Client,
}
