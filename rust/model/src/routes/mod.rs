//! A sorted map from names to targets that is cheap to clone, modify and load.

mod packed;

use std::sync::Arc;

use imbl::OrdMap;
use itertools::{EitherOrBoth, Itertools};
use rapidhash::v3::rapidhash_v3;

pub use packed::{DuplicateRoute, MalformedData, PackedRoutes, RoutePacker};

/// A packed base and the edits made since. Clones share both.
#[derive(Clone, Debug, Default)]
pub struct RouteMap {
    base: Arc<PackedRoutes>,
    /// `None` hides a route of the base.
    edits: OrdMap<Arc<str>, Option<Arc<str>>>,
    count: usize,
    digest: u64,
}

/// A name whose target differs between two maps.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference<'a> {
    pub name: &'a str,
    pub before: Option<&'a str>,
    pub after: Option<&'a str>,
}

/// The digest of a map is the sum of these, so that one write updates it in constant time.
pub(crate) fn hash_route(name: &str, target: &str) -> u64 {
    let halves = [name, target].map(|text| rapidhash_v3(text.as_bytes()).to_le_bytes());
    rapidhash_v3(halves.as_flattened())
}

impl From<PackedRoutes> for RouteMap {
    fn from(base: PackedRoutes) -> Self {
        let digests = base
            .iter_from("")
            .map(|(name, target)| hash_route(name, target));
        let digest = digests.fold(0, u64::wrapping_add);
        Self {
            count: base.count(),
            digest,
            base: Arc::new(base),
            edits: OrdMap::new(),
        }
    }
}

impl RouteMap {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        match self.edits.get(name) {
            Some(edit) => edit.as_deref(),
            None => self
                .base
                .iter_from(name)
                .next()
                .filter(|route| route.0 == name)
                .map(|route| route.1),
        }
    }

    /// Sets or deletes a route, and returns the target that it had.
    pub fn set(&mut self, name: &str, target: Option<&str>) -> Option<String> {
        let before = self.get(name).map(str::to_owned);
        if before.as_deref() == target {
            return before;
        }
        if let Some(before) = &before {
            self.count -= 1;
            self.digest = self.digest.wrapping_sub(hash_route(name, before));
        }
        if let Some(target) = target {
            self.count += 1;
            self.digest = self.digest.wrapping_add(hash_route(name, target));
        }
        self.edits.insert(name.into(), target.map(Arc::from));
        before
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.iter_from("")
    }

    /// The routes whose names are `first` or sort after it, in order.
    pub fn iter_from(&self, first: &str) -> impl Iterator<Item = (&str, &str)> + use<'_> {
        let edits = self.edits.range::<_, Arc<str>>(Arc::from(first)..);
        let merged = self
            .base
            .iter_from(first)
            .merge_join_by(edits, |base, edit| base.0.cmp(edit.0));
        merged.filter_map(|route| match route {
            EitherOrBoth::Left(route) => Some(route),
            EitherOrBoth::Right((name, edit)) | EitherOrBoth::Both(_, (name, edit)) => {
                Some((&**name, edit.as_deref()?))
            }
        })
    }

    pub fn diff<'a>(&'a self, after: &'a Self) -> impl Iterator<Item = Difference<'a>> {
        self.iter()
            .merge_join_by(after.iter(), |old, new| old.0.cmp(new.0))
            .filter_map(|pair| {
                let (old, new) = pair.left_and_right();
                let (before, after) = (old.map(|route| route.1), new.map(|route| route.1));
                (before != after).then_some(Difference {
                    name: old.or(new)?.0,
                    before,
                    after,
                })
            })
    }

    /// Merges the edits into the base, which then holds the whole map.
    pub fn pack(&mut self) -> &PackedRoutes {
        if !self.edits.is_empty() {
            self.base = Arc::new(PackedRoutes::from_sorted(self.iter()));
            self.edits.clear();
        }
        &self.base
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn behaves_as_an_ordered_map(
            steps in prop::collection::vec(("[a-c]{1,2}", prop::option::of("[xy]"), 0..8), 0..60),
        ) {
            let (mut map, mut model) = (RouteMap::default(), BTreeMap::new());
            for (name, target, pack_selector) in &steps {
                let earlier = map.clone();
                let before = match target {
                    Some(target) => model.insert(name.as_str(), target.as_str()),
                    None => model.remove(name.as_str()),
                };
                assert_eq!(map.set(name, target.as_deref()).as_deref(), before);
                if *pack_selector == 0 {
                    map.pack();
                }
                let change = Difference { name, before, after: target.as_deref() };
                assert!(earlier.diff(&map).eq((before != change.after).then_some(change)));
                assert!(map.iter_from("b").eq(model.range("b"..).map(|(k, v)| (*k, *v))));
                assert_eq!(map.count(), model.len());
            }
            let loaded = RouteMap::from(PackedRoutes::parse(map.pack().bytes().clone()).unwrap());
            assert!(loaded.iter().eq(model));
            assert_eq!(loaded.digest(), map.digest());
        }

        #[test]
        fn arbitrary_bytes_load_or_are_rejected(bytes in prop::collection::vec(0u8..4, 0..24)) {
            if let Ok(packed) = PackedRoutes::parse(bytes.into()) {
                let map = RouteMap::from(packed);
                assert!(map.iter().all(|(name, target)| map.get(name) == Some(target)));
            }
        }
    }
}
