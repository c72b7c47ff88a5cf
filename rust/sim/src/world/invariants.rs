//! The invariant checkers for the seven guarantees. They observe only what clients and disks can.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use waypost_cluster::get_mirror_name;

use crate::failure::require;
use crate::publisher::View;
use crate::world::clients::Write;
use crate::{NODE_COUNT, World};

const ACKNOWLEDGED_MIN: usize = 10;
/// The window of log entries that a power cut may lose on a node that restarts without peers.
const UNSYNCED_MS: u64 = 1000;
/// Longer than a write can wait between its commit and its response.
const RECENT_MS: u64 = 6000;
const LOG_BYTES_MAX: usize = 4 << 20;
const MEMORY_BYTES_MAX: usize = 5 << 20;

#[derive(Default)]
pub struct InvariantState {
    /// By cluster id.
    histories: BTreeMap<u64, History>,
    /// Writes that may be lost: discarded by an operator, or stored on a destroyed majority.
    pub allowed_losses: BTreeSet<usize>,
    /// Clusters that an operator has recovered from. Whatever they acknowledge later may be lost.
    pub superseded: BTreeSet<u64>,
    /// The start of the current period with no events other than reloads and config changes.
    pub steady_since_ms: Option<u64>,
}

#[derive(Default)]
struct History {
    views: BTreeMap<u64, View>,
    acknowledged: BTreeSet<u64>,
}

/// The checkers' observations of one node.
#[derive(Default)]
pub struct NodeObservation {
    /// The cluster id and the minimum generation that the node must serve.
    pub min_version: Option<(u64, u64)>,
    /// The same, as it was at each poll of the last second in which the owner ran.
    recent: VecDeque<(u64, Option<(u64, u64)>)>,
    min_version_after_power_cut: Option<(u64, u64)>,
    ready_since_ms: Option<u64>,
    /// When its disk was last corrupted or replaced.
    pub disk_altered_ms: Option<u64>,
    /// Its files may hold less than it has served.
    pub is_corrupt: bool,
}

impl NodeObservation {
    pub fn is_ready(&self) -> bool {
        self.ready_since_ms.is_some()
    }

    pub fn reset_readiness(&mut self) {
        self.recent.clear();
        self.ready_since_ms = None;
    }

    /// Shared memory is lost, and with a power cut perhaps the last second of the log.
    pub fn record_memory_loss(&mut self, power_cut: bool) {
        if self.is_corrupt {
            (self.min_version, self.min_version_after_power_cut) = (None, None);
        } else if power_cut {
            self.min_version = self.min_version_after_power_cut;
        }
    }
}

impl World {
    /// Records a fault, after which writes may fail.
    pub(crate) fn end_steady_state(&mut self) {
        self.invariant_state.steady_since_ms = None;
    }

    /// From now until the next fault, no write may fail or be missing from a ready node.
    pub fn expect_steady_state(&mut self) {
        self.invariant_state
            .steady_since_ms
            .get_or_insert(self.now_ms);
    }

    fn get_history_mut(&mut self, node: usize) -> (u64, &mut History) {
        let cluster_id = self.get_served_version(node).unwrap_or_default().0;
        (
            cluster_id,
            self.invariant_state
                .histories
                .entry(cluster_id)
                .or_default(),
        )
    }

    pub(crate) fn get_last_acknowledged(&mut self, node: usize) -> (u64, u64) {
        let (cluster_id, history) = self.get_history_mut(node);
        (
            cluster_id,
            history.acknowledged.last().copied().unwrap_or(0),
        )
    }

    pub(crate) fn poll_node(&mut self, node: usize) {
        if self.nodes[node]
            .owner
            .as_ref()
            .is_none_or(|owner| owner.backlog.is_some())
        {
            return;
        }
        let (now_ms, status) = (self.now_ms, self.get_status(node));
        require!(
            Contained,
            status.ready || status.problem.is_some(),
            "n{node} is not ready, and reports no problem"
        );
        let observation = &mut self.nodes[node].observation;
        observation.ready_since_ms = observation
            .ready_since_ms
            .or(Some(now_ms))
            .filter(|_| status.ready);
        observation
            .recent
            .push_back((now_ms, observation.min_version));
        while let Some((_, min_version)) = observation
            .recent
            .pop_front_if(|(ms, _)| *ms + UNSYNCED_MS <= now_ms)
        {
            observation.min_version_after_power_cut = min_version;
        }
        self.inject_unsafe_shrink(node, &status);
    }

    /// Runs whenever the node may have published.
    pub(crate) fn check_view(&mut self, node: usize) {
        let host = &mut self.nodes[node];
        let Some(view) = host.publisher.view.clone() else {
            let had_routes = host.observation.min_version.take().is_some();
            require!(
                Contained,
                !had_routes || host.publisher.is_full,
                "n{node} has stopped serving its routes"
            );
            return;
        };
        let View {
            cluster_id,
            generation,
            ..
        } = view;
        // A node may restart into the cluster that it had left less than a second before.
        if let Some((previous_cluster_id, min_generation)) = host
            .observation
            .min_version
            .replace((cluster_id, generation))
        {
            require!(
                Generations,
                previous_cluster_id != cluster_id || generation >= min_generation,
                "n{node} went from generation {min_generation} back to {generation}"
            );
        }
        let sites = view.sites().count();
        require!(
            Linearizable,
            sites as u64 == generation,
            "generation {generation} on n{node} holds {sites} writes"
        );
        let digest = view.digest();
        let first = self
            .get_history_mut(node)
            .1
            .views
            .entry(generation)
            .or_insert(view);
        require!(
            Generations,
            first.digest() == digest,
            "generation {generation} on n{node} differs from that seen before"
        );
        self.update_fingerprint(generation ^ cluster_id);
    }

    /// Runs when the node's member id has changed. No crash may leave files that appear corrupt.
    pub(crate) fn check_identity_change(&self, node: usize) {
        let problem = self.get_problem(node);
        let reports_corruption =
            problem.contains("is corrupt") || problem.contains("lacks entries");
        require!(
            Durable,
            self.nodes[node].observation.is_corrupt || !reports_corruption,
            "n{node} has a healthy disk, but reports: {problem}"
        );
    }

    pub(crate) fn check_acknowledgement(&mut self, write: usize, generation: u64) {
        self.check_synced(write);
        let Write {
            node,
            ref site,
            preceding_version,
            started_ms,
            ..
        } = self.clients.writes[write];
        let site = site.clone();
        require!(
            Live,
            self.serves_site(node, &site),
            "n{node} acknowledged {site}, and does not serve it"
        );
        if self
            .invariant_state
            .steady_since_ms
            .is_some_and(|since_ms| since_ms <= started_ms)
        {
            for other in self
                .desired_nodes
                .iter()
                .copied()
                .filter(|&other| self.get_epoch(other) == self.get_epoch(node))
            {
                let in_contact = self.nodes[other]
                    .observation
                    .ready_since_ms
                    .is_some_and(|ms| ms <= started_ms);
                require!(
                    Live,
                    !in_contact || self.serves_site(other, &site),
                    "n{node} acknowledged {site} before n{other} served it"
                );
            }
        }
        if self
            .get_served_version(node)
            .is_some_and(|(cluster_id, _)| self.invariant_state.superseded.contains(&cluster_id))
        {
            self.invariant_state.allowed_losses.insert(write);
        }
        let (cluster_id, history) = self.get_history_mut(node);
        require!(
            Linearizable,
            history.acknowledged.insert(generation),
            "two writes were acknowledged with generation {generation}"
        );
        require!(
            Linearizable,
            preceding_version.0 != cluster_id || preceding_version.1 < generation,
            "{site} got generation {generation}, but began after {} was acknowledged",
            preceding_version.1
        );
        let (before, from) = (
            history.views.range(..generation).next_back(),
            history.views.range(generation..).next(),
        );
        let is_ordered = before.is_none_or(|(_, view)| !view.has_site(&site))
            && from.is_some_and(|(_, view)| view.has_site(&site));
        require!(
            Linearizable,
            is_ordered,
            "{site} did not take effect at generation {generation}"
        );
    }

    fn check_synced(&self, write: usize) {
        let Write { node, ref site, .. } = self.clients.writes[write];
        let since_ms = self.now_ms.saturating_sub(RECENT_MS);
        let quorum = self.membership_checker.get_min_voter_count(since_ms) / 2 + 1;
        let synced_nodes = self.nodes.iter().filter(|host| {
            host.observation
                .disk_altered_ms
                .is_some_and(|ms| ms >= since_ms)
                || host.disk.state().has_stored(site)
        });
        let count = synced_nodes.take(quorum).count();
        require!(
            Durable,
            count == quorum,
            "n{node} acknowledged {site} when {count} disks had synced it, not {quorum}"
        );
    }

    pub(crate) fn check_failure(&self, write: usize, response: &str) {
        let Write {
            node,
            ref site,
            started_ms,
            was_node_ready,
            ..
        } = self.clients.writes[write];
        let steady = self
            .invariant_state
            .steady_since_ms
            .is_some_and(|since_ms| since_ms <= started_ms);
        let is_permitted = !steady || !was_node_ready || !self.desired_nodes.contains(&node);
        require!(
            Available,
            is_permitted,
            "n{node} failed {site} with {response}, although no fault was injected"
        );
    }

    /// The acknowledged writes that `node` does not serve.
    pub(crate) fn list_missing_writes(
        &self,
        node: usize,
        before_ms: u64,
    ) -> impl Iterator<Item = usize> {
        (0..self.clients.writes.len()).filter(move |&write| {
            let Write {
                site,
                acknowledged_ms,
                ..
            } = &self.clients.writes[write];
            acknowledged_ms.is_some_and(|ms| ms < before_ms) && !self.serves_site(node, site)
        })
    }

    /// Runs when the desired nodes have caught up with everything acknowledged before `before_ms`.
    pub(crate) fn check_converged(&self, before_ms: u64) {
        for &node in &self.desired_nodes {
            if let Some(write) = self
                .list_missing_writes(node, before_ms)
                .find(|write| !self.invariant_state.allowed_losses.contains(write))
            {
                require!(
                    Durable,
                    false,
                    "{} was acknowledged, and n{node} has lost it",
                    self.clients.writes[write].site
                );
            }
        }
    }

    /// Runs when the cluster is idle.
    pub(crate) fn check_final_state(&self) {
        for node in (0..NODE_COUNT).filter(|node| self.desired_nodes.contains(node)) {
            let disk = self.nodes[node].disk.state();
            let mirrored = disk.count_bytes(&get_mirror_name(""));
            let (disk_bytes, snapshot) = (
                mirrored.max(disk.count_bytes("") - disk.count_bytes("damaged.") - mirrored),
                disk.count_bytes("snapshot"),
            );
            let memory_bytes = self
                .get_replica(node)
                .map_or(0, |replica| replica.get_log_bytes());
            require!(
                Bounded,
                memory_bytes <= MEMORY_BYTES_MAX + snapshot,
                "n{node} holds {memory_bytes} bytes of log in memory"
            );
            require!(
                Bounded,
                disk_bytes <= LOG_BYTES_MAX + 3 * snapshot,
                "n{node} stores {disk_bytes} bytes for a snapshot of {snapshot}"
            );
        }
        let count = self
            .clients
            .writes
            .iter()
            .filter(|write| write.acknowledged_ms.is_some())
            .count();
        require!(
            Load,
            count >= ACKNOWLEDGED_MIN,
            "only {count} writes were acknowledged"
        );
    }
}
