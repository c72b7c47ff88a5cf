//! Table keys, and how a record stores them.
//!
//! A record has three bits for the key space, so spaces 0 to 7 are stored inline. A key in a later
//! space is stored in space 7, with its space's id appended to its name. Space 7's own names have
//! exactly four bytes, so a zero byte is appended where the result would have that length. A reader
//! that knows only eight spaces never looks such a name up.

pub(crate) const NAME_BYTES_MAX: usize = u8::MAX as usize;
const PURGED_URL_NAME_BYTES: usize = 4;

/// The namespace of a key. Ids are shared with other releases' workers, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Space(pub(crate) u8);

impl Space {
    pub const SITE: Self = Self(0);
    pub const DOMAIN: Self = Self(1);
    /// Every name in this space has four bytes.
    pub const PURGED_URL: Self = Self(7);

    /// The space of a resource collection: 2 to 6, then 8 onwards.
    #[inline]
    pub const fn from_collection_id(collection_id: u8) -> Self {
        let id = collection_id + 2;
        Self(if id < Self::PURGED_URL.0 { id } else { id + 1 })
    }

    #[inline(always)]
    pub(crate) fn is_inline(self) -> bool {
        self.0 <= Self::PURGED_URL.0
    }
}

/// A name has at most 255 bytes, or 254 in a space above 7.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub space: Space,
    pub name: &'a [u8],
}

impl Key<'_> {
    /// The length of the name in a record.
    pub(crate) fn stored_name_length(self) -> usize {
        match self.name.len() + 1 {
            _ if self.space.is_inline() => self.name.len(),
            PURGED_URL_NAME_BYTES => PURGED_URL_NAME_BYTES + 1,
            length => length,
        }
    }

    /// Encodes a key whose space is not inline. Returns `None` if its name is too long.
    pub(crate) fn encode_extended(self, buffer: &mut [u8; NAME_BYTES_MAX]) -> Option<Key<'_>> {
        let stored_name = buffer.get_mut(..self.stored_name_length())?;
        let (name, suffix) = stored_name.split_at_mut(self.name.len());
        name.copy_from_slice(self.name);
        suffix.copy_from_slice(&[self.space.0, 0][..suffix.len()]);
        Some(Key {
            space: Space::PURGED_URL,
            name: stored_name,
        })
    }

    /// Converts a key as a record stores it to the key that was written.
    pub(crate) fn decode(self) -> Self {
        if self.space != Space::PURGED_URL || self.name.len() == PURGED_URL_NAME_BYTES {
            return self;
        }
        match self.name {
            [name @ .., id, 0] | [name @ .., id] => Self {
                space: Space(*id),
                name,
            },
            [] => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_ids_are_stable() {
        let ids = [0, 1, 2, 3, 4, 5, 6].map(|id| Space::from_collection_id(id).0);
        assert_eq!(ids, [2, 3, 4, 5, 6, 8, 9]);
    }
}
