//! What stands under which key in the two shared tables. The owner writes by these, and workers read.

use std::net::{IpAddr, Ipv6Addr};

use crate::{Document, Key, Space, View};
use rapidhash::v3::rapidhash_v3;
use waypost_model::name::MapKind;
use waypost_model::resource::{Collection, Page};

#[inline]
pub fn route_key(kind: MapKind, name: &[u8]) -> Key<'_> {
    let space = match kind {
        MapKind::Sites => Space::SITE,
        MapKind::Domains => Space::DOMAIN,
    };
    Key { space, name }
}

#[inline]
pub fn resource_key(collection: Collection, name: &[u8]) -> Key<'_> {
    let space = Space::from_collection_id(collection as u8);
    Key { space, name }
}

#[inline]
pub fn document<'a>(view: View<'a>, collection: Collection, name: &[u8]) -> Option<Document<'a>> {
    view.get(resource_key(collection, name))
        .and_then(Document::decode)
}

/// Its value is the generation of the purge.
pub fn purged_url_key(slot: &[u8; 4]) -> Key<'_> {
    Key {
        space: Space::PURGED_URL,
        name: slot,
    }
}

/// The name of something that this node has found out for itself.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Finding {
    /// A host's addresses. It has none if no lookup has succeeded.
    Host(String),
    /// A fetched page, stored as an object is.
    Page([u8; 8]),
}

impl Finding {
    pub fn page(page: &Page) -> Self {
        Self::Page(rapidhash_v3(format!("{}{}", page.connector, page.uri).as_bytes()).to_ne_bytes())
    }

    pub fn key(&self) -> Key<'_> {
        match self {
            Self::Host(name) => route_key(MapKind::Domains, name.as_bytes()),
            Self::Page(hash) => resource_key(Collection::Objects, hash),
        }
    }
}

pub fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

pub fn decode_ips(value: &[u8]) -> Vec<IpAddr> {
    value
        .as_chunks::<16>()
        .0
        .iter()
        .map(|&octets| Ipv6Addr::from(octets).to_canonical())
        .collect()
}
