//! Origin health from all of its sources combined, and its log messages.
//!
//! Only a failure to connect is shared between connectors. Anything else may be caused by one
//! connector's timeouts, host or URLs, so it counts for that connector alone.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nix::time::{ClockId, clock_gettime};
use rapidhash::v3::rapidhash_v3;
use waypost_model::resource::{Address, Connector};

use crate::activity::Activity;
use crate::entries::encode_ip;
use crate::metrics::SharedMetrics;
use crate::{ControlBlock, DownCause, Health, HealthState, Load};

pub struct Origins {
    pub health: Health,
    pub activity: Activity,
    pub load: Arc<Load>,
    pub metrics: SharedMetrics,
}

/// One IP address and port of a connector. It is down if any of its keys is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// For failures to connect, and for open requests.
    pub shared_key: u64,
    /// For the connector's other failures.
    pub own_key: u64,
    /// For the results of the connector's health check, if it has one.
    pub probe_key: Option<u64>,
}

/// Whom a failure counts for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// A failure to connect, which marks the address down for every connector.
    Unreachable,
    /// It marks the address down for one connector.
    Conclusive(DownCause),
    /// The second of these in a row does.
    Inconclusive(DownCause),
}

/// Monotonic time, which is the same in all processes.
pub fn now_us() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    now.tv_sec() as u64 * 1_000_000 + now.tv_nsec() as u64 / 1000
}

pub fn now_ms() -> u64 {
    now_us() / 1000
}

impl Endpoint {
    pub fn new(
        name: &str,
        connector: &Connector,
        address: &Address,
        ip: IpAddr,
        tls: bool,
    ) -> Self {
        let port = address.port(tls);
        let hash = |scope: &[&str]| {
            let scope = scope.concat();
            rapidhash_v3(&[scope.as_bytes(), &encode_ip(ip), &port.to_ne_bytes()].concat())
        };
        let scheme = if tls { "/tls" } else { "" };
        // With it, correcting the name ends a failure to verify it.
        let verified_name = (connector.fixed_host()).filter(|_| tls && connector.tls_verify);
        Self {
            address: SocketAddr::new(ip, port),
            shared_key: hash(&[]),
            own_key: hash(&[name, scheme, " ", verified_name.unwrap_or_default()]),
            probe_key: (connector.health_check.as_ref()).map(|_| hash(&[name, scheme])),
        }
    }

    /// In order of how much their causes say.
    #[inline]
    fn list_keys(&self) -> impl Iterator<Item = u64> {
        [Some(self.shared_key), self.probe_key, Some(self.own_key)]
            .into_iter()
            .flatten()
    }
}

impl Origins {
    pub fn open(control_block: &ControlBlock) -> io::Result<Self> {
        Ok(Self {
            health: Health::open(control_block)?,
            activity: Activity::open(control_block)?,
            load: Load::open(control_block)?,
            metrics: SharedMetrics::open(control_block)?,
        })
    }

    #[inline]
    pub fn get_state(&self, endpoint: &Endpoint) -> HealthState {
        let mut latest = HealthState::default();
        for state in endpoint.list_keys().map(|key| self.health.get_state(key)) {
            if state.down.is_some() {
                return state;
            }
            latest = std::cmp::max_by_key(latest, state, |state| state.since_ms);
        }
        latest
    }

    /// When a request or a check last showed the state of `endpoint`, or 0.
    pub fn get_checked_ms(&self, endpoint: &Endpoint) -> u64 {
        let own = self.activity.get_endpoint(endpoint.own_key);
        let shared = self.activity.get_endpoint(endpoint.shared_key);
        own.checked_ms.max(own.responded_ms).max(shared.checked_ms)
    }

    /// Logs that `key` has gone down, unless another key had the endpoint down already.
    fn log_down(&self, connector: &str, endpoint: &Endpoint, key: u64, cause: DownCause) {
        let mut other_keys = endpoint.list_keys().filter(|&other| other != key);
        if other_keys.all(|other| self.health.get_state(other).down.is_none()) {
            let source = match endpoint.probe_key == Some(key) {
                true => "its health check failed: ",
                false => "",
            };
            let address = endpoint.address;
            log::warn!("origin {address} of connector {connector} is down: {source}{cause}");
        }
    }

    /// Records a failed request or background check that started at `start_ms`.
    pub fn record_failure(
        &self,
        connector: &str,
        endpoint: &Endpoint,
        failure: Failure,
        start_ms: u64,
    ) {
        let (key, cause, is_conclusive) = match failure {
            Failure::Unreachable => (endpoint.shared_key, DownCause::Unreachable, true),
            Failure::Conclusive(cause) => (endpoint.own_key, cause, true),
            Failure::Inconclusive(cause) => (endpoint.own_key, cause, false),
        };
        let now_ms = now_ms();
        self.activity.record_check(key, now_ms);
        if (self.health).record_failure(key, cause, is_conclusive, start_ms, now_ms) {
            self.log_down(connector, endpoint, key, cause);
        }
    }

    /// Records a success for `keys` of `endpoint`, which started at `start_ms`.
    #[inline]
    pub fn mark_up(
        &self,
        connector: &str,
        endpoint: &Endpoint,
        keys: impl IntoIterator<Item = u64>,
        start_ms: u64,
    ) {
        let mut has_changed = false;
        for key in keys {
            has_changed |= self.health.record_response(key, true, start_ms, now_ms);
        }
        if has_changed && self.get_state(endpoint).down.is_none() {
            log::warn!("origin {} of connector {connector} is up", endpoint.address);
        }
    }

    /// Records a complete response. If the connector has a health check, only probes mark an origin up.
    #[inline]
    pub fn record_response(&self, connector: &str, endpoint: &Endpoint, start_ms: u64) {
        if endpoint.probe_key.is_none() {
            self.mark_up(connector, endpoint, endpoint.list_keys(), start_ms);
        } else {
            (self.health).record_response(endpoint.own_key, false, start_ms, now_ms);
        }
    }

    /// Records that `endpoint` has sent anything at all, however late.
    pub fn record_liveness(&self, connector: &str, endpoint: &Endpoint, now_ms: u64) {
        self.activity.record_response(endpoint.own_key, now_ms);
        if self.health.get_state(endpoint.own_key).down == Some(DownCause::Unresponsive) {
            self.mark_up(connector, endpoint, [endpoint.own_key], now_ms);
        }
    }

    /// Records enough consecutive failed probes.
    pub fn record_probe_failure(&self, connector: &str, endpoint: &Endpoint, cause: DownCause) {
        let now_ms = now_ms();
        if let Some(key) = endpoint.probe_key
            && self.health.record_failure(key, cause, true, now_ms, now_ms)
        {
            self.log_down(connector, endpoint, key, cause);
        }
    }

    /// Records enough consecutive successful probes, the first of them sent at `start_ms`.
    pub fn record_probe_success(&self, connector: &str, endpoint: &Endpoint, start_ms: u64) {
        let is_down = |&key: &u64| self.health.get_state(key).down.is_some();
        let down_keys = endpoint.list_keys().filter(is_down);
        self.mark_up(connector, endpoint, down_keys, start_ms);
    }

    /// For a port that is not probed: it is down while the other port's probes return `status`.
    pub fn mirror_probe_status(&self, endpoint: &Endpoint, status: Option<u16>) {
        let Some(key) = endpoint.probe_key else {
            return;
        };
        let time_ms = now_ms();
        match status.map(DownCause::Status) {
            Some(cause) => (self.health).record_failure(key, cause, true, time_ms, time_ms),
            None => self.health.record_response(key, true, time_ms, now_ms),
        };
    }
}
