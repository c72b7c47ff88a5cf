//! Selects the origin for each attempt, and records how the attempt ended.

use std::io::Write;
use std::time::Duration;

use waypost_model::resource::Seconds;
use waypost_shm::Route;
use waypost_shm::metrics::{AttemptError, HostKey};
use waypost_shm::origins::Origins;

use super::state::UpstreamKind;
use super::{Proxy, RequestContext, RequestState};
use crate::balancer::RetryState;
use crate::cache::complete_logged_response_time;
use crate::keep_alive::DEFAULT_IDLE_TIMEOUT;
use crate::outcome::AttemptOutcome;
use crate::request::variables::CLIENT;
use crate::request::{LastAttempt, Request, SyntheticRequest};
use crate::router::{OriginAddress, ResourceRoute, RouteError};

/// One attempt, for nginx's balancer.
pub struct UpstreamChoice<'a> {
    pub address: OriginAddress<'a>,
    /// Idle connections are shared only among requests with the same name.
    pub pool_name: &'a [u8],
    /// A timeout of zero keeps the location's.
    pub connect_timeout: Duration,
    pub io_timeout: Duration,
    /// With zero, the connection neither comes from the keepalive pool nor returns to it.
    pub idle_timeout: Duration,
    /// What to add to nginx's count of remaining tries. It forwards a 5xx only if that is at most 1.
    pub extra_tries: i8,
}

impl RequestContext {
    /// Also returns a hash of the origin's address.
    fn start_attempt<'a>(
        &'a mut self,
        origins: &Origins,
        pool_name: &'a mut Vec<u8>,
    ) -> Option<(UpstreamChoice<'a>, u64)> {
        self.retry.start_attempt(origins)?;
        let (retry, connector) = (&self.retry, &self.retry.pool.connector);
        pool_name.clear();
        // ngx_lua never reuses a connection whose name has more than 32 bytes, so it gets a hash.
        if retry.uses_tls {
            write!(pool_name, "{:016x}", self.tls_name_hash).ok()?;
        }
        // Another connector's connection may have been idle for longer.
        let idle_timeout = connector.idle_timeout.map(Seconds::to_duration);
        if let Some(timeout) = idle_timeout {
            write!(pool_name, "/{}", timeout.as_millis()).ok()?;
        }
        let host = retry.last_host()?;
        let endpoint = host.endpoint(retry.uses_tls);
        let choice = UpstreamChoice {
            address: OriginAddress {
                host: host.text.as_bytes(),
                port: endpoint.address.port(),
            },
            pool_name,
            connect_timeout: connector.connection_timeout.to_duration(),
            io_timeout: connector.read_write_timeout.to_duration(),
            idle_timeout: match retry.has_broken_connection {
                true => Duration::ZERO,
                false => idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT),
            },
            // nginx may have added a try for the broken connection. A count of 0 is harmless.
            extra_tries: match retry.has_next(origins) {
                true => 1,
                false => -i8::from(retry.has_broken_connection),
            },
        };
        Some((choice, endpoint.shared_key))
    }
}

impl Proxy {
    /// An origin for an operator's own balancer, which reports no outcome.
    pub fn look_up_origin(
        &mut self,
        route: &ResourceRoute<'_>,
        request: &impl Request,
    ) -> Result<OriginAddress<'_>, RouteError> {
        let decision = match route.route {
            Route::Application { .. } => self.resources.evaluate_rules(route, request),
            _ => (self.resources).evaluate_rules(route, &SyntheticRequest::ROOT),
        };
        let pool = decision?.pool;
        let (uses_tls, client_hash) = (
            pool.connector.uses_tls(false),
            pool.hash_client(|| request.get(CLIENT)),
        );
        let mut retry = RetryState::new(pool, uses_tls, client_hash, HostKey::NONE, false);
        let host = retry
            .select_without_attempt(&self.origins)
            .ok_or(RouteError::Unavailable)?;
        self.buffer.clear();
        self.buffer.extend_from_slice(host.text.as_bytes());
        Ok(OriginAddress {
            host: &self.buffer,
            port: host.endpoint(uses_tls).address.port(),
        })
    }

    /// `None` if no further attempt is allowed.
    #[inline]
    pub fn select_upstream<'a>(
        &'a mut self,
        request: &impl Request,
        state: &'a mut RequestState,
    ) -> Option<UpstreamChoice<'a>> {
        let (mut choice, origin_key) = match &mut state.upstream {
            UpstreamKind::Direct(direct) => {
                let origin_key = direct.hash_address();
                (direct.start_attempt(request, state.is_upgrade)?, origin_key)
            }
            UpstreamKind::Connector => {
                self.finish_attempt(request);
                let context = self.contexts.get_mut(&request.id())?;
                context.start_attempt(&self.origins, &mut self.buffer)?
            }
            _ => return None,
        };
        choice.idle_timeout = self.idle_timeouts.get(origin_key, choice.idle_timeout);
        (state.origin_key, state.idle_timeout) = (origin_key, choice.idle_timeout);
        Some(choice)
    }

    /// Records the outcome of the attempt in progress, if there is one.
    pub(super) fn finish_attempt(&mut self, request: &impl Request) {
        let context = self.contexts.get_mut(&request.id());
        let Some(context) = context.filter(|context| context.retry.current_endpoint().is_some())
        else {
            return;
        };
        let attempt = LastAttempt::read(request);
        if attempt.is_server_error {
            context
                .retry
                .count_failure(&self.origins, AttemptError::ServerError);
        }
        let outcome = match (attempt.outcome, attempt.status) {
            (AttemptOutcome::Unreachable, 502) => self
                .connect_checks
                .classify_failure(&context.retry, &self.origins),
            (AttemptOutcome::Unreachable, _) => context
                .retry
                .classify_connect_timeout(context.retry.uses_tls),
            (outcome, _) => outcome,
        };
        context.retry.finish_attempt(outcome, &self.origins);
    }

    /// Records the request's last attempt, and drops its context.
    #[inline]
    pub fn finish_request(&mut self, request: &impl Request, state: &mut RequestState) {
        if let Some(keys) = state.route_keys.take() {
            self.admission.end_request(keys);
        }
        match state.upstream {
            UpstreamKind::Connector if !state.is_origin_success && state.body_failure.is_none() => {
                self.finish_attempt(request)
            }
            UpstreamKind::Connector => {}
            UpstreamKind::Cache => complete_logged_response_time(request),
            _ => return,
        }
        if let Some(mut context) = self.contexts.remove(&request.id()) {
            match state.body_failure {
                Some(outcome) => context.retry.finish_attempt(outcome, &self.origins),
                None => context.retry.record_success(&self.origins),
            }
        }
    }
}
