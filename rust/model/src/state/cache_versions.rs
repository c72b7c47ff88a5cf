//! The generations that are part of cache keys. Entries are never deleted from a cache: raising a
//! version makes the old entries unreachable on every node at once.

use bytes::Bytes;
use rapidhash::v3::rapidhash_v3;

use crate::name::MapKind;
use crate::routes::{MalformedData, PackedRoutes, RouteMap};
use crate::target::StoredTarget;

/// Purged URLs hash to this many slots, which bounds the state. A purge also invalidates the other
/// URLs in its slot.
const URL_SLOTS: u64 = 1 << 18;

/// Each map stores a decimal generation by name, so it is as compact as the routes.
#[derive(Clone, Debug, Default)]
pub struct CacheVersions {
    /// For each route to an application, the generation that last set its target or purged it.
    routes: [RouteMap; 2],
    urls: RouteMap,
}

/// Returns the slot of a URL, from its canonical host and its raw path and query.
pub fn hash_url_to_slot(host: &[u8], uri: &[u8]) -> u32 {
    let parts = [rapidhash_v3(host), rapidhash_v3(uri)].map(u64::to_le_bytes);
    (rapidhash_v3(parts.as_flattened()) % URL_SLOTS) as u32
}

fn is_cached(target: &str) -> bool {
    matches!(StoredTarget::split(target), StoredTarget::Application(_))
}

impl CacheVersions {
    pub(super) fn from_snapshot(snapshot: Vec<Bytes>) -> Result<Self, MalformedData> {
        let mut maps = snapshot
            .into_iter()
            .map(|bytes| PackedRoutes::parse_copy(&bytes).map(RouteMap::from));
        let mut next = || maps.next().unwrap_or(Err(MalformedData));
        Ok(Self {
            routes: [next()?, next()?],
            urls: next()?,
        })
    }

    pub(super) fn build_snapshot(&mut self) -> Vec<Bytes> {
        self.routes
            .iter_mut()
            .chain([&mut self.urls])
            .map(|map| map.pack().bytes().clone())
            .collect()
    }

    pub fn get_route_version(&self, kind: MapKind, name: &str) -> u64 {
        self.routes[kind as usize]
            .get(name)
            .and_then(|cache_version| cache_version.parse().ok())
            .unwrap_or(0)
    }

    /// Iterates over the purged slots, each with the generation of its last purge.
    pub fn iter_url_versions(&self) -> impl Iterator<Item = (u32, u64)> {
        self.urls.iter().filter_map(|(slot, cache_version)| {
            Some((slot.parse().ok()?, cache_version.parse().ok()?))
        })
    }

    /// Invalidates the route's cache entries.
    pub(super) fn invalidate_route(
        &mut self,
        kind: MapKind,
        name: &str,
        target: Option<&str>,
        generation: u64,
    ) {
        let cache_version = target
            .filter(|target| is_cached(target))
            .map(|_| generation.to_string());
        self.routes[kind as usize].set(name, cache_version.as_deref());
    }

    pub(super) fn invalidate_url(&mut self, slot: u32, generation: u64) {
        self.urls
            .set(&slot.to_string(), Some(&generation.to_string()));
    }

    /// Routes whose target is unchanged keep their cache versions.
    pub(super) fn replace(
        &mut self,
        kind: MapKind,
        before: &RouteMap,
        after: &RouteMap,
        generation: u64,
    ) {
        let (old_versions, new_version) = (&self.routes[kind as usize], generation.to_string());
        let cache_versions =
            after
                .iter()
                .filter(|(_, target)| is_cached(target))
                .map(|(name, target)| {
                    (
                        name,
                        old_versions
                            .get(name)
                            .filter(|_| before.get(name) == Some(target))
                            .unwrap_or(&new_version),
                    )
                });
        self.routes[kind as usize] = PackedRoutes::from_sorted(cache_versions).into();
    }
}
