//! The table value of a resource, which each worker parses once and caches.

#[derive(Clone, Copy)]
pub struct Document<'a> {
    /// Changes when the bytes do.
    pub digest: u64,
    /// Part of the cache keys of an application or a connector.
    pub cache_version: u64,
    pub bytes: &'a [u8],
}

impl<'a> Document<'a> {
    pub fn encode(self, value: &mut Vec<u8>) {
        value.clear();
        value.extend_from_slice(
            [self.digest, self.cache_version]
                .map(u64::to_ne_bytes)
                .as_flattened(),
        );
        value.extend_from_slice(self.bytes);
    }

    #[inline]
    pub fn decode(value: &'a [u8]) -> Option<Self> {
        let (&digest, rest) = value.split_first_chunk()?;
        let (&cache_version, bytes) = rest.split_first_chunk()?;
        Some(Self {
            digest: u64::from_ne_bytes(digest),
            cache_version: u64::from_ne_bytes(cache_version),
            bytes,
        })
    }
}
