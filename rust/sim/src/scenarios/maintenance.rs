//! Rolling upgrades, and a single node whose files are corrupted one at a time.

use super::bootstrap_random_size;
use crate::failure::require;
use crate::{Corruption, Crash, NODE_COUNT, World};

pub fn upgrade_one_node_at_a_time(world: &mut World) {
    (0..NODE_COUNT).for_each(|node| world.install_version(node, 0));
    let last = bootstrap_random_size(world, &[2, 3, 3, 5]);
    let others = super::exclude_nodes(&world.desired_nodes, &[last]);
    for _ in 0..4 {
        let node = world.choose_random(&others);
        world.install_version(node, 1);
        world.run_up_to(500);
        world.write_feature(node);
        world.run_up_to(500);
        if world.draw_bool(0.3) {
            world.install_version(node, 0);
        }
    }
    world.wait_for_convergence();
    // These writes race the remaining upgrades. No node may be sent one that it cannot apply.
    for node in others.iter().copied().chain([last]) {
        world.install_version(node, 1);
        world.write_feature(others[0]);
        world.run_up_to(500);
    }
    world.disable_random_faults();
    world.wait_for_convergence();
    let site = world.write_feature(last);
    let is_acknowledged = world.run_until(4000, |world| world.is_acknowledged(&site));
    require!(
        Available,
        is_acknowledged,
        "a fully upgraded cluster did not acknowledge {site}"
    );
}

/// Every checker stays strict: the node may lose nothing, and may need no operator.
pub fn corrupt_single_node_cluster(world: &mut World) {
    world.bootstrap_cluster(1);
    for _ in 0..4 {
        world.run_up_to(1000);
        let crash = world.choose_random(&[Crash::Kill, Crash::Restart, Crash::PowerCut]);
        world.power_off(0, crash);
        let names = world.list_files(0);
        let (index, corruption) = (
            world.rng.usize(..names.len()),
            world.choose_random(&Corruption::ALL),
        );
        world.corrupt_file(0, &names[index], corruption);
        world.power_on(0);
        world.wait_for_convergence();
    }
}
