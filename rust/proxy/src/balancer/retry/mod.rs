//! One request's attempts: the next origin, and whether another attempt is allowed.

mod recording;

use std::net::SocketAddr;
use std::rc::Rc;

use waypost_model::resource::Method;
use waypost_shm::{DownCause, OpenRequest};

use super::pool::{Host, MemberSet, Pool, filter_members, iterate_members};
use waypost_shm::metrics::HostKey;
use waypost_shm::origins::{Endpoint, Origins, now_us};

pub struct RetryState {
    pub pool: Rc<Pool>,
    pub uses_tls: bool,
    client_hash: u64,
    host_key: HostKey,
    pub is_replayable: bool,
    /// How many more of the connector's addresses may be tried.
    remaining_addresses: u32,
    tried_members: MemberSet,
    failed_addresses: Vec<SocketAddr>,
    last: Option<(usize, Rc<Host>)>,
    /// Counts against the last member's `max_open_requests`.
    reservation: Option<OpenRequest>,
    current_attempt: Option<Attempt>,
    next_action: NextAction,
    has_repeated: bool,
    /// If so, other idle connections may be broken too.
    pub has_broken_connection: bool,
    /// Whether the last attempt went to an origin that was already marked down.
    was_last_origin_down: bool,
    has_failed_over: bool,
}

struct Attempt {
    started_us: u64,
    _open_request: Option<OpenRequest>,
    has_responded: bool,
    /// Its connection was closed here, since the origin had stopped responding.
    is_abandoned: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum NextAction {
    TryAnother,
    Repeat,
    Stop,
}

impl RetryState {
    /// `client_hash` is a hash of the client's address.
    pub fn new(
        pool: Rc<Pool>,
        uses_tls: bool,
        client_hash: u64,
        host_key: HostKey,
        is_replayable: bool,
    ) -> Self {
        let remaining_addresses = pool.connector.max_retries.unwrap_or(0) + 1;
        let (failed_addresses, next_action) = (Vec::new(), NextAction::TryAnother);
        Self {
            pool,
            uses_tls,
            client_hash,
            host_key,
            is_replayable,
            remaining_addresses,
            tried_members: 0,
            failed_addresses,
            last: None,
            reservation: None,
            current_attempt: None,
            next_action,
            has_repeated: false,
            has_broken_connection: false,
            was_last_origin_down: false,
            has_failed_over: false,
        }
    }

    /// The origin of the attempt in progress, and its start time in milliseconds.
    pub fn current_endpoint(&self) -> Option<(&Endpoint, u64)> {
        Some((
            self.last.as_ref()?.1.endpoint(self.uses_tls),
            self.current_attempt.as_ref()?.started_us / 1000,
        ))
    }

    pub fn last_host(&self) -> Option<&Host> {
        self.last.as_ref().map(|(_, host)| &**host)
    }

    /// Whether `member` has an IP address that this request has not tried and that satisfies `predicate`.
    fn has_untried_host(&self, member: usize, predicate: impl Fn(&Endpoint) -> bool) -> bool {
        self.pool.members[member]
            .hosts()
            .iter()
            .any(|host| self.is_untried(host) && predicate(host.endpoint(self.uses_tls)))
    }

    fn is_untried(&self, host: &Host) -> bool {
        let address = host.endpoint(self.uses_tls).address;
        !self.failed_addresses.contains(&address)
            && self
                .current_endpoint()
                .is_none_or(|(current, _)| current.address != address)
    }

    fn filter_up_members(&self, members: MemberSet, origins: &Origins) -> MemberSet {
        let is_up = |endpoint: &Endpoint| origins.get_state(endpoint).down.is_none();
        filter_members(members, |member| self.has_untried_host(member, is_up))
    }

    fn find_untried_members(&self) -> MemberSet {
        let members = (0..self.pool.members.len())
            .filter(|member| self.remaining_addresses > 0 && self.tried_members >> member & 1 == 0);
        members
            .filter(|&member| self.has_untried_host(member, |_| true))
            .fold(0, |set, member| set | 1 << member)
    }

    /// The untried members that can take the request.
    fn find_candidates(&self, origins: &Origins) -> MemberSet {
        let untried = self.find_untried_members();
        let full = self.pool.find_full_members(untried, origins);
        // The excess of an origin that is up gets 503 at once, and does not wait for one that is down.
        match self.filter_up_members(full, origins) {
            0 => untried & !full,
            _ => self.filter_up_members(untried & !full, origins),
        }
    }

    /// For a request that has no origin to try: whether `max_open_requests` kept it from all of them.
    pub fn is_rejected_by_limit(&self) -> bool {
        self.last.is_none() && (self.tried_members != 0 || self.find_untried_members() != 0)
    }

    /// Whether [`RetryState::start_attempt`] has an origin to return, or will if the current attempt fails.
    pub fn has_next(&self, origins: &Origins) -> bool {
        match self.next_action {
            NextAction::Stop => false,
            NextAction::Repeat => true,
            NextAction::TryAnother => {
                self.find_candidates(origins) != 0
                    || self
                        .last
                        .as_ref()
                        .is_some_and(|last| self.has_untried_host(last.0, |_| true))
            }
        }
    }

    /// Selects an origin for a caller that reports no outcome, so nothing is counted or probed.
    pub fn select_without_attempt(&mut self, origins: &Origins) -> Option<Rc<Host>> {
        self.select_host(origins, None).map(|(_, host)| host)
    }

    /// Starts the next attempt, which may be a half-open request to an origin that is down.
    pub fn start_attempt(&mut self, origins: &Origins) -> Option<&Host> {
        let now_us = now_us();
        self.pool.record_use(self.uses_tls, origins, now_us / 1000);
        match self.next_action {
            NextAction::Stop => return None,
            NextAction::Repeat => self.next_action = NextAction::TryAnother,
            NextAction::TryAnother => {
                let selected = self.reserve_host(origins, now_us / 1000)?;
                if let Some(previous_counters) =
                    self.last_counters().filter(|_| !self.has_failed_over)
                {
                    previous_counters.record_failover(
                        &origins.metrics,
                        self.host_key,
                        !self.was_last_origin_down,
                    );
                    self.has_failed_over = true;
                }
                self.last = Some(selected);
            }
        }
        self.last_counters()?.record_attempt(&origins.metrics);
        let host = &self.last.as_ref()?.1;
        self.current_attempt = Some(Attempt {
            started_us: now_us,
            _open_request: origins
                .load
                .begin_request(host.endpoint(self.uses_tls).shared_key),
            has_responded: false,
            is_abandoned: false,
        });
        Some(host)
    }

    fn reserve_host(&mut self, origins: &Origins, now_ms: u64) -> Option<(usize, Rc<Host>)> {
        loop {
            let (member, host) = self.select_host(origins, Some(now_ms))?;
            if self.last.as_ref().is_some_and(|last| last.0 == member) {
                return Some((member, host));
            }
            match self.pool.reserve_request(member, origins) {
                Ok(reservation) => {
                    self.reservation = reservation;
                    return Some((member, host));
                }
                Err(_) => self.remaining_addresses += 1,
            }
        }
    }

    fn select_host(
        &mut self,
        origins: &Origins,
        half_open_at_ms: Option<u64>,
    ) -> Option<(usize, Rc<Host>)> {
        let is_up = |endpoint: &Endpoint| origins.get_state(endpoint).down.is_none();
        let previous = self.last.as_ref().map(|last| last.0);
        // Another IP address of the same host name does not count as a retry.
        if let Some(same) = previous.and_then(|member| self.rotate_host(member, is_up)) {
            return Some(same);
        }
        let untried = self.find_candidates(origins);
        let primaries = filter_members(untried, |member| self.pool.members[member].is_primary());
        let roles = [primaries, untried & !primaries];
        let select_member = |candidates| {
            self.pool
                .select_member(candidates, self.client_hash, self.uses_tls, origins)
        };
        let healthy = roles.into_iter().find_map(|role| {
            let half_open =
                half_open_at_ms.and_then(|now_ms| self.claim_half_open_host(role, origins, now_ms));
            half_open.or_else(|| {
                self.rotate_host(select_member(self.filter_up_members(role, origins))?, is_up)
            })
        });
        // If every origin is down, the request still tries them.
        let any = |member| self.rotate_host(member, |_| true);
        let selected = healthy
            .or_else(|| previous.and_then(any))
            .or_else(|| roles.into_iter().find_map(select_member).and_then(any))?;
        self.remaining_addresses -= u32::from(Some(selected.0) != previous);
        self.tried_members |= 1 << selected.0;
        Some(selected)
    }

    fn claim_half_open_host(
        &self,
        role: MemberSet,
        origins: &Origins,
        now_ms: u64,
    ) -> Option<(usize, Rc<Host>)> {
        let connector = &self.pool.connector;
        if connector.health_check.is_some() || self.last.is_some() {
            return None;
        }
        // With `ip_hash`, a client must not be sent to another client's origin.
        let is_clients_origin = |member: usize| {
            connector.method != Method::IpHash
                || self
                    .pool
                    .select_member(role, self.client_hash, self.uses_tls, origins)
                    == Some(member)
        };
        let retriable = self.is_replayable && self.remaining_addresses > 1;
        iterate_members(role).find_map(|member| {
            let hosts = self.pool.members[member].hosts();
            let is_due = |endpoint: &Endpoint| {
                let get_cause = |key| origins.health.get_state(key).down;
                let key = match (get_cause(endpoint.shared_key), get_cause(endpoint.own_key)) {
                    // A request would only wait, so liveness requests test it instead.
                    (None, None) | (_, Some(DownCause::Unresponsive)) => return false,
                    (Some(_), _) => endpoint.shared_key,
                    (None, Some(_)) => endpoint.own_key,
                };
                is_clients_origin(member)
                    && origins
                        .health
                        .claim_half_open_request(key, retriable, now_ms)
            };
            hosts
                .iter()
                .find(|host| is_due(host.endpoint(self.uses_tls)))
                .map(|host| (member, host.clone()))
        })
    }

    fn rotate_host(
        &self,
        member: usize,
        predicate: impl Fn(&Endpoint) -> bool,
    ) -> Option<(usize, Rc<Host>)> {
        let (hosts, next_host_index) = (
            self.pool.members[member].hosts(),
            &self.pool.members[member].next_host_index,
        );
        let start = if self.pool.connector.method == Method::IpHash {
            self.client_hash as u32 as usize
        } else {
            next_host_index.get()
        };
        let mut indexes = (start..start + hosts.len()).map(|index| index % hosts.len());
        let index = indexes.find(|&index| {
            self.is_untried(&hosts[index]) && predicate(hosts[index].endpoint(self.uses_tls))
        })?;
        next_host_index.set(index + 1);
        Some((member, hosts[index].clone()))
    }
}
