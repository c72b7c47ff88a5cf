//! Maps a client's host to its route. This runs for every request, and allocates nothing.

use std::io::Write;
use std::num::NonZeroU16;
use std::sync::Arc;

use waypost_config::Config;
use waypost_model::name::{MapKind, parse_client_host};
use waypost_model::zone::Zone;
use waypost_shm::{ControlBlock, Reader, Route, TableId, View};

use waypost_model::resource::Collection;
use waypost_platform::threads;
use waypost_shm::Document;
use waypost_shm::entries::{build_route_key, get_document};
use waypost_shm::metrics::HostKey;

const TLS_PORT: u16 = 443;

/// Where a request or a connection arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListenerKind {
    Http,
    /// Under the zone's wildcard certificate, which is valid for no other name.
    Zone,
    /// Under a customer's certificate, or the placeholder.
    Domain,
    /// An ACME challenge, which no site may respond to on behalf of the zone.
    AcmeChallenge,
    Passthrough,
    /// The server that fetches cache misses.
    CacheFill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteError {
    SiteNotFound,
    DomainNotConfigured,
    Unavailable,
    /// The node has no routes yet, so it cannot tell whether the site exists.
    NotLoaded,
    Misdirected,
    DotSegments,
    /// The request has been through Waypost too often.
    Loop,
}

pub struct OriginAddress<'a> {
    /// An IP address, IPv6 in brackets.
    pub host: &'a [u8],
    pub port: u16,
}

pub enum RouteTarget<'a> {
    Address(OriginAddress<'a>),
    Resource(ResourceRoute<'a>),
}

/// A route to a connector or an application, and the generation in which to look that up.
pub struct ResourceRoute<'a> {
    pub view: View<'a>,
    pub route: Route<'a>,
    pub host: HostKey,
}

pub struct Router {
    reader: Reader,
    resolver: HostResolver,
    /// Holds an auto-proxy address.
    scratch: Vec<u8>,
}

struct HostResolver {
    zone: Zone,
    http_port: u16,
}

enum Resolution<'a> {
    Target(RouteTarget<'a>),
    AutoProxy(std::net::Ipv6Addr),
}

impl Router {
    pub fn new(config: &Config, control_block: Arc<ControlBlock>) -> Self {
        let resolver = HostResolver {
            zone: config.zone.clone(),
            http_port: config.local.origin_http_port.get(),
        };
        Self {
            reader: Reader::new(control_block, TableId::Routes, threads::drop_in_background),
            resolver,
            scratch: Vec::new(),
        }
    }

    /// Unmaps the segment until it is next needed.
    pub fn release(&mut self) {
        self.reader.release();
    }

    /// `None` while the node has no routes. Reading also unmaps a segment that has been replaced.
    pub fn view(&mut self) -> Option<View<'_>> {
        self.reader.view()
    }

    /// The stored certificate under which TLS for `name` is terminated here, if it is.
    pub fn find_certificate(&mut self, name: &[u8]) -> Option<Document<'_>> {
        let name = parse_client_host(name)?;
        let name = name.as_str().as_bytes();
        let Ok(RouteTarget::Resource(route)) = self.route(name, ListenerKind::Domain) else {
            return None;
        };
        get_document(route.view, Collection::Certificates, name)
    }

    #[inline(always)]
    pub fn route(
        &mut self,
        host: &[u8],
        listener: ListenerKind,
    ) -> Result<RouteTarget<'_>, RouteError> {
        let view = self.reader.view();
        // Hosts are nearly always in canonical form, so only a failed lookup pays for normalization.
        let resolution = match self.resolver.resolve(view, host, listener) {
            Ok(resolution) => resolution,
            Err(error) => self
                .resolver
                .resolve_normalized(view, host, listener)
                .unwrap_or(Err(error))?,
        };
        Ok(match resolution {
            Resolution::Target(target) => target,
            Resolution::AutoProxy(ip) => {
                self.scratch.clear();
                write!(self.scratch, "[{ip}]").expect("writing to a Vec cannot fail");
                RouteTarget::Address(OriginAddress {
                    host: &self.scratch,
                    port: self.resolver.http_port,
                })
            }
        })
    }
}

impl HostResolver {
    #[cold]
    fn resolve_normalized<'a>(
        &self,
        view: Option<View<'a>>,
        host: &[u8],
        listener: ListenerKind,
    ) -> Option<Result<Resolution<'a>, RouteError>> {
        // Browsers send only ASCII, and the origin would get other bytes unchanged.
        let name = host
            .is_ascii()
            .then(|| parse_client_host(host))?
            .filter(|name| name.as_str().as_bytes() != host)?;
        Some(self.resolve(view, name.as_str().as_bytes(), listener))
    }

    #[inline(always)]
    fn resolve<'a>(
        &self,
        view: Option<View<'a>>,
        host: &[u8],
        listener: ListenerKind,
    ) -> Result<Resolution<'a>, RouteError> {
        let (kind, name, not_found) = match (self.zone.strip_zone(host), listener) {
            (Some(label), ListenerKind::Http | ListenerKind::Zone | ListenerKind::CacheFill) => {
                if let Some(ip) = self.zone.auto_proxy.decode(label) {
                    return Ok(Resolution::AutoProxy(ip));
                }
                (MapKind::Sites, label, RouteError::SiteNotFound)
            }
            (Some(_), _) => return Err(RouteError::DomainNotConfigured),
            // After 421 a client that reused the zone's connection opens one for the domain.
            (None, ListenerKind::Zone) => {
                let route = view
                    .ok_or(RouteError::NotLoaded)?
                    .get(build_route_key(MapKind::Domains, host));
                return Err(
                    route.map_or(RouteError::DomainNotConfigured, |_| RouteError::Misdirected)
                );
            }
            (None, _) => (MapKind::Domains, host, RouteError::DomainNotConfigured),
        };
        let view = view.ok_or(RouteError::NotLoaded)?;
        let target = match view
            .get(build_route_key(kind, name))
            .and_then(Route::decode)
            .ok_or(not_found)?
        {
            Route::Address { host, port } => {
                let port = match (kind, listener) {
                    (MapKind::Sites, _) => port.map_or(self.http_port, NonZeroU16::get),
                    (_, ListenerKind::Passthrough) => port.map_or(TLS_PORT, NonZeroU16::get),
                    _ => self.http_port,
                };
                RouteTarget::Address(OriginAddress { host, port })
            }
            Route::Unavailable => return Err(RouteError::Unavailable),
            route => RouteTarget::Resource(ResourceRoute {
                view,
                route,
                host: HostKey::from_canonical(host),
            }),
        };
        Ok(Resolution::Target(target))
    }
}
