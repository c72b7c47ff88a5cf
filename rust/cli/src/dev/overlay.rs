//! `waypost dev --overlay`: settings that are merged into each node's config.

use std::path::Path;

use anyhow::{Context, Result};
use toml_edit::{DocumentMut, Item, Table};
use waypost_config::Config;

use crate::exit::ExitStatus;
use crate::{files, output};

/// They differ from node to node, or `cluster.json` reports them.
const RESERVED_KEYS: [&str; 13] = [
    "auth.password_hash",
    "cluster.node_id",
    "cluster.peers",
    "control.cert_dir",
    "tls.wildcard_domain",
    "waypost.access_log",
    "waypost.cache_dir",
    "waypost.control_port",
    "waypost.http_port",
    "waypost.https_port",
    "waypost.include_dir",
    "waypost.run_dir",
    "waypost.state_dir",
];

pub struct Overlay<'a> {
    path: &'a Path,
    text: String,
    document: DocumentMut,
}

impl<'a> Overlay<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        let text =
            String::from_utf8(files::read_input(path)?).context(ExitStatus::invalid_file(path))?;
        let document = text.parse().context(ExitStatus::invalid_file(path))?;
        Ok(Self {
            path,
            text,
            document,
        })
    }

    fn make_key_error(&self, key: &str, message: &str) -> anyhow::Error {
        anyhow::Error::new(Config::build_diagnostic(&self.text, key, message))
            .context(ExitStatus::invalid_file(self.path))
    }

    /// Returns the config `base` with each of the overlay's keys set, keeping its layout.
    pub fn merge_into(&self, base: &str) -> Result<String> {
        let mut merged: DocumentMut = base.parse()?;
        for (table_name, table) in self.document.iter() {
            let table_name = table_name.to_lowercase();
            let table = table.as_table_like();
            let table = table.ok_or_else(|| {
                self.make_key_error(&table_name, "expected a table such as [waypost]")
            })?;
            for (name, value) in table.iter() {
                let name = name.to_lowercase();
                let key = format!("{table_name}.{name}");
                if RESERVED_KEYS.contains(&&*key) {
                    return Err(self.make_key_error(&key, "`waypost dev` sets this itself"));
                }
                merged
                    .entry(&table_name)
                    .or_insert(Item::Table(Table::new()))[&name] = value.clone();
            }
        }
        Ok(merged.to_string())
    }

    /// Checks a merged config, and reports its errors and warnings at the overlay's line numbers.
    pub fn check(&self, merged: &str) -> Result<()> {
        let config = Config::parse(merged)
            .map_err(|error| self.make_key_error(&error.key, &error.message))?;
        for warning in config.warnings {
            let warning = Config::build_diagnostic(&self.text, &warning.key, warning.message);
            output::print_diagnostic(&format!("warning: {}: {warning}", self.path.display()));
        }
        Ok(())
    }
}
