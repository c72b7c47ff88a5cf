//! `waypost cluster recover`.

use waypost_cluster::get_mirror_name;
use waypost_sim::{Crash, World, scenarios};

use crate::support::*;

/// Recovers, and waits until the node accepts writes under a new cluster id.
fn recover_and_wait(world: &mut World, node: usize) {
    let old = world
        .get_served_version(node)
        .map(|(cluster_id, _)| cluster_id);
    world.recover_cluster(node).unwrap();
    assert!(accepts_write(world, node));
    assert_ne!(Some(get_cluster_id(world, node)), old);
}

fn corrupt_and_restart(world: &mut World, node: usize, prefix: &str, marker: &str) {
    world.flip_bit(node, prefix, Some(marker));
    world.crash_node(node, Crash::PowerCut, 1);
    world.run(10);
}

#[test]
fn recovery_is_rejected_while_the_cluster_has_a_leader() {
    run_scenario(2, |world| {
        let (leader, follower) = start_cluster(world, 3);
        world.start_node(3, &[0, 1, 2, 3]);
        world.run(200);
        for node in [leader, follower] {
            assert!(
                world
                    .recover_cluster(node)
                    .unwrap_err()
                    .contains("has a leader")
            );
        }
        assert!(
            world
                .recover_cluster(3)
                .unwrap_err()
                .contains("never been in a cluster")
        );
        world.block_link(leader, follower);
        assert!(world.run_until(1000, |world| world.get_status(follower).leader.is_none()));
        assert!(
            world
                .recover_cluster(follower)
                .unwrap_err()
                .contains("has a leader")
        );
    });
}

#[test]
fn a_survivor_continues_and_the_old_nodes_rejoin_even_if_they_return_together() {
    run_scenario(10, |world| {
        start_cluster(world, 3);
        stop_writing(world);
        (1..3).for_each(|node| world.power_off(node, Crash::Kill));
        assert_reports_problem(world, 0, "`waypost cluster recover`");
        assert!(
            world
                .get_recovery_risks(0)
                .unwrap()
                .contains("only n1, n2 will be lost")
        );
        recover_and_wait(world, 0);
        world.isolate_nodes(&[0]);
        (1..3).for_each(|node| world.power_on(node));
        world.run_up_to(500);
        world.heal_partitions();
        assert_converges(world, 3000);
    });
}

#[test]
fn a_cluster_that_kept_accepting_writes_does_not_yield_to_a_recovered_node() {
    run_scenario(5, |world| {
        start_cluster(world, 3);
        world.isolate_nodes(&[0]);
        world.run(1500);
        recover_and_wait(world, 0);
        let site = write_and_wait(world, 1);
        world.heal_partitions();
        assert_reports_problem(world, 1, "never merge");
        (1..3).for_each(|node| world.crash_node(node, Crash::Kill, 2));
        world.run(5000);
        assert!(world.serves_site(1, &site) && accepts_write(world, 2));
        world.wipe_node(0);
        world.allow_all_losses();
    });
}

#[test]
fn recovery_names_a_reachable_peer_with_a_better_log() {
    run_scenario(3, |world| {
        start_cluster(world, 5);
        world.isolate_nodes(&[0]);
        let site = write_and_wait(world, 1);
        (2..5).for_each(|node| world.destroy_node(node));
        world.run(1000);
        world.heal_partitions();
        world.push_peers_to_all(&[0, 1]);
        world.run(2000);
        assert!(
            world
                .get_recovery_risks(0)
                .unwrap()
                .contains("n1 holds more")
        );
        assert!(!world.get_recovery_risks(1).unwrap().contains("holds more"));
        recover_and_wait(world, 1);
        assert_converges(world, 5000);
        assert!(world.serves_site(0, &site));
    });
}

#[test]
fn a_fenced_node_whose_surviving_peer_is_lost_can_be_recovered() {
    run_scenario(3, |world| {
        start_cluster(world, 4);
        (2..4).for_each(|node| world.destroy_node(node));
        (0..2).for_each(|node| world.push_peers(node, &[0, 1]));
        world.run(9000);
        // Its next change to its disk would have been its own fence.
        world.schedule_crash(1, 0, Crash::PowerCut);
        assert!(world.step_until(1, 3000, |world| !world.has_scheduled_crash(1)));
        world.destroy_node(1);
        world.push_peers_to_all(&[0]);
        world.run(2 * scenarios::SHRINK_MS);
        assert_reports_problem(world, 0, "`waypost cluster recover`");
        recover_and_wait(world, 0);
    });
}

#[test]
fn a_single_node_with_a_record_corrupt_in_both_copies_loses_only_that_write_and_reports_it() {
    run_scenario(3, |world| {
        start_cluster(world, 1);
        stop_writing(world);
        let [before, lost, after] = [(); 3].map(|()| write_and_wait(world, 0));
        let (_, generation) = world.get_served_version(0).unwrap();
        corrupt_and_restart(world, 0, "log", &lost);
        assert_reports_problem(world, 0, "`waypost cluster recover`");
        world.crash_node(0, Crash::Restart, 1);
        world.run(10);
        assert!(
            world
                .get_recovery_risks(0)
                .unwrap()
                .contains("destroyed 1 log entry")
        );
        recover_and_wait(world, 0);
        assert!(
            world.serves_site(0, &before)
                && !world.serves_site(0, &lost)
                && world.serves_site(0, &after)
        );
        assert_eq!(world.get_served_version(0).unwrap().1, generation);
    });
}

#[test]
fn a_single_node_with_a_corrupt_identity_loses_nothing() {
    run_scenario(3, |world| {
        start_cluster(world, 1);
        let site = write_and_wait(world, 0);
        corrupt_and_restart(world, 0, "identity", "WAYPOST");
        assert!(!world.get_recovery_risks(0).unwrap().contains("destroyed"));
        recover_and_wait(world, 0);
        assert!(world.serves_site(0, &site));
    });
}

#[test]
fn a_node_with_no_readable_snapshot_defers_to_a_peer_or_reports_total_data_loss() {
    run_scenario(3, |world| {
        start_cluster(world, 3);
        world.destroy_node(2);
        corrupt_and_restart(world, 0, "snapshot", "WAYPOST");
        world.run(3000);
        assert!(
            world
                .recover_cluster(0)
                .unwrap_err()
                .contains("of n1: recover there")
        );
        world.destroy_node(1);
        world.push_peers_to_all(&[0]);
        world.run(3000);
        assert!(
            world
                .get_recovery_risks(0)
                .unwrap()
                .contains("no routes at all")
        );
        recover_and_wait(world, 0);
    });
}

#[test]
fn a_removed_node_can_restore_a_cluster_that_was_destroyed() {
    run_scenario(3, |world| {
        start_cluster(world, 2);
        let site = write_and_wait(world, 0);
        world.push_peers_to_all(&[0]);
        assert_reports_problem(world, 1, "it was removed");
        world.destroy_node(0);
        world.push_peers_to_all(&[1]);
        assert_reports_problem(world, 1, "`waypost cluster recover`");
        recover_and_wait(world, 1);
        assert!(world.serves_site(1, &site));
    });
}

#[test]
fn recovery_is_rejected_while_a_node_that_has_recovered_is_about_to_lead() {
    let rejection_count = std::cell::Cell::new(0);
    run_scenario(20, |world| {
        start_cluster(world, 2);
        world.allows_intervention = true;
        let first = world.choose_random(&[0, 1]);
        // It learns that its peer has no leader and loses an election, which delays its next
        // campaign.
        world.block_link(first, 1 - first);
        assert!(world.run_until(2000, |world| {
            (0..2).all(|node| world.get_status(node).leader.is_none())
        }));
        world.run_up_to(200);
        world.recover_cluster(first).unwrap();
        world.heal_partitions();
        let is_rejected = |world: &World| {
            let risks = world.get_recovery_risks(1 - first);
            risks.is_err_and(|cause| cause.contains("has a quorum"))
        };
        rejection_count.set(rejection_count.get() + u32::from(world.run_until(100, is_rejected)));
    });
    assert_ne!(rejection_count.get(), 0);
}

#[test]
fn recovery_restores_each_corrupt_record_from_a_peer_after_a_reboot() {
    for corrupt_count in [2, 3] {
        run_scenario(3, |world| {
            start_cluster(world, 3);
            stop_writing(world);
            let sites = [(); 3].map(|()| write_and_wait(world, 0));
            for (node, site) in sites.iter().enumerate().take(corrupt_count) {
                world.flip_bit(node, "log", Some(site));
            }
            (0..3).for_each(|node| world.crash_node(node, Crash::PowerCut, 1));
            world.run(1000);
            let risks = world.get_recovery_risks(0).unwrap();
            assert!(
                !risks.contains("lost") && !risks.contains("destroyed"),
                "{risks}"
            );
            recover_and_wait(world, 0);
            assert_converges(world, 5000);
            assert!(sites.iter().all(|site| world.serves_site(2, site)));
        });
    }
}

#[test]
fn recovery_on_an_intact_node_that_lags_names_a_corrupt_peer_with_a_longer_log() {
    run_scenario(3, |world| {
        start_cluster(world, 3);
        stop_writing(world);
        let corrupt_site = write_and_wait(world, 0);
        world.power_off(2, Crash::Kill);
        let later_site = write_and_wait(world, 0);
        (0..2).for_each(|node| world.flip_bit(node, "log", Some(&corrupt_site)));
        (0..2).for_each(|node| world.crash_node(node, Crash::PowerCut, 1));
        world.power_on(2);
        world.run(1000);
        assert!(
            world
                .get_recovery_risks(2)
                .unwrap()
                .contains("n0 holds more")
        );
        recover_and_wait(world, 0);
        assert!(world.serves_site(0, &corrupt_site) && world.serves_site(0, &later_site));
    });
}

#[test]
fn a_single_node_recovers_each_record_from_the_copy_in_which_it_is_valid() {
    run_scenario(2, |world| {
        start_cluster(world, 1);
        stop_writing(world);
        let sites = [(); 3].map(|()| write_and_wait(world, 0));
        world.flip_stored_bit(0, &get_mirror_name("log"), &sites[0]);
        world.flip_stored_bit(0, "log", &sites[1]);
        corrupt_and_restart(world, 0, "identity", "WAYPOST");
        recover_and_wait(world, 0);
        assert!(sites.iter().all(|site| world.serves_site(0, site)));
    });
}
