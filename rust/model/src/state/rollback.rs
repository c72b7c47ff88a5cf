//! Restores the state at an earlier generation, as a new generation.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};

use super::record::Record;
use super::{ApplyError, Change, State, StoredResource, reject};
use crate::command::{CommandErrorKind, SetRoute};
use crate::name::MapKind;
use crate::resource::Collection;
use crate::routes::PackedRoutes;

/// If at most one route in this many changes, setting each is faster than repacking the map.
const REPACK_RATIO: usize = 32;

impl State {
    /// `self` is the generation being built, and `current` is the one before it.
    pub(super) fn roll_back(
        &mut self,
        current: &State,
        generation: u64,
    ) -> Result<Vec<Change>, ApplyError> {
        if generation > current.generation {
            return reject(
                CommandErrorKind::FutureGeneration,
                format!("the latest generation is {}", current.generation),
            );
        }
        current
            .check_in_history(generation)
            .map_err(ApplyError::Rejected)?;
        let undone: Vec<_> = (generation..current.generation)
            .filter_map(|before| current.history.get(before + 1))
            .collect();
        // Routes may reference resources, so restore those first.
        let mut changes = self.restore_resources(&undone)?;
        for kind in MapKind::ALL {
            changes.extend(self.restore_routes(kind, &undone)?);
        }
        Ok(changes)
    }

    fn restore_resources(&mut self, undone: &[&Arc<Record>]) -> Result<Vec<Change>, ApplyError> {
        let mut earliest = BTreeMap::new();
        for resource in undone.iter().flat_map(|record| &record.data.resources) {
            let collection =
                Collection::from_i32(resource.collection).ok_or(ApplyError::Unreadable)?;
            earliest
                .entry((collection, &*resource.name))
                .or_insert(resource.before.clone());
        }
        earliest.retain(|&(collection, name), previous| {
            previous.as_ref()
                != self
                    .resources
                    .get(collection, name)
                    .map(|current| &current.bytes)
        });
        // Invalidate the cache of each application whose connector is restored.
        let is_restored = |connector: (Collection, &str)| {
            connector.0 == Collection::Connectors && earliest.contains_key(&connector)
        };
        let affected: Vec<_> = self
            .resources
            .iter(Collection::Applications)
            .filter(|&(name, stored)| {
                !earliest.contains_key(&(Collection::Applications, name))
                    && stored.resource.references().into_iter().any(is_restored)
            })
            .map(|(name, stored)| (name.to_owned(), stored.bytes.clone()))
            .collect();
        let affected = affected
            .iter()
            .map(|(name, bytes)| ((Collection::Applications, &**name), Some(bytes.clone())));
        let restore = |((collection, name), bytes): (_, Option<bytes::Bytes>)| {
            let decode = |bytes: bytes::Bytes| {
                StoredResource::decode(collection, name, &bytes, self.generation)
                    .ok_or(ApplyError::Unreadable)
            };
            let stored = bytes.map(decode).transpose()?;
            Ok(self.resources.put(collection, name, stored.map(Arc::new)))
        };
        earliest.into_iter().chain(affected).map(restore).collect()
    }

    pub(super) fn restore_routes(
        &mut self,
        kind: MapKind,
        undone: &[&Arc<Record>],
    ) -> Result<Vec<Change>, ApplyError> {
        let sorted_changes = undone.iter().enumerate().map(|(age, record)| {
            record
                .iter_routes_from(kind, "")
                .map(move |route| (route.name, age, route.before))
        });
        let earliest = sorted_changes
            .kmerge()
            .dedup_by(|a, b| a.0 == b.0)
            .map(|(name, _, target)| (name, target));
        let count: usize = undone.iter().map(|record| record.route_count(kind)).sum();
        if count * REPACK_RATIO <= self.routes(kind).count() {
            let set = |(name, target): (&str, Option<&str>)| {
                self.set_route(SetRoute {
                    map: kind.into(),
                    name: name.into(),
                    target: target.map(String::from),
                })
            };
            return earliest.map(set).collect();
        }
        let merged = self
            .routes(kind)
            .iter()
            .merge_join_by(earliest, |current, previous| current.0.cmp(previous.0));
        let routes = PackedRoutes::from_sorted(merged.filter_map(|route| match route {
            EitherOrBoth::Left(current) => Some(current),
            EitherOrBoth::Right((name, previous)) | EitherOrBoth::Both(_, (name, previous)) => {
                Some((name, previous?))
            }
        }));
        Ok(vec![self.replace_routes(kind, routes, &[])?])
    }
}
