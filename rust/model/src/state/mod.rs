//! The replicated state machine. Applying a command is deterministic and reads no local config.

mod cache_versions;
mod history;
mod record;
mod resources;
mod restore;
mod revert;
mod rollback;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use imbl::OrdMap;
use itertools::Itertools;
use rapidhash::v3::rapidhash_v3;

pub use self::cache_versions::{CacheVersions, hash_url_to_slot};
pub use self::history::{History, RECORD_BYTES_MAX, RECORDS_MAX};
pub use self::record::{Record, RecordData, ResourceDifference};
pub use self::resources::{OBJECT_BYTES_MAX, RESOURCES_MAX, Resources, StoredResource};
use crate::command::{
    Action, Command, CommandError, CommandErrorKind, Purge, SetResource, SetRoute,
};
use crate::name::MapKind;
use crate::resource::Collection;
use crate::routes::{MalformedData, PackedRoutes, RouteMap, hash_route};
pub use crate::snapshot::StateSnapshot;
use crate::target::StoredTarget;
use crate::version::{Condition, Part, Version};

pub const ROUTES_MAX: usize = 2_000_000;

/// All user data. A clone takes constant time, and is not affected by later writes.
#[derive(Clone, Debug, Default)]
pub struct State {
    generation: u64,
    maps: [RouteMap; 2],
    /// For each map, how many of its routes name each resource.
    reference_counts: [ReferenceCounts; 2],
    resources: Resources,
    cache_versions: CacheVersions,
    history: History,
    /// The digest of the backup or import that it was bootstrapped from, or 0.
    bootstrap_digest: u64,
}

type ReferenceCounts = OrdMap<(Collection, String), usize>;

/// One thing that a command changed.
#[derive(Clone, Debug)]
pub enum Change {
    Route {
        kind: MapKind,
        name: String,
        before: Option<String>,
        after: Option<String>,
    },
    Map {
        kind: MapKind,
        before: RouteMap,
        after: RouteMap,
    },
    Resource {
        collection: Collection,
        name: String,
        before: Option<Arc<StoredResource>>,
        after: Option<Arc<StoredResource>>,
    },
    RoutePurged {
        kind: MapKind,
        name: String,
    },
    UrlPurged {
        slot: u32,
        cache_version: u64,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum ApplyError {
    Rejected(CommandError),
    /// This version cannot decode the command. Skipping it would diverge from the nodes that can.
    Unreadable,
}

impl From<MalformedData> for ApplyError {
    fn from(_: MalformedData) -> Self {
        Self::Unreadable
    }
}

fn reject<T>(kind: CommandErrorKind, reason: String) -> Result<T, ApplyError> {
    Err(ApplyError::Rejected(CommandError::new(kind, reason)))
}

fn decode_map_kind(map: i32) -> Result<MapKind, ApplyError> {
    MapKind::from_i32(map).ok_or(ApplyError::Unreadable)
}

fn count_references(routes: &RouteMap) -> ReferenceCounts {
    let counts = routes
        .iter()
        .filter_map(|(_, target)| StoredTarget::parse_reference(target))
        .counts();
    counts
        .into_iter()
        .map(|((collection, name), count)| ((collection, name.to_owned()), count))
        .collect()
}

impl State {
    pub fn new(generation: u64, sites: PackedRoutes, domains: PackedRoutes) -> Self {
        let maps = [sites.into(), domains.into()];
        Self {
            generation,
            reference_counts: maps.each_ref().map(count_references),
            maps,
            ..Self::default()
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn routes(&self, kind: MapKind) -> &RouteMap {
        &self.maps[kind as usize]
    }

    pub fn route_count(&self) -> usize {
        self.maps.iter().map(RouteMap::count).sum()
    }

    /// Whether it holds no write, no import and no backup.
    pub fn is_empty(&self) -> bool {
        self.generation == 0 && self.route_count() == 0
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub fn cache_versions(&self) -> &CacheVersions {
        &self.cache_versions
    }

    /// Depends only on the contents, and not on the order of the writes.
    pub fn digest(&self) -> u64 {
        let parts = [
            self.maps[0].digest(),
            self.maps[1].digest(),
            self.resources.digest(),
        ];
        rapidhash_v3(parts.map(u64::to_le_bytes).as_flattened())
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// For a state that was rebuilt from synthetic commands.
    pub fn clear_history(&mut self) {
        self.history = History::default();
    }

    /// The lowest generation whose successors are all in the history.
    pub fn oldest_generation(&self) -> u64 {
        self.generation - self.history.len() as u64
    }

    pub fn check_in_history(&self, generation: u64) -> Result<(), CommandError> {
        let oldest = self.oldest_generation();
        if generation < oldest {
            let reason =
                format!("generation {generation} has left the history, which starts at {oldest}");
            return Err(CommandError::new(CommandErrorKind::Gone, reason));
        }
        Ok(())
    }

    /// `None` if there is no such route or resource.
    pub fn get_version(&self, part: Part<'_>) -> Option<Version> {
        let digest = match part {
            // Any credential may read this version, so it must not reveal the contents.
            Part::Everything => {
                return Some(Version {
                    generation: self.generation,
                    digest: 0,
                });
            }
            Part::Map(kind) => self.routes(kind).digest(),
            Part::Route(kind, name) => hash_route(name, self.routes(kind).get(name)?),
            Part::Resource(collection, name) => self.resources.get(collection, name)?.digest,
        };
        Some(Version {
            generation: self.history.find_last_write(part),
            digest,
        })
    }

    /// Applies all of `command` as the next generation, or nothing.
    pub fn apply(&mut self, mut command: Command) -> Result<Vec<Change>, ApplyError> {
        let data = RecordData::from_command(&command, self.generation + 1);
        // The fast path for most writes: it cannot fail, so the maps are modified without a clone.
        if let [only] = &mut command.operations[..]
            && let Some(Action::SetRoute(set)) = &mut only.action
            && self.route_count() < ROUTES_MAX
            && self.check_route(set).is_ok()
        {
            self.generation += 1;
            let changes = vec![self.set_route(std::mem::take(set))?];
            self.history.push(data.into_record(self, self, &changes));
            return Ok(changes);
        }
        let mut next = Self {
            generation: self.generation + 1,
            ..self.clone()
        };
        let mut changes = Vec::with_capacity(command.operations.len());
        for (index, operation) in (0..).zip(command.operations) {
            let action = operation.action.ok_or(ApplyError::Unreadable)?;
            next.apply_action(self, action, &mut changes)
                .map_err(|mut error| {
                    if let ApplyError::Rejected(command_error) = &mut error {
                        command_error.operation_index = Some(index);
                    }
                    error
                })?;
        }
        if next.route_count() > ROUTES_MAX {
            return reject(
                CommandErrorKind::LimitExceeded,
                format!("the limit is {ROUTES_MAX} routes"),
            );
        }
        let record = data.into_record(self, &next, &changes);
        // In this order, so that the history is no longer shared and need not be copied.
        *self = next;
        self.history.push(record);
        Ok(changes)
    }

    /// `current` is the state before the command.
    fn apply_action(
        &mut self,
        current: &State,
        action: Action,
        changes: &mut Vec<Change>,
    ) -> Result<(), ApplyError> {
        match action {
            Action::SetRoute(set) => changes.push(self.set_route(set)?),
            Action::ReplaceRoutes(replace) => {
                let (kind, routes) = (
                    decode_map_kind(replace.map)?,
                    PackedRoutes::parse(replace.packed)?,
                );
                if !(routes.iter_from(""))
                    .all(|(name, target)| record::is_recordable(name, Some(target)))
                {
                    return Err(ApplyError::Unreadable);
                }
                changes.push(self.replace_routes(kind, routes, &replace.must_be_unchanged)?);
            }
            Action::SetResource(set) => changes.extend(self.set_resource(set)?),
            Action::Purge(purge) => changes.extend(self.purge(purge)),
            Action::Require(condition) => current.check_precondition(&condition)?,
            Action::RollBack(to) => changes.extend(self.roll_back(current, to)?),
            Action::Revert(generation) => changes.extend(self.revert_write(current, generation)?),
            Action::Bootstrap(_) => return Err(ApplyError::Unreadable),
        }
        Ok(())
    }

    fn check_precondition(&self, condition: &Condition) -> Result<(), ApplyError> {
        let part = condition.part.to_part().ok_or(ApplyError::Unreadable)?;
        let violation = condition.find_violation(self.get_version(part));
        violation.map_or(Ok(()), |reason| {
            reject(CommandErrorKind::PreconditionFailed, reason.into())
        })
    }

    fn check_route(&self, set: &SetRoute) -> Result<MapKind, ApplyError> {
        let kind = decode_map_kind(set.map)?;
        if !record::is_recordable(&set.name, set.target.as_deref()) {
            return Err(ApplyError::Unreadable);
        }
        if let Some(target) = &set.target {
            self.check_reference(kind, &set.name, target)?;
        }
        Ok(kind)
    }

    fn set_route(&mut self, set: SetRoute) -> Result<Change, ApplyError> {
        let kind = self.check_route(&set)?;
        let SetRoute { name, target, .. } = set;
        let before = self.maps[kind as usize].set(&name, target.as_deref());
        if before != target {
            self.cache_versions
                .invalidate_route(kind, &name, target.as_deref(), self.generation);
            self.adjust_reference_count(kind, before.as_deref(), -1);
            self.adjust_reference_count(kind, target.as_deref(), 1);
        }
        Ok(Change::Route {
            kind,
            name,
            before,
            after: target,
        })
    }

    fn adjust_reference_count(&mut self, kind: MapKind, target: Option<&str>, delta: isize) {
        if let Some((collection, name)) = target.and_then(StoredTarget::parse_reference) {
            let (reference_counts, key) = (
                &mut self.reference_counts[kind as usize],
                (collection, name.to_owned()),
            );
            match reference_counts
                .get(&key)
                .unwrap_or(&0)
                .saturating_add_signed(delta)
            {
                0 => reference_counts.remove(&key),
                count => reference_counts.insert(key, count),
            };
        }
    }

    fn replace_routes(
        &mut self,
        kind: MapKind,
        routes: PackedRoutes,
        must_be_unchanged: &[String],
    ) -> Result<Change, ApplyError> {
        let after = RouteMap::from(routes);
        let changed = |name: &&String| self.routes(kind).get(name) != after.get(name);
        if let Some(name) = must_be_unchanged.iter().find(changed) {
            let reason = format!(
                "the target of {} {name:?} needs full authority",
                kind.noun()
            );
            return reject(CommandErrorKind::Forbidden, reason);
        }
        let reference_counts = count_references(&after);
        if reference_counts
            .keys()
            .any(|(collection, name)| self.resources.get(*collection, name).is_none())
        {
            after
                .iter()
                .try_for_each(|(name, target)| self.check_reference(kind, name, target))?;
        }
        let before = std::mem::replace(&mut self.maps[kind as usize], after.clone());
        self.cache_versions
            .replace(kind, &before, &after, self.generation);
        self.reference_counts[kind as usize] = reference_counts;
        Ok(Change::Map {
            kind,
            before,
            after,
        })
    }

    fn check_reference(&self, kind: MapKind, name: &str, target: &str) -> Result<(), ApplyError> {
        if StoredTarget::parse_reference(target)
            .is_some_and(|(collection, name)| self.resources.get(collection, name).is_none())
        {
            let reason = format!(
                "{} {name:?} names {target}, which does not exist",
                kind.noun()
            );
            return reject(CommandErrorKind::Conflict, reason);
        }
        Ok(())
    }

    fn set_resource(&mut self, set: SetResource) -> Result<Vec<Change>, ApplyError> {
        let (collection, name) = (
            Collection::from_i32(set.collection).ok_or(ApplyError::Unreadable)?,
            &set.name,
        );
        if let Some(encoded) = set.encoded {
            let stored = StoredResource::decode(collection, name, &encoded, self.generation)
                .ok_or(ApplyError::Unreadable)?;
            return Ok(vec![self.resources.set(name, stored)?]);
        }
        let key = (collection, name.clone());
        for kind in MapKind::ALL
            .into_iter()
            .filter(|&kind| self.reference_counts[kind as usize].contains_key(&key))
        {
            if let Some((referrer, _)) = self.routes(kind).iter().find(|(_, target)| {
                StoredTarget::parse_reference(target) == Some((collection, name))
            }) {
                let reason = format!(
                    "{} {name:?} is in use by the {} {referrer:?}",
                    collection.noun(),
                    kind.noun()
                );
                return reject(CommandErrorKind::Conflict, reason);
            }
        }
        self.resources.delete(collection, name)
    }

    fn purge(&mut self, purge: Purge) -> Vec<Change> {
        let (cache_version, mut changes) = (self.generation, Vec::new());
        for (kind, names) in MapKind::ALL.into_iter().zip([purge.sites, purge.domains]) {
            for name in names {
                self.cache_versions.invalidate_route(
                    kind,
                    &name,
                    self.maps[kind as usize].get(&name),
                    cache_version,
                );
                changes.push(Change::RoutePurged { kind, name });
            }
        }
        for slot in purge.url_slots {
            self.cache_versions.invalidate_url(slot, cache_version);
            changes.push(Change::UrlPurged {
                slot,
                cache_version,
            });
        }
        changes
    }
}
