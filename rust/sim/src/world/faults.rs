//! Controller operations on nodes, and the faults that can be injected into them.

use prost::Message;
use waypost_cluster::{
    BootstrapState, Disk, ImportRank, Status, WriteId, encode_import_file, get_mirror_name,
};
use waypost_model::command::{Action, Command};
use waypost_model::name::MapKind;
use waypost_model::routes::PackedRoutes;
use waypost_model::state::State;

use crate::disk::SimDisk;
use crate::world::clients::pack_routes;
use crate::world::host::{Input, parse_node_index};
use crate::world::invariants::NodeObservation;
use crate::{Bug, Corruption, Crash, LinkFaults, NODE_COUNT, World};

const DOWNTIME_MS: u64 = 200;

impl World {
    /// Writes the node's config file, and starts or reloads it.
    pub fn start_node(&mut self, node: usize, peer_list: &[usize]) {
        self.push_peers(node, peer_list);
        self.power_on(node);
    }

    pub fn power_on(&mut self, node: usize) {
        self.nodes[node].is_powered_on = true;
        self.ensure_owner(node);
    }

    pub fn power_off(&mut self, node: usize, crash: Crash) {
        self.nodes[node].is_powered_on = false;
        self.abandon_writes(node);
        self.crash_node(node, crash, 0);
    }

    pub fn push_peers(&mut self, node: usize, peer_list: &[usize]) {
        log::info!("n{node} lists {peer_list:?}");
        self.nodes[node].peer_list = peer_list.to_vec();
        self.reload_node(node);
    }

    /// Sets `desired_nodes`, and pushes that peer list to each of those nodes in random order.
    pub fn push_peers_to_all(&mut self, desired_nodes: &[usize]) {
        self.desired_nodes = desired_nodes.to_vec();
        let spread_ms = self.choose_random(&[0, 100, 1500]);
        for &node in desired_nodes {
            let delay_ms = self.rng.u64(..=spread_ms);
            self.schedule_after(delay_ms, move |world| {
                if world.desired_nodes.contains(&node) {
                    world.push_peers(node, &world.desired_nodes.clone());
                }
            });
        }
    }

    pub fn reload_node(&mut self, node: usize) {
        if self.nodes[node].owner.is_some() {
            log::info!("n{node} is reloaded");
            self.post_input(0, node, Input::Shutdown);
        }
    }

    pub fn crash_node(&mut self, node: usize, crash: Crash, downtime_ms: u64) {
        log::info!("n{node} crashes ({crash:?}) for {downtime_ms} ms");
        self.end_steady_state();
        self.stop_owner(node, crash == Crash::PowerCut, downtime_ms);
        if crash == Crash::Kill {
            return;
        }
        self.abandon_writes(node);
        let host = &mut self.nodes[node];
        host.publisher.clear();
        host.observation
            .record_memory_loss(crash == Crash::PowerCut);
        if crash == Crash::PowerCut {
            host.disk.state().cut_power();
        }
    }

    /// Crashes the node at the disk mutation that follows the next `mutation_count`.
    pub fn schedule_crash(&mut self, node: usize, mutation_count: u32, crash: Crash) {
        self.nodes[node].disk.state().scheduled_crash = Some((mutation_count, crash));
    }

    pub fn has_scheduled_crash(&self, node: usize) -> bool {
        self.nodes[node].disk.state().scheduled_crash.is_some()
    }

    /// Makes one sync fail, after `sync_count` more have succeeded.
    pub fn fail_sync(&mut self, node: usize, sync_count: u32) {
        self.nodes[node].disk.state().failing_sync = Some(sync_count);
    }

    pub fn has_quarantined_files(&self, node: usize) -> bool {
        self.nodes[node].disk.state().count_bytes("damaged.") > 0
    }

    pub fn set_disk_full(&mut self, node: usize, full: bool) {
        self.end_steady_state();
        self.nodes[node].disk.state().full = full;
    }

    pub fn set_memory_full(&mut self, node: usize, full: bool) {
        self.end_steady_state();
        self.nodes[node].publisher.is_full = full;
    }

    pub fn get_written_bytes(&self, node: usize) -> usize {
        self.nodes[node].disk.state().written_bytes
    }

    /// Makes each of the node's tasks and jobs take up to `max_task_delay_ms`.
    pub fn set_task_delay(&mut self, node: usize, max_task_delay_ms: u64) {
        self.end_steady_state();
        self.nodes[node].max_task_delay_ms = max_task_delay_ms;
    }

    pub fn suspend_node(&mut self, node: usize) {
        log::info!("n{node} is suspended");
        self.end_steady_state();
        let host = &mut self.nodes[node];
        host.observation.reset_readiness();
        if let Some(owner) = &mut host.owner {
            owner.backlog.get_or_insert_default();
        }
    }

    pub fn resume_node(&mut self, node: usize) {
        let backlog = self.nodes[node]
            .owner
            .as_mut()
            .and_then(|owner| owner.backlog.take());
        let incarnation = self.nodes[node].incarnation;
        for input in backlog.unwrap_or_default() {
            if self.nodes[node].incarnation == incarnation {
                self.deliver_input(node, input);
            }
        }
    }

    pub fn block_link(&mut self, from: usize, to: usize) {
        log::info!("n{from} cannot reach n{to}");
        self.end_steady_state();
        self.network.blocked[from][to] = true;
    }

    /// Partitions `group` from all other nodes, in both directions.
    pub fn isolate_nodes(&mut self, group: &[usize]) {
        log::info!("{group:?} are partitioned");
        self.end_steady_state();
        for (from, row) in self.network.blocked.iter_mut().enumerate() {
            for (to, is_blocked) in row.iter_mut().enumerate() {
                *is_blocked |= group.contains(&from) != group.contains(&to);
            }
        }
    }

    pub fn heal_partitions(&mut self) {
        log::info!("all partitions are healed");
        self.network.blocked = [[false; NODE_COUNT]; NODE_COUNT];
    }

    pub fn list_files(&self, node: usize) -> Vec<String> {
        self.nodes[node].disk.list().expect("listing never fails")
    }

    /// Corrupts one file without relaxing any invariant.
    pub fn corrupt_file(&mut self, node: usize, name: &str, corruption: Corruption) {
        log::info!("n{node} has {name} corrupted: {corruption:?}");
        self.nodes[node].disk.state().corrupt_file(name, corruption);
    }

    /// Flips a bit of `marker` in one file whose name starts with `prefix`, and not in its mirror.
    pub fn flip_stored_bit(&mut self, node: usize, prefix: &str, marker: &str) {
        self.nodes[node].disk.state().flip_bit(prefix, Some(marker));
    }

    /// Corrupts a file whose name starts with `prefix`, and a mirror, within `marker` if given.
    pub fn flip_bit(&mut self, node: usize, prefix: &str, marker: Option<&str>) {
        // Between a power cut and the next start, no format can distinguish corruption of the last
        // synced record from a torn write.
        if self.nodes[node].owner.is_none() {
            return;
        }
        log::info!("n{node} has a flipped bit in {prefix}*");
        let host = &mut self.nodes[node];
        for prefix in [prefix, &get_mirror_name(prefix)] {
            host.disk.state().flip_bit(prefix, marker);
        }
        (
            host.observation.disk_altered_ms,
            host.observation.is_corrupt,
        ) = (Some(self.now_ms), true);
        if self.bug == Some(Bug::WipeOnCorruption) {
            host.disk = SimDisk::new(0, None);
            host.observation.min_version = None;
            self.stop_owner(node, false, 0);
        }
    }

    /// Copies the node's disk, and returns a closure that restores the copy.
    pub fn back_up_disk(&self, node: usize) -> impl FnOnce(&mut Self) + use<> {
        let copy = self.nodes[node].disk.copy();
        move |world| {
            let host = &mut world.nodes[node];
            (
                host.disk,
                host.observation.disk_altered_ms,
                host.observation.is_corrupt,
            ) = (copy, Some(world.now_ms), true);
            world.crash_node(node, Crash::Kill, 2);
        }
    }

    pub fn set_link_faults(&mut self, link_faults: LinkFaults) {
        self.end_steady_state();
        self.network.link_faults = link_faults;
    }

    /// Gives the node an empty disk. Its shared memory may still hold the old routes.
    pub fn wipe_node(&mut self, node: usize) {
        log::info!("n{node} is wiped");
        let crash = self.choose_random(&[Crash::Kill, Crash::PowerCut]);
        self.abandon_writes(node);
        self.crash_node(node, crash, DOWNTIME_MS);
        let host = &mut self.nodes[node];
        host.disk = SimDisk::new(self.rng.u64(..), self.bug);
        host.observation = NodeObservation::default();
        host.observation.disk_altered_ms = Some(self.now_ms);
        host.applied_index = 0;
        self.membership_checker.clear_member_state(node);
    }

    pub fn destroy_node(&mut self, node: usize) {
        self.nodes[node].is_powered_on = false;
        self.wipe_node(node);
    }

    /// Puts `count` sites, from `import0x` on, on a node that has never run.
    pub fn import_sites(&mut self, node: usize, mutation_term: u64, count: u64) {
        let sites = pack_routes(
            MapKind::Sites,
            (0..count).map(|site| format!("import{site}x")),
        );
        self.import_state(
            node,
            mutation_term,
            State::new(count, sites, PackedRoutes::default()),
        );
    }

    pub fn import_state(&mut self, node: usize, mutation_term: u64, state: State) {
        let rank = ImportRank {
            mutation_term,
            generation: state.generation(),
        };
        let (name, bytes) = encode_import_file(state, rank);
        let disk = &self.nodes[node].disk;
        for name in [name, BootstrapState::FILE_NAME] {
            let file = disk.create(name).expect("a new disk works");
            file.write(0, &bytes)
                .and(file.sync())
                .and(disk.sync())
                .expect("a new disk works");
        }
    }

    /// Proposes the node's import, as its host does once the node has a leader.
    pub fn propose_import(&mut self, node: usize) {
        let host = &mut self.nodes[node];
        let bytes = (host.disk.open(BootstrapState::FILE_NAME)).and_then(|file| file.read_all());
        let staged = BootstrapState::decode(bytes.expect("the node has an import").into());
        let mut state = staged.ok().flatten().expect("a valid import").state;
        let command = Command {
            operations: vec![Action::Bootstrap(state.build_snapshot().into()).into()],
            ..Command::default()
        };
        // Outside the ranges of the clients' writes.
        let id = WriteId {
            session: u64::MAX,
            sequence: u32::MAX.into(),
            ..WriteId::default()
        };
        let replica = &mut host.owner.as_mut().expect("a running node").replica;
        replica.submit_write(id, command.encode_to_vec().into(), 0, 10_000);
    }

    pub(crate) fn inject_unsafe_shrink(&mut self, node: usize, status: &Status) {
        let host = &mut self.nodes[node];
        let mut others = status
            .members
            .iter()
            .filter(|member| parse_node_index(&member.node_id) != node);
        if self.bug == Some(Bug::UnsafeShrink)
            && others.all(|member| {
                !member.is_reachable && !host.peer_list.contains(&parse_node_index(&member.node_id))
            })
            && status.members.len() > 1
            && let Some(owner) = &mut host.owner
        {
            owner.replica.recover_cluster().ok();
        }
    }
}
