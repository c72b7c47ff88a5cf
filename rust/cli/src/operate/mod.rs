//! The commands that inspect and change a cluster through its API.

mod changes;
pub mod connectors;
pub mod explain;
mod health;
pub mod history;
pub mod outcome;
pub mod pairs;
pub mod purge;
pub mod routes;
pub mod status;
pub mod watch;

use serde_json::Value;

use crate::client;

#[derive(clap::Args)]
pub struct CommonOptions {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    pub node: client::Options,
}

#[derive(clap::Args, Clone, Copy)]
pub struct DryRunOptions {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// Formats a string without quotes, null as nothing, and any other value as JSON.
pub fn format_plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn iter_elements(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn iter_fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}
