//! Full disks, I/O errors and corruption.

use waypost_sim::{Crash, scenarios};

use crate::support::*;

#[test]
fn a_full_disk_stops_replication_but_not_traffic() {
    run_scenario(2, |world| {
        let (leader, full) = start_cluster(world, 3);
        let site = write_and_wait(world, leader);
        world.set_disk_full(full, true);
        scenarios::force_log_compaction(world, leader);
        world.crash_node(full, Crash::Restart, 1);
        world.run(3000);
        assert!(world.serves_site(full, &site) && accepts_write(world, leader));
        world.set_disk_full(full, false);
        assert_converges(world, 4000);
    });
}

#[test]
fn a_sync_that_fails_at_each_step_of_starting_a_segment_corrupts_nothing() {
    for sync_count in 0..12 {
        run_scenario(1, |world| {
            start_cluster(world, 1);
            stop_writing(world);
            world.begin_write(0, 450_000);
            world.run(100);
            world.fail_sync(0, sync_count);
            world.begin_write(0, 700_000);
            if world.step_until(1, 100, |world| world.get_replica(0).is_none()) {
                world.stop_faults();
                // No checkpoint may come in time to make the sealed segment obsolete.
                world.set_task_delay(0, 900);
                world.run(2);
            }
            world.crash_node(0, Crash::PowerCut, 1);
            world.stop_faults();
            assert_converges(world, 1000);
        });
    }
}

#[test]
fn a_node_with_a_corrupt_file_quarantines_it_and_rejoins_as_a_new_member() {
    for prefix in ["identity", "snapshot", "log"] {
        run_scenario(2, |world| {
            let (_, node) = start_cluster(world, 3);
            let (old, site) = (get_member_id(world, node), write_and_wait(world, node));
            world.flip_bit(
                node,
                prefix,
                Some(if prefix == "log" { &site } else { "WAYPOST" }),
            );
            world.crash_node(node, Crash::Kill, 1);
            world.run(5);
            assert!(world.serves_site(node, &site) && world.has_quarantined_files(node));
            assert_converges(world, 3000);
            assert_ne!(get_member_id(world, node), old);
        });
    }
}

#[test]
fn a_leader_whose_snapshot_is_corrupt_writes_another_for_a_follower() {
    run_scenario(2, |world| {
        let (leader, follower) = start_cluster(world, 3);
        stop_writing(world);
        world.power_off(follower, Crash::Kill);
        scenarios::force_log_compaction(world, leader);
        world.run(100);
        world.flip_bit(leader, "snapshot", Some("example"));
        world.power_on(follower);
        assert_converges(world, 4000);
    });
}

#[test]
fn a_follower_restored_from_an_old_backup_rejoins_as_a_new_member() {
    run_scenario(3, |world| {
        let (_, node) = start_cluster(world, 3);
        let (old, restore) = (get_member_id(world, node), world.back_up_disk(node));
        world.run(500);
        restore(world);
        world.run(100);
        assert_converges(world, 3000);
        assert_ne!(get_member_id(world, node), old);
    });
}

#[test]
fn a_removed_node_keeps_its_last_routes_through_a_power_cut() {
    run_scenario(6, |world| {
        start_cluster(world, 3);
        stop_writing(world);
        write_and_wait(world, 0);
        // It learns of its removal from a report, so no later entry syncs its log.
        world.isolate_nodes(&[2]);
        (0..2).for_each(|node| world.push_peers(node, &[0, 1]));
        world.desired_nodes = vec![0, 1];
        assert_converges(world, 3000);
        world.heal_partitions();
        world.run(1500);
        let served = world.get_served_version(2);
        world.crash_node(2, Crash::PowerCut, 1);
        world.run(5);
        assert_eq!(world.get_served_version(2), served);
    });
}
