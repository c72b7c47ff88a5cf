//! Undoes one write, as a new generation, and keeps every other write.
//!
//! A revert changes exactly the routes and resources in that write's record, and a record is
//! immutable. So the API can authorize a revert from the record before it proposes the command.

use std::sync::Arc;

use itertools::Itertools;

use super::record::{Record, ResourceDifference};
use super::{ApplyError, Change, State, StoredResource, reject};
use crate::command::{CommandErrorKind, SetResource};
use crate::name::MapKind;
use crate::resource::Collection;
use crate::version::Part;

/// An error message lists this many conflicts, and counts the rest.
const LISTED_CONFLICTS_MAX: usize = 10;

impl State {
    /// `self` is the generation being built, and `current` is the one before it.
    pub(super) fn revert_write(
        &mut self,
        current: &State,
        generation: u64,
    ) -> Result<Vec<Change>, ApplyError> {
        let record = current.find_revertible_record(generation)?;
        current
            .check_unchanged_since(record)
            .and_then(|()| self.apply_inverse(current, record))
            .map_err(|mut error| {
                if let ApplyError::Rejected(command_error) = &mut error {
                    command_error.reason = format!(
                        "cannot revert generation {generation}: {}",
                        command_error.reason
                    );
                }
                error
            })
    }

    fn find_revertible_record(&self, generation: u64) -> Result<&Arc<Record>, ApplyError> {
        let latest = self.generation;
        if !(1..=latest).contains(&generation) {
            let reason =
                format!("no write has generation {generation}; the latest generation is {latest}");
            return reject(CommandErrorKind::FutureGeneration, reason);
        }
        let Some(record) = self.history.get(generation) else {
            let oldest = self.oldest_generation();
            let reason = format!(
                "generation {generation} has left the history, which holds the writes after generation {oldest}"
            );
            return reject(CommandErrorKind::Gone, reason);
        };
        let purge_count = record.data.purges.len();
        if purge_count > 0 && purge_count == record.change_count() {
            let reason = format!("generation {generation} is a purge, which cannot be reverted");
            return reject(CommandErrorKind::Conflict, reason);
        }
        Ok(record)
    }

    /// Compares values and not versions, so that a series of writes can be reverted newest first.
    fn check_unchanged_since(&self, record: &Record) -> Result<(), ApplyError> {
        let resources = record.data.resources.iter().filter_map(|difference| {
            let (collection, name) = (difference.collection(), &*difference.name);
            let current = self.resources.get(collection, name).map(|it| &it.bytes);
            (current != difference.after.as_ref())
                .then(|| (collection.noun(), name, Part::Resource(collection, name)))
        });
        let routes = MapKind::ALL.into_iter().flat_map(|kind| {
            record
                .iter_routes_from(kind, "")
                .filter(move |route| self.routes(kind).get(route.name) != route.after)
                .map(move |route| (kind.noun(), route.name, Part::Route(kind, route.name)))
        });
        let mut conflicts = resources.chain(routes);
        let listed = conflicts
            .by_ref()
            .take(LISTED_CONFLICTS_MAX)
            .map(|(noun, name, part)| {
                format!("{noun} {name:?} {}", self.describe_last_change(part))
            })
            .join("; ");
        match conflicts.count() {
            _ if listed.is_empty() => Ok(()),
            0 => reject(CommandErrorKind::Conflict, listed),
            count => reject(
                CommandErrorKind::Conflict,
                format!("{listed}; and {count} more"),
            ),
        }
    }

    fn describe_last_change(&self, part: Part<'_>) -> String {
        let record = self.history.iter().rfind(|record| record.has_changed(part));
        record.map_or("has changed".into(), |record| {
            let (generation, subject) = (record.data.generation, &record.data.subject);
            format!("was changed in generation {generation} by {subject:?}")
        })
    }

    /// Validates only the result: an intermediate state may break a rule that the result keeps.
    fn apply_inverse(
        &mut self,
        current: &State,
        record: &Arc<Record>,
    ) -> Result<Vec<Change>, ApplyError> {
        let mut changes = Vec::new();
        let mut created = Vec::new();
        for difference in &record.data.resources {
            let (collection, name) = (difference.collection(), &difference.name);
            match self.decode_previous(difference)? {
                Some(stored) => {
                    changes.push(self.resources.put(collection, name, Some(stored.into())))
                }
                None => created.push((collection, name)),
            }
        }
        for kind in MapKind::ALL {
            if record.route_count(kind) > 0 {
                changes.extend(self.restore_routes(kind, &[record])?);
            }
        }
        // After the routes, so that a later route is reported as using the resource.
        for (collection, name) in created {
            changes.push(self.resources.put(collection, name, None));
        }
        let mut scratch_state = self.clone();
        for difference in &record.data.resources {
            scratch_state.validate_restored(current, difference)?;
        }
        Ok(changes)
    }

    /// Its cache version is the new generation, so that nothing cached under the reverted write is
    /// served.
    fn decode_previous(
        &self,
        difference: &ResourceDifference,
    ) -> Result<Option<StoredResource>, ApplyError> {
        let collection =
            Collection::from_i32(difference.collection).ok_or(ApplyError::Unreadable)?;
        let decode = |bytes: &[u8]| {
            StoredResource::decode(collection, &difference.name, bytes, self.generation)
                .ok_or(ApplyError::Unreadable)
        };
        difference.before.as_deref().map(decode).transpose()
    }

    /// Repeats the restore of one resource as an ordinary write, which checks every reference and
    /// limit against the otherwise reverted state.
    fn validate_restored(
        &mut self,
        current: &State,
        difference: &ResourceDifference,
    ) -> Result<(), ApplyError> {
        let (collection, name) = (difference.collection(), &difference.name);
        // An ordinary delete would also delete the objects that later writes stored.
        if collection == Collection::Connectors
            && difference.before.is_none()
            && let Some(object) = self.resources.list_objects(name).first()
        {
            let reason = format!("connector {name:?} holds later objects, such as {object:?}");
            return reject(CommandErrorKind::Conflict, reason);
        }
        let stored = current.resources.get(collection, name).cloned();
        self.resources.put(collection, name, stored);
        self.set_resource(SetResource {
            collection: difference.collection,
            name: name.clone(),
            encoded: difference.before.clone(),
        })
        .map(drop)
    }
}
