//! TLS for names outside the zone. Each worker has its own relay, so that both halves of a
//! connection live in one process and nginx drains them on a reload.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rapidhash::v3::rapidhash_v3;
use waypost_config::Socket;
use waypost_shm::ControlBlock;
use waypost_tls_passthrough::{Attempts, ClientAddresses, Destination};

use crate::admission::{Admission, ConnectionPool, Load, RouteKeys};
use crate::balancer::{Pool, RetryState};
use crate::outcome::AttemptOutcome;
use crate::request::SyntheticRequest;
use crate::resource_cache::ResourceCache;
use crate::router::{ListenerKind, OriginAddress, RouteError, RouteTarget, Router};
use waypost_config::Config;
use waypost_platform::is_resource_exhausted;
use waypost_platform::threads;
use waypost_shm::metrics::{HostKey, Total};
use waypost_shm::origins::{Origins, now_ms};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct PassthroughRouter {
    tables: Rc<RefCell<(Router, ResourceCache)>>,
    origins: Arc<Origins>,
    admission: Rc<RefCell<Admission>>,
    /// Where nginx terminates TLS for names that are not passed through.
    termination_socket: Arc<Path>,
}

struct ConnectionAttempts {
    upstream: Upstream,
    origins: Arc<Origins>,
    _share: Option<ConnectionShare>,
}

/// Counts against its route's share of the worker's connections until it is dropped.
struct ConnectionShare {
    admission: Rc<RefCell<Admission>>,
    keys: RouteKeys,
}

impl Drop for ConnectionShare {
    fn drop(&mut self) {
        self.admission.borrow_mut().end_request(self.keys);
    }
}

enum Upstream {
    /// TLS is terminated here, and its requests are counted instead of the connection.
    Local(Option<Arc<Path>>),
    Direct(Option<SocketAddr>),
    Connector(RetryState),
}

pub fn start(
    config: &Arc<Config>,
    control_block: &Arc<ControlBlock>,
    origins: &Arc<Origins>,
    connections: ConnectionPool,
) -> io::Result<()> {
    let (config, control_block, origins) = (config.clone(), control_block.clone(), origins.clone());
    let listener = UnixListener::bind(
        config
            .local
            .get_socket_path(Socket::Relay(&std::process::id().to_string())),
    )?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .build()?;
    let listener = runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
    let serve = move || {
        let tables = Rc::new(
            (
                Router::new(&config, control_block.clone()),
                ResourceCache::new(control_block),
            )
                .into(),
        );
        let passthrough_router = PassthroughRouter {
            tables,
            origins,
            // The relay has a descriptor of its own for each of nginx's.
            admission: Rc::new(Admission::new(connections, 2).into()),
            termination_socket: config.local.get_socket_path(Socket::Domains).into(),
        };
        let run_both = async {
            tokio::join!(
                waypost_tls_passthrough::serve(listener, passthrough_router.clone()),
                passthrough_router.release_replaced_segments()
            )
        };
        tokio::task::LocalSet::new().block_on(&runtime, run_both);
    };
    threads::spawn("waypost-relay", serve).map(drop)
}

impl PassthroughRouter {
    /// An idle relay would otherwise keep replaced segments in memory.
    async fn release_replaced_segments(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (router, resources) = &mut *self.tables.borrow_mut();
            router.view();
            resources.read_local_cache();
        }
    }
}

fn parse_address(peer: OriginAddress<'_>) -> Option<SocketAddr> {
    let ip: IpAddr = str::from_utf8(peer.host)
        .ok()?
        .trim_matches(['[', ']'])
        .parse()
        .ok()?;
    Some(SocketAddr::new(ip, peer.port))
}

/// How a TLS connection for a name outside the zone is handled.
pub(super) enum TlsRoute {
    Terminate,
    Direct(Option<SocketAddr>),
    Connector(Rc<Pool>),
}

pub(super) fn route_tls(
    router: &mut Router,
    resources: &mut ResourceCache,
    name: &[u8],
) -> TlsRoute {
    let decision = match router.route(name, ListenerKind::Passthrough) {
        Ok(RouteTarget::Address(peer)) => return TlsRoute::Direct(parse_address(peer)),
        Ok(RouteTarget::Resource(route)) => resources
            .evaluate_rules(&route, &SyntheticRequest::ROOT)
            .ok(),
        // Clients retry a closed connection, whereas a placeholder certificate would show a warning.
        Err(RouteError::NotLoaded) => return TlsRoute::Direct(None),
        Err(_) => None,
    };
    decision
        .map(|decision| decision.pool)
        .filter(|pool| !pool.is_storage() && router.find_certificate(name).is_none())
        .map_or(TlsRoute::Terminate, TlsRoute::Connector)
}

impl waypost_tls_passthrough::Router for PassthroughRouter {
    type Attempts = ConnectionAttempts;

    fn route(
        &self,
        server_name: &str,
        client_addresses: &ClientAddresses,
    ) -> Option<ConnectionAttempts> {
        let mut upstream = self.select_upstream(server_name, client_addresses)?;
        let share = self.admit_connection(server_name, &mut upstream);
        Some(ConnectionAttempts {
            upstream,
            origins: self.origins.clone(),
            _share: share,
        })
    }
}

impl PassthroughRouter {
    /// Leaves `upstream` with no destination if its route holds too many connections.
    fn admit_connection(
        &self,
        server_name: &str,
        upstream: &mut Upstream,
    ) -> Option<ConnectionShare> {
        let mut admission = self.admission.borrow_mut();
        let origin_key = match upstream {
            _ if !admission.is_counting() => return None,
            Upstream::Local(_) => return None,
            Upstream::Direct(address) => rapidhash_v3((*address)?.to_string().as_bytes()),
            Upstream::Connector(retry) => retry.pool.key.0,
        };
        let keys = [
            rapidhash_v3(server_name.to_ascii_lowercase().as_bytes()),
            origin_key,
        ];
        if admission.begin_request(keys) != Load::Normal {
            *upstream = Upstream::Direct(None);
            self.origins.metrics.add(Total::RejectedForConnections, 1);
            admission.warn_of_rejection(server_name.as_bytes());
        }
        Some(ConnectionShare {
            admission: self.admission.clone(),
            keys,
        })
    }

    fn select_upstream(
        &self,
        server_name: &str,
        client_addresses: &ClientAddresses,
    ) -> Option<Upstream> {
        let ((router, resources), name) = (&mut *self.tables.borrow_mut(), server_name.as_bytes());
        let pool = match route_tls(router, resources, name) {
            TlsRoute::Terminate => {
                return Some(Upstream::Local(Some(self.termination_socket.clone())));
            }
            TlsRoute::Direct(address) => return Some(Upstream::Direct(address)),
            TlsRoute::Connector(pool) => pool,
        };
        let client_hash = pool.hash_client(|| client_addresses.source.ip().to_string());
        (!pool.is_waiting_for_dns()).then(|| {
            Upstream::Connector(RetryState::new(
                pool,
                true,
                client_hash,
                HostKey::new(name),
                true,
            ))
        })
    }
}

impl ConnectionAttempts {
    fn add_to_counter(&self, total: Total, amount: u64) {
        if !matches!(self.upstream, Upstream::Local(_)) {
            self.origins.metrics.add(total, amount);
        }
    }
}

impl Attempts for ConnectionAttempts {
    fn next(&mut self) -> Option<(Destination, Duration)> {
        match &mut self.upstream {
            Upstream::Local(path) => Some((Destination::Local(path.take()?), CONNECT_TIMEOUT)),
            Upstream::Direct(address) => {
                let destination = Destination::Origin {
                    address: address.take()?,
                    proxy_protocol: true,
                };
                Some((destination, CONNECT_TIMEOUT))
            }
            Upstream::Connector(retry) => {
                let Some(host) = retry.start_attempt(&self.origins) else {
                    let count = retry.is_rejected_by_limit().into();
                    self.origins.metrics.add(Total::RejectedForLimit, count);
                    return None;
                };
                let address = host.endpoint(true).address;
                let connector = &retry.pool.connector;
                let destination = Destination::Origin {
                    address,
                    proxy_protocol: connector.proxy_protocol,
                };
                Some((destination, connector.connection_timeout.to_duration()))
            }
        }
    }

    fn on_connected(&mut self) {
        self.add_to_counter(Total::PassthroughConnections, 1);
        if let Upstream::Connector(retry) = &self.upstream {
            retry.record_connection(&self.origins);
        }
    }

    fn on_response(&mut self) {
        if let Upstream::Connector(retry) = &mut self.upstream {
            retry.record_liveness(&self.origins, now_ms());
            retry.record_success(&self.origins);
        }
    }

    fn on_waiting(&mut self) {
        if let Upstream::Connector(retry) = &mut self.upstream {
            retry.check_stall(&self.origins, now_ms());
        }
    }

    fn on_finished(&mut self, bytes_from_client: u64, bytes_to_client: u64) {
        self.add_to_counter(Total::BytesFromClients, bytes_from_client);
        self.add_to_counter(Total::BytesToClients, bytes_to_client);
    }

    fn on_failed(&mut self, error: &io::Error) {
        if let Upstream::Connector(retry) = &mut self.upstream {
            let outcome = match error.raw_os_error() {
                Some(_) if !is_resource_exhausted(error) => AttemptOutcome::Unreachable,
                None if error.kind() == io::ErrorKind::TimedOut => {
                    retry.classify_connect_timeout(false)
                }
                // An error with no system code comes from the relay's loop detection.
                _ => AttemptOutcome::ConnectFailedInconclusively,
            };
            retry.finish_attempt(outcome, &self.origins);
        }
    }
}
