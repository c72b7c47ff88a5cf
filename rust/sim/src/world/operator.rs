//! The recovery phase. After faults that the guarantees cover, the cluster must converge by itself.
//! After any others, following the hints in its status must be sufficient.

use waypost_cluster::MembershipVersion;

use crate::failure::require;
use crate::{Crash, NODE_COUNT, World};

/// Longer than a cluster takes to shrink by itself.
const CONVERGENCE_TIMEOUT_MS: u64 = 15_000;
const INTERVENTIONS_MAX: usize = 6;

impl World {
    /// Bootstraps a cluster of the first `count` nodes.
    pub fn bootstrap_cluster(&mut self, count: usize) {
        self.desired_nodes = (0..count).collect();
        for node in 0..count {
            self.start_node(node, &self.desired_nodes.clone());
        }
        self.wait_for_convergence();
    }

    /// Whether the desired nodes, and only they, are the ready members of one cluster.
    pub fn is_converged(&self) -> bool {
        let get_membership_version = |node| {
            let MembershipVersion {
                epoch,
                membership_index,
                ..
            } = self.get_replica(node)?.get_membership_version();
            Some((epoch, membership_index))
        };
        self.desired_nodes.iter().all(|&node| {
            let status = self.get_status(node);
            status.ready
                && status.problem.is_none()
                && status.members.len() == self.desired_nodes.len()
                && self.nodes[node].peer_list == self.desired_nodes
                && self.get_voters(node).iter().eq(&self.desired_nodes)
                && get_membership_version(node) == get_membership_version(self.desired_nodes[0])
        })
    }

    /// Stops faults until the cluster has converged and every node accepts a write.
    pub fn wait_for_convergence(&mut self) {
        self.stop_faults();
        let mut intervention_count = 0;
        let verified_ms = loop {
            if self.run_until(CONVERGENCE_TIMEOUT_MS, Self::is_converged) {
                let started_ms = self.now_ms;
                let sites: Vec<_> = self
                    .desired_nodes
                    .clone()
                    .into_iter()
                    .map(|node| self.begin_write(node, 0))
                    .collect();
                let are_acknowledged =
                    |world: &Self| sites.iter().all(|site| world.is_acknowledged(site));
                if self.run_until(CONVERGENCE_TIMEOUT_MS / 3, |world| {
                    are_acknowledged(world) && world.is_converged()
                }) {
                    break started_ms;
                }
            }
            intervention_count += 1;
            let has_intervened = self.allows_intervention
                && intervention_count <= INTERVENTIONS_MAX
                && self.intervene_as_operator();
            require!(
                Progress,
                has_intervened,
                "{:?} did not converge:{}",
                self.desired_nodes,
                self.describe_nodes()
            );
        };
        self.check_converged(verified_ms);
        self.resume_faults();
        if !self.has_random_faults() {
            self.expect_steady_state();
        }
    }

    fn describe_nodes(&self) -> String {
        let describe_node = |node| {
            format!(
                "\n  n{node} serves {:x?}, has voters {:?}: {}",
                self.get_served_version(node),
                self.get_voters(node),
                self.get_problem(node)
            )
        };
        (0..NODE_COUNT)
            .filter(|&node| self.nodes[node].is_powered_on)
            .map(describe_node)
            .collect()
    }

    /// Performs one operator action. Returns false if none applies.
    fn intervene_as_operator(&mut self) -> bool {
        log::info!("the operator intervenes:{}", self.describe_nodes());
        let undesired_nodes: Vec<_> = (0..NODE_COUNT)
            .filter(|node| self.nodes[*node].is_powered_on && !self.desired_nodes.contains(node))
            .collect();
        if !undesired_nodes.is_empty() {
            undesired_nodes
                .into_iter()
                .for_each(|node| self.destroy_node(node));
            return true;
        }
        let find_nodes_reporting = |fragment| {
            let mut nodes = self.desired_nodes.clone();
            nodes.retain(|&node| self.get_problem(node).contains(fragment));
            nodes.into_iter()
        };
        let is_best = |&node: &usize| {
            self.get_recovery_risks(node)
                .is_ok_and(|risks| !risks.contains("recover there"))
        };
        if let Some(node) = find_nodes_reporting("`waypost cluster recover`").find(is_best) {
            self.recover_cluster(node)
                .expect("the node reported its recovery risks");
        } else if let Some(node) = find_nodes_reporting("wipe the state directory").next() {
            let epoch = self.get_epoch(node);
            self.allow_all_losses();
            for destroyed in 0..NODE_COUNT {
                if self.get_epoch(destroyed) == epoch {
                    self.wipe_node(destroyed);
                }
            }
        } else {
            return false;
        }
        true
    }

    pub fn get_recovery_risks(&self, node: usize) -> Result<String, String> {
        self.get_replica(node)
            .ok_or("no owner")?
            .describe_recovery_risks()
    }

    /// Runs `waypost cluster recover`, which may lose only the writes that the node does not serve.
    pub fn recover_cluster(&mut self, node: usize) -> Result<(), String> {
        let owner = self.nodes[node].owner.as_mut().ok_or("no owner")?;
        owner.replica.recover_cluster()?;
        self.membership_checker.recovering.insert(node);
        self.invariant_state.superseded.extend(
            self.get_served_version(node)
                .map(|(cluster_id, _)| cluster_id),
        );
        if self.nodes[node].observation.is_corrupt {
            self.allow_all_losses();
        }
        let missing: Vec<_> = self.list_missing_writes(node, u64::MAX).collect();
        self.invariant_state.allowed_losses.extend(missing);
        Ok(())
    }

    /// Accepts the loss of any write so far.
    pub fn allow_all_losses(&mut self) {
        self.invariant_state
            .allowed_losses
            .extend(0..self.clients.writes.len());
    }

    /// Ends every run. The cluster must converge, reload without failing a write, and survive a
    /// power cut.
    pub(crate) fn finish_run(&mut self) {
        self.load.large_fraction = 0.0;
        self.disable_random_faults();
        self.wait_for_convergence();
        for _ in 0..3 {
            self.run_up_to(200);
            let node = self.choose_random(&self.desired_nodes.clone());
            self.begin_write(node, 0);
            self.reload_node(node);
        }
        self.run(500);
        self.load.interval_ms = None;
        self.wait_for_pending_writes();
        for node in self.desired_nodes.clone() {
            self.crash_node(node, Crash::PowerCut, 1);
        }
        self.wait_for_convergence();
        self.check_final_state();
    }
}
