//! Describes the changes of a write as lines of text.

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;
use waypost_api_types::history::{Change, HistoryEntry, HistoryRecord};
use waypost_api_types::purge::{PURGE_PATH, PurgeChange};

use super::{format_plain, iter_fields};

/// Longer values, such as certificates, are truncated to keep the line readable.
const VALUE_CHARS_MAX: usize = 100;

fn format_value(value: &Value) -> String {
    let text = if value.is_null() {
        "none".into()
    } else {
        format_plain(value)
    };
    match text.char_indices().nth(VALUE_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

fn describe_purge(purge: &Value) -> String {
    let purge = PurgeChange::deserialize(purge).unwrap_or_default();
    let sites = purge.sites.iter().map(|name| format!("sites/{name}"));
    let domains = purge.domains.iter().map(|name| format!("domains/{name}"));
    let urls = (purge.urls > 0).then(|| "single URLs".into());
    sites.chain(domains).chain(urls).join(", ")
}

/// Appends a line to `differences` for each leaf value that differs, with its dotted path.
fn collect_differences(path: &str, before: &Value, after: &Value, differences: &mut Vec<String>) {
    let mut descend = |segment: &dyn std::fmt::Display, before, after| {
        collect_differences(
            format!("{path}.{segment}").trim_start_matches('.'),
            before,
            after,
            differences,
        );
    };
    match (before, after) {
        _ if before == after => {}
        (Value::Object(_), Value::Object(_)) => {
            for key in iter_fields(before)
                .chain(iter_fields(after))
                .map(|field| field.0)
                .unique()
            {
                descend(key, &before[key], &after[key]);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            for index in 0..old.len().max(new.len()) {
                // An index alone would not identify the origin or rule.
                let label = ["address", "path_prefix"].map(|key| {
                    before[index][key]
                        .as_str()
                        .filter(|_| before[index][key] == after[index][key])
                });
                let label = label
                    .iter()
                    .flatten()
                    .map(|label| format!("({label})"))
                    .join("");
                descend(
                    &format_args!("{index}{label}"),
                    &before[index],
                    &after[index],
                );
            }
        }
        _ if path.ends_with("_pem") => differences.push(format!("{path} differs")),
        _ if path.is_empty() => differences.push(format!(
            "{} -> {}",
            format_value(before),
            format_value(after)
        )),
        _ => differences.push(format!(
            "{path}: {} -> {}",
            format_value(before),
            format_value(after)
        )),
    }
}

fn describe_change(change: &Change) -> String {
    let name = change.resource.trim_start_matches("/v1/");
    let describe_value = |sign, value: &Value| match value {
        Value::String(target) => format!("{sign} {name}  {target}"),
        _ => format!("{sign} {name}"),
    };
    match (&change.before, &change.after) {
        (_, purge) if change.resource == PURGE_PATH => {
            format!("! purge  {}", describe_purge(purge))
        }
        (Value::Null, after) => describe_value('+', after),
        (before, Value::Null) => describe_value('-', before),
        (before, after) if before == after => format!("~ {name}  new contents"),
        (before, after) => {
            let mut differences = Vec::new();
            collect_differences("", before, after, &mut differences);
            format!("~ {name}  {}", differences.join(", "))
        }
    }
}

/// One line for each of `changes`, and one for the count of `omitted` ones.
pub fn describe_changes(changes: &[Change], omitted: usize) -> impl Iterator<Item = String> {
    let rest = (omitted > 0).then(|| format!("  and {omitted} more"));
    changes.iter().map(describe_change).chain(rest)
}

/// Truncates the time to seconds, so that all times have the same width.
pub fn format_time(entry: &HistoryEntry) -> String {
    format!(
        "{}Z",
        entry.time.split(['.', 'Z']).next().unwrap_or_default()
    )
}

/// The table rows of `history` and `watch`: generation, time, subject and one change.
pub fn build_rows(record: &HistoryRecord) -> impl Iterator<Item = [String; 4]> {
    let entry = &record.entry;
    let rollback = entry
        .rolled_back_to
        .map(|to| format!("rolled back to generation {to}"));
    let revert = entry.reverted.map(|of| format!("reverted generation {of}"));
    let changes = describe_changes(&record.changes, record.omitted);
    let mut lines: Vec<_> = rollback.into_iter().chain(revert).chain(changes).collect();
    if lines.is_empty() {
        lines.push("no change".into());
    }
    lines.into_iter().map(|line| {
        [
            entry.generation.to_string(),
            format_time(entry),
            entry.subject.clone(),
            line,
        ]
    })
}

/// Whether undoing the write would change anything.
pub fn has_effect(record: &HistoryRecord) -> bool {
    record.omitted > 0
        || record
            .changes
            .iter()
            .any(|change| change.resource != PURGE_PATH)
}
