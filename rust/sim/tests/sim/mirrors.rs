//! A node restores a corrupt, truncated or missing file from its mirror.

use waypost_cluster::get_mirror_name;
use waypost_sim::{Corruption, Crash, World};

use crate::support::*;

/// Leaves node 0 with writes in its snapshot and in its log.
fn fill_snapshot_and_log(world: &mut World) {
    stop_writing(world);
    world.write_large_map(0);
    world.run(600);
    write_and_wait(world, 0);
}

/// Corrupts `name` while node 0 is off. The node must restart with the same state, with all of its files.
fn assert_restores(world: &mut World, name: &str, corruption: Corruption) {
    let site = write_and_wait(world, 0);
    let describe = |world: &World| {
        (
            get_member_id(world, 0),
            world.get_served_version(0),
            world.list_files(0),
        )
    };
    let expected = describe(world);
    world.power_off(0, Crash::PowerCut);
    world.corrupt_file(0, name, corruption);
    world.power_on(0);
    assert_converges(world, 2000);
    assert_eq!(describe(world), expected, "{name}, {corruption:?}");
    assert!(world.serves_site(0, &site));
}

#[test]
fn a_single_node_survives_each_corruption_of_each_file_in_turn() {
    run_scenario(2, |world| {
        start_cluster(world, 1);
        fill_snapshot_and_log(world);
        let names = world.list_files(0);
        assert!(names.len() >= 6, "{names:?}");
        for corruption in Corruption::ALL {
            for name in &names {
                assert_restores(world, name, corruption);
            }
        }
    });
}

#[test]
fn a_flipped_bit_in_the_last_record_after_a_power_cut_loses_nothing() {
    run_scenario(8, |world| {
        start_cluster(world, 1);
        stop_writing(world);
        let site = write_and_wait(world, 0);
        world.power_off(0, Crash::PowerCut);
        world.flip_stored_bit(0, "log", &site);
        world.power_on(0);
        assert_converges(world, 2000);
        assert!(world.serves_site(0, &site));
    });
}

#[test]
fn a_crash_at_each_step_of_a_repair_loses_nothing() {
    for change_count in 0..14 {
        run_scenario(2, |world| {
            start_cluster(world, 1);
            fill_snapshot_and_log(world);
            let name = world.choose_random(&["snapshot", "log"]);
            let names = world.list_files(0);
            let name = names.iter().rfind(|it| it.starts_with(name)).unwrap();
            world.power_off(0, Crash::PowerCut);
            world.corrupt_file(0, name, Corruption::Truncated);
            world.schedule_crash(0, change_count, Crash::PowerCut);
            world.power_on(0);
            world.run(600);
        });
    }
}

#[test]
fn the_log_is_mirrored_only_while_the_node_is_the_sole_voter() {
    let find_log_mirror = |world: &World| {
        let mut names = world.list_files(0).into_iter();
        names.find(|name| name.starts_with(&get_mirror_name("log")))
    };
    run_scenario(3, |world| {
        start_cluster(world, 1);
        assert!(find_log_mirror(world).is_some());
        world.start_node(1, &[0, 1]);
        world.push_peers_to_all(&[0, 1]);
        world.wait_for_convergence();
        assert!(world.run_until(1000, |world| find_log_mirror(world).is_none()));
        world.push_peers_to_all(&[0]);
        world.wait_for_convergence();
        world.destroy_node(1);
        stop_writing(world);
        assert!(world.run_until(1000, |world| find_log_mirror(world).is_some()));
        let mirror_name = find_log_mirror(world).unwrap();
        let name = &mirror_name[get_mirror_name("").len()..];
        assert_restores(world, name, Corruption::Missing);
    });
}

#[test]
fn every_node_of_a_cluster_can_lose_its_snapshot_at_once() {
    run_scenario(2, |world| {
        start_cluster(world, 3);
        fill_snapshot_and_log(world);
        for node in 0..3 {
            world.power_off(node, Crash::PowerCut);
            world.corrupt_file(node, "snapshot", Corruption::FlippedBit);
        }
        (0..3).for_each(|node| world.power_on(node));
        assert_converges(world, 3000);
    });
}
