//! Random transient faults. Each seed enables a subset of the kinds, because enabling all of them
//! would rarely exercise any one in depth.

use crate::world::network::LinkFaults;
use crate::{Crash, NODE_COUNT, World};

/// Injects a fault into the given node for about the given number of milliseconds.
type FaultInjector = fn(&mut World, usize, u64);

/// Longer than any delayed frame, slow task or dead link persists after faults stop.
const DRAIN_MS: u64 = 2500;
const CRASHES: [Crash; 3] = [Crash::Kill, Crash::Restart, Crash::PowerCut];

const FAULT_INJECTORS: &[FaultInjector] = &[
    |world, _, duration_ms| {
        let [loss, duplication, reordering] =
            [(); 3].map(|()| world.choose_random(&[0.0, 0.02, 0.2]));
        let [delay_ms, close_delay_ms] = [(); 2].map(|()| world.choose_random(&[0, 10, 150]));
        world.network.link_faults = LinkFaults {
            loss,
            duplication,
            reordering,
            delay_ms,
            close_delay_ms,
        };
        world.schedule_after(duration_ms, |world| {
            world.network.link_faults = LinkFaults::default()
        });
    },
    |world, node, _| {
        for link in world.list_links(node) {
            if world.draw_bool(0.6) {
                let silently = world.draw_bool(0.2);
                world.close_link(link, silently);
            }
        }
    },
    |world, node, duration_ms| {
        for other in 0..NODE_COUNT {
            match world.rng.u8(..3) {
                0 => world.block_link(node, other),
                1 => world.block_link(other, node),
                _ => {}
            }
        }
        world.schedule_after(duration_ms, World::heal_partitions);
    },
    |world, node, duration_ms| {
        let second_node = world.rng.usize(..NODE_COUNT);
        world.isolate_nodes(&[node, second_node]);
        world.schedule_after(duration_ms, World::heal_partitions);
    },
    |world, node, duration_ms| {
        world.suspend_node(node);
        world.schedule_after(duration_ms, move |world| world.resume_node(node));
    },
    |world, node, _| world.reload_node(node),
    |world, _, _| (0..NODE_COUNT).for_each(|node| world.reload_node(node)),
    |world, node, _| world.crash_node(node, Crash::Kill, 2),
    |world, node, duration_ms| {
        let crash = world.choose_random(&CRASHES);
        world.crash_node(node, crash, duration_ms);
    },
    |world, _, duration_ms| {
        for node in 0..NODE_COUNT {
            let downtime_ms = world.rng.u64(..=duration_ms);
            world.crash_node(node, Crash::PowerCut, downtime_ms);
        }
    },
    |world, node, _| {
        let (changes, crash) = (world.rng.u32(..40), world.choose_random(&CRASHES));
        world.schedule_crash(node, changes, crash);
    },
    |world, node, _| {
        let syncs = world.rng.u32(..10);
        world.fail_sync(node, syncs);
    },
    |world, node, duration_ms| {
        world.set_disk_full(node, true);
        world.schedule_after(duration_ms, move |world| world.set_disk_full(node, false));
    },
    |world, node, duration_ms| {
        let max_task_delay_ms = world.choose_random(&[20, 200, 900]);
        world.set_task_delay(node, max_task_delay_ms);
        world.schedule_after(duration_ms, move |world| {
            world.nodes[node].max_task_delay_ms = 0
        });
    },
    |world, node, duration_ms| {
        world.set_memory_full(node, true);
        world.schedule_after(duration_ms, move |world| world.set_memory_full(node, false));
    },
];

#[derive(Default)]
pub struct FaultProfile {
    injectors: Vec<FaultInjector>,
    interval_ms: u64,
    is_active: bool,
}

impl World {
    pub(crate) fn choose_fault_profile(&mut self) {
        let probability = self.choose_random(&[0.0, 0.15, 0.3, 0.3, 0.6, 1.0]);
        let injectors = FAULT_INJECTORS
            .iter()
            .copied()
            .filter(|_| self.draw_bool(probability))
            .collect();
        self.fault_profile = FaultProfile {
            injectors,
            interval_ms: self.choose_random(&[100, 300, 800]),
            is_active: true,
        };
        self.load.interval_ms = Some(self.choose_random(&[15, 40, 80]));
        self.load.large_fraction =
            self.choose_random(&[0.0, 0.0, 0.0, 0.0, 0.003, 0.003, 0.01, 0.03]);
    }

    pub(crate) fn inject_random_fault(&mut self) {
        let running: Vec<_> = (0..NODE_COUNT)
            .filter(|&node| self.nodes[node].is_powered_on)
            .collect();
        if self.fault_profile.is_active
            && !self.fault_profile.injectors.is_empty()
            && !running.is_empty()
        {
            let (injector, random_node) = (
                self.choose_random(&self.fault_profile.injectors.clone()),
                self.choose_random(&running),
            );
            let node = self
                .find_leader()
                .filter(|_| self.draw_bool(0.3))
                .unwrap_or(random_node);
            let longest_ms = self.choose_random(&[50, 500, 2000]);
            let duration_ms = self.rng.u64(1..longest_ms);
            self.end_steady_state();
            injector(self, node, duration_ms);
        }
        let delay_ms = self
            .rng
            .u64(1..=2 * self.fault_profile.interval_ms.max(100));
        self.schedule_after(delay_ms, Self::inject_random_fault);
    }

    pub(crate) fn has_random_faults(&self) -> bool {
        !self.fault_profile.injectors.is_empty()
    }

    pub fn resume_faults(&mut self) {
        self.fault_profile.is_active = true;
    }

    /// Disables random faults permanently, and runs until their effects have ended.
    pub fn disable_random_faults(&mut self) {
        let drain_ms = if self.has_random_faults() {
            DRAIN_MS
        } else {
            0
        };
        self.fault_profile.injectors.clear();
        self.stop_faults();
        let load = self.load.interval_ms.take();
        self.run(drain_ms);
        self.load.interval_ms = load;
    }

    /// Suspends random faults, and reverts every reversible one.
    pub fn stop_faults(&mut self) {
        self.fault_profile.is_active = false;
        self.network.link_faults = LinkFaults::default();
        self.heal_partitions();
        for node in 0..NODE_COUNT {
            let host = &mut self.nodes[node];
            (host.max_task_delay_ms, host.publisher.is_full) = (0, false);
            let mut disk = host.disk.state();
            (disk.scheduled_crash, disk.full, disk.failing_sync) = (None, false, None);
            drop(disk);
            self.resume_node(node);
            self.ensure_owner(node);
        }
    }
}
