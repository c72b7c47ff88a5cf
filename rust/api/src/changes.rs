//! Serializes a write's record for the history, a watch or a dry run.

use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::{Value, json};
use time::OffsetDateTime;
use waypost_api_types::history::{Change, DryRun, HistoryEntry, HistoryRecord};
use waypost_api_types::purge::{PURGE_PATH, PurgeChange};
use waypost_auth::Permissions;
use waypost_certificate::format_rfc3339;
use waypost_model::name::MapKind;
use waypost_model::resource::{Collection, Resource};
use waypost_model::state::{Record, ResourceDifference};
use waypost_model::version::{EncodedPart, Part};

use crate::context::RequestContext;
use crate::error::ApiError;
use crate::kinds::ResourceView;
use crate::paths::format_path;
use crate::permission::iter_permitted;
use crate::response::{DRY_RUN_MEDIA_TYPE, Response};
use crate::stream::{StreamLimiter, StreamWriter};

const BRIEF_CHANGES_MAX: usize = 10;

pub static HISTORY_READERS: StreamLimiter =
    StreamLimiter::new(128, "readers of history and dry runs at once");

/// Selects the changes that a client requested and may read.
pub struct HistoryFilter {
    pub permissions: Arc<Permissions>,
    pub selector: EncodedPart,
    pub is_brief: bool,
}

/// A borrowed change, which is not decoded until it is serialized.
enum ChangeRef<'a> {
    Route(MapKind, waypost_model::routes::Difference<'a>),
    Resource(&'a ResourceDifference),
    Purge(&'a waypost_model::command::Purge),
}

impl ChangeRef<'_> {
    fn to_change(&self) -> Change {
        match *self {
            Self::Route(kind, ref route) => Change {
                resource: format_path(Part::Route(kind, route.name)),
                before: route.before.into(),
                after: route.after.into(),
            },
            Self::Resource(difference) => {
                let collection: Collection = difference.collection();
                let [before, after] = [&difference.before, &difference.after].map(|stored| {
                    let resource = stored
                        .as_ref()
                        .and_then(|bytes| Resource::decode(collection, bytes));
                    json!(resource.as_ref().map(ResourceView))
                });
                Change {
                    resource: format_path(Part::Resource(collection, &difference.name)),
                    before,
                    after,
                }
            }
            Self::Purge(purge) => Change {
                resource: PURGE_PATH.into(),
                before: Value::Null,
                after: json!(PurgeChange {
                    sites: purge.sites.clone(),
                    domains: purge.domains.clone(),
                    urls: purge.url_slots.len(),
                }),
            },
        }
    }
}

impl HistoryFilter {
    fn selected_part(&self) -> Part<'_> {
        self.selector.to_part().unwrap_or(Part::Everything)
    }

    fn iter_changes<'a>(
        &'a self,
        record: &'a Record,
    ) -> impl Iterator<Item = ChangeRef<'a>> + Send {
        let (selected, is_unrestricted) =
            (self.selected_part(), self.permissions.is_unrestricted());
        let prefix = if let Part::Route(_, name) = selected {
            name
        } else {
            ""
        };
        let routes = MapKind::ALL
            .into_iter()
            .filter(move |&kind| record.route_count(kind) > 0)
            .flat_map(move |kind| {
                let iter_from = move |first: &str| {
                    record
                        .iter_routes_from(kind, first)
                        .map(|route| (route.name, route))
                };
                iter_permitted(&self.permissions, kind, prefix, "", iter_from)
                    .filter(move |(name, _)| selected.contains(Part::Route(kind, name)))
                    .map(move |(_, route)| ChangeRef::Route(kind, route))
            });
        let resources = record
            .data
            .resources
            .iter()
            .take_while(move |_| is_unrestricted)
            .filter(move |resource| {
                selected.contains(Part::Resource(resource.collection(), &resource.name))
            });
        let purges = record
            .data
            .purges
            .iter()
            .take_while(move |_| is_unrestricted && selected == Part::Everything);
        resources
            .map(ChangeRef::Resource)
            .chain(routes)
            .chain(purges.map(ChangeRef::Purge))
    }

    /// A write with no visible change is included only with full authority and no selector.
    pub fn includes(&self, record: &Record) -> bool {
        self.permissions.is_unrestricted() && self.selected_part() == Part::Everything
            || self.iter_changes(record).next().is_some()
    }

    pub async fn write_entry(&self, writer: &mut StreamWriter, record: &Record) -> io::Result<()> {
        let metadata = &record.data;
        let time =
            OffsetDateTime::from_unix_timestamp_nanos(i128::from(metadata.unix_ms) * 1_000_000);
        let entry = HistoryEntry {
            generation: metadata.generation,
            time: format_rfc3339(time.unwrap_or(OffsetDateTime::UNIX_EPOCH)),
            subject: metadata.subject.to_string(),
            rolled_back_to: metadata.rolled_back_to,
            reverted: metadata.reverted,
        };
        writer.begin_trailing_array(&HistoryRecord {
            entry,
            changes: Vec::new(),
            omitted: 0,
        });
        self.write_changes(writer, record).await
    }

    /// Writes the items of an open `changes` array, and closes the object that contains it.
    async fn write_changes(&self, writer: &mut StreamWriter, record: &Record) -> io::Result<()> {
        let (mut changes, limit) = (
            self.iter_changes(record),
            if self.is_brief {
                BRIEF_CHANGES_MAX
            } else {
                usize::MAX
            },
        );
        for (index, change) in changes.by_ref().take(limit).enumerate() {
            writer.write_text(if index > 0 { "," } else { "" });
            writer.write_json(&change.to_change());
            writer.flush_if_full().await?;
        }
        let omitted =
            if self.permissions.is_unrestricted() && self.selected_part() == Part::Everything {
                record.change_count().saturating_sub(limit)
            } else {
                changes.count()
            };
        match omitted {
            0 => writer.write_text("]}"),
            omitted => writer.write_text(&format!("],\"omitted\":{omitted}}}")),
        }
        Ok(())
    }
}

pub fn stream_dry_run(
    context: &RequestContext<'_>,
    record: Arc<Record>,
) -> Result<Response, ApiError> {
    let filter = HistoryFilter {
        permissions: context.permissions.clone(),
        selector: EncodedPart::default(),
        is_brief: false,
    };
    let permit = HISTORY_READERS.acquire_permit(&context.permissions)?;
    Ok(Response::from_stream(DRY_RUN_MEDIA_TYPE, move |writer| {
        async move {
            let _permit = permit;
            writer.begin_trailing_array(&DryRun {
                dry_run: true,
                generation: record.data.generation - 1,
                changes: Vec::new(),
            });
            filter.write_changes(writer, &record).await?;
            writer.write_text("\n");
            Ok(())
        }
        .boxed()
    }))
}
