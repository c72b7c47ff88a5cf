//! When a cluster without a quorum shrinks automatically, and when it must not.

use waypost_sim::scenarios::{self, SHRINK_MS};
use waypost_sim::{Crash, World};

use crate::support::*;

fn destroy_and_unlist(world: &mut World, size: usize, survivor_count: usize) {
    start_cluster(world, size);
    (survivor_count..size).for_each(|node| world.destroy_node(node));
    world.desired_nodes = (0..survivor_count).collect();
    (0..survivor_count).for_each(|node| world.push_peers(node, &world.desired_nodes.clone()));
}

fn assert_shrinks_after_ten_seconds(size: usize) {
    run_scenario(6, |world| {
        destroy_and_unlist(world, size, size / 2);
        let (id, destroyed_ms) = (get_cluster_id(world, 0), world.now_ms);
        assert_reports_problem(world, 0, "by itself");
        world.run(destroyed_ms + 9900 - world.now_ms);
        assert_eq!(world.get_voters(0).len(), size);
        assert_converges(world, 1500);
        assert_eq!(get_cluster_id(world, 0), id);
    });
}

#[test]
fn two_nodes_become_one() {
    assert_shrinks_after_ten_seconds(2);
}

#[test]
fn four_nodes_become_two() {
    assert_shrinks_after_ten_seconds(4);
}

#[test]
fn three_nodes_do_not_become_one_and_status_suggests_recovery() {
    run_scenario(3, |world| {
        destroy_and_unlist(world, 3, 1);
        world.run(3 * SHRINK_MS);
        assert!(!accepts_write(world, 0));
        assert_reports_problem(world, 0, "`waypost cluster recover`");
        world.allows_intervention = true;
    });
}

#[test]
fn the_survivor_with_the_best_log_wins() {
    run_scenario(8, |world| {
        start_cluster(world, 4);
        let behind = world.rng.usize(..2);
        world.isolate_nodes(&[behind]);
        let site = write_and_wait(world, 1 - behind);
        (2..4).for_each(|node| world.destroy_node(node));
        world.heal_partitions();
        world.push_peers_to_all(&[0, 1]);
        assert_converges(world, SHRINK_MS + 1500);
        assert!(world.serves_site(behind, &site));
    });
}

#[test]
fn a_write_that_follows_a_promotion_is_on_any_half_of_the_new_voters() {
    let shrink_count = std::cell::Cell::new(0);
    run_scenario(6, |world| {
        start_cluster(world, 3);
        stop_writing(world);
        world.push_peers_to_all(&[0, 1, 2, 3]);
        world.run(2000);
        let leader = world.find_leader().unwrap();
        let (observer, partner, new) = ((leader + 1) % 3, (leader + 2) % 3, 3);
        world.start_node(new, &[0, 1, 2, 3]);
        assert!(world.step_until(1, 1000, |world| world.get_status(leader).members.len() == 4));
        // The promotion reaches every node, and its commit waits for the partner.
        world.suspend_node(partner);
        world.block_link(observer, leader);
        world.run(220);
        world.isolate_nodes(&[observer, new]);
        world.begin_write(leader, 0);
        world.run(5);
        world.resume_node(partner);
        world.run(10);
        // Heartbeats carry the commit index, but neither node can request the write.
        world.heal_partitions();
        [observer, new]
            .iter()
            .for_each(|&node| world.block_link(node, leader));
        world.run(100);
        world.isolate_nodes(&[observer, new]);
        world.wait_for_pending_writes();
        world.run(200);
        if [observer, new]
            .iter()
            .any(|&node| world.get_voters(node).len() < 4)
        {
            return;
        }
        shrink_count.set(shrink_count.get() + 1);
        [leader, partner]
            .iter()
            .for_each(|&node| world.destroy_node(node));
        world.push_peers_to_all(&[observer, new]);
    });
    assert!(shrink_count.get() > 0);
}

#[test]
fn nothing_shrinks_while_a_survivor_lists_a_dropped_voter() {
    run_scenario(3, |world| {
        destroy_and_unlist(world, 4, 2);
        world.push_peers(1, &[0, 1, 2]);
        world.run(3 * SHRINK_MS);
        assert_eq!(world.find_leader(), None);
        world.push_peers(1, &[0, 1]);
    });
}

#[test]
fn nothing_shrinks_while_the_survivors_are_out_of_contact() {
    run_scenario(3, |world| {
        destroy_and_unlist(world, 4, 2);
        world.isolate_nodes(&[0]);
        world.run(3 * SHRINK_MS);
        assert_eq!(world.find_leader(), None);
    });
}

#[test]
fn nothing_shrinks_when_a_survivor_has_lost_its_disk() {
    run_scenario(3, |world| {
        destroy_and_unlist(world, 4, 2);
        world.wipe_node(1);
        world.run(3 * SHRINK_MS);
        assert_eq!(world.find_leader(), None);
        assert_reports_problem(world, 0, "`waypost cluster recover`");
        assert_reports_problem(world, 1, "`waypost cluster recover` on n0");
        world.allows_intervention = true;
    });
}

#[test]
fn a_voter_whose_name_responds_with_another_identity_counts_as_dropped() {
    run_scenario(3, |world| {
        start_cluster(world, 2);
        world.wipe_node(1);
        assert_converges(world, SHRINK_MS);
    });
}

#[test]
fn nodes_of_the_old_epoch_rejoin_when_listed_again() {
    run_scenario(4, |world| {
        start_cluster(world, 4);
        world.isolate_nodes(&[2, 3]);
        world.push_peers_to_all(&[0, 1]);
        assert_converges(world, SHRINK_MS + 1500);
        world.heal_partitions();
        assert_reports_problem(world, 2, "continued without");
        world.push_peers_to_all(&[0, 1, 2, 3]);
        assert_converges(world, 6000);
    });
}

#[test]
fn voters_that_return_while_the_rest_are_shrinking_lose_no_write() {
    run_scenario(30, scenarios::reconnect_during_shrink);
}

#[test]
fn a_power_cut_at_each_step_of_shrinking_loses_nothing() {
    for (node, mutation_count) in
        (0..2).flat_map(|node| (0..24).map(move |mutation_count| (node, mutation_count)))
    {
        run_scenario(1, |world| {
            destroy_and_unlist(world, 4, 2);
            world.run(9900);
            world.schedule_crash(node, mutation_count, Crash::PowerCut);
            assert!(world.run_until(2000, |world| !world.has_scheduled_crash(node)));
            assert_converges(world, SHRINK_MS);
        });
    }
}

#[test]
fn two_partitioned_halves_become_two_clusters_and_never_merge() {
    run_scenario(4, scenarios::split_in_halves);
}

#[test]
fn a_node_that_moves_to_the_other_half_serves_that_half_even_at_a_lower_generation() {
    run_scenario(4, |world| {
        start_cluster(world, 4);
        stop_writing(world);
        let original_id = get_cluster_id(world, 0);
        world.isolate_nodes(&[2, 3]);
        for (node, half) in [(0, [0, 1]), (1, [0, 1]), (2, [2, 3]), (3, [2, 3])] {
            world.push_peers(node, &half);
        }
        world.run(SHRINK_MS);
        assert_eq!(get_cluster_id(world, 0), original_id);
        assert_ne!(get_cluster_id(world, 2), original_id);
        let site = write_and_wait(world, 0);
        let [other_site, ..] = [(); 3].map(|()| write_and_wait(world, 2));
        world.push_peers(2, &[2]);
        assert_reports_problem(world, 3, "it was removed");
        world.destroy_node(2);
        world.allow_all_losses();
        world.heal_partitions();
        world.push_peers_to_all(&[0, 1, 3]);
        assert_converges(world, 4000);
        assert!(world.serves_site(3, &site) && !world.serves_site(3, &other_site));
    });
}
