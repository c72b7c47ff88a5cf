//! This node's metrics as OpenMetrics text. Encoding is slow with many connectors, so it must not
//! run on the Raft thread.

mod families;
mod origins;

use std::fmt::{self, Result};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::registry::Registry;
use waypost_cluster::{Role, Status};
use waypost_model::name::MapKind;
use waypost_model::resource::{Collection, Resource};
use waypost_model::state::State;

use self::families::{FamilyEncoder, unlabeled_sample};
use crate::query::MetricsSource;
use waypost_certificate::summarize_chain;
use waypost_shm::metrics::{CacheResult, STATUS_COUNT, TaskKind, TaskQueue, Total};

pub const MEDIA_TYPE: &str = "application/openmetrics-text";
/// Exported even at zero, since Prometheus computes no increase for a series' first sample.
const COMMON_STATUSES: [u16; 7] = [200, 404, 499, 500, 502, 503, 504];
const ROLES: [(Role, &str); 4] = [
    (Role::Leader, "leader"),
    (Role::Follower, "follower"),
    (Role::Candidate, "candidate"),
    (Role::Learner, "learner"),
];

pub struct Scrape {
    pub source: MetricsSource,
    pub status: Status,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> Result {
        formatter.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> Result {
        let state = self
            .source
            .cluster
            .get_published_state()
            .map(|published| published.state);
        let (encoder, state) = (&mut FamilyEncoder(encoder), state.unwrap_or_default());
        self.encode_requests(encoder)?;
        origins::encode_origins(encoder, &self.source, &state)?;
        self.encode_replication(encoder, &state)?;
        self.encode_operations(encoder, &state)
    }
}

impl Scrape {
    pub fn into_text(self) -> std::result::Result<String, fmt::Error> {
        let (mut registry, mut body) = (Registry::with_prefix("waypost"), String::new());
        registry.register_collector(Box::new(self));
        text::encode(&mut body, &registry).map(|()| body)
    }

    fn get_total(&self, total: Total) -> u64 {
        self.source.origins.metrics.get_total(total)
    }

    fn get_labeled_totals<const N: usize>(
        &self,
        label: &'static str,
        totals: [(&'static str, Total); N],
    ) -> [([(&'static str, &'static str); 1], u64); N] {
        totals.map(|(value, total)| ([(label, value)], self.get_total(total)))
    }

    fn encode_requests(&self, encoder: &mut FamilyEncoder<'_>) -> Result {
        let statuses =
            (0..STATUS_COUNT).map(|status| (status, self.get_total(Total::Requests(status))));
        encoder.write_counter(
            "requests",
            "Clients' HTTP requests, by response status.",
            statuses
                .filter(|(status, count)| *count > 0 || COMMON_STATUSES.contains(status))
                .map(|(status, count)| ([("status", status)], count)),
        )?;
        let results = CacheResult::ALL.map(|result| (result.name(), Total::Cache(result)));
        encoder.write_counter(
            "cache_requests",
            "Requests to cached paths, by their X-Cache-Status.",
            self.get_labeled_totals("result", results),
        )?;
        encoder.write_counter(
            "error_pages",
            "Requests that got a built-in page or one from a page set.",
            unlabeled_sample(self.get_total(Total::ErrorPages)),
        )?;
        encoder.write_counter(
            "truncated_responses",
            "Responses that had a successful status, and then failed before the end of their body.",
            unlabeled_sample(self.get_total(Total::TruncatedResponses)),
        )?;
        let reasons = [
            ("connections", Total::RejectedForConnections),
            ("max_open_requests", Total::RejectedForLimit),
        ];
        encoder.write_counter(
            "rejected_requests",
            "Requests and passthrough connections that were not sent to an origin because of a limit.",
            self.get_labeled_totals("reason", reasons),
        )?;
        encoder.write_counter(
            "passthrough_connections",
            "TLS connections passed through to an origin.",
            unlabeled_sample(self.get_total(Total::PassthroughConnections)),
        )?;
        let directions = [
            ("from_visitor", Total::BytesFromClients),
            ("to_visitor", Total::BytesToClients),
        ];
        encoder.write_counter(
            "passthrough_bytes",
            "Bytes carried by passed-through connections that have ended.",
            self.get_labeled_totals("direction", directions),
        )
    }

    fn encode_replication(&self, encoder: &mut FamilyEncoder<'_>, state: &State) -> Result {
        let (status, generation) = (&self.status, state.generation());
        let members = || status.members.iter();
        let newest = members().filter_map(|member| member.generation).max();
        encoder.write_gauge(
            "ready",
            "Whether /readyz returns 204.",
            unlabeled_sample(status.ready.into()),
        )?;
        encoder.write_gauge(
            "raft_role",
            "1 for this node's role.",
            ROLES.map(|(role, name)| ([("role", name)], (role == status.role).into())),
        )?;
        encoder.write_gauge("raft_term", "Raft's term.", unlabeled_sample(status.term))?;
        encoder.write_gauge(
            "generation",
            "The generation that this node's clients see.",
            unlabeled_sample(generation),
        )?;
        encoder.write_gauge(
            "raft_lag_generations",
            "How far this node is behind the newest generation that a member has reported.",
            unlabeled_sample(newest.unwrap_or(0).saturating_sub(generation)),
        )?;
        encoder.write_gauge(
            "raft_member_in_contact",
            "Whether this node has received a message from a member in the last second.",
            members().map(|member| ([("member", &member.node_id)], member.is_reachable.into())),
        )?;
        let contact_age = self.source.control_block.get_leader_contact_age();
        encoder.write_gauge(
            "raft_leader_contact_age_seconds",
            "Time since this node last heard from a leader, or was the leader.",
            unlabeled_sample(contact_age.unwrap_or_default().as_secs()),
        )?;
        encoder.write_counter(
            "replaced_owners",
            "Owner workers that were killed because they were frozen.",
            unlabeled_sample(self.get_total(Total::ReplacedOwners)),
        )?;
        encoder.write_histogram(
            "write_seconds",
            "Time to replicate a write that this node received, or until it timed out.",
            unlabeled_sample(&self.source.origins.metrics.get_write_histogram()),
        )?;
        encoder.write_gauge(
            "routes",
            "How many sites and domains there are.",
            [MapKind::Sites, MapKind::Domains]
                .map(|kind| ([("kind", kind.noun())], state.routes(kind).count() as u64)),
        )
    }

    fn encode_operations(&self, encoder: &mut FamilyEncoder<'_>, state: &State) -> Result {
        let setup = &self.source.setup;
        let zone = format!("*.{}", setup.config.zone.name());
        let stored = state.resources().iter(Collection::Certificates);
        let stored = stored.filter_map(|(name, stored)| match &stored.resource {
            Resource::Certificate(pem) => {
                Some((name, summarize_chain(&pem.fullchain_pem)?.not_after))
            }
            _ => None,
        });
        let zone_expiry = setup.certificate_expiry.map(|time| (zone.as_str(), time));
        encoder.write_gauge(
            "certificate_expiry_timestamp_seconds",
            "When the zone's certificate and each stored one expire.",
            (zone_expiry.into_iter().chain(stored))
                .map(|(name, time)| ([("name", name)], time.unix_timestamp().max(0) as u64)),
        )?;
        let reasons = [
            ("unauthorized", Total::Unauthorized),
            ("forbidden", Total::Forbidden),
            ("cluster_password", Total::WrongClusterPassword),
        ];
        encoder.write_counter(
            "refused_credentials",
            "API requests rejected with 401 or 403, and peer requests without the cluster's password.",
            self.get_labeled_totals("reason", reasons),
        )?;
        let queues = itertools::iproduct!(TaskKind::ALL, [(false, "normal"), (true, "slow")]);
        let metrics = &self.source.origins.metrics;
        let delays: Vec<_> = queues
            .map(|(kind, (is_slow, queue))| {
                let histogram = metrics.get_task_delay_histogram(TaskQueue { kind, is_slow });
                ([("task", kind.name()), ("queue", queue)], histogram)
            })
            .collect();
        encoder.write_histogram(
            "background_delay_seconds",
            "How late probes, DNS lookups, page fetches and background checks started.",
            delays
                .iter()
                .map(|(labels, histogram)| (*labels, histogram)),
        )?;
        let tables = [
            ("origins", Total::DroppedOrigins),
            ("timeline", Total::DroppedEvents),
        ];
        encoder.write_counter(
            "dropped_counts",
            "Counts that were dropped because a table was full.",
            self.get_labeled_totals("table", tables),
        )
    }
}
