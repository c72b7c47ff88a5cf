//! The health of connectors' origins, as one node observes it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use time::{Duration, OffsetDateTime};
use waypost_api_types::health::{OriginHealth, OriginState};
use waypost_model::resource::{Address, Collection, Connector, Resource};
use waypost_model::state::State;
use waypost_shm::{ControlBlock, Reader, TableId};

use waypost_certificate::format_rfc3339;
use waypost_shm::activity::ConnectorKey;
use waypost_shm::entries::{LocalCacheKey, decode_ips};
use waypost_shm::origins::{Endpoint, Origins, now_ms};

/// Keyed by connector name. A connector that the node does not have is omitted.
pub type HealthByConnector = BTreeMap<String, Vec<OriginHealth>>;

pub struct HealthReader<'a> {
    origins: &'a Origins,
    local_cache: Reader,
}

/// Returns the connectors whose names start with `prefix`, sorted by name.
pub fn list_connectors<'a>(
    state: &'a State,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a Connector)> {
    let all = state.resources().iter(Collection::Connectors);
    all.filter_map(move |(name, stored)| match &stored.resource {
        Resource::Connector(connector) if name.starts_with(prefix) => {
            Some((name, connector as &Connector))
        }
        _ => None,
    })
}

/// `None` for 0, which means never.
fn format_monotonic_time(time_ms: u64) -> Option<String> {
    let age_ms = now_ms().saturating_sub(time_ms);
    let time = OffsetDateTime::now_utc() - Duration::milliseconds(age_ms as i64);
    (time_ms != 0).then(|| format_rfc3339(time.truncate_to_second()))
}

impl<'a> HealthReader<'a> {
    pub(super) fn new(origins: &'a Origins, control_block: Arc<ControlBlock>) -> Self {
        Self {
            origins,
            local_cache: Reader::new(control_block, TableId::LocalCache, drop),
        }
    }

    pub(super) fn list_unhealthy_connectors(&mut self, state: &State, prefix: &str) -> Vec<String> {
        list_connectors(state, prefix)
            .filter(|(name, connector)| {
                let origins = self.read_connector(name, connector);
                origins.iter().any(OriginHealth::is_unhealthy)
            })
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    pub(super) fn read_connectors(
        &mut self,
        state: &State,
        names: Vec<String>,
    ) -> HealthByConnector {
        let read = |name: String| {
            let origins = self.read_connector(&name, state.resources().get_connector(&name)?);
            Some((name, origins))
        };
        names.into_iter().filter_map(read).collect()
    }

    fn read_connector(&mut self, name: &str, connector: &Connector) -> Vec<OriginHealth> {
        let addresses = connector.addresses.iter();
        addresses
            .flat_map(|address| self.read_address(name, connector, address))
            .collect()
    }

    /// Returns one entry for each IP address and each port in use.
    pub fn read_address(
        &mut self,
        name: &str,
        connector: &Connector,
        address: &Address,
    ) -> Vec<OriginHealth> {
        let resolve = || {
            let (view, host) = (
                self.local_cache.view(),
                LocalCacheKey::Host(address.address.clone()),
            );
            let encoded_ips = view.and_then(|view| view.get(host.key()));
            decode_ips(encoded_ips.unwrap_or_default())
        };
        let ips = address.ip().map_or_else(resolve, |ip| vec![ip]);
        let mut schemes = vec![connector.uses_tls(false), connector.uses_tls(true)];
        // Passthrough uses the TLS port whatever the policy is.
        let activity = self.origins.activity.get_connector(ConnectorKey::new(name));
        schemes.extend(activity.list_used_schemes(now_ms())[1].then_some(true));
        schemes.dedup();
        let unresolved = ips.is_empty().then_some(None);
        let ips = ips.into_iter().map(Some).chain(unresolved);
        itertools::iproduct!(ips, schemes)
            .map(|(ip, tls)| self.read_endpoint(name, connector, address, ip, tls))
            .collect()
    }

    fn read_endpoint(
        &self,
        name: &str,
        connector: &Connector,
        address: &Address,
        ip: Option<IpAddr>,
        tls: bool,
    ) -> OriginHealth {
        let endpoint = ip.map(|ip| Endpoint::new(name, connector, address, ip, tls));
        let health = endpoint.map(|endpoint| self.origins.get_state(&endpoint));
        let health = health.unwrap_or_default();
        OriginHealth {
            address: address.address.clone(),
            server_role: address.server_role,
            ip: ip.map(|ip| ip.to_string()),
            port: address.port(tls),
            state: match (ip, health.down) {
                _ if !address.active => OriginState::Drained,
                (None, _) => OriginState::Unresolved,
                (_, Some(_)) => OriginState::Down,
                (_, None) => OriginState::Up,
            },
            since: format_monotonic_time(health.since_ms),
            checked_at: endpoint
                .and_then(|endpoint| format_monotonic_time(self.origins.get_checked_ms(&endpoint))),
            reason: health.down.map(|cause| cause.to_string()),
            open_requests: endpoint.map_or(0, |endpoint| {
                self.origins.load.count_open_requests(endpoint.shared_key)
            }),
        }
    }
}
