//! A connector's active addresses, and the three balancing methods.

use std::cell::{Cell, Ref, RefCell};
use std::net::IpAddr;
use std::rc::Rc;

use rapidhash::v3::rapidhash_v3;
use waypost_model::resource::{Address, Connector, ConnectorType, Method, Role};
use waypost_shm::activity::ConnectorKey;
use waypost_shm::{OpenRequest, Reader};

use waypost_shm::entries::{LocalCacheKey, decode_ips};
use waypost_shm::metrics::{OriginMetrics, OriginName};
use waypost_shm::origins::{Endpoint, Origins, now_ms};

/// How long after a connector is first used its requests wait for a name's first lookup.
const LOOKUP_WAIT_MS: u64 = 3000;
const LOOKUP_WAIT_WITH_PRIMARY_MS: u64 = 250;

/// Shared memory is written at most this often, so that workers do not contend for its cache lines.
const USE_INTERVAL_MS: u64 = 10_000;
const RESPONSE_INTERVAL_MS: u64 = 500;

pub struct Pool {
    pub name: String,
    pub connector: Connector,
    pub(super) members: Vec<Member>,
    /// The version of the local cache from which host names were last read.
    dns_version: Cell<Option<u64>>,
    has_names: bool,
    created_ms: u64,
    pub key: ConnectorKey,
    /// The members that have `max_open_requests`.
    limited_members: MemberSet,
    /// When this thread last recorded its use of each scheme.
    used_ms: [Cell<u64>; 2],
}

pub(super) struct Member {
    address: Address,
    identity: u64,
    /// `None` until its name has been looked up.
    hosts: RefCell<Option<Vec<Rc<Host>>>>,
    /// For smooth weighted round robin.
    current_weight: Cell<i32>,
    /// Rotates requests over the IP addresses of its host name.
    pub next_host_index: Cell<usize>,
    /// For plain HTTP, and for TLS.
    pub counters: [OriginMetrics; 2],
}

/// One IP address.
pub struct Host {
    /// In the form that nginx's balancer takes.
    pub text: String,
    /// For plain HTTP, and for TLS.
    endpoints: [Endpoint; 2],
    /// When this thread last recorded a response from each.
    responded_ms: [Cell<u64>; 2],
}

/// A subset of a pool's members, one bit each.
pub(super) type MemberSet = u64;

pub(super) fn iterate_members(members: MemberSet) -> impl Iterator<Item = usize> + Clone {
    let remainders = std::iter::successors(Some(members), |rest| Some(rest & rest.wrapping_sub(1)));
    remainders
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

pub(super) fn filter_members(members: MemberSet, predicate: impl Fn(usize) -> bool) -> MemberSet {
    iterate_members(members)
        .filter(|&member| predicate(member))
        .fold(0, |set, member| set | 1 << member)
}

/// Another worker has taken the member's last open request.
pub(super) struct MemberFull;

/// Sets `last_ms` to `now_ms` if `interval_ms` has passed, and returns whether it did.
#[inline]
fn advance_if_due(last_ms: &Cell<u64>, interval_ms: u64, now_ms: u64) -> bool {
    let is_due = last_ms.get() == 0 || now_ms >= last_ms.get() + interval_ms;
    if is_due {
        last_ms.set(now_ms);
    }
    is_due
}

impl Host {
    #[inline]
    pub(super) fn is_response_record_due(&self, uses_tls: bool, now_ms: u64) -> bool {
        advance_if_due(
            &self.responded_ms[usize::from(uses_tls)],
            RESPONSE_INTERVAL_MS,
            now_ms,
        )
    }

    pub fn endpoint(&self, uses_tls: bool) -> &Endpoint {
        &self.endpoints[usize::from(uses_tls)]
    }
}

impl Member {
    pub fn is_primary(&self) -> bool {
        self.address.server_role == Role::Primary
    }

    pub fn hosts(&self) -> Ref<'_, [Rc<Host>]> {
        Ref::map(self.hosts.borrow(), |hosts| {
            hosts.as_deref().unwrap_or_default()
        })
    }

    fn set_ips(&self, pool: &Pool, ips: Vec<IpAddr>) {
        let build_host = |ip: IpAddr| Host {
            text: if ip.is_ipv6() {
                format!("[{ip}]")
            } else {
                ip.to_string()
            },
            endpoints: [false, true].map(|uses_tls| {
                Endpoint::new(&pool.name, &pool.connector, &self.address, ip, uses_tls)
            }),
            responded_ms: Default::default(),
        };
        self.hosts
            .replace(Some(ips.into_iter().map(build_host).map(Rc::new).collect()));
    }
}

impl Pool {
    pub fn new(name: &str, connector: Connector) -> Self {
        let build_member = |address: &Address| Member {
            identity: rapidhash_v3(
                format!(
                    "{} {} {}",
                    address.address, address.http_port, address.https_port
                )
                .as_bytes(),
            ),
            address: address.clone(),
            hosts: RefCell::default(),
            current_weight: Cell::default(),
            next_host_index: Cell::default(),
            counters: [false, true]
                .map(|uses_tls| OriginMetrics::new(&OriginName::new(name, address, uses_tls))),
        };
        let members: Vec<_> = connector
            .addresses
            .iter()
            .filter(|address| address.active)
            .map(build_member)
            .collect();
        let has_names = members.iter().any(|member| member.address.ip().is_none());
        let limited_members = (members.iter().enumerate())
            .filter(|(_, member)| member.address.max_open_requests.is_some())
            .fold(0, |set, (index, _)| set | 1 << index);
        let pool = Self {
            name: name.into(),
            connector,
            members,
            dns_version: Cell::default(),
            has_names,
            created_ms: now_ms(),
            key: ConnectorKey::new(name),
            limited_members,
            used_ms: Default::default(),
        };
        for member in &pool.members {
            member
                .address
                .ip()
                .into_iter()
                .for_each(|ip| member.set_ips(&pool, vec![ip]));
        }
        pool
    }

    pub fn is_storage(&self) -> bool {
        self.connector.kind == ConnectorType::Storage
    }

    /// The connector's address that resolved to `host`.
    pub fn find_address(&self, host: &Rc<Host>) -> Option<&Address> {
        let has_host =
            |member: &&Member| member.hosts().iter().any(|other| Rc::ptr_eq(other, host));
        self.members
            .iter()
            .find(has_host)
            .map(|member| &member.address)
    }

    /// Whether `address` is active and has an IP address.
    pub fn is_resolved(&self, address: &Address) -> bool {
        (self.members.iter()).any(|member| member.address == *address && !member.hosts().is_empty())
    }

    /// For `ip_hash`. `get_client` returns the client's IP address in nginx's text form.
    #[inline]
    pub fn hash_client<T: AsRef<[u8]>>(&self, get_client: impl FnOnce() -> T) -> u64 {
        match self.connector.method {
            Method::IpHash => rapidhash_v3(get_client().as_ref()),
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn record_use(&self, uses_tls: bool, origins: &Origins, now_ms: u64) {
        if advance_if_due(
            &self.used_ms[usize::from(uses_tls)],
            USE_INTERVAL_MS,
            now_ms,
        ) {
            origins.activity.record_use(self.key, uses_tls, now_ms);
        }
    }

    /// The key that counts this connector's requests to `member`, and their limit.
    fn get_limit(&self, member: usize) -> Option<(u64, u32)> {
        let Member {
            address, identity, ..
        } = &self.members[member];
        Some((self.key.0 ^ identity, address.max_open_requests?))
    }

    /// Those of `candidates` that are at `max_open_requests`.
    #[inline]
    pub(super) fn find_full_members(&self, candidates: MemberSet, origins: &Origins) -> MemberSet {
        filter_members(candidates & self.limited_members, |member| {
            (self.get_limit(member))
                .is_some_and(|(key, limit)| origins.load.count_open_requests(key) >= limit)
        })
    }

    /// Counts a request against `max_open_requests` until the result is dropped.
    #[inline]
    pub(super) fn reserve_request(
        &self,
        member: usize,
        origins: &Origins,
    ) -> Result<Option<OpenRequest>, MemberFull> {
        let Some((key, limit)) = self.get_limit(member) else {
            return Ok(None);
        };
        match origins.load.begin_request(key) {
            Some(request) if request.count_all() > limit => Err(MemberFull),
            request => Ok(request),
        }
    }

    /// Whether the connector has no active address.
    pub fn is_drained(&self) -> bool {
        self.members.is_empty()
    }

    #[inline]
    pub fn refresh_addresses(&self, local_cache: &mut Reader) {
        let Some(view) = self.has_names.then(|| local_cache.view()).flatten() else {
            return;
        };
        let version = Some(view.version().generation);
        if self.dns_version.replace(version) != version {
            for member in self
                .members
                .iter()
                .filter(|member| member.address.ip().is_none())
            {
                if let Some(value) =
                    view.get(LocalCacheKey::Host(member.address.address.clone()).key())
                {
                    member.set_ips(self, decode_ips(value));
                }
            }
        }
    }

    /// Whether a request should wait for a host name's first lookup.
    #[inline]
    pub fn is_waiting_for_dns(&self) -> bool {
        self.has_names
            && self
                .members
                .iter()
                .any(|member| member.hosts.borrow().is_none())
            && {
                let has_primary = self
                    .members
                    .iter()
                    .any(|member| member.is_primary() && !member.hosts().is_empty());
                now_ms()
                    < self.created_ms
                        + if has_primary {
                            LOOKUP_WAIT_WITH_PRIMARY_MS
                        } else {
                            LOOKUP_WAIT_MS
                        }
            }
    }

    /// Selects one of `candidates` by the connector's method.
    pub(super) fn select_member(
        &self,
        candidates: MemberSet,
        client_hash: u64,
        uses_tls: bool,
        origins: &Origins,
    ) -> Option<usize> {
        if candidates.count_ones() <= 1 {
            return iterate_members(candidates).next();
        }
        match self.connector.method {
            Method::RoundRobin => self.select_round_robin(candidates),
            Method::LeastConn => {
                self.select_round_robin(self.find_least_loaded(candidates, uses_tls, origins))
            }
            Method::IpHash => self.select_by_hash(candidates, client_hash),
        }
    }

    fn get_weight(&self, member: usize) -> i32 {
        self.members[member].address.weight.into()
    }

    fn select_round_robin(&self, candidates: MemberSet) -> Option<usize> {
        let current_weight = |member: usize| &self.members[member].current_weight;
        iterate_members(candidates).for_each(|member| {
            current_weight(member).update(|current_weight| current_weight + self.get_weight(member))
        });
        let chosen =
            iterate_members(candidates).min_by_key(|&member| -current_weight(member).get())?;
        current_weight(chosen).update(|current_weight| {
            current_weight
                - iterate_members(candidates)
                    .map(|member| self.get_weight(member))
                    .sum::<i32>()
        });
        Some(chosen)
    }

    fn find_least_loaded(
        &self,
        candidates: MemberSet,
        uses_tls: bool,
        origins: &Origins,
    ) -> MemberSet {
        let (mut least, mut tied) = (f64::INFINITY, 0);
        for member in iterate_members(candidates) {
            let hosts = self.members[member].hosts();
            let open: u32 = hosts
                .iter()
                .map(|host| {
                    origins
                        .load
                        .count_open_requests(host.endpoint(uses_tls).shared_key)
                })
                .sum();
            let load = f64::from(open) / f64::from(self.get_weight(member));
            if load < least {
                (least, tied) = (load, 0);
            }
            tied |= u64::from(load == least) << member;
        }
        tied
    }

    /// Weighted rendezvous hashing: removing a member moves only that member's clients.
    fn select_by_hash(&self, candidates: MemberSet, client_hash: u64) -> Option<usize> {
        let score = |member: usize| {
            let hash = rapidhash_v3(
                [client_hash, self.members[member].identity]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            f64::from(self.get_weight(member))
                / -(((hash >> 11) + 1) as f64 / ((1u64 << 53) + 2) as f64).ln()
        };
        iterate_members(candidates)
            .map(|member| (score(member), member))
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|best| best.1)
    }
}
