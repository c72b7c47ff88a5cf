//! Active health checks. Each port in use is probed, and has its own result.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};
use waypost_model::resource::{Address, Connector, HealthCheck, Resource, Transport};
use waypost_model::state::StoredResource;
use waypost_shm::DownCause;
use waypost_shm::activity::ConnectorKey;
use waypost_shm::origins::{Endpoint, now_ms};

use super::Monitor;
use super::http_client::GetRequest;
use super::outcome::classify_result;
use super::sockets::AttemptHistory;

struct Probe<'a> {
    monitor: &'a Monitor,
    name: &'a str,
    connector: &'a Connector,
    address: &'a Address,
    check: &'a HealthCheck,
}

/// The latest results of one port of one IP address.
struct ProbeHistory {
    endpoint: Endpoint,
    uses_tls: bool,
    attempts: AttemptHistory,
    /// Whether the last round had a result of this port's own.
    has_result: bool,
    last_failure: Option<DownCause>,
    failure_count: u32,
    /// The start time of each of the latest consecutive successes.
    successes_ms: VecDeque<u64>,
}

pub async fn run_probes(
    monitor: Rc<Monitor>,
    name: String,
    stored: Arc<StoredResource>,
    address_index: usize,
) {
    let Resource::Connector(connector) = &stored.resource else {
        return;
    };
    let Some(check) = &connector.health_check else {
        return;
    };
    let probe = Probe {
        monitor: &monitor,
        name: &name,
        connector,
        address: &connector.addresses[address_index],
        check,
    };
    let (period, key) = (check.interval.to_duration(), ConnectorKey::new(&name));
    // Jittered, so that a new owner does not send all probes at once.
    let mut due = Instant::now() + period.min(super::JITTER_MAX).mul_f64(fastrand::f64());
    // For each IP address: the port for plain HTTP, and the port for TLS.
    let mut histories: Vec<[ProbeHistory; 2]> = Vec::new();
    loop {
        sleep_until(due).await;
        let ips = monitor.local_cache.borrow().get_ips(probe.address);
        let get_ip = |ports: &[ProbeHistory; 2]| ports[0].endpoint.address.ip();
        histories.retain(|ports| ips.contains(&get_ip(ports)));
        for ip in ips {
            if histories.iter().all(|ports| get_ip(ports) != ip) {
                histories.push([false, true].map(|uses_tls| probe.create_history(ip, uses_tls)));
            }
        }
        let activity = monitor.owner.origins.activity.get_connector(key);
        let in_use = activity.list_ports_in_use(connector, probe.address, now_ms());
        let selected = histories.iter_mut().flat_map(|ports| {
            let is_selected = probe.select_ports(ports, in_use);
            ports.iter_mut().zip(is_selected)
        });
        join_all(selected.filter_map(|(history, is_selected)| {
            history.has_result &= is_selected;
            is_selected.then(|| probe.probe_port(history, due))
        }))
        .await;
        for [plain, tls] in &histories {
            probe.mirror_status(plain, tls);
            probe.mirror_status(tls, plain);
        }
        due = (due + period).max(Instant::now());
    }
}

impl Probe<'_> {
    fn create_history(&self, ip: IpAddr, uses_tls: bool) -> ProbeHistory {
        let endpoint = Endpoint::new(self.name, self.connector, self.address, ip, uses_tls);
        let activity = (self.monitor.owner.origins.activity).get_endpoint(endpoint.own_key);
        ProbeHistory {
            endpoint,
            uses_tls,
            attempts: AttemptHistory::new(activity.responded_ms > activity.checked_ms),
            has_result: false,
            last_failure: None,
            failure_count: 0,
            successes_ms: VecDeque::new(),
        }
    }

    /// A port that is not in use is probed while the other returns no status: the host may be down,
    /// listen only there, or reject a probe's handshake.
    fn select_ports(&self, ports: &[ProbeHistory; 2], in_use: [bool; 2]) -> [bool; 2] {
        let is_unreachable = |(history, is_in_use): (&ProbeHistory, bool)| {
            is_in_use && !matches!(history.last_failure, None | Some(DownCause::Status(_)))
        };
        let probes_both = self.connector.transport_policy == Transport::Preserve
            && ports.iter().zip(in_use).any(is_unreachable);
        in_use.map(|is_in_use| is_in_use || probes_both)
    }

    /// A failing status is the application's, so it also holds for a port that has no result.
    fn mirror_status(&self, source: &ProbeHistory, target: &ProbeHistory) {
        if source.has_result && !target.has_result {
            let origins = &self.monitor.owner.origins;
            let state = (source.endpoint.probe_key).map(|key| origins.health.get_state(key));
            let status = match state.and_then(|state| state.down) {
                Some(DownCause::Status(status)) => Some(status),
                _ => None,
            };
            origins.mirror_probe_status(&target.endpoint, status);
        }
    }

    async fn probe_port(&self, history: &mut ProbeHistory, due: Instant) {
        let Self {
            monitor,
            name,
            connector,
            address,
            check,
        } = *self;
        let (endpoint, host) = (history.endpoint, check.fixed_host(connector));
        let request = GetRequest {
            address,
            socket_address: endpoint.address,
            uses_tls: history.uses_tls,
            // Otherwise traffic is verified against each client's host, or is passed through.
            verifies_certificate: connector.tls_verify
                && connector.uses_tls(true)
                && host.is_some(),
            host,
            uri: &check.path,
            body_bytes_max: None,
        };
        let send = || async {
            let started_ms = now_ms();
            let response = timeout(check.timeout.to_duration(), monitor.client.get(&request));
            (response.await, started_ms)
        };
        let (result, started_ms) = (monitor.probes)
            .run_attempt(&history.attempts, due, send, |(result, _)| result.is_err())
            .await;
        let (Some(result), origins) = (classify_result(result), &monitor.owner.origins) else {
            return;
        };
        match result {
            Err(DownCause::Timeout) => origins.activity.record_check(endpoint.own_key, now_ms()),
            _ => origins.activity.record_response(endpoint.own_key, now_ms()),
        }
        // The origin may need a client's server name or a PROXY header, which a probe does not have.
        history.has_result = result != Err(DownCause::Handshake)
            || connector.uses_tls(false)
            || request.verifies_certificate;
        history.last_failure = match result {
            Ok(status) => (!check.accepts(status)).then_some(DownCause::Status(status)),
            Err(cause) => Some(cause),
        };
        if let Some(cause) = history.last_failure.filter(|_| history.has_result) {
            history.successes_ms.clear();
            history.failure_count = history.failure_count.saturating_add(1);
            if history.failure_count >= check.fall {
                origins.record_probe_failure(name, &endpoint, cause);
                // The connection was accepted, so an earlier failure to connect is no longer the cause.
                if !matches!(cause, DownCause::Unreachable | DownCause::Timeout) {
                    origins.mark_up(name, &endpoint, [endpoint.shared_key], started_ms);
                }
            }
            return;
        }
        history.failure_count = 0;
        history.successes_ms.push_back(started_ms);
        if history.successes_ms.len() >= check.rise as usize
            && let Some(first_ms) = history.successes_ms.pop_front()
        {
            match history.has_result {
                true => origins.record_probe_success(name, &endpoint, first_ms),
                false => origins.mark_up(
                    name,
                    &endpoint,
                    [endpoint.shared_key, endpoint.own_key],
                    first_ms,
                ),
            }
        }
    }
}
