//! The traits that define a resource kind.

use std::fmt::Debug;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Collection, Invalid, Resource};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

/// Everything that the model needs to know about one kind of resource. No behaviour has a default,
/// so a new kind must decide each one.
///
/// A crate that needs more from each kind, such as an OpenAPI schema, defines a subtrait and calls
/// it through [`dispatch_kind!`](crate::dispatch_kind).
pub trait ResourceKind: RegisteredKind + Clone + Debug + PartialEq + Send + Sync + 'static {
    /// The singular noun in messages, such as `page set`.
    const NOUN: &'static str;
    /// The collection's segment in API paths, such as `page-sets`. It follows `/v1/`, or the
    /// parent's path if the kind has a [`PARENT`](Self::PARENT).
    const URL_SEGMENT: &'static str;
    /// The collection's key in an export or a desired-state file, such as `page_sets`.
    const EXPORT_KEY: &'static str;
    /// The route map whose syntax its names have: one label for sites, or a DNS name for domains.
    /// For a kind with a parent, this applies to the parent's part of the name.
    const NAME_FORM: MapKind;
    /// The collection that owns these resources. Each is then named `parent/path`, and is deleted
    /// with its parent.
    const PARENT: Option<Collection> = None;
    /// The collections that precede this one in [`Collection::DEPENDENCY_ORDER`]. They must include
    /// its parent and every collection that [`references`](Self::references) can return.
    const DEPENDENCIES: &'static [Collection];

    /// Returns the stored form, which digests are computed from.
    fn encode(&self) -> Bytes;

    /// Returns `None` if this version cannot read all of `bytes`.
    fn decode(bytes: &Bytes) -> Option<Self>;

    /// Validates user input in isolation, and converts it to its canonical form. It runs before a
    /// write is proposed, and never in the state machine.
    fn normalize(&mut self) -> Result<(), Invalid>;

    /// The resources that this one names. They must exist, and cannot be deleted while it does.
    fn references(&self) -> Vec<(Collection, &str)>;

    /// Checks rules that involve other resources, and returns the message of a conflict. It runs in
    /// the state machine, so it must be deterministic. `resources` already holds `self` as `name`,
    /// and every reference exists. `previous` is the value that it replaced.
    fn check_constraints(
        &self,
        name: &str,
        previous: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String>;

    /// Whether replacing `previous` with `self` keeps the resource's epoch. The epochs of
    /// applications and connectors are part of cache keys, so `false` invalidates their entries.
    fn keeps_epoch(&self, previous: &Self) -> bool;

    /// The lowest level at which a node can decode this value. A new kind returns a new level.
    fn required_feature_level(&self) -> FeatureLevel;
}

/// Links a type to its [`Collection`] and [`Resource`] variants. The registry implements it, so a
/// [`ResourceKind`] that is missing from the registry does not compile.
pub trait RegisteredKind: Into<Resource> {
    const COLLECTION: Collection;

    /// Returns `None` if `resource` is of another kind.
    fn from_resource(resource: &Resource) -> Option<&Self>;
}

/// Read access to the stored resources, for [`ResourceKind::check_constraints`].
pub trait ResourceLookup {
    fn get_as<K: ResourceKind>(&self, name: &str) -> Option<&K>;

    /// The resources that reference `name` in `collection`, sorted by collection and name.
    fn list_referrers(
        &self,
        collection: Collection,
        name: &str,
    ) -> impl Iterator<Item = (Collection, &str)>;

    /// The sorted names of the resources in `collection` that belong to `parent_name`.
    fn list_children(&self, collection: Collection, parent_name: &str) -> Vec<String>;
}

pub(super) fn encode_json(resource: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(resource).expect("resources are plain data");
    json.into()
}

pub(super) fn decode_json<K: DeserializeOwned>(bytes: &[u8]) -> Option<K> {
    serde_json::from_slice(bytes).ok()
}
