//! The layout of a segment, and how to read it.
//!
//! ```text
//! header | slots, open addressing | records and commits, in the order written
//! slot     hash tag | position of the key's newest record
//! record   position of its previous record | lengths and space | name | value
//! commit   stamp | slots in use
//! ```
//!
//! Positions count 4-byte words from the start of the file. The header's `head` is the position of
//! the last commit, and a record is visible when it lies before it.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use rapidhash::v3::{RapidSecrets, rapidhash_v3_micro_inline};

use crate::key::{Key, NAME_BYTES_MAX, Space};
use crate::mapping::Mapping;

pub(crate) const WORD: usize = 4;
pub(crate) const HEADER_BYTES: usize = 64;
pub(crate) const RECORD_HEADER_BYTES: usize = 8;
pub(crate) const COMMIT_BYTES: usize = 32;
/// The length that marks a deletion. It fills the 21 bits that a value's length has.
pub(crate) const TOMBSTONE: usize = (1 << 21) - 1;

/// The header's words.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Seed,
    SlotCount,
    Head,
    /// Set while records lie beyond the head. A writer that finds it set starts a new segment.
    Dirty,
}

/// Which state a generation of the table holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub cluster_id: u64,
    pub generation: u64,
    pub digest: u64,
}

pub(crate) struct Segment {
    pub mapping: Mapping,
    secrets: RapidSecrets,
    slot_count: usize,
    /// The bits of a slot that hold the position. The rest hold part of the hash.
    position_mask: u32,
}

/// Where a key's slot is, or would be.
pub(crate) struct Probe {
    pub index: usize,
    pub tag: u32,
    /// The newest record, or 0 if the slot is free.
    pub position: u32,
}

/// Packs a record's lengths and space into its second word.
pub(crate) fn descriptor(key: Key<'_>, value_length: usize) -> u32 {
    (value_length as u32) << 11 | u32::from(key.space.0) << 8 | key.name.len() as u32
}

const KEY_BITS: u32 = (1 << 11) - 1;

impl Segment {
    pub fn map(file: &File) -> io::Result<Self> {
        let mapping = Mapping::new(file)?;
        let header = mapping
            .atomics::<AtomicU32>(0, HEADER_BYTES / WORD)
            .ok_or(io::ErrorKind::InvalidData)?;
        let read = |field: Field| header[field as usize].load(Ordering::Acquire);
        let (seed, slot_count) = (read(Field::Seed), read(Field::SlotCount) as usize);
        let words = u32::try_from(mapping.size() / WORD).map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Self {
            secrets: RapidSecrets::seed(seed.into()),
            position_mask: u32::MAX >> words.leading_zeros(),
            slot_count,
            mapping,
        })
    }

    #[inline]
    pub fn field(&self, field: Field) -> &AtomicU32 {
        &self
            .mapping
            .atomics(field as usize * WORD, 1)
            .expect("checked when mapped")[0]
    }

    #[inline]
    pub fn slots(&self) -> &[AtomicU32] {
        self.mapping
            .atomics(HEADER_BYTES, self.slot_count)
            .unwrap_or_default()
    }

    /// The two words at the front of a record, and where its name starts.
    #[inline]
    fn record(&self, position: u32) -> Option<(u32, u32, usize)> {
        let start = position as usize * WORD;
        let header = self.mapping.bytes(start, RECORD_HEADER_BYTES)?;
        let header = u64::from_ne_bytes(header.try_into().ok()?);
        Some((
            header as u32,
            (header >> 32) as u32,
            start + RECORD_HEADER_BYTES,
        ))
    }

    #[inline(always)]
    pub fn probe(&self, key: Key<'_>) -> Option<Probe> {
        if key.name.len() > NAME_BYTES_MAX {
            return None;
        }
        let slots = self.slots();
        let hash = rapidhash_v3_micro_inline::<true, false>(key.name, &self.secrets);
        let tag = hash as u32 & !self.position_mask;
        let mut index = (((hash >> 32) * slots.len() as u64) >> 32) as usize;
        for _ in 0..slots.len() {
            let word = slots[index].load(Ordering::Acquire);
            let position = word & self.position_mask;
            if word == 0 {
                return Some(Probe {
                    index,
                    tag,
                    position,
                });
            }
            if word & !self.position_mask == tag {
                let (_, found, name) = self.record(position)?;
                if found & KEY_BITS == descriptor(key, 0)
                    && self.mapping.bytes(name, key.name.len())? == key.name
                {
                    return Some(Probe {
                        index,
                        tag,
                        position,
                    });
                }
            }
            index = if index + 1 == slots.len() {
                0
            } else {
                index + 1
            };
        }
        None
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        View {
            segment: self,
            head: self.field(Field::Head).load(Ordering::Acquire),
        }
    }
}

/// One generation of the table. It never changes, whatever the writer does.
#[derive(Clone, Copy)]
pub struct View<'a> {
    segment: &'a Segment,
    pub(crate) head: u32,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn get(&self, key: Key<'_>) -> Option<&'a [u8]> {
        if key.space.is_inline() {
            self.get_stored(key)
        } else {
            self.get_extended(key)
        }
    }

    #[inline(never)]
    fn get_extended(&self, key: Key<'_>) -> Option<&'a [u8]> {
        self.get_stored(key.encode_extended(&mut [0; NAME_BYTES_MAX])?)
    }

    /// Looks up `key` in the form in which a record stores it.
    #[inline(always)]
    fn get_stored(&self, key: Key<'_>) -> Option<&'a [u8]> {
        let mut position = self.segment.probe(key)?.position;
        while position != 0 {
            let (previous, descriptor, name) = self.segment.record(position)?;
            if position < self.head {
                let length = (descriptor >> 11) as usize;
                let value = || self.segment.mapping.bytes(name + key.name.len(), length);
                return (length != TOMBSTONE).then(value)?;
            }
            position = if previous < position { previous } else { 0 };
        }
        None
    }

    /// Every entry, in no order.
    pub fn entries(self) -> impl Iterator<Item = (Key<'a>, &'a [u8])> {
        self.segment.slots().iter().filter_map(move |slot| {
            let position = slot.load(Ordering::Acquire) & self.segment.position_mask;
            let (_, descriptor, name) = self.segment.record(position).filter(|_| position != 0)?;
            let space = Space(((descriptor & KEY_BITS) >> 8) as u8);
            let key = Key {
                space,
                name: self
                    .segment
                    .mapping
                    .bytes(name, usize::from(descriptor as u8))?,
            };
            Some((key.decode(), self.get_stored(key)?))
        })
    }

    pub fn stamp(&self) -> Stamp {
        self.commit().0
    }

    /// The stamp and the number of slots in use.
    pub(crate) fn commit(&self) -> (Stamp, usize) {
        let bytes = self
            .segment
            .mapping
            .bytes(self.head as usize * WORD, COMMIT_BYTES);
        let words = bytes.unwrap_or(&[0; COMMIT_BYTES]).as_chunks::<8>().0;
        let [cluster_id, generation, digest, used] =
            [0, 1, 2, 3].map(|i| u64::from_ne_bytes(words[i]));
        (
            Stamp {
                cluster_id,
                generation,
                digest,
            },
            used as usize,
        )
    }
}
