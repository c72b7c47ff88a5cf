//! The metrics of each address and port of each connector.

use std::collections::HashSet;
use std::fmt::Result;

use itertools::Itertools;
use prometheus_client::encoding::EncodeLabelSet;
use waypost_model::state::State;

use super::families::FamilyEncoder;
use crate::query::MetricsSource;
use crate::query::health::list_connectors;
use waypost_shm::activity::ConnectorKey;
use waypost_shm::metrics::{AttemptError, OriginCounts, OriginName};
use waypost_shm::origins::now_ms;

struct AddressMetrics {
    name: OriginName,
    /// `None` while it is drained, or the port is not in use.
    is_up: Option<bool>,
    open_requests: u64,
    /// `None` until its first attempt, so that an unused address costs one series and not twenty.
    counts: Option<Box<OriginCounts>>,
}

impl AddressMetrics {
    fn get_labels(&self) -> impl EncodeLabelSet {
        let name = &self.name;
        let names = [("connector", &name.connector), ("address", &name.address)];
        (names, [("port", name.port)])
    }
}

fn collect_rows(source: &MetricsSource, state: &State) -> Vec<AddressMetrics> {
    let (mut health_reader, mut rows) = (source.create_health_reader(), Vec::new());
    let (origins, now_ms) = (&source.origins, now_ms());
    for (name, connector) in list_connectors(state, "") {
        let activity = origins.activity.get_connector(ConnectorKey::new(name));
        // Addresses may have a port in common, and then share its counters.
        let mut listed = HashSet::new();
        for address in &connector.addresses {
            let health = health_reader.read_address(name, connector, address);
            let in_use = activity.list_ports_in_use(connector, address, now_ms);
            for (tls, is_in_use) in [false, true].into_iter().zip(in_use) {
                let origin = OriginName::new(name, address, tls);
                let counts = origins.metrics.get_origin_counts(&origin).map(Box::new);
                let is_in_use = is_in_use || (address.http_port == address.https_port);
                if (is_in_use || counts.is_some()) && listed.insert((&address.address, origin.port))
                {
                    let entries = || health.iter().filter(|entry| entry.port == origin.port);
                    let open = entries().unique_by(|entry| &entry.ip);
                    rows.push(AddressMetrics {
                        is_up: (address.active && is_in_use)
                            .then(|| entries().any(|entry| !entry.is_unhealthy())),
                        open_requests: open.map(|entry| u64::from(entry.open_requests)).sum(),
                        counts,
                        name: origin,
                    });
                }
            }
        }
    }
    rows
}

pub fn encode_origins(
    encoder: &mut FamilyEncoder<'_>,
    source: &MetricsSource,
    state: &State,
) -> Result {
    let rows = collect_rows(source, state);
    let used = || (rows.iter()).filter_map(|row| Some((row, row.counts.as_deref()?)));
    encoder.write_gauge(
        "origin_up",
        "Whether this node considers an active address up.",
        rows.iter().filter_map(|row| {
            let role = ["primary", "backup"][usize::from(row.name.is_backup)];
            Some(((row.get_labels(), [("role", role)]), row.is_up?.into()))
        }),
    )?;
    encoder.write_gauge(
        "origin_open_requests",
        "Requests and passed-through connections that are open to an address.",
        used().map(|(row, _)| (row.get_labels(), row.open_requests)),
    )?;
    encoder.write_counter(
        "origin_attempts",
        "Attempts at an address, retries included.",
        used().map(|(row, counts)| (row.get_labels(), counts.attempts)),
    )?;
    encoder.write_counter(
        "origin_failures",
        "Failed attempts, by reason.",
        used().flat_map(|(row, counts)| {
            let labels =
                AttemptError::ALL.map(|reason| (row.get_labels(), [("reason", reason.name())]));
            labels.into_iter().zip(counts.errors)
        }),
    )?;
    encoder.write_histogram(
        "origin_response_seconds",
        "Time from an attempt's start to the headers of a response that was forwarded.",
        used().map(|(row, counts)| (row.get_labels(), &counts.latency)),
    )?;
    encoder.write_counter(
        "failovers",
        "Requests that were retried on another origin after this address had failed.",
        used().map(|(row, counts)| (row.get_labels(), counts.failovers)),
    )
}
