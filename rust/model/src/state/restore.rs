//! Converts the state to and from a snapshot.

use super::{ApplyError, CacheVersions, History, State, StoredResource, reject};
use crate::command::CommandErrorKind;
use crate::resource::Collection;
use crate::routes::{MalformedData, PackedRoutes};
use crate::snapshot::{ResourceSnapshot, StateSnapshot};

impl State {
    pub fn from_snapshot(snapshot: StateSnapshot) -> Result<Self, MalformedData> {
        let mut state = Self::new(
            snapshot.generation,
            PackedRoutes::parse_copy(&snapshot.sites)?,
            PackedRoutes::parse_copy(&snapshot.domains)?,
        );
        state.bootstrap_digest = snapshot.bootstrap_digest;
        state.cache_versions = CacheVersions::from_snapshot(snapshot.cache_versions)?;
        state.history = History::from_snapshot(snapshot.history, snapshot.generation)?;
        for ResourceSnapshot {
            collection,
            name,
            encoded,
            cache_version,
        } in snapshot.resources
        {
            let collection = Collection::from_i32(collection).ok_or(MalformedData)?;
            let stored = StoredResource::decode(collection, &name, &encoded, cache_version)
                .ok_or(MalformedData)?;
            state.resources.put(collection, &name, Some(stored.into()));
        }
        Ok(state)
    }

    pub fn build_snapshot(&mut self) -> StateSnapshot {
        let [sites, domains] = self.maps.each_mut().map(|map| map.pack().bytes().clone());
        let resources = Collection::ALL.into_iter().flat_map(|collection| {
            self.resources
                .iter(collection)
                .map(move |(name, stored)| ResourceSnapshot {
                    collection: collection.into(),
                    name: name.to_owned(),
                    encoded: stored.bytes.clone(),
                    cache_version: stored.cache_version,
                })
        });
        let resources = resources.collect();
        StateSnapshot {
            generation: self.generation,
            sites,
            domains,
            resources,
            cache_versions: self.cache_versions.build_snapshot(),
            history: self.history.build_snapshot(),
            bootstrap_digest: self.bootstrap_digest,
        }
    }

    /// Marks it as the initial state of a cluster.
    pub fn into_bootstrap_state(mut self) -> Self {
        self.bootstrap_digest = self.digest();
        self
    }

    /// Whether it was bootstrapped from `bootstrap_state`, regardless of later writes.
    pub fn is_bootstrapped_from(&self, bootstrap_state: &Self) -> bool {
        self.bootstrap_digest == bootstrap_state.digest()
    }

    /// Replaces this state with `bootstrap_state`, unless it holds data.
    pub fn install_bootstrap_state(
        &mut self,
        bootstrap_state: StateSnapshot,
    ) -> Result<(), ApplyError> {
        if !self.is_empty() {
            let reason = format!("the cluster holds data, at generation {}", self.generation);
            return reject(CommandErrorKind::Conflict, reason);
        }
        *self = Self::from_snapshot(bootstrap_state)?;
        // Clients have already observed generation 0 as the empty state.
        self.generation = self.generation.max(1);
        Ok(())
    }
}
