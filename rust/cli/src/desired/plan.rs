//! The batch that makes a cluster's state match a file. It omits entries that equal the stored
//! value, and the node's dry run determines which of the rest change anything.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;
use serde_json::value::to_raw_value;
use waypost_api_types::batch::{BatchOperation, BatchRequest, OPERATIONS_MAX};
use waypost_api_types::error::PathSegment;
use waypost_api_types::routes::AddressUpdate;
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;
use waypost_model::target::StoredTarget;

use super::file::{DesiredEntry, DesiredState, Source};
use super::merge::{Merged, depends_on_stored, merge_entry};
use super::section::{Entries, Export, Section, strip_nulls};
use crate::api_error::ApiError;
use crate::client::{ApiResponse, Client};
use crate::exit::ExitStatus;
use crate::operate::format_plain;
use crate::operate::outcome::{Outcome, Preserved};
use crate::output::{escape_line, format_count};

/// Pruning more entries than this, and more than a tenth of a section, needs confirmation.
const UNCONFIRMED_DELETES_MAX: usize = 10;

enum Action<'a> {
    Set(&'a DesiredEntry<'a>),
    /// Its body depends on the value stored at `generation`, so it is conditional on that value.
    Merge {
        entry: &'a DesiredEntry<'a>,
        body: Box<Value>,
        generation: u64,
    },
    Delete(&'a str),
    /// An entire map of routes.
    Replace(BTreeMap<&'a str, &'a Value>),
}

struct Operation<'a>(Section, Action<'a>);

pub struct Plan<'a> {
    source: &'a Source,
    desired: &'a DesiredState<'a>,
    export: &'a Export,
    operations: Vec<Operation<'a>>,
    /// Whether it replaces entire maps, which would overwrite any write since the export.
    needs_unchanged_state: bool,
    /// Descriptions of deletions that are large enough to need confirmation.
    pub prune_warnings: Vec<String>,
    pub preserved: Vec<Preserved>,
}

impl Operation<'_> {
    fn to_batch_operation(&self) -> Result<BatchOperation> {
        let Self(section, action) = self;
        let build = |method: &str, path, body| BatchOperation {
            method: method.into(),
            path,
            body,
            body_base64: None,
            content_type: None,
            if_unchanged_since: None,
        };
        Ok(match action {
            Action::Set(DesiredEntry { name, value, .. }) => {
                let path = section.entry_path(name);
                match section {
                    Section::Routes(_) => {
                        let address = format_plain(value);
                        build(
                            "PATCH",
                            path,
                            Some(to_raw_value(&AddressUpdate { address })?),
                        )
                    }
                    Section::Resources(Collection::Objects) => BatchOperation {
                        body_base64: value["body_base64"].as_str().map(str::to_owned),
                        content_type: value["content_type"].as_str().map(str::to_owned),
                        ..build(
                            "PUT",
                            path,
                            value.get("body").map(to_raw_value).transpose()?,
                        )
                    },
                    Section::Resources(_) => build("PUT", path, Some(to_raw_value(value)?)),
                }
            }
            Action::Merge {
                entry,
                body,
                generation,
            } => BatchOperation {
                if_unchanged_since: Some(*generation),
                ..build(
                    "PUT",
                    section.entry_path(&entry.name),
                    Some(to_raw_value(body)?),
                )
            },
            Action::Delete(name) => build("DELETE", section.entry_path(name), None),
            Action::Replace(routes) => build("PUT", section.path(), Some(to_raw_value(routes)?)),
        })
    }
}

fn is_unchanged(stored: &Entries, entry: &DesiredEntry<'_>) -> bool {
    let is_equal = |stored: &Value| *stored == entry.value || strip_nulls(stored) == entry.value;
    stored.get(&entry.name).is_some_and(is_equal)
}

impl<'a> Plan<'a> {
    pub fn new(
        source: &'a Source,
        desired: &'a DesiredState<'a>,
        export: &'a Export,
        prune: bool,
    ) -> Self {
        let (mut sets, mut deletes, mut prune_warnings) = (Vec::new(), Vec::new(), Vec::new());
        let (mut preserved, generation) = (Vec::new(), export.generation);
        for section in Section::iter() {
            let (stored, desired_entries) = (export.entries(section), desired.entries(section));
            for entry in desired_entries
                .iter()
                .filter(|entry| !is_unchanged(stored, entry))
            {
                if !depends_on_stored(section, &entry.value) {
                    sets.push(Operation(section, Action::Set(entry)));
                    continue;
                }
                let Merged {
                    body,
                    preserved: reasons,
                } = merge_entry(section, &entry.value, stored.get(&entry.name));
                preserved.extend(reasons.into_iter().map(|reason| Preserved {
                    resource: section.entry_path(&entry.name),
                    reason,
                }));
                sets.extend(body.map(Box::new).map(|body| {
                    Operation(
                        section,
                        Action::Merge {
                            entry,
                            body,
                            generation,
                        },
                    )
                }));
            }
            let extra_names = stored
                .keys()
                .filter(|name| prune && desired.find_entry(section, name).is_none());
            let previous_count = deletes.len();
            deletes.extend(extra_names.map(|name| Operation(section, Action::Delete(name))));
            let delete_count = deletes.len() - previous_count;
            if (delete_count > 0 && desired_entries.is_empty())
                || delete_count > UNCONFIRMED_DELETES_MAX.max(stored.len() / 10)
            {
                prune_warnings.push(format!(
                    "{delete_count} of {}",
                    format_count(stored.len(), section.noun())
                ));
            }
        }
        if source.is_truncated() && !deletes.is_empty() {
            prune_warnings.push(format!(
                "{} in all, by an export that has lost its last line",
                deletes.len()
            ));
        }
        let is_large = sets.len() + deletes.len() > OPERATIONS_MAX;
        for section in MapKind::ALL
            .map(Section::Routes)
            .into_iter()
            .filter(|_| is_large)
        {
            if sets.iter().chain(&deletes).any(|it| it.0 == section) {
                [&mut sets, &mut deletes]
                    .into_iter()
                    .for_each(|all| all.retain(|it| it.0 != section));
                let retained = export.entries(section).iter().filter(|_| !prune);
                let desired_entries = desired
                    .entries(section)
                    .iter()
                    .map(|entry| (&entry.name, &entry.value));
                let routes = retained
                    .chain(desired_entries)
                    .map(|(name, target)| (name.as_str(), target));
                sets.push(Operation(section, Action::Replace(routes.collect())));
            }
        }
        // Child resources are deleted first: nothing references them, and a remaining object would
        // keep its connector from changing type.
        let (first, last): (Vec<_>, Vec<_>) =
            deletes.into_iter().partition(|it| it.0.parent().is_some());
        Self {
            source,
            desired,
            export,
            operations: first
                .into_iter()
                .chain(sets)
                .chain(last.into_iter().rev())
                .collect(),
            needs_unchanged_state: is_large,
            prune_warnings,
            preserved,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    fn send_prefix(&self, client: &Client, count: usize, dry_run: bool) -> Result<ApiResponse> {
        let etag = self
            .export
            .etag
            .as_ref()
            .filter(|_| self.needs_unchanged_state && !dry_run);
        let request = client.build_write(Method::POST, "/v1/batch", dry_run, etag);
        let encoded = self.operations[..count]
            .iter()
            .map(|operation| Ok(to_raw_value(&operation.to_batch_operation()?)?))
            .collect::<Result<Vec<_>>>()?;
        let operations = encoded.iter().map(Box::as_ref).collect();
        client.send(request.json(&BatchRequest { operations }))
    }

    /// Runs the plan as a dry run. Returns `None` if the node rejects it.
    pub fn try_dry_run(&self, client: &Client) -> Result<Option<Outcome>> {
        if self.is_empty() {
            return Ok(Some(self.build_empty_outcome()));
        }
        match self.send_prefix(client, self.operations.len(), true) {
            Err(error) if error.is::<ApiError>() => Ok(None),
            response => Outcome::from_dry_run(response?).map(Some),
        }
    }

    /// The dry run of a plan that has no operations.
    pub fn build_empty_outcome(&self) -> Outcome {
        Outcome {
            dry_run: true,
            generation: self.export.generation,
            ..Outcome::default()
        }
    }

    /// An error includes the location of its cause in the file.
    pub fn send(&self, client: &Client, dry_run: bool) -> Result<ApiResponse> {
        self.send_prefix(client, self.operations.len(), dry_run)
            .map_err(|error| {
                let located = error
                    .downcast_ref()
                    .and_then(|api_error| self.locate_error(client, api_error));
                located
                    .map(|message| {
                        ExitStatus::from_error(&error).with_message(escape_line(&message))
                    })
                    .unwrap_or(error)
            })
    }

    /// A 403 does not identify the operation, so this bisects with dry runs.
    fn find_first_forbidden(&self, client: &Client) -> usize {
        let counts: Vec<_> = (1..self.operations.len()).collect();
        counts.partition_point(|&count| {
            let result = self.send_prefix(client, count, true);
            result.err().and_then(|error| ApiError::get_status(&error)) != Some(403)
        })
    }

    /// Finds the first route that references a resource which neither the file nor the cluster has.
    fn find_dangling_route(&self, section: Section) -> Option<&DesiredEntry<'a>> {
        let is_missing = |(collection, name): (_, &str)| {
            let section = Section::Resources(collection);
            self.desired.find_entry(section, name).is_none()
                && !self.export.entries(section).contains_key(name)
        };
        self.desired.entries(section).iter().find(|entry| {
            let reference = entry.value.as_str().and_then(StoredTarget::parse_reference);
            reference.is_some_and(is_missing)
        })
    }

    /// Prefixes the message of `api_error` with the location of the entry that caused it.
    fn locate_error(&self, client: &Client, api_error: &ApiError) -> Option<String> {
        let (index, field_path, cause) = match api_error.status {
            403 => (
                self.find_first_forbidden(client),
                Vec::new(),
                &*api_error.message,
            ),
            _ => api_error.find_operation()?,
        };
        let Operation(section, action) = self.operations.get(index)?;
        let (file, noun) = (&self.source.name, section.noun());
        let entry = match action {
            Action::Set(entry) | Action::Merge { entry, .. } => entry,
            Action::Delete(name) => {
                return Some(format!("{file}: cannot prune the {noun} {name:?}: {cause}"));
            }
            Action::Replace(_) if api_error.status == 403 => {
                return Some(format!(
                    "{file}: more than {OPERATIONS_MAX} changes replace the entire {noun} map, and {cause}; or apply the file in parts"
                ));
            }
            Action::Replace(_) => match field_path.first() {
                Some(PathSegment::Key(name)) => self.desired.find_entry(*section, name)?,
                _ if api_error.status == 409 => self.find_dangling_route(*section)?,
                _ => return None,
            },
        };
        let location = self
            .source
            .format_location(entry.node.find_offset(&field_path));
        // A conflict's cause already names the routes and resources that conflict.
        Some(match api_error.status {
            409 => format!("{location}: {cause}"),
            _ => format!("{location}: {noun} {:?}: {cause}", entry.name),
        })
    }
}
