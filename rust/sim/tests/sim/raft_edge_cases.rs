//! Known edge cases for users of Raft.

use waypost_sim::{Crash, LinkFaults, World, scenarios};

use crate::support::*;

#[test]
fn a_learner_added_after_compaction_catches_up_with_no_further_write() {
    run_scenario(3, |world| {
        let (leader, _) = start_cluster(world, 3);
        scenarios::force_log_compaction(world, leader);
        stop_writing(world);
        let served = world.get_served_version(leader);
        world.start_node(3, &[0, 1, 2, 3]);
        world.push_peers_to_all(&[0, 1, 2, 3]);
        assert_converges(world, 3000);
        assert_eq!(world.get_served_version(3), served);
    });
}

/// Crashes `node` at each change to its disk in turn, from its start until it has caught up.
fn crash_at_each_step(prepare: impl Fn(&mut World) -> usize) {
    for crash in [Crash::Kill, Crash::PowerCut] {
        let crash_was_skipped = std::cell::Cell::new(false);
        let steps = (0..).take_while(|&mutation_count| {
            run_scenario(1, |world| {
                let node = prepare(world);
                world.schedule_crash(node, mutation_count, crash);
                world.power_on(node);
                assert!(
                    world.step_until(1, 5000, |world| !world.has_scheduled_crash(node)
                        || world.is_converged())
                );
                crash_was_skipped.set(world.has_scheduled_crash(node));
                for crash in [crash, Crash::PowerCut] {
                    assert!(world.step_until(1, 1000, |world| world.get_replica(node).is_some()));
                    world.crash_node(node, crash, 1);
                }
                world.stop_faults();
                assert_converges(world, 5000);
                assert!(!world.has_quarantined_files(node));
            });
            !crash_was_skipped.get()
        });
        assert!(steps.count() > 12);
    }
}

#[test]
fn a_follower_killed_at_each_step_of_a_snapshot_install_restarts_twice() {
    crash_at_each_step(|world| {
        let (leader, follower) = start_cluster(world, 3);
        stop_writing(world);
        world.power_off(follower, Crash::Kill);
        scenarios::force_log_compaction(world, leader);
        follower
    });
}

#[test]
fn a_new_node_killed_at_each_step_of_joining_restarts_twice() {
    crash_at_each_step(|world| {
        start_cluster(world, 2);
        stop_writing(world);
        world.push_peers(2, &[0, 1, 2]);
        world.push_peers_to_all(&[0, 1, 2]);
        2
    });
}

#[test]
fn a_membership_change_that_arrives_after_a_newer_snapshot_is_not_applied_again() {
    run_scenario(5, |world| {
        let (leader, behind) = start_cluster(world, 3);
        // Its applier and its frames both lag, so the addition reaches it after the snapshot does.
        world.set_task_delay(behind, 900);
        world.set_link_faults(LinkFaults {
            duplication: 0.5,
            ..LinkFaults::default()
        });
        world.start_node(3, &[0, 1, 2, 3]);
        (0..3).for_each(|node| world.push_peers(node, &[0, 1, 2, 3]));
        assert!(world.run_until(3000, |world| world.get_voters(behind).len() == 4));
        world.isolate_nodes(&[behind]);
        (0..3).for_each(|node| world.push_peers(node, &[0, 1, 2]));
        assert!(world.run_until(3000, |world| world.get_voters(leader).len() == 3));
        scenarios::force_log_compaction(world, leader);
        assert_eq!(world.get_voters(behind).len(), 4);
        world.heal_partitions();
        assert!(world.run_until(5000, |world| world.get_voters(behind).len() == 3));
        world.run(1000);
        world.crash_node(behind, Crash::Kill, 1);
        world.run(2);
        assert!(world.get_voters(behind).iter().eq(&[0, 1, 2]));
    });
}

#[test]
fn a_higher_term_on_one_side_and_a_longer_log_on_the_other_still_elect() {
    run_scenario(10, |world| {
        let (long, _) = start_cluster(world, 3);
        stop_writing(world);
        world.set_link_faults(LinkFaults {
            delay_ms: 20,
            ..LinkFaults::default()
        });
        world.isolate_nodes(&[long]);
        let sites = [(); 5].map(|()| world.begin_write(long, 0));
        let term = world.get_status(long).term;
        let others = [(long + 1) % 3, (long + 2) % 3];
        let find_higher_term_node = |world: &World| {
            others
                .into_iter()
                .find(|&node| world.get_status(node).term > term)
        };
        assert!(world.step_until(1, 3000, |world| find_higher_term_node(world).is_some()));
        // The election is interrupted, so the higher term has no log entry.
        let high = find_higher_term_node(world).unwrap();
        let third = 3 - long - high;
        world.power_off(third, Crash::Kill);
        world.run(1000);
        world.crash_node(long, Crash::Restart, 1);
        world.stop_faults();
        assert!(accepts_write(world, high));
        assert!(sites.iter().all(|site| world.serves_site(high, site)));
        world.power_on(third);
    });
}

#[test]
fn a_wiped_follower_under_its_old_name_does_not_vote_with_its_old_identity() {
    run_scenario(5, |world| {
        let (leader, wiped) = start_cluster(world, 3);
        let (behind, old) = (3 - leader - wiped, get_member_id(world, wiped));
        world.isolate_nodes(&[behind]);
        let site = write_and_wait(world, leader);
        world.power_off(leader, Crash::PowerCut);
        world.wipe_node(wiped);
        world.heal_partitions();
        world.run(500);
        assert!(!accepts_write(world, behind) && world.find_leader().is_none());
        assert_ne!(get_member_id(world, wiped), old);
        world.power_on(leader);
        assert_converges(world, 5000);
        assert!(world.serves_site(wiped, &site) && world.serves_site(behind, &site));
    });
}

#[test]
fn a_returning_node_does_not_replace_the_leader() {
    run_scenario(5, |world| {
        let (leader, follower) = start_cluster(world, 3);
        let term = world.get_status(leader).term;
        world.isolate_nodes(&[follower]);
        world.run(3000);
        world.heal_partitions();
        assert_converges(world, 2000);
        assert_eq!(
            (world.find_leader(), world.get_status(leader).term),
            (Some(leader), term)
        );
    });
}

#[test]
fn a_follower_catches_up_while_the_log_is_compacted_several_times_a_second() {
    run_scenario(1, |world| {
        let (leader, follower) = start_cluster(world, 3);
        world.power_off(follower, Crash::Kill);
        scenarios::force_log_compaction(world, leader);
        (world.load.large_fraction, world.load.interval_ms) = (1.0, Some(40));
        world.power_on(follower);
        assert_converges(world, 1000);
    });
}

#[test]
fn a_high_latency_learner_is_promoted_under_writes_that_keep_it_lagging() {
    run_scenario(3, |world| {
        start_cluster(world, 1);
        world.set_link_faults(LinkFaults {
            delay_ms: 40,
            ..LinkFaults::default()
        });
        world.load.interval_ms = Some(2);
        world.start_node(1, &[0, 1]);
        world.push_peers(0, &[0, 1]);
        world.desired_nodes = vec![0, 1];
        assert_converges(world, 2000);
        world.load.interval_ms = Some(40);
    });
}

#[test]
fn the_cost_of_a_write_does_not_grow_with_the_map() {
    let measure_written_bytes = |sites| {
        let bytes = std::cell::Cell::new(0);
        run_scenario(1, |world| {
            world.import_sites(0, 1, sites);
            start_cluster(world, 1);
            let before = world.get_written_bytes(0);
            for _ in 0..200 {
                world.begin_write(0, 100_000);
                world.run(20);
            }
            bytes.set(world.get_written_bytes(0) - before);
        });
        bytes.get()
    };
    // Both sizes exceed the threshold at which the checkpoint interval starts to grow.
    assert!(measure_written_bytes(400_000) < measure_written_bytes(130_000) * 5 / 4);
}
