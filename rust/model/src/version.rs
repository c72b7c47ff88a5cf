//! Versions and preconditions for conditional writes. Field tags are a stored format.

use crate::name::MapKind;
use crate::resource::Collection;

/// The stored form of a [`Part`]. The default is the whole state.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct EncodedPart {
    #[prost(enumeration = "MapKind", optional, tag = "1")]
    map: Option<i32>,
    #[prost(enumeration = "Collection", optional, tag = "2")]
    collection: Option<i32>,
    /// Empty for a whole map.
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part<'a> {
    Everything,
    Map(MapKind),
    Route(MapKind, &'a str),
    Resource(Collection, &'a str),
}

impl From<Part<'_>> for EncodedPart {
    fn from(part: Part<'_>) -> Self {
        let (map, collection, name) = match part {
            Part::Everything => (None, None, ""),
            Part::Map(kind) => (Some(kind.into()), None, ""),
            Part::Route(kind, name) => (Some(kind.into()), None, name),
            Part::Resource(collection, name) => (None, Some(collection.into()), name),
        };
        Self {
            map,
            collection,
            name: name.into(),
        }
    }
}

impl EncodedPart {
    /// `None` if a newer version wrote it.
    pub fn to_part(&self) -> Option<Part<'_>> {
        Some(match (self.map, self.collection, &*self.name) {
            (Some(map), _, "") => Part::Map(MapKind::from_i32(map)?),
            (Some(map), _, name) => Part::Route(MapKind::from_i32(map)?, name),
            (_, Some(collection), name) => Part::Resource(Collection::from_i32(collection)?, name),
            _ => Part::Everything,
        })
    }
}

impl Part<'_> {
    /// Whether `inner` is this part or is contained in it.
    pub fn contains(self, inner: Part<'_>) -> bool {
        match (self, inner) {
            (Part::Everything, _) => true,
            (Part::Map(kind), Part::Route(route_kind, _)) => kind == route_kind,
            _ => self == inner,
        }
    }
}

/// The version of a part. The generation distinguishes equal contents with a change between them.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Version {
    /// The generation of its last change, or 0 once that has been evicted from the history.
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    #[prost(fixed64, tag = "2")]
    pub digest: u64,
}

/// A precondition, evaluated against the state before the command.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Condition {
    #[prost(message, required, tag = "1")]
    pub part: EncodedPart,
    /// The part must have one of these versions.
    #[prost(message, repeated, tag = "2")]
    pub versions: Vec<Version>,
    /// Any version matches, if the part exists.
    #[prost(bool, tag = "3")]
    pub any: bool,
    /// Inverts the match.
    #[prost(bool, tag = "4")]
    pub negated: bool,
}

impl Condition {
    /// Returns why the condition is false for a part whose version is `current`, or `None` if it is
    /// true.
    pub fn find_violation(&self, current: Option<Version>) -> Option<&'static str> {
        let matches = current.is_some_and(|current| {
            let is_current = |expected: &Version| {
                expected.digest == current.digest && expected.generation >= current.generation
            };
            self.any || self.versions.iter().any(is_current)
        });
        match (matches, self.negated) {
            (true, true) => Some("it exists already"),
            (false, false) if current.is_none() => Some("it does not exist"),
            (false, false) => Some("it has changed since that ETag was read; read it again"),
            _ => None,
        }
    }
}
