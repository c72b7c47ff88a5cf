//! The first phase: finds a request's route, and the nginx location that serves it.

use std::borrow::Cow;
use std::hash::BuildHasher;

use rapidhash::v3::rapidhash_v3;
use waypost_model::name::parse_client_host;
use waypost_model::resource::Connector;
use waypost_nginx_config::Location;

use super::direct::DirectUpstream;
use super::state::UpstreamKind;
use super::{Proxy, RequestContext, RequestState, is_cache_location};
use crate::balancer::RetryState;
use crate::cache::write_key;
use crate::request::headers::{get_host_port, sanitize_request};
use crate::request::variables::{
    CLIENT, HOPS, HOST, LISTENER, ORIGIN_HOST, SERVER_PORT, TARGET, TLS_NAME, UPGRADE,
};
use crate::request::{Request, RequestInfo};
use crate::resource_cache::RouteDecision;
use crate::router::{ListenerKind, ResourceRoute, RouteError, RouteTarget, Router};

pub enum NextStep {
    /// Proxy from the current location.
    Proxy,
    /// Route the request again after a short delay.
    Wait,
    Redirect {
        location: Location,
        bypasses_cache: bool,
    },
}

/// Writes the URL for `proxy_pass`, and returns the location for it.
fn write_upstream_url(
    url: &mut Vec<u8>,
    connector: &Connector,
    uses_tls: bool,
    retries_5xx: bool,
    uri: &[u8],
) -> Location {
    let upstream = match (uses_tls, connector.tls_verify) {
        (false, _) => "http://waypost",
        (true, true) => "https://waypost_verified",
        (true, false) => "https://waypost_unverified",
    };
    let prefix = connector.path_prefix.as_deref().unwrap_or_default();
    // A request for an absolute URL may have a query and no path.
    let root = if uri.starts_with(b"/") { "" } else { "/" };
    for part in [upstream.as_bytes(), prefix.as_bytes(), root.as_bytes(), uri] {
        url.extend_from_slice(part);
    }
    match (uses_tls && connector.tls_verify, retries_5xx) {
        (false, false) => Location::Filtered,
        (false, true) => Location::FilteredRetry5xx,
        (true, false) => Location::Verified,
        (true, true) => Location::VerifiedRetry5xx,
    }
}

impl Proxy {
    /// It may run more than once for a request.
    #[inline]
    pub fn route_request(
        &mut self,
        router: &mut Router,
        request: &impl Request,
        state: &mut RequestState,
        is_acme_challenge: bool,
    ) -> Result<NextStep, RouteError> {
        let listener = match request.get(LISTENER) {
            _ if is_acme_challenge => ListenerKind::AcmeChallenge,
            b"zone" => ListenerKind::Zone,
            b"domain" => ListenerKind::Domain,
            b"cache-fill" => ListenerKind::CacheFill,
            _ => ListenerKind::Http,
        };
        self.finish_request(request, state);
        let previous = match std::mem::replace(&mut state.upstream, UpstreamKind::NoOrigin) {
            UpstreamKind::Direct(direct) => Some(direct),
            _ => None,
        };
        state.is_cache_fill = listener == ListenerKind::CacheFill;
        state.is_upgrade = !request.get(UPGRADE).is_empty();
        if request.get(HOPS) == b"loop" {
            return Err(RouteError::Loop);
        }
        if !state.is_cache_fill {
            sanitize_request(request, state.is_from_trusted_proxy == Some(true));
        }
        let host = request.get(HOST);
        if listener == ListenerKind::Domain {
            let tls_name = request.get(TLS_NAME);
            router
                .find_certificate(tls_name)
                .ok_or(RouteError::DomainNotConfigured)?;
            if tls_name != host && parse_client_host(tls_name) != parse_client_host(host) {
                return Err(RouteError::Misdirected);
            }
        }
        match router.route(host, listener) {
            Err(_)
                if listener == ListenerKind::Zone
                    && self.config.local.is_external_tls_name(host) =>
            {
                Err(RouteError::Misdirected)
            }
            Err(error) => Err(error),
            // The route has changed since the certificate was found.
            Ok(RouteTarget::Address(_)) if listener == ListenerKind::Domain => Ok(NextStep::Wait),
            Ok(RouteTarget::Address(address)) => {
                let direct = DirectUpstream::new(address, previous.as_ref());
                self.admit_request(request, state, host, || direct.hash_address(), false);
                if state.is_rejected {
                    return Ok(NextStep::Redirect {
                        location: Location::Rejected,
                        bypasses_cache: false,
                    });
                }
                state.upstream = UpstreamKind::Direct(direct);
                if let Cow::Owned(authority) = self.format_authority(host, listener, request) {
                    request.set(ORIGIN_HOST, &authority);
                }
                Ok(NextStep::Proxy)
            }
            Ok(RouteTarget::Resource(route)) => {
                self.route_to_connector(&route, request, state, host, listener)
            }
        }
    }

    /// `host`, with the port that the client named if that is this listener's and not the default.
    /// Any other port is the client's choice, which the origin must not put into links.
    #[inline]
    fn format_authority<'a>(
        &self,
        host: &'a [u8],
        listener: ListenerKind,
        request: &impl Request,
    ) -> Cow<'a, [u8]> {
        let is_own_port = |port: &u16| match listener {
            ListenerKind::CacheFill => true,
            // Its socket has no port.
            ListenerKind::Zone | ListenerKind::Domain if request.get(SERVER_PORT).is_empty() => {
                *port != 443 && *port == self.config.local.https_port.get()
            }
            _ => {
                let default_port = if listener == ListenerKind::Zone {
                    443
                } else {
                    80
                };
                *port != default_port && request.get(SERVER_PORT) == port.to_string().as_bytes()
            }
        };
        match get_host_port(request).filter(is_own_port) {
            Some(port) => [host, format!(":{port}").as_bytes()].concat().into(),
            None => host.into(),
        }
    }

    #[inline(never)]
    fn route_to_connector(
        &mut self,
        route: &ResourceRoute<'_>,
        request: &impl Request,
        state: &mut RequestState,
        host: &[u8],
        listener: ListenerKind,
    ) -> Result<NextStep, RouteError> {
        state.host = route.host;
        let RouteDecision {
            pool,
            settings,
            mut page_set,
            cache_version,
        } = self.resources.evaluate_rules(route, request)?;
        if pool.is_waiting_for_dns() {
            return Ok(NextStep::Wait);
        }
        if state.is_cache_fill {
            // The client's own request applies the page set.
            page_set = None;
            // Removed only here, so that the operator's access handlers still see the cookies.
            if settings.cache.is_some_and(|cache| cache.ignore_cookies) {
                request.remove_request_headers(|name| name == b"cookie");
            }
        }

        let (connector, info) = (&pool.connector, RequestInfo::read(request));
        let (uses_tls, is_replayable) =
            (connector.uses_tls(info.is_encrypted), info.is_replayable());
        let client_hash = pool.hash_client(|| request.get(CLIENT));
        let retry = RetryState::new(
            pool.clone(),
            uses_tls,
            client_hash,
            state.host,
            is_replayable,
        );
        let has_cache = settings.cache.is_some() && !state.is_cache_fill && !pool.is_storage();
        let is_cacheable = info.is_get_or_head() && !info.has_body && !info.is_upgrade;
        state.bypasses_cache = has_cache && !is_cacheable;
        // nginx would discard the 5xx response to a request that cannot be sent again.
        let retries_5xx = connector.retry_on_5xx && is_replayable;
        let authority = self.format_authority(host, listener, request);

        let may_use_cache = has_cache && is_cacheable;
        let is_cache_only = self.admit_request(request, state, host, || pool.key.0, may_use_cache);

        // The cache key or the upstream URL, if the location needs one.
        let (target, mut cache_key_hash) = (&mut self.buffer, 0);
        target.clear();
        let location = if state.is_rejected {
            Location::Rejected
        } else if may_use_cache {
            write_key(target, route.view, cache_version, host, &authority, &info);
            cache_key_hash = rapidhash_v3(target);
            if is_cache_only {
                Location::CacheOnly
            } else if info.is_forwarded_by_waypost || self.uncacheable_keys.contains(cache_key_hash)
            {
                // On a route that leads back here, a collapsed request would wait for itself.
                Location::CacheUncollapsed
            } else {
                Location::Cache
            }
        } else if !retry.has_next(&self.origins) {
            Location::LocalResponse
        } else if retries_5xx
            || state.bypasses_cache
            || connector.path_prefix.is_some()
            || (uses_tls && !connector.tls_verify)
            || (page_set.as_ref())
                .and_then(|name| self.resources.get_page_set(route.view, name))
                .is_some_and(|page_set| page_set.replace_origin_errors)
        {
            write_upstream_url(target, connector, uses_tls, retries_5xx, info.uri)
        } else if uses_tls {
            Location::Tls
        } else {
            Location::Plain
        };
        if !target.is_empty() {
            request.set(TARGET, target);
        }

        let (fixed_host, uses_cache) = (
            connector.fixed_host().map(str::as_bytes),
            is_cache_location(location),
        );
        // The cache fill routes by the client's host, and sets the connector's itself.
        let origin_host = fixed_host.filter(|_| !uses_cache).unwrap_or(&authority);
        if origin_host != host {
            request.set(ORIGIN_HOST, origin_host);
        }
        state.upstream = if uses_cache {
            UpstreamKind::Cache
        } else {
            UpstreamKind::Connector
        };
        let context = RequestContext {
            retry,
            location,
            tls_name_hash: if uses_tls {
                self.hasher.hash_one(fixed_host.unwrap_or(host))
            } else {
                0
            },
            page_set,
            cache: settings.cache,
            cache_key_hash,
            is_proxy_error: false,
        };
        self.contexts.insert(request.id(), context);
        Ok(match (location, state.bypasses_cache) {
            (Location::Plain, false) => NextStep::Proxy,
            (location, bypasses_cache) => NextStep::Redirect {
                location,
                bypasses_cache,
            },
        })
    }
}
