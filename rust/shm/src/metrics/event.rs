//! The events that timelines count, and their encoding with a host in one word.

use rapidhash::v3::rapidhash_v3;
use waypost_model::name::parse_client_host;

const EVENT_BITS: u32 = 18;

/// A hash of a host that has a connector or an application.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct HostKey(u64);

impl HostKey {
    pub const NONE: Self = Self(0);

    pub fn new(host: &[u8]) -> Self {
        parse_client_host(host).map_or(Self::NONE, |name| {
            Self::from_canonical(name.as_str().as_bytes())
        })
    }

    /// For a `host` that is known to be canonical.
    #[inline]
    pub fn from_canonical(host: &[u8]) -> Self {
        Self((rapidhash_v3(host) | 1) << EVENT_BITS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheResult {
    Hit,
    Miss,
    Expired,
    Stale,
    Bypass,
}

impl CacheResult {
    pub const ALL: [Self; 5] = [
        Self::Hit,
        Self::Miss,
        Self::Expired,
        Self::Stale,
        Self::Bypass,
    ];

    /// The value of the `X-Cache-Status` header.
    pub fn name(self) -> &'static str {
        ["HIT", "MISS", "EXPIRED", "STALE", "BYPASS"][self as usize]
    }

    pub fn from_name(name: &[u8]) -> Option<Self> {
        let is_named = |result: &Self| result.name().as_bytes() == name;
        Self::ALL.into_iter().find(is_named)
    }
}

/// The response that a client received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: u16,
    pub cache: Option<CacheResult>,
    pub is_error_page: bool,
    /// A direct upstream responded. This flag saves those requests a second event.
    pub is_direct_upstream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Request(Outcome),
    /// A response from the origin that has this page in the counter table.
    Origin(u16),
    /// A request failed over to another origin. It is unexpected unless the first was known to be
    /// down.
    Failover {
        is_unexpected: bool,
    },
    /// A response that was counted as a success ended before its body did.
    Truncated,
}

impl Event {
    #[inline]
    pub(super) fn to_key(self, host: HostKey) -> u64 {
        let (kind, detail) = match self {
            Self::Request(outcome) => (
                1,
                outcome.status
                    | u16::from(outcome.is_error_page) << 10
                    | u16::from(outcome.is_direct_upstream) << 11
                    | outcome.cache.map_or(0, |result| result as u16 + 1) << 12,
            ),
            Self::Origin(page) => (2, page),
            Self::Failover { is_unexpected } => (3, is_unexpected.into()),
            Self::Truncated => (0, 1),
        };
        host.0 | kind << 16 | u64::from(detail)
    }

    /// `None` if the key is another host's.
    pub(super) fn from_key(key: u64, host: HostKey) -> Option<Self> {
        let detail = key as u16;
        match (key ^ host.0) >> 16 {
            0 => (detail == 1).then_some(Self::Truncated),
            1 => Some(Self::Request(Outcome {
                status: detail & 1023,
                is_error_page: detail >> 10 & 1 == 1,
                is_direct_upstream: detail >> 11 & 1 == 1,
                cache: usize::from(detail >> 12)
                    .checked_sub(1)
                    .and_then(|result| CacheResult::ALL.get(result).copied()),
            })),
            2 => Some(Self::Origin(detail)),
            3 => Some(Self::Failover {
                is_unexpected: detail == 1,
            }),
            _ => None,
        }
    }
}
