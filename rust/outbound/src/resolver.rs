//! Resolves host names, for origins, peers and the key server.
//!
//! The search list is applied here. Both hickory and the C library move on to a search domain after
//! an empty answer or SERVFAIL, where a wildcard record then resolves to another host.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::system_conf::read_system_conf;
use hickory_resolver::{Hosts, TokioResolver};
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

pub const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
const IPS_MAX: usize = 32;

type ModificationTimes = [Option<SystemTime>; 2];

pub struct Resolver {
    servers: Vec<SocketAddr>,
    /// Rebuilt when `/etc/hosts` or `/etc/resolv.conf` changes.
    sources: Mutex<Option<(ModificationTimes, Arc<Sources>)>>,
}

struct Sources {
    hosts: Hosts,
    client: TokioResolver,
    search_domains: Vec<Name>,
    ndots: usize,
    has_servers: bool,
}

/// A host's last known addresses.
#[derive(Clone, Default)]
pub struct Resolution {
    /// The fully qualified name that has them, if that is known.
    name: Option<Name>,
    pub ips: Vec<IpAddr>,
}

/// Every candidate name got NXDOMAIN, or no DNS server is configured.
#[derive(Debug, thiserror::Error)]
#[error("the name is in neither DNS nor /etc/hosts")]
pub struct UnknownHost;

/// The result of the query for one address family.
enum QueryOutcome {
    /// The name exists. `ips` is empty if it has no address of this family.
    Records {
        ips: Vec<IpAddr>,
        ttl: Duration,
    },
    NxDomain,
    Failed(NetError),
}

impl QueryOutcome {
    const NO_DATA: Self = Self::Records {
        ips: Vec::new(),
        ttl: Duration::MAX,
    };

    fn from_lookup(lookup: &Lookup) -> Self {
        let records = lookup.answers().iter();
        Self::Records {
            ips: records.filter_map(|record| record.data.ip_addr()).collect(),
            ttl: (lookup.valid_until()).saturating_duration_since(Instant::now()),
        }
    }
}

impl Resolution {
    pub fn from_ips(ips: Vec<IpAddr>) -> Self {
        Self { name: None, ips }
    }

    fn new(name: &Name, ips: impl IntoIterator<Item = IpAddr>) -> Self {
        Self {
            name: Some(name.clone()),
            ips: ips.into_iter().sorted().dedup().take(IPS_MAX).collect(),
        }
    }

    /// Returns the addresses of one family, unless they belong to another name than `name`.
    fn get_family(&self, name: &Name, is_family: fn(&IpAddr) -> bool) -> Vec<IpAddr> {
        let is_same_name = self.name.as_ref().is_none_or(|known| known == name);
        let ips = self.ips.iter().copied();
        ips.filter(|ip| is_same_name && is_family(ip)).collect()
    }
}

impl Resolver {
    /// With no `servers`, it uses the servers and the search list of `/etc/resolv.conf`.
    pub fn new(servers: &[SocketAddr]) -> Self {
        Self {
            servers: servers.to_vec(),
            sources: Mutex::default(),
        }
    }

    /// Looks `host` up, passes each newer resolution to `publish`, and returns its TTL.
    ///
    /// It never publishes an empty resolution. A family whose query fails keeps its addresses from
    /// `last`, and the failure is returned unless it had none and the other family has some.
    pub async fn refresh(
        &self,
        host: &str,
        last: &Resolution,
        mut publish: impl FnMut(Resolution),
    ) -> Result<Duration> {
        let sources = self.load_sources()?;
        for name in sources.list_candidates(host)? {
            let mut ipv4 = last.get_family(&name, IpAddr::is_ipv4);
            let mut ipv6 = last.get_family(&name, IpAddr::is_ipv6);
            let aaaa_query = sources.clone().query(name.clone(), RecordType::AAAA);
            let aaaa_task = AbortOnDropHandle::new(tokio::spawn(aaaa_query));
            let a = sources.clone().query(name.clone(), RecordType::A).await;
            // Some servers never respond to AAAA queries, which must stall neither a request nor
            // the search.
            let aaaa = match &a {
                // Others send NXDOMAIN for a name that only lacks one family.
                QueryOutcome::NxDomain => {
                    let timed_out = Ok(QueryOutcome::Failed(NetError::Timeout));
                    match timeout(QUERY_TIMEOUT, aaaa_task)
                        .await
                        .unwrap_or(timed_out)?
                    {
                        QueryOutcome::NxDomain => continue,
                        QueryOutcome::Failed(NetError::Timeout) if ipv6.is_empty() => continue,
                        outcome => outcome,
                    }
                }
                QueryOutcome::Records { ips, .. } if !ips.is_empty() => {
                    publish(Resolution::new(&name, ips.iter().chain(&ipv6).copied()));
                    aaaa_task.await?
                }
                _ => aaaa_task.await?,
            };

            let (mut min_ttl, mut failures) = (Duration::MAX, Vec::new());
            for (outcome, family) in [(a, &mut ipv4), (aaaa, &mut ipv6)] {
                match outcome {
                    QueryOutcome::Records { ips, ttl } => {
                        (*family, min_ttl) = (ips, min_ttl.min(ttl));
                    }
                    QueryOutcome::NxDomain => family.clear(),
                    QueryOutcome::Failed(error) => failures.push((error, !family.is_empty())),
                }
            }
            if ipv4.is_empty() && ipv6.is_empty() {
                return Err(failures.pop().map_or_else(
                    || anyhow!("{name} has no address"),
                    |(error, _)| error.into(),
                ));
            }
            publish(Resolution::new(&name, ipv4.into_iter().chain(ipv6)));
            return match failures.into_iter().find(|(_, is_stale)| *is_stale) {
                Some((error, _)) => Err(error.into()),
                None => Ok(min_ttl),
            };
        }
        Err(UnknownHost.into())
    }

    fn load_sources(&self) -> Result<Arc<Sources>> {
        let times = ["/etc/hosts", "/etc/resolv.conf"].map(|path| {
            std::fs::metadata(path)
                .and_then(|file| file.modified())
                .ok()
        });
        let mut cached = self.sources.lock();
        if let Some((_, sources)) = cached.as_ref().filter(|(known, _)| *known == times) {
            return Ok(sources.clone());
        }
        let sources = Arc::new(Sources::load(&self.servers)?);
        *cached = Some((times, sources.clone()));
        Ok(sources)
    }
}

impl Sources {
    fn load(servers: &[SocketAddr]) -> Result<Self> {
        let configure_server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            server
        };
        // `/etc/hosts` is used even if there is no server.
        let system = servers.is_empty().then(read_system_conf);
        let (config, mut options) = system.and_then(Result::ok).unwrap_or_else(|| {
            let servers = servers.iter().map(configure_server).collect();
            (
                ResolverConfig::from_name_servers(servers),
                ResolverOpts::default(),
            )
        });
        (options.timeout, options.cache_size) = (QUERY_TIMEOUT, 0);
        options.use_hosts_file = ResolveHosts::Never;
        let search_domains = match config.search() {
            [] => config.domain().into_iter().cloned().collect(),
            domains => domains.to_vec(),
        };
        let has_servers = !config.name_servers().is_empty();
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        Ok(Self {
            hosts: Hosts::from_system().unwrap_or_default(),
            search_domains,
            ndots: options.ndots,
            has_servers,
            client: builder.with_options(options).build()?,
        })
    }

    /// Returns the fully qualified candidates for `host`, in search order.
    fn list_candidates(&self, host: &str) -> Result<Vec<Name>> {
        let relative = Name::from_ascii(host)?;
        let mut absolute = relative.clone();
        absolute.set_fqdn(true);
        if relative.is_fqdn() || absolute.is_localhost() || self.is_in_hosts_file(&absolute) {
            return Ok(vec![absolute]);
        }
        let mut candidates = (self.search_domains.iter())
            .filter_map(|domain| relative.clone().append_domain(domain).ok())
            .collect_vec();
        // A single label may be a top-level domain, such as `app`, and some servers reject such a
        // query.
        let is_search_first = relative.num_labels() == 1 && self.ndots > 0;
        candidates.insert(if is_search_first { candidates.len() } else { 0 }, absolute);
        Ok(candidates)
    }

    fn look_up_hosts_file(&self, name: &Name, record_type: RecordType) -> Option<Lookup> {
        let query = Query::query(name.clone(), record_type);
        self.hosts.lookup_static_host(&query)
    }

    fn is_in_hosts_file(&self, name: &Name) -> bool {
        [RecordType::A, RecordType::AAAA]
            .into_iter()
            .any(|record_type| self.look_up_hosts_file(name, record_type).is_some())
    }

    /// A name that is in `/etc/hosts` has only the addresses listed there, and needs no server.
    async fn query(self: Arc<Self>, name: Name, record_type: RecordType) -> QueryOutcome {
        if self.is_in_hosts_file(&name) {
            let lookup = self.look_up_hosts_file(&name, record_type);
            return (lookup.as_ref()).map_or(QueryOutcome::NO_DATA, QueryOutcome::from_lookup);
        }
        if !self.has_servers && !name.is_localhost() {
            return QueryOutcome::NxDomain;
        }
        match self.client.lookup(name.clone(), record_type).await {
            Ok(lookup) => QueryOutcome::from_lookup(&lookup),
            // NXDOMAIN for the target of a CNAME means that `name` itself exists.
            Err(NetError::Dns(DnsError::NoRecordsFound(details))) => match details.response_code {
                ResponseCode::NXDomain if *details.query.name() == name => QueryOutcome::NxDomain,
                _ => QueryOutcome::NO_DATA,
            },
            Err(error) => QueryOutcome::Failed(error),
        }
    }
}
