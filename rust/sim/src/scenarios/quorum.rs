//! Scenarios in which a quorum is lost, or nearly lost.

use waypost_cluster::Role;

use super::{add_node, bootstrap_random_size, exclude_nodes};
use crate::failure::require;
use crate::{Crash, LinkFaults, Load, World};

/// Longer than a cluster waits before it shrinks without a quorum.
pub const SHRINK_MS: u64 = 12_000;

fn bootstrap_and_choose_half(world: &mut World) -> Vec<usize> {
    bootstrap_random_size(world, &[2, 4, 4]);
    world.run_up_to(1000);
    let mut half = world.desired_nodes.clone();
    world.rng.shuffle(&mut half);
    half.truncate(half.len() / 2);
    half
}

/// Half of the nodes are partitioned, and reconnect while the others are removing them.
pub fn reconnect_during_shrink(world: &mut World) {
    let partitioned = bootstrap_and_choose_half(world);
    let all = world.desired_nodes.clone();
    let rest = exclude_nodes(&all, &partitioned);
    world.stop_faults();
    world.isolate_nodes(&partitioned);
    rest.iter().for_each(|&node| world.push_peers(node, &rest));
    world.run(9900);
    for node in rest {
        let max_task_delay_ms = world.choose_random(&[0, 100, 900]);
        world.set_task_delay(node, max_task_delay_ms);
    }
    world.resume_faults();
    world.run_up_to(700);
    world.heal_partitions();
    world.run_up_to(1500);
    world.push_peers_to_all(&all);
}

/// From 2 nodes to 1, or from 4 to 2.
pub fn lose_half(world: &mut World) {
    let destroyed = bootstrap_and_choose_half(world);
    destroyed.iter().for_each(|&node| world.destroy_node(node));
    world.push_peers_to_all(&exclude_nodes(&world.desired_nodes, &destroyed));
    world.run(2000);
    if world.draw_bool(0.7) {
        // Each restart resets the shrink timer, so faults resume only just before it expires.
        world.stop_faults();
        world.run(7900);
        world.resume_faults();
        world.run(2500);
    }
}

/// Makes nodes learn of a commit at different times.
fn lose_frames(world: &mut World) {
    world.disable_random_faults();
    world.set_link_faults(LinkFaults {
        loss: 0.35,
        delay_ms: 10,
        ..LinkFaults::default()
    });
}

/// Two nodes lose the others as soon as they have applied the four-voter membership.
pub fn lose_half_while_growing(world: &mut World) {
    world.bootstrap_cluster(3);
    lose_frames(world);
    let load = std::mem::replace(
        &mut world.load,
        Load {
            interval_ms: Some(8),
            ..Load::default()
        },
    );
    add_node(world, 3);
    let find_informed_followers = |world: &World| -> Vec<_> {
        let statuses = (0..4).map(|node| (node, world.get_status(node)));
        let followers = statuses.filter(|(_, status)| status.role == Role::Follower);
        followers
            .map(|(node, _)| node)
            .filter(|&node| world.get_voters(node).len() == 4)
            .take(2)
            .collect()
    };
    if world.step_until(2, 3000, |world| find_informed_followers(world).len() == 2) {
        let survivors = find_informed_followers(world);
        world.isolate_nodes(&survivors);
        world.load.interval_ms = None;
        world.run(600);
        exclude_nodes(&[0, 1, 2, 3], &survivors)
            .into_iter()
            .for_each(|node| world.destroy_node(node));
        world.push_peers_to_all(&survivors);
    }
    world.wait_for_convergence();
    world.load = load;
    world.run(500);
}

/// The leader is killed just as a fourth node has been removed, which leaves two of three.
pub fn lose_the_leader_while_shrinking(world: &mut World) {
    world.bootstrap_cluster(4);
    lose_frames(world);
    world.push_peers_to_all(&[0, 1, 2]);
    if world.step_until(2, 3000, |world| world.get_voters(3).len() < 4)
        && let Some(leader) = world.find_leader().filter(|&leader| leader != 3)
    {
        world.power_off(leader, Crash::Kill);
        world.stop_faults();
        let site = world.begin_write((leader + 1) % 3, 0);
        let is_acknowledged = world.run_until(4000, |world| world.is_acknowledged(&site));
        require!(
            Durable,
            is_acknowledged,
            "two nodes of three acknowledged no write"
        );
        world.power_on(leader);
    }
    world.run(500);
}

pub fn lose_two_of_three(world: &mut World) {
    let survivor = bootstrap_random_size(world, &[3]);
    world.run_up_to(1000);
    let lost = exclude_nodes(&world.desired_nodes, &[survivor]);
    lost.iter()
        .for_each(|&node| world.power_off(node, Crash::PowerCut));
    world.push_peers_to_all(&[survivor]);
    world.allows_intervention = true;
    world.wait_for_convergence();
    lost.iter()
        .for_each(|&node| world.start_node(node, &[0, 1, 2]));
    world.push_peers_to_all(&[0, 1, 2]);
    world.run(1500);
}

pub fn split_in_halves(world: &mut World) {
    bootstrap_random_size(world, &[2, 4]);
    world.disable_random_faults();
    let all = world.desired_nodes.clone();
    let (left, right) = all.split_at(all.len() / 2);
    let load = world.load.interval_ms.take();
    world.wait_for_pending_writes();
    world.load.interval_ms = load;
    world.isolate_nodes(right);
    for half in [left, right] {
        half.iter().for_each(|&node| world.push_peers(node, half));
    }
    let is_independent = |world: &World, half: &[usize]| {
        world.get_status(half[0]).ready && world.get_voters(half[0]).iter().eq(half)
    };
    let split = world.run_until(2 * SHRINK_MS, |world| {
        is_independent(world, left) && is_independent(world, right)
    });
    require!(Progress, split, "the halves did not each become a cluster");
    world.run(500);
    world.heal_partitions();
    world.push_peers_to_all(&all);
    world.run(2500);
    let are_separate = is_independent(world, left)
        && is_independent(world, right)
        && world.get_problem(0).contains("never merge");
    require!(
        Membership,
        are_separate,
        "the halves merged, or do not report that they never will"
    );
    right.iter().for_each(|&node| world.wipe_node(node));
    world.allow_all_losses();
}

/// An operator runs recovery on any node that permits it, although the others may be healthy.
pub fn recover_on_random_nodes(world: &mut World) {
    let partitioned = bootstrap_random_size(world, &[2, 3, 3, 5]);
    world.allows_intervention = true;
    world.isolate_nodes(&[partitioned]);
    for _ in 0..4 {
        world.run_up_to(800);
        let node = world.choose_random(&world.desired_nodes.clone());
        world.recover_cluster(node).ok();
    }
    world.heal_partitions();
    world.run(1000);
}
