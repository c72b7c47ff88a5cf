//! `/v1/sites` and `/v1/domains`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use waypost_model::name::MapKind;

/// A route's target.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddressUpdate {
    /// An IPv6 or IPv4 address with an optional port, `-` to take a site offline, `connector:NAME`
    /// or `application:NAME`. A site's port is its HTTP port, and a domain's its TLS port.
    #[schema(format = "target", min_length = 1)]
    #[schema(examples("fdaa:2a:0:1::7", "10.0.0.5:8080"))]
    pub address: String,
}

/// A map that has been replaced on every reachable node.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MapReplaced {
    /// Always true.
    #[schema(examples(true))]
    pub synced: bool,
    /// How many routes the map now has.
    #[schema(examples(2))]
    pub entries: usize,
}

/// One site's route.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct SiteMapping {
    /// The site's label, in stored form.
    #[schema(examples("erp"))]
    pub site: String,
    /// Its target, in stored form.
    #[schema(examples("fdaa:2a:0:1::7"))]
    pub address: String,
}

/// One domain's route.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct DomainMapping {
    /// The domain, in stored form.
    #[schema(examples("www.example.com"))]
    pub domain: String,
    /// Its target, in stored form.
    #[schema(examples("fdaa:2a:0:1::7"))]
    pub address: String,
}

/// One route of either map.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum RouteMapping {
    Site(SiteMapping),
    Domain(DomainMapping),
}

impl RouteMapping {
    pub fn new(kind: MapKind, name: String, address: String) -> Self {
        match kind {
            MapKind::Sites => Self::Site(SiteMapping {
                site: name,
                address,
            }),
            MapKind::Domains => Self::Domain(DomainMapping {
                domain: name,
                address,
            }),
        }
    }

    pub fn into_address(self) -> String {
        match self {
            Self::Site(mapping) => mapping.address,
            Self::Domain(mapping) => mapping.address,
        }
    }
}
