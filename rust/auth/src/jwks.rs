//! Fetches a JSON Web Key Set and extracts its Ed25519 signing keys.

use std::collections::HashMap;
use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use reqwest::{Client, StatusCode, Url};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 1024 * 1024;

pub type PublicKey = [u8; 32];
pub type Keys = HashMap<String, PublicKey>;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("its URL must be HTTPS, or HTTP on loopback")]
    Insecure,
    #[error("{0}")]
    Transport(String),
    #[error("the server returned status {0}")]
    Status(StatusCode),
    #[error("the response is larger than 1 MiB")]
    TooLarge,
    #[error("the response is not a JSON object with a list of keys")]
    NotAKeySet,
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        // A URL can contain a secret, and only the root cause is informative.
        let mut cause: &dyn Error = &error.without_url();
        while let Some(inner) = cause.source() {
            cause = inner;
        }
        Self::Transport(cause.to_string())
    }
}

pub async fn fetch_key_set(client: &Client, url: &str) -> Result<Keys, FetchError> {
    let url = Url::parse(url)
        .ok()
        .filter(is_secure)
        .ok_or(FetchError::Insecure)?;
    let mut response = client.get(url).timeout(TIMEOUT).send().await?;
    // The client may have followed a redirect.
    if !is_secure(response.url()) {
        return Err(FetchError::Insecure);
    }
    if response.status() != StatusCode::OK {
        return Err(FetchError::Status(response.status()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(FetchError::TooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    let keys = tokio::task::spawn_blocking(move || parse_key_set(&body)).await;
    keys.ok().flatten().ok_or(FetchError::NotAKeySet)
}

fn is_secure(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_localhost = host.trim_end_matches('.').rsplit('.').next() == Some("localhost");
    let on_loopback = is_localhost || address.is_ok_and(|ip| ip.is_loopback());
    url.scheme() == "https" || (url.scheme() == "http" && on_loopback)
}

/// An empty list is valid: it is how the last key is revoked.
fn parse_key_set(body: &[u8]) -> Option<Keys> {
    let document: Value = serde_json::from_slice(body).ok()?;
    let entries = document["keys"].as_array()?;
    (entries.iter().all(Value::is_object))
        .then(|| entries.iter().filter_map(parse_signing_key).collect())
}

fn parse_signing_key(entry: &Value) -> Option<(String, PublicKey)> {
    let is_signing_key = entry["use"].is_null() || entry["use"] == "sig";
    if !is_signing_key || entry["kty"] != "OKP" || entry["crv"] != "Ed25519" {
        return None;
    }
    let encoded = entry["x"].as_str()?.trim_end_matches('=');
    let key = BASE64_URL_SAFE_NO_PAD
        .decode(encoded)
        .ok()?
        .try_into()
        .ok()?;
    Some((entry["kid"].as_str()?.to_owned(), key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_loopback_only() {
        for (url, secure) in [
            ("https://keys.example/", true),
            ("http://127.0.0.1:8080/", true),
            ("http://[::1]/", true),
            ("http://LOCALHOST/", true),
            ("http://keys.localhost/", true),
            ("http://keys.example/", false),
            ("http://192.0.2.1/", false),
            ("http://localhost.example/", false),
            ("http://127.0.0.1@keys.example/", false),
            ("ftp://127.0.0.1/", false),
        ] {
            assert_eq!(is_secure(&url.parse().unwrap()), secure, "{url}");
        }
    }
}
