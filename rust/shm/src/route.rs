//! A route's value, laid out so that a request has nothing to parse or format.

use std::num::NonZeroU16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'a> {
    /// `host` is an IP address as nginx's balancer takes it: IPv6 in brackets.
    Address {
        host: &'a [u8],
        port: Option<NonZeroU16>,
    },
    Unavailable,
    Connector(&'a [u8]),
    /// `cache_version` is part of this route's cache keys.
    Application {
        name: &'a [u8],
        cache_version: u64,
    },
}

impl<'a> Route<'a> {
    pub fn encode(self, value: &mut Vec<u8>) {
        let (tag, port, text) = match self {
            Self::Address { host, port } => (0, port.map_or(0, NonZeroU16::get), host),
            Self::Unavailable => (1, 0, &[][..]),
            Self::Connector(name) => (2, 0, name),
            Self::Application { name, .. } => (3, 0, name),
        };
        value.clear();
        value.push(tag);
        value.extend_from_slice(&port.to_ne_bytes());
        value.extend_from_slice(text);
        if let Self::Application { cache_version, .. } = self {
            value.extend_from_slice(&cache_version.to_ne_bytes());
        }
    }

    #[inline]
    pub fn decode(value: &'a [u8]) -> Option<Self> {
        let (&[tag, port @ ..], text) = value.split_first_chunk::<3>()?;
        match tag {
            0 => Some(Self::Address {
                host: text,
                port: NonZeroU16::new(u16::from_ne_bytes(port)),
            }),
            1 => Some(Self::Unavailable),
            2 => Some(Self::Connector(text)),
            3 => text
                .split_last_chunk()
                .map(|(name, &cache_version)| Self::Application {
                    name,
                    cache_version: u64::from_ne_bytes(cache_version),
                }),
            _ => None,
        }
    }
}
