//! The net changes of one write. Field tags are a stored format.

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use rapidhash::v3::rapidhash_v3;

use super::{Change, State};
use crate::command::{Action, Command, Purge};
use crate::name::MapKind;
use crate::resource::Collection;
use crate::routes::{Difference, MalformedData, PackedRoutes};
use crate::version::{EncodedPart, Part};

const SUBJECT_BYTES_MAX: usize = 256;
/// A Bloom filter for more parts than this would have nearly every bit set.
const FILTER_PARTS_MAX: usize = 32;

#[derive(Debug)]
pub struct Record {
    pub data: RecordData,
    /// For each map, the targets before and after by name, separated by a space.
    routes: [PackedRoutes; 2],
    /// `data`, encoded. The buffers in `data` are slices of this.
    pub(super) bytes: Bytes,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RecordData {
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    #[prost(uint64, tag = "2")]
    pub unix_ms: u64,
    #[prost(string, tag = "3")]
    pub subject: String,
    #[prost(bytes = "bytes", tag = "4")]
    sites: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    domains: Bytes,
    /// Sorted by collection and name.
    #[prost(message, repeated, tag = "6")]
    pub resources: Vec<ResourceDifference>,
    #[prost(message, repeated, tag = "7")]
    pub purges: Vec<Purge>,
    /// The part named by the write's precondition. It counts as written even if its value is
    /// unchanged, so that only one of two writers with the same ETag succeeds.
    #[prost(message, optional, tag = "8")]
    precondition_part: Option<EncodedPart>,
    #[prost(uint64, optional, tag = "9")]
    pub rolled_back_to: Option<u64>,
    /// The generation whose write this one reverted.
    #[prost(uint64, optional, tag = "10")]
    pub reverted: Option<u64>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ResourceDifference {
    #[prost(enumeration = "Collection", tag = "1")]
    pub collection: i32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub before: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub after: Option<Bytes>,
}

/// Returns the Bloom filter bits of `part`. A record's filter has them if it may have written
/// `part`.
pub(super) fn get_bloom_bits(part: Part<'_>) -> u64 {
    let (kind, name) = match part {
        Part::Everything => return 0,
        Part::Map(kind) => (kind as u64, ""),
        Part::Route(kind, name) => (kind as u64, name),
        Part::Resource(collection, name) => (2 + collection as u64, name),
    };
    let hash = rapidhash_v3(name.as_bytes()).rotate_left(kind as u32);
    (0..4).fold(0, |bits, bit| bits | 1 << (hash >> (6 * bit) & 63))
}

/// Whether a record can hold this route, as it can any that the API has accepted.
pub(super) fn is_recordable(name: &str, target: Option<&str>) -> bool {
    let length_max = usize::from(u8::MAX);
    (1..=length_max).contains(&name.len())
        && target.is_none_or(|target| (1..=length_max / 2).contains(&target.len()))
}

fn pack_differences<'a>(differences: impl Iterator<Item = Difference<'a>>) -> Bytes {
    PackedRoutes::encode_sorted(differences.map(
        |Difference {
             name,
             before,
             after,
         }| {
            (
                name,
                [before.unwrap_or_default(), " ", after.unwrap_or_default()],
            )
        },
    ))
}

fn unpack_difference<'a>((name, targets): (&'a str, &'a str)) -> Difference<'a> {
    let (before, after) = targets.split_once(' ').unwrap_or_default();
    let [before, after] = [before, after].map(|target| Some(target).filter(|t| !t.is_empty()));
    Difference {
        name,
        before,
        after,
    }
}

impl RecordData {
    /// Fills in the fields that depend only on `command`.
    pub(super) fn from_command(command: &Command, generation: u64) -> Self {
        let subject = &command.subject[..command.subject.floor_char_boundary(SUBJECT_BYTES_MAX)];
        let mut data = Self {
            generation,
            unix_ms: command.unix_ms,
            subject: subject.into(),
            ..Self::default()
        };
        for operation in &command.operations {
            match &operation.action {
                Some(Action::Purge(purge)) => data.purges.push(purge.clone()),
                Some(Action::Require(condition)) => {
                    data.precondition_part = Some(condition.part.clone())
                }
                Some(Action::RollBack(generation)) => data.rolled_back_to = Some(*generation),
                Some(Action::Revert(generation)) => data.reverted = Some(*generation),
                _ => {}
            }
        }
        data
    }

    /// Compares the two states where `changes` name a whole map or a resource.
    pub(super) fn into_record(
        mut self,
        before: &State,
        after: &State,
        changes: &[Change],
    ) -> Record {
        [self.sites, self.domains] = MapKind::ALL.map(|map| {
            let (old, new) = (before.routes(map), after.routes(map));
            if changes
                .iter()
                .any(|change| matches!(change, Change::Map { kind, .. } if *kind == map))
            {
                return pack_differences(old.diff(new));
            }
            let changed = changes.iter().filter_map(|change| match change {
                Change::Route {
                    kind,
                    name,
                    before,
                    after,
                } if *kind == map => Some(Difference {
                    name,
                    before: before.as_deref(),
                    after: after.as_deref(),
                }),
                _ => None,
            });
            let net = changed
                .sorted_by_key(|difference| difference.name)
                .coalesce(|first, second| {
                    if first.name == second.name {
                        Ok(Difference {
                            after: second.after,
                            ..first
                        })
                    } else {
                        Err((first, second))
                    }
                });
            pack_differences(net.filter(|net| net.before != net.after))
        });
        let changed = changes.iter().filter_map(|change| match change {
            Change::Resource {
                collection, name, ..
            } => Some((*collection, name)),
            _ => None,
        });
        let differences = changed.sorted().dedup().filter_map(|(collection, name)| {
            let [before, after] = [before, after]
                .map(|state| Some(state.resources.get(collection, name)?.bytes.clone()));
            (before != after).then(|| ResourceDifference {
                collection: collection.into(),
                name: name.clone(),
                before,
                after,
            })
        });
        self.resources = differences.collect();
        let bytes = self.encode_to_vec().into();
        drop(self);
        Record::decode(bytes).expect("it was just encoded")
    }
}

impl Record {
    pub(super) fn decode(bytes: Bytes) -> Result<Self, MalformedData> {
        let data = RecordData::decode(bytes.clone()).map_err(|_| MalformedData)?;
        let routes = [
            PackedRoutes::parse(data.sites.clone())?,
            PackedRoutes::parse(data.domains.clone())?,
        ];
        Ok(Self {
            data,
            routes,
            bytes,
        })
    }

    /// The routes that it changed whose names are `first` or sort after it, in order.
    pub fn iter_routes_from(
        &self,
        kind: MapKind,
        first: &str,
    ) -> impl Iterator<Item = Difference<'_>> + use<'_> {
        self.routes[kind as usize]
            .iter_from(first)
            .map(unpack_difference)
    }

    pub fn route_count(&self, kind: MapKind) -> usize {
        self.routes[kind as usize].count()
    }

    pub fn change_count(&self) -> usize {
        self.routes.iter().map(PackedRoutes::count).sum::<usize>()
            + self.data.resources.len()
            + self.data.purges.len()
    }

    pub(super) fn build_bloom_filter(&self) -> u64 {
        let routes = MapKind::ALL.into_iter().flat_map(|kind| {
            self.iter_routes_from(kind, "").map(move |route| {
                get_bloom_bits(Part::Map(kind)) | get_bloom_bits(Part::Route(kind, route.name))
            })
        });
        let resources =
            self.data.resources.iter().map(|resource| {
                get_bloom_bits(Part::Resource(resource.collection(), &resource.name))
            });
        let precondition_part = self
            .data
            .precondition_part
            .as_ref()
            .and_then(EncodedPart::to_part)
            .map(get_bloom_bits);
        let mut part_bits = routes.chain(resources).chain(precondition_part);
        let first = part_bits
            .by_ref()
            .take(FILTER_PARTS_MAX)
            .fold(0, |filter, bits| filter | bits);
        part_bits.next().map_or(first, |_| u64::MAX)
    }

    pub(super) fn has_written(&self, part: Part<'_>) -> bool {
        self.has_changed(part)
            || self
                .data
                .precondition_part
                .as_ref()
                .and_then(EncodedPart::to_part)
                == Some(part)
    }

    pub(super) fn has_changed(&self, part: Part<'_>) -> bool {
        match part {
            Part::Everything => true,
            Part::Map(kind) => self.route_count(kind) > 0,
            Part::Route(kind, name) => self
                .iter_routes_from(kind, name)
                .next()
                .is_some_and(|route| route.name == name),
            Part::Resource(collection, name) => self
                .data
                .resources
                .binary_search_by_key(&(collection, name), |found| {
                    (found.collection(), &found.name)
                })
                .is_ok(),
        }
    }
}
