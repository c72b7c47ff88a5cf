//! An immutable, sorted sequence of routes in one buffer. Replace commands and snapshots carry this
//! buffer unchanged, so a million routes load without a million allocations.

use std::fmt::Write;

use bytes::Bytes;

use crate::name::Name;
use crate::target::Target;

/// Each route is its name and then its target, both ASCII and prefixed by a length byte.
#[derive(Debug, Default)]
pub struct PackedRoutes {
    bytes: Bytes,
    offsets: Vec<u32>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a stored route map is malformed")]
pub struct MalformedData;

fn split_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&length, rest) = bytes.split_first()?;
    rest.split_at_checked(length.into())
}

fn read_name(bytes: &[u8], offset: u32) -> &[u8] {
    split_field(&bytes[offset as usize..])
        .expect("offsets point at routes")
        .0
}

/// Returns the first route in `bytes`, and the remaining bytes.
fn split_route(bytes: &[u8]) -> Option<((&str, &str), &[u8])> {
    let (name, rest) = split_field(bytes)?;
    let (target, rest) = split_field(rest)?;
    Some((
        (str::from_utf8(name).ok()?, str::from_utf8(target).ok()?),
        rest,
    ))
}

fn read_route(bytes: &[u8], offset: u32) -> (&str, &str) {
    split_route(&bytes[offset as usize..])
        .expect("offsets point at routes")
        .0
}

/// The target is the concatenation of `pieces`.
fn write_route<const N: usize>(bytes: &mut Vec<u8>, name: &str, pieces: [&str; N]) {
    for text in [&[name][..], &pieces] {
        let length: usize = text.iter().map(|piece| piece.len()).sum();
        bytes.push(u8::try_from(length).expect("names and targets are short"));
        text.iter()
            .for_each(|piece| bytes.extend_from_slice(piece.as_bytes()));
    }
}

fn push_route(bytes: &mut Vec<u8>, offsets: &mut Vec<u32>, (name, target): (&str, &str)) {
    offsets.push(u32::try_from(bytes.len()).expect("the route limit keeps a map under 4 GiB"));
    write_route(bytes, name, [target]);
}

impl PackedRoutes {
    pub fn parse(bytes: Bytes) -> Result<Self, MalformedData> {
        let mut offsets = Vec::new();
        let (mut rest, mut previous) = (&bytes[..], "");
        while !rest.is_empty() {
            offsets.push(u32::try_from(bytes.len() - rest.len()).map_err(|_| MalformedData)?);
            let ((name, _), next) = split_route(rest).ok_or(MalformedData)?;
            if name <= previous {
                return Err(MalformedData);
            }
            (rest, previous) = (next, name);
        }
        offsets.shrink_to_fit();
        Ok(Self { bytes, offsets })
    }

    /// Copies `bytes`, because a slice would keep the whole snapshot in memory.
    pub(crate) fn parse_copy(bytes: &[u8]) -> Result<Self, MalformedData> {
        Self::parse(Bytes::copy_from_slice(bytes))
    }

    pub(crate) fn from_sorted<'a>(routes: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        routes.for_each(|route| push_route(&mut bytes, &mut offsets, route));
        offsets.shrink_to_fit();
        Self {
            bytes: bytes.into_boxed_slice().into(),
            offsets,
        }
    }

    /// Encodes sorted routes, each with a target that is the concatenation of `N` strings.
    pub(crate) fn encode_sorted<'a, const N: usize>(
        routes: impl Iterator<Item = (&'a str, [&'a str; N])>,
    ) -> Bytes {
        let mut bytes = Vec::new();
        routes.for_each(|(name, pieces)| write_route(&mut bytes, name, pieces));
        bytes.into()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn count(&self) -> usize {
        self.offsets.len()
    }

    /// The routes whose names are `first` or sort after it.
    pub(crate) fn iter_from(&self, first: &str) -> impl Iterator<Item = (&str, &str)> + use<'_> {
        let before = |&offset: &u32| read_name(&self.bytes, offset) < first.as_bytes();
        let offsets = &self.offsets[self.offsets.partition_point(before)..];
        offsets
            .iter()
            .map(|&offset| read_route(&self.bytes, offset))
    }
}

/// Collects routes in any order.
#[derive(Default)]
pub struct RoutePacker {
    bytes: Vec<u8>,
    offsets: Vec<u32>,
    target: String,
}

/// One name was given two different targets.
#[derive(Debug, PartialEq, Eq)]
pub struct DuplicateRoute {
    pub name: String,
    pub targets: [String; 2],
}

impl RoutePacker {
    pub fn push(&mut self, name: &Name<'_>, target: &Target) {
        self.target.clear();
        write!(self.target, "{target}").expect("writing to a string cannot fail");
        push_route(
            &mut self.bytes,
            &mut self.offsets,
            (name.as_str(), &self.target),
        );
    }

    pub fn count(&self) -> usize {
        self.offsets.len()
    }

    pub fn finish(self) -> Result<PackedRoutes, DuplicateRoute> {
        let Self {
            bytes, mut offsets, ..
        } = self;
        offsets.sort_by_key(|&offset| read_name(&bytes, offset));
        let mut duplicate = None;
        offsets.dedup_by(|&mut later, &mut earlier| {
            let same_name = read_name(&bytes, later) == read_name(&bytes, earlier);
            if same_name {
                let ((name, first), (_, second)) =
                    (read_route(&bytes, earlier), read_route(&bytes, later));
                if first != second && duplicate.is_none() {
                    duplicate = Some(DuplicateRoute {
                        name: name.into(),
                        targets: [first.into(), second.into()],
                    });
                }
            }
            same_name
        });
        match duplicate {
            Some(duplicate) => Err(duplicate),
            None => Ok(PackedRoutes::from_sorted(
                offsets.iter().map(|&offset| read_route(&bytes, offset)),
            )),
        }
    }
}
