//! The config file's tables and keys, before validation.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_model::message::describe_type;

use crate::diagnostic::Diagnostic;
use crate::local::Local;
use crate::source::{Source, deserialize_optional_path};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct File {
    pub control: Control,
    pub auto_proxy: AutoProxy,
    pub auth: Auth,
    pub cluster: Cluster,
    pub tls: Tls,
    pub waypost: Local,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Control {
    pub domain: String,
    pub node_domain: String,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub cert_dir: Option<PathBuf>,
    pub admin_socket: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct AutoProxy {
    pub address_prefix: String,
    pub host_prefixes: Vec<String>,
}

/// An empty string means that the credential is not in use.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Auth {
    pub password_hash: String,
    pub previous_password_hash: String,
    pub previous_password_valid_until: u64,
    pub jwks_url: String,
    pub jwks_audience_id: String,
    pub jwks_issuers: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Cluster {
    pub node_id: String,
    pub password: String,
    pub previous_password: String,
    pub previous_password_valid_until: u64,
    pub peers: Vec<Peer>,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub state_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Peer {
    pub node_id: String,
    pub address: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Tls {
    pub wildcard_domain: String,
    pub fullchain_pem: String,
    pub private_key_pem: String,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub fullchain_file: Option<PathBuf>,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub private_key_file: Option<PathBuf>,
}

impl File {
    /// Deserializes `source`, with a warning for each unknown key.
    pub fn read(source: &Source<'_>) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        let document = toml::Deserializer::from(source.parse()?);
        let mut unknown = Vec::new();
        let mut record_unknown_key = |path: serde_ignored::Path<'_>| unknown.push(path.to_string());
        let document = serde_ignored::Deserializer::new(document, &mut record_unknown_key);
        let file = serde_path_to_error::deserialize(document).map_err(|error| {
            let message = error.inner().message();
            // The text before "expected" quotes the value, which may be a secret.
            let message = match message.rsplit_once(", expected ") {
                Some((_, expected)) => format!(
                    "wrong type or value: expected {}",
                    describe_type(expected, "a table")
                ),
                None => message.to_owned(),
            };
            let line = error
                .inner()
                .span()
                .map(|span| source.get_line_number(span.start));
            Diagnostic {
                key: error.path().to_string(),
                line,
                message,
            }
        })?;
        let warn = |key: &String| {
            source.build_diagnostic(
                key,
                format!(
                    "unknown key, ignored; the nearest is {}",
                    find_nearest_key(key)
                ),
            )
        };
        Ok((file, unknown.iter().map(warn).collect()))
    }
}

fn find_nearest_key(unknown: &str) -> String {
    let tables = serde_json::to_value(File::default()).expect("the defaults are plain data");
    let mut known = vec![
        "cluster.peers.node_id".to_owned(),
        "cluster.peers.address".to_owned(),
    ];
    for (table, keys) in tables.as_object().into_iter().flatten() {
        known.push(table.clone());
        known.extend(
            keys.as_object()
                .into_iter()
                .flatten()
                .map(|(key, _)| format!("{table}.{key}")),
        );
    }
    // Prefer a key with the same last segment, in case it is in the wrong table.
    let leaf = |key: &str| key.rsplit('.').next().unwrap_or(key).to_owned();
    let distance = |key: &String| {
        (
            leaf(key) != leaf(unknown),
            strsim::levenshtein(key, unknown),
        )
    };
    known.into_iter().min_by_key(distance).unwrap_or_default()
}
