//! Keeps the state of origins current for connectors that have traffic and no health check.
//!
//! An idle or unreachable address gets a connection attempt. One that may accept connections and
//! still not work gets a liveness request, to which any response counts as a success.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use waypost_model::resource::{Address, Connector, Resource};
use waypost_model::state::StoredResource;
use waypost_platform::is_resource_exhausted;
use waypost_shm::DownCause;
use waypost_shm::activity::{ConnectorActivity, ConnectorKey};
use waypost_shm::origins::{Endpoint, Failure, now_ms};

use super::Monitor;
use super::http_client::GetRequest;
use super::outcome::classify_result;
use super::sockets::AttemptHistory;

/// It reaches the application behind any web server, and is none of that application's slow URLs.
const LIVENESS_PATH: &str = "/.well-known/waypost-liveness";
const LIVENESS_TIMEOUT: Duration = Duration::from_millis(2500);
/// Not the connector's own, since the result is shared.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SCAN_INTERVAL_MS: u64 = 200;
/// How often a connector's addresses are examined if none has stalled.
const EXAMINE_INTERVAL_MS: u64 = 1000;
const DOWN_INTERVAL_MS: u64 = 2000;
const IDLE_INTERVAL_MS: u64 = 5000;
/// Bounds the memory of checks that wait for a socket. Those for a stall are not limited.
const PENDING_CHECKS_MAX: usize = 16_384;

/// A connector without a health check.
pub struct WatchedConnector {
    name: Rc<str>,
    key: ConnectorKey,
    stored: Arc<StoredResource>,
    examined_ms: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckKind {
    Connect,
    /// For an origin that is down for this connector alone.
    Recovery,
    /// For an origin that has requests waiting.
    Stall,
}

struct Check {
    kind: CheckKind,
    name: Rc<str>,
    stored: Arc<StoredResource>,
    address_index: usize,
    uses_tls: bool,
    endpoint: Endpoint,
}

struct Scheduler {
    monitor: Rc<Monitor>,
    /// The health keys that have a check pending.
    pending_keys: HashSet<u64>,
    checks: JoinSet<u64>,
}

impl WatchedConnector {
    pub fn new(name: &str, stored: Arc<StoredResource>) -> Self {
        Self {
            name: name.into(),
            key: ConnectorKey::new(name),
            stored,
            // Spread over the interval.
            examined_ms: now_ms().saturating_sub(fastrand::u64(..EXAMINE_INTERVAL_MS)),
        }
    }
}

pub async fn run_checks(monitor: Rc<Monitor>, connectors: Rc<RefCell<Vec<WatchedConnector>>>) {
    let mut scheduler = Scheduler {
        monitor,
        pending_keys: HashSet::new(),
        checks: JoinSet::new(),
    };
    loop {
        sleep(Duration::from_millis(SCAN_INTERVAL_MS)).await;
        while let Some(key) = scheduler.checks.try_join_next() {
            scheduler
                .pending_keys
                .remove(&key.expect("a check does not panic"));
        }
        let now_ms = now_ms();
        for watched in connectors.borrow_mut().iter_mut() {
            let activity = (scheduler.monitor.owner.origins.activity).get_connector(watched.key);
            let is_due = activity.stalled_ms >= watched.examined_ms
                || now_ms >= watched.examined_ms + EXAMINE_INTERVAL_MS;
            if is_due && activity.list_used_schemes(now_ms).contains(&true) {
                watched.examined_ms = now_ms;
                scheduler.examine_connector(watched, activity, now_ms);
            }
        }
    }
}

impl Scheduler {
    fn examine_connector(
        &mut self,
        watched: &WatchedConnector,
        activity: ConnectorActivity,
        now_ms: u64,
    ) {
        let Resource::Connector(connector) = &watched.stored.resource else {
            return;
        };
        let addresses = connector.addresses.iter().enumerate();
        for (address_index, address) in addresses.filter(|(_, address)| address.active) {
            let in_use = activity.list_ports_in_use(connector, address, now_ms);
            let schemes = [false, true]
                .into_iter()
                .filter(|&tls| in_use[usize::from(tls)]);
            let ips = self.monitor.local_cache.borrow().get_ips(address);
            for (ip, uses_tls) in itertools::iproduct!(ips, schemes) {
                let endpoint = Endpoint::new(&watched.name, connector, address, ip, uses_tls);
                if let Some(kind) = self.find_due_check(&endpoint, now_ms) {
                    self.start_check(Check {
                        kind,
                        name: watched.name.clone(),
                        stored: watched.stored.clone(),
                        address_index,
                        uses_tls,
                        endpoint,
                    });
                }
            }
        }
    }

    fn find_due_check(&self, endpoint: &Endpoint, now_ms: u64) -> Option<CheckKind> {
        let origins = &self.monitor.owner.origins;
        let own = origins.activity.get_endpoint(endpoint.own_key);
        let shared = origins.activity.get_endpoint(endpoint.shared_key);
        let get_cause = |key| origins.health.get_state(key).down;
        let (kind, due_ms) = match (get_cause(endpoint.shared_key), get_cause(endpoint.own_key)) {
            (Some(_), _) => (CheckKind::Connect, shared.checked_ms + DOWN_INTERVAL_MS),
            (_, Some(DownCause::Unresponsive)) => {
                (CheckKind::Recovery, own.checked_ms + DOWN_INTERVAL_MS)
            }
            _ if own.stalled_ms > own.responded_ms.max(own.checked_ms) => (CheckKind::Stall, 0),
            // Half-open requests are the better test, and postpone this while there are any.
            (_, Some(_)) => (CheckKind::Recovery, own.checked_ms + IDLE_INTERVAL_MS),
            // The first check is timed from when the address was first examined.
            (None, None) => match origins.get_checked_ms(endpoint).max(shared.responded_ms) {
                0 => {
                    origins
                        .activity
                        .record_response(endpoint.shared_key, now_ms);
                    return None;
                }
                checked_ms => (CheckKind::Connect, checked_ms + IDLE_INTERVAL_MS),
            },
        };
        (now_ms >= due_ms).then_some(kind)
    }

    fn start_check(&mut self, check: Check) {
        let key = match check.kind {
            CheckKind::Connect => check.endpoint.shared_key,
            _ => check.endpoint.own_key,
        };
        let has_room = check.kind == CheckKind::Stall || self.checks.len() < PENDING_CHECKS_MAX;
        if has_room && self.pending_keys.insert(key) {
            let monitor = self.monitor.clone();
            self.checks.spawn_local(async move {
                check.run(&monitor).await;
                key
            });
        }
    }
}

impl Check {
    async fn run(&self, monitor: &Monitor) {
        let Resource::Connector(connector) = &self.stored.resource else {
            return;
        };
        let is_up = (monitor.owner.origins.get_state(&self.endpoint).down).is_none();
        match self.kind {
            CheckKind::Connect => self.check_connection(monitor, is_up).await,
            _ => {
                let address = &connector.addresses[self.address_index];
                Box::pin(self.check_liveness(monitor, connector, address)).await
            }
        }
    }

    async fn check_connection(&self, monitor: &Monitor, is_up: bool) {
        let (origins, endpoint) = (&monitor.owner.origins, &self.endpoint);
        let connect = || async {
            let started_ms = now_ms();
            let result = timeout(CONNECT_TIMEOUT, TcpStream::connect(endpoint.address)).await;
            (result, started_ms)
        };
        let history = AttemptHistory::new(is_up);
        let attempt = (monitor.checks).run_attempt(&history, Instant::now(), connect, |_| false);
        match attempt.await {
            (Ok(Err(error)), _) if is_resource_exhausted(&error) => {}
            (Ok(Ok(_)), started_ms) => {
                origins.activity.record_check(endpoint.shared_key, now_ms());
                origins.mark_up(&self.name, endpoint, [endpoint.shared_key], started_ms);
            }
            (_, started_ms) => {
                origins.record_failure(&self.name, endpoint, Failure::Unreachable, started_ms)
            }
        }
    }

    async fn check_liveness(&self, monitor: &Monitor, connector: &Connector, address: &Address) {
        let (origins, endpoint) = (&monitor.owner.origins, &self.endpoint);
        let request = GetRequest {
            address,
            socket_address: endpoint.address,
            uses_tls: self.uses_tls,
            verifies_certificate: connector.tls_verify && connector.fixed_host().is_some(),
            host: connector.fixed_host(),
            uri: LIVENESS_PATH,
            body_bytes_max: None,
        };
        let send = || async {
            let started_ms = now_ms();
            (
                timeout(LIVENESS_TIMEOUT, monitor.client.get(&request)).await,
                started_ms,
            )
        };
        let budget = match self.kind {
            CheckKind::Stall => &monitor.stall_checks,
            _ => &monitor.checks,
        };
        let history = AttemptHistory::default();
        let (result, started_ms) =
            (budget.run_attempt(&history, Instant::now(), send, |_| false)).await;
        let Some(result) = classify_result(result) else {
            return;
        };
        let record_failure =
            |failure| origins.record_failure(&self.name, endpoint, failure, started_ms);
        origins.activity.record_check(endpoint.own_key, now_ms());
        if result == Err(DownCause::Timeout) {
            if origins.activity.get_endpoint(endpoint.own_key).responded_ms < started_ms {
                record_failure(Failure::Conclusive(DownCause::Unresponsive));
            }
            return;
        }
        if result == Err(DownCause::Unreachable) {
            record_failure(Failure::Unreachable);
        }
        origins.record_liveness(&self.name, endpoint, now_ms());
        // Without a fixed host, the origin may reject the handshake for its server name alone.
        let is_working = result.is_ok()
            || (result == Err(DownCause::Handshake) && !request.verifies_certificate);
        if self.kind == CheckKind::Recovery && is_working {
            origins.mark_up(&self.name, endpoint, [endpoint.own_key], started_ms);
        }
    }
}
