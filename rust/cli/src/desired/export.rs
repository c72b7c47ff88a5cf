//! `waypost export`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::section::{Export, Section, strip_nulls};
use crate::files;
use crate::operate::CommonOptions;
use crate::output::{self, is_unsafe_char};

/// TOML that is truncated at a line break is still valid, so an export marks its start and end.
pub const FIRST_LINE: &str = "# Written by `waypost export`.";
pub const LAST_LINE: &str = "# End of the export.";

#[derive(clap::Args)]
pub struct Options {
    /// Write to this file, atomically; a name that ends in .json gets JSON
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    common: CommonOptions,
}

/// Encodes a body with unsafe non-ASCII characters as Base64, since TOML would not escape them.
fn encode_unsafe_body(mut object: Value) -> Value {
    let is_raw = |c: char| is_unsafe_char(c) && !c.is_ascii();
    if let Some(body) = object["body"].as_str().filter(|body| body.contains(is_raw)) {
        object["body_base64"] = BASE64_STANDARD.encode(body).into();
        object["body"] = Value::Null;
    }
    object
}

fn to_toml(export: &Export) -> Result<String> {
    let mut text = format!("{FIRST_LINE}\n");
    for section in Section::iter() {
        let (key, entries) = (section.key(), export.entries(section));
        if let Section::Resources(_) = section {
            let to_exported = |value: &Value| strip_nulls(&encode_unsafe_body(value.clone()));
            let entries: BTreeMap<_, _> = entries
                .iter()
                .map(|(name, value)| (name, to_exported(value)))
                .collect();
            write!(
                text,
                "\n{}",
                toml::to_string(&BTreeMap::from([(key, entries)]))?
            )?;
            continue;
        }
        writeln!(text, "\n[{key}]")?;
        // Stored names and targets need no escapes, and there may be millions.
        for (name, target) in entries {
            let quote = if name.contains('.') { "\"" } else { "" };
            writeln!(text, "{quote}{name}{quote} = {target}")?;
        }
    }
    Ok(format!("{text}\n{LAST_LINE}\n"))
}

fn to_json(export: &Export) -> Result<String> {
    let sections = BTreeMap::from_iter(
        Section::iter().map(|section| (section.key(), export.entries(section))),
    );
    Ok(output::escape_text(&serde_json::to_string_pretty(&sections)?).into_owned() + "\n")
}

pub fn run(Options { output, common }: Options) -> Result<()> {
    let mut export = Export::read(&common.node.connect()?)?;
    // A drain is temporary. Applying the file later must neither undo one nor repeat one.
    for name in export.remove_active_flags() {
        output::print_diagnostic(&format!(
            "note: connector {name:?} has a drained address, which an export does not record; a cluster that lacks the address would get it as active"
        ));
    }
    let as_json = common.json || output.as_deref().is_some_and(super::has_json_extension);
    let render = if as_json { to_json } else { to_toml };
    let text = output::with_spinner("Writing the export", || render(&export))?;
    files::write_output(&output.unwrap_or("-".into()), text.as_bytes(), 0o600)
}
