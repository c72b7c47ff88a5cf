//! The state that every request has, and the counting of each request exactly once.

use std::time::Duration;

use waypost_shm::metrics::{CLIENT_CLOSED_REQUEST, CacheResult, HostKey, Outcome};
use waypost_shm::origins::now_us;

use super::Proxy;
use super::direct::DirectUpstream;
use crate::admission::RouteKeys;
use crate::outcome::AttemptOutcome;
use crate::request::variables::CACHE_STATUS;
use crate::request::{LastAttempt, Request, ServerKind};

/// It is allocated from the request's pool in nginx, so it owns nothing.
#[derive(Clone, Copy, Default)]
pub struct RequestState {
    pub(super) upstream: UpstreamKind,
    /// A cache fill is not counted, since the client's request is.
    pub(super) is_cache_fill: bool,
    /// Whether the peer is a trusted proxy, once the client's address has been resolved.
    pub is_from_trusted_proxy: Option<bool>,
    pub is_error_page: bool,
    pub(super) host: HostKey,
    /// Whether a rule caches this path, but not this kind of request.
    pub(super) bypasses_cache: bool,
    /// Whether an origin's response with a status below 400 has been sent.
    pub(super) is_origin_success: bool,
    pub(super) is_upgrade: bool,
    /// Set while the request counts against its route's share of the connections.
    pub(super) route_keys: Option<RouteKeys>,
    /// Whether it gets 503, since its route holds too many connections.
    pub(super) is_rejected: bool,
    /// A hash of the current attempt's address, and how long its connection may stay idle afterwards.
    pub(super) origin_key: u64,
    pub(super) idle_timeout: Duration,
    pub(super) informational_count: u8,
    /// Whether the head of an upstream's response has been sent, so that a failure truncates it.
    pub(super) is_relaying_body: bool,
    pub(super) body_failure: Option<AttemptOutcome>,
}

#[derive(Clone, Copy, Default)]
pub(super) enum UpstreamKind {
    /// No route was looked up. The request may belong to one of the operator's servers.
    #[default]
    Unrouted,
    NoOrigin,
    Direct(DirectUpstream),
    Connector,
    Cache,
}

impl RequestState {
    /// Whether [`Proxy::filter_origin_response`] may change a response with `status`.
    #[inline]
    pub fn needs_origin_filter(&self, status: u16) -> bool {
        self.is_cache_fill || self.bypasses_cache || status >= 400
    }
}

impl Proxy {
    /// For when the status is sent, or the client closes the connection before that.
    #[inline]
    pub fn count_request(&mut self, request: &impl Request, state: &mut RequestState, status: u16) {
        if matches!(state.upstream, UpstreamKind::Unrouted)
            && ServerKind::from_request(request) != ServerKind::Traffic
        {
            return;
        }
        state.is_origin_success = (100..400).contains(&status) && !state.is_error_page;
        // nginx may have generated an error itself while an attempt was in progress.
        let has_origin_responded = || {
            state.is_origin_success
                || LastAttempt::read(request).outcome == AttemptOutcome::Responded
        };
        if matches!(state.upstream, UpstreamKind::Connector)
            && has_origin_responded()
            && let Some(context) = self.contexts.get_mut(&request.id())
        {
            let now_us = now_us();
            context.retry.count_response(&self.origins, now_us);
            context.retry.record_liveness(&self.origins, now_us / 1000);
        }
        if state.is_cache_fill {
            return;
        }
        let cache = match state.upstream {
            UpstreamKind::Cache => CacheResult::from_name(request.get(CACHE_STATUS)),
            _ => state.bypasses_cache.then_some(CacheResult::Bypass),
        };
        let outcome = Outcome {
            status: if status < 100 {
                CLIENT_CLOSED_REQUEST
            } else {
                status
            },
            cache,
            is_error_page: state.is_error_page,
            is_direct_upstream: matches!(state.upstream, UpstreamKind::Direct(_))
                && has_origin_responded(),
        };
        self.origins.metrics.record_request(state.host, outcome);
    }
}
