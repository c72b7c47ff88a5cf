//! Scenarios: sequences of controller operations. A seed selects one, and a fault profile.

mod maintenance;
mod quorum;

pub use self::maintenance::*;
pub use self::quorum::*;
use crate::failure::require;
use crate::{Crash, NODE_COUNT, World};

pub const ALL: &[fn(&mut World)] = &[
    run_fixed_membership,
    run_fixed_membership,
    run_fixed_membership,
    grow_from_one,
    bootstrap_together,
    bootstrap_from_imports,
    merge_two_single_nodes,
    destroy_then_unlist,
    lose_half,
    lose_half_while_growing,
    lose_the_leader_while_shrinking,
    reconnect_during_shrink,
    lose_two_of_three,
    drop_and_list_again,
    reuse_a_name,
    corrupt_one_node,
    lag_past_compaction,
    split_in_halves,
    churn_membership,
    churn_membership,
    corrupt_and_wipe_disks,
    corrupt_and_wipe_disks,
    recover_on_random_nodes,
    upgrade_one_node_at_a_time,
    corrupt_single_node_cluster,
];

fn bootstrap_random_size(world: &mut World, sizes: &[usize]) -> usize {
    let size = world.choose_random(sizes);
    world.bootstrap_cluster(size);
    world.rng.usize(..size)
}

pub fn exclude_nodes(nodes: &[usize], excluded: &[usize]) -> Vec<usize> {
    nodes
        .iter()
        .copied()
        .filter(|node| !excluded.contains(node))
        .collect()
}

fn include_node(nodes: &[usize], new: usize) -> Vec<usize> {
    (0..NODE_COUNT)
        .filter(|node| *node == new || nodes.contains(node))
        .collect()
}

fn require_one_cluster(world: &mut World) {
    world.wait_for_convergence();
    require!(
        Membership,
        world.get_bootstrap_count() == 1,
        "{} clusters were bootstrapped",
        world.get_bootstrap_count()
    );
}

pub fn run_fixed_membership(world: &mut World) {
    bootstrap_random_size(world, &[1, 2, 3, 3, 3, 4, 5]);
    world.run(6000);
}

/// The new node is listed before it runs, or is given the full list before the others are.
fn add_node(world: &mut World, new: usize) {
    let desired_nodes = include_node(&world.desired_nodes, new);
    if world.draw_bool(0.5) {
        world.push_peers_to_all(&desired_nodes);
        world.run_up_to(1000);
        world.start_node(new, &desired_nodes);
    } else {
        world.start_node(new, &desired_nodes);
        world.run_up_to(1000);
        world.push_peers_to_all(&desired_nodes);
    }
}

pub fn grow_from_one(world: &mut World) {
    world.bootstrap_cluster(1);
    for new in 1..world.rng.usize(2..=4) {
        add_node(world, new);
        world.run_up_to(1500);
    }
    require_one_cluster(world);
}

pub fn bootstrap_together(world: &mut World) {
    world.desired_nodes = (0..world.rng.usize(2..=5)).collect();
    let mut order = world.desired_nodes.clone();
    world.rng.shuffle(&mut order);
    for node in order {
        world.run_up_to(300);
        if world.has_random_faults() && world.draw_bool(0.5) {
            let (changes, crash) = (
                world.rng.u32(..25),
                world.choose_random(&[Crash::Kill, Crash::PowerCut]),
            );
            world.schedule_crash(node, changes, crash);
        }
        world.start_node(node, &world.desired_nodes.clone());
    }
    world.run(2000);
    require_one_cluster(world);
}

pub fn bootstrap_from_imports(world: &mut World) {
    let best = world.rng.usize(..2);
    world.import_sites(best, 2, 7);
    world.import_sites(1 - best, 1, 9);
    bootstrap_together(world);
    let retained = world.serves_site(0, "import6x") && !world.serves_site(0, "import7x");
    require!(
        Durable,
        retained,
        "the cluster does not hold the latest import"
    );
}

pub fn merge_two_single_nodes(world: &mut World) {
    let load = world.load;
    world.load.excluded_node = Some(world.rng.usize(..2));
    world.load.interval_ms = load.interval_ms.filter(|_| world.draw_bool(0.5));
    world.start_node(0, &[0]);
    world.start_node(1, &[1]);
    world.run(500);
    world.push_peers_to_all(&[0, 1]);
    world.run(2500);
    world.wait_for_convergence();
    world.load = load;
    world.run(1000);
}

pub fn destroy_then_unlist(world: &mut World) {
    let random_node = bootstrap_random_size(world, &[3, 3, 4, 5]);
    world.run_up_to(1000);
    let destroyed = world
        .find_leader()
        .filter(|_| world.draw_bool(0.5))
        .unwrap_or(random_node);
    world.destroy_node(destroyed);
    world.run_up_to(1500);
    world.push_peers_to_all(&exclude_nodes(&world.desired_nodes, &[destroyed]));
    world.run(2000);
}

pub fn drop_and_list_again(world: &mut World) {
    let dropped = bootstrap_random_size(world, &[2, 3, 3, 4]);
    let all = world.desired_nodes.clone();
    world.push_peers_to_all(&exclude_nodes(&all, &[dropped]));
    world.run_up_to(2500);
    if world.draw_bool(0.5) {
        world.wait_for_convergence();
    }
    world.push_peers_to_all(&all);
    world.run(2000);
    require_one_cluster(world);
}

pub fn reuse_a_name(world: &mut World) {
    let wiped = bootstrap_random_size(world, &[2, 3, 3, 3, 5]);
    world.run_up_to(1000);
    world.wipe_node(wiped);
    world.run(3000);
    require_one_cluster(world);
}

pub fn corrupt_one_node(world: &mut World) {
    let node = bootstrap_random_size(world, &[3, 3, 5]);
    world.run_up_to(1500);
    let prefix = world.choose_random(&["identity", "snapshot", "log", "log"]);
    world.flip_bit(node, prefix, None);
    world.run_up_to(500);
    let crash = world.choose_random(&[Crash::Kill, Crash::PowerCut]);
    world.crash_node(node, crash, 2);
    world.run(2500);
    require_one_cluster(world);
}

/// Writes more than a leader retains in memory, so that a lagging follower needs a snapshot.
pub fn force_log_compaction(world: &mut World, node: usize) {
    world.write_large_map(node);
    for _ in 0..6 {
        let site = world.begin_write(node, 900_000);
        let _ = world.run_until(500, |world| world.is_acknowledged(&site));
    }
}

pub fn lag_past_compaction(world: &mut World) {
    let behind = bootstrap_random_size(world, &[3]);
    world.load.large_fraction = 0.0;
    world.power_off(behind, Crash::PowerCut);
    force_log_compaction(world, (behind + 1) % 3);
    world.power_on(behind);
    world.run(2000);
}

/// Changes the peer list repeatedly without waiting. A dropped node receives no further lists.
pub fn churn_membership(world: &mut World) {
    // One node is never dropped, because dropping every node that has data would lose it.
    let retained = bootstrap_random_size(world, &[2, 3, 4]);
    world.allows_intervention = true;
    for _ in 0..world.rng.u8(2..6) {
        let node = world.rng.usize(..NODE_COUNT);
        if !world.desired_nodes.contains(&node) {
            add_node(world, node);
        } else if node != retained {
            world.push_peers_to_all(&exclude_nodes(&world.desired_nodes, &[node]));
        }
        world.run_up_to(1000);
    }
}

/// Corrupts and wipes disks, possibly on a majority of the nodes.
pub fn corrupt_and_wipe_disks(world: &mut World) {
    bootstrap_random_size(world, &[1, 2, 3, 3, 4]);
    world.allows_intervention = true;
    for _ in 0..world.rng.u8(1..5) {
        world.run_up_to(1000);
        let (node, prefix) = (
            world.choose_random(&world.desired_nodes.clone()),
            world.choose_random(&["", "log"]),
        );
        if world.draw_bool(0.3) {
            world.wipe_node(node);
        } else {
            world.flip_bit(node, prefix, None);
            world.crash_node(node, Crash::Kill, 2);
        }
        world.allow_all_losses();
    }
    world.run(1000);
}
