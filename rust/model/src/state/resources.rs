//! The stored resources, and the constraints between them.

use std::sync::Arc;

use bytes::Bytes;
use imbl::{OrdMap, OrdSet};
use rapidhash::v3::rapidhash_v3;

use super::{ApplyError, Change, reject};
use crate::command::CommandErrorKind;
use crate::resource::{Collection, Connector, Resource, ResourceKind, ResourceLookup};

pub const RESOURCES_MAX: usize = 10_000;
pub const OBJECT_BYTES_MAX: usize = 64 << 20;

#[derive(Debug)]
pub struct StoredResource {
    pub resource: Resource,
    /// The resource, encoded.
    pub bytes: Bytes,
    /// The hash of its collection, name and bytes.
    pub digest: u64,
    /// The generation of the last write for which [`ResourceKind::keeps_cache_version`] was false.
    pub cache_version: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Resources {
    collections: [OrdMap<Arc<str>, Arc<StoredResource>>; Collection::ALL.len()],
    /// A reverse index of `[referent, referrer]` pairs. Without it a batch would scan all resources
    /// for each of its operations.
    references: OrdSet<[(Collection, Arc<str>); 2]>,
    digest: u64,
    object_bytes: usize,
}

impl StoredResource {
    pub fn decode(
        collection: Collection,
        name: &str,
        bytes: &[u8],
        cache_version: u64,
    ) -> Option<Self> {
        // A slice would keep the whole snapshot or command that it came from in memory.
        let bytes = Bytes::copy_from_slice(bytes);
        let parts = [
            collection as u64,
            rapidhash_v3(name.as_bytes()),
            rapidhash_v3(&bytes),
        ];
        let digest = rapidhash_v3(parts.map(u64::to_le_bytes).as_flattened());
        Some(Self {
            resource: Resource::decode(collection, &bytes)?,
            bytes,
            digest,
            cache_version,
        })
    }

    fn object_bytes(&self) -> usize {
        if let Resource::Object(object) = &self.resource {
            object.body.len()
        } else {
            0
        }
    }
}

fn reject_as_conflict<T>(reason: String) -> Result<T, ApplyError> {
    reject(CommandErrorKind::Conflict, reason)
}

impl Resources {
    pub fn get(&self, collection: Collection, name: &str) -> Option<&Arc<StoredResource>> {
        self.collections[collection as usize].get(name)
    }

    /// Sorted by name.
    pub fn iter(
        &self,
        collection: Collection,
    ) -> impl ExactSizeIterator<Item = (&str, &Arc<StoredResource>)> {
        self.collections[collection as usize]
            .iter()
            .map(|(name, stored)| (&**name, stored))
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// Returns the resource `name` of the kind `K`.
    pub fn get_as<K: ResourceKind>(&self, name: &str) -> Option<&K> {
        K::from_resource(&self.get(K::COLLECTION, name)?.resource)
    }

    pub fn get_connector(&self, name: &str) -> Option<&Connector> {
        self.get_as(name)
    }

    pub fn is_storage(&self, name: &str) -> bool {
        self.get_connector(name).is_some_and(Connector::is_storage)
    }

    pub fn list_objects(&self, connector: &str) -> Vec<String> {
        self.list_children(Collection::Objects, connector)
    }

    /// Stores or removes a resource without validation.
    pub(super) fn put(
        &mut self,
        collection: Collection,
        name: &str,
        after: Option<Arc<StoredResource>>,
    ) -> Change {
        let map = &mut self.collections[collection as usize];
        let key = Arc::<str>::from(name);
        let before = match &after {
            Some(stored) => map.insert(key.clone(), stored.clone()),
            None => map.remove(name),
        };
        let pair =
            |(kind, referent): (_, &str)| [(kind, referent.into()), (collection, key.clone())];
        for referent in before.iter().flat_map(|old| old.resource.references()) {
            self.references.remove(&pair(referent));
        }
        for referent in after.iter().flat_map(|new| new.resource.references()) {
            self.references.insert(pair(referent));
        }
        let measure = |stored: &Option<Arc<StoredResource>>| {
            stored
                .as_ref()
                .map_or((0, 0), |s| (s.digest, s.object_bytes()))
        };
        let (old, new) = (measure(&before), measure(&after));
        self.digest = self.digest.wrapping_sub(old.0).wrapping_add(new.0);
        self.object_bytes = self.object_bytes - old.1 + new.1;
        Change::Resource {
            collection,
            name: name.to_owned(),
            before,
            after,
        }
    }

    /// On an error the caller must discard `self`.
    pub(super) fn set(
        &mut self,
        name: &str,
        mut stored: StoredResource,
    ) -> Result<Change, ApplyError> {
        let collection = stored.resource.collection();
        let previous = self.get(collection, name).cloned();
        if let Some(previous) = &previous
            && stored.resource.keeps_cache_version(&previous.resource)
        {
            stored.cache_version = previous.cache_version;
        }
        let stored = Arc::new(stored);
        let change = self.put(collection, name, Some(stored.clone()));

        let missing = stored
            .resource
            .references()
            .into_iter()
            .find(|&(kind, other)| self.get(kind, other).is_none());
        if let Some((kind, other)) = missing {
            return reject_as_conflict(format!(
                "{} {name:?} names the {} {other:?}, which does not exist",
                collection.noun(),
                kind.noun()
            ));
        }
        let previous = previous.as_ref().map(|previous| &previous.resource);
        stored
            .resource
            .check_constraints(name, previous, self)
            .or_else(reject_as_conflict)?;
        if self.iter(collection).len() > RESOURCES_MAX {
            return reject(
                CommandErrorKind::LimitExceeded,
                format!("the limit is {RESOURCES_MAX} {}s", collection.noun()),
            );
        }
        if self.object_bytes > OBJECT_BYTES_MAX {
            return reject(
                CommandErrorKind::LimitExceeded,
                format!("the limit is {} MiB of objects", OBJECT_BYTES_MAX >> 20),
            );
        }
        Ok(change)
    }

    /// Also deletes the resource's children, such as a storage connector's objects.
    pub(super) fn delete(
        &mut self,
        collection: Collection,
        name: &str,
    ) -> Result<Vec<Change>, ApplyError> {
        if let Some((kind, referrer)) = self.list_referrers(collection, name).next() {
            return reject_as_conflict(format!(
                "{} {name:?} is in use by the {} {referrer:?}",
                collection.noun(),
                kind.noun()
            ));
        }
        let mut changes = Vec::new();
        for child_collection in Collection::ALL {
            if child_collection.parent() == Some(collection) {
                for child in self.list_children(child_collection, name) {
                    changes.push(self.put(child_collection, &child, None));
                }
            }
        }
        changes.push(self.put(collection, name, None));
        Ok(changes)
    }
}

impl ResourceLookup for Resources {
    fn get_as<K: ResourceKind>(&self, name: &str) -> Option<&K> {
        Resources::get_as(self, name)
    }

    fn list_referrers(
        &self,
        collection: Collection,
        name: &str,
    ) -> impl Iterator<Item = (Collection, &str)> {
        let referent = (collection, Arc::from(name));
        let first = [referent.clone(), (Collection::ALL[0], Arc::default())];
        self.references
            .range(first..)
            .take_while(move |[other, _]| *other == referent)
            .map(|[_, (collection, name)]| (*collection, &**name))
    }

    fn list_children(&self, collection: Collection, parent_name: &str) -> Vec<String> {
        let prefix = format!("{parent_name}/");
        self.collections[collection as usize]
            .range::<_, Arc<str>>(Arc::from(&*prefix)..)
            .map(|(name, _)| name.to_string())
            .take_while(|name| name.starts_with(&prefix))
            .collect()
    }
}
