//! Peer list changes and the memberships that must result.

use waypost_sim::{Crash, World, scenarios};

use crate::support::*;

#[test]
fn a_first_node_that_lists_only_itself_bootstraps_a_cluster() {
    run_scenario(3, |world| {
        world.desired_nodes = vec![0];
        world.start_node(0, &[0]);
        assert_converges(world, 100);
        world.run(500);
    });
}

#[test]
fn a_node_listed_forty_minutes_early_does_not_vote_until_it_has_caught_up() {
    run_scenario(1, |world| {
        start_cluster(world, 1);
        world.push_peers(0, &[0, 1]);
        world.load.interval_ms = Some(2000);
        world.run(40 * 60_000);
        assert_eq!(world.get_status(0).members.len(), 1);
        world.load.interval_ms = Some(5);
        world.start_node(1, &[0, 1]);
        world.desired_nodes = vec![0, 1];
        assert!(world.step_until(1, 5000, |world| world.get_status(0).members.len() == 2));
        assert_eq!(world.get_voters(0).len(), 1);
        assert_converges(world, 5000);
        stop_writing(world);
        let writes = world.get_latencies_ms(0, 0..world.now_ms);
        assert!(
            writes
                .iter()
                .all(|latency| latency.is_some_and(|ms| ms < 50))
        );
    });
}

#[test]
fn an_empty_node_given_the_full_list_first_bootstraps_nothing() {
    run_scenario(3, |world| {
        start_cluster(world, 2);
        world.isolate_nodes(&[2]);
        world.start_node(2, &[0, 1, 2]);
        world.run(15_000);
        assert_reports_problem(world, 2, "waiting to hear from n0, n1");
        world.heal_partitions();
        assert_reports_problem(world, 2, "to list this node");
        assert_eq!(world.get_served_version(2), None);
        world.push_peers_to_all(&[0, 1, 2]);
        assert_converges(world, 3000);
        assert_eq!(world.get_bootstrap_count(), 1);
    });
}

#[test]
fn empty_nodes_bootstrap_one_cluster_once_all_respond_with_the_same_list() {
    run_scenario(5, |world| {
        world.start_node(1, &[0, 1, 2]);
        world.start_node(0, &[0, 1, 2]);
        world.run(2000);
        world.start_node(2, &[0, 1, 2, 3]);
        world.run(2000);
        assert_reports_problem(world, 0, "n2 to hold the same list");
        assert_eq!(world.get_bootstrap_count(), 0);
        world.push_peers_to_all(&[0, 1, 2]);
        assert_converges(world, 3000);
        assert_eq!(world.get_bootstrap_count(), 1);
    });
}

#[test]
fn the_latest_import_becomes_the_cluster_state() {
    run_scenario(5, scenarios::bootstrap_from_imports);
}

#[test]
fn an_import_is_not_discarded_for_a_bootstrap_peers_empty_cluster() {
    run_scenario(3, |world| {
        world.load.interval_ms = None;
        world.import_sites(0, 1, 5);
        world.start_node(0, &[0, 1]);
        world.start_node(1, &[0, 1]);
        assert!(world.step_until(1, 1000, |world| world.get_bootstrap_count() == 1));
        world.isolate_nodes(&[1]);
        world.push_peers(1, &[1]);
        assert!(world.run_until(2000, |world| world.get_bootstrap_count() == 2));
        world.heal_partitions();
        world.push_peers_to_all(&[0, 1]);
        assert_converges(world, 15_000);
        assert!(world.serves_site(1, "import4x"));
        world.load.interval_ms = Some(10);
    });
}

/// Node 0 leads an empty cluster, and node 1 has an import. Both list node 2, which is not running.
fn start_empty_cluster_and_import(world: &mut World) {
    world.load.interval_ms = None;
    world.start_node(0, &[0]);
    world.run(200);
    world.push_peers(0, &[0, 1, 2]);
    world.import_sites(1, 1, 9);
    world.start_node(1, &[0, 1, 2]);
    assert_reports_problem(world, 1, "waiting for n2, which may have a newer import");
}

#[test]
fn an_empty_cluster_holds_writes_until_it_has_the_highest_ranked_import() {
    for (mutation_term, expected_node, expected_count) in [(2, 2, 7), (0, 1, 9)] {
        run_scenario(3, |world| {
            start_empty_cluster_and_import(world);
            assert_reports_problem(world, 0, "writes wait for the import or backup of n1");
            world.crash_node(1, Crash::Restart, 1000);
            assert!(!accepts_write(world, 0));
            world.import_sites(2, mutation_term, 7);
            world.start_node(2, &[0, 1, 2]);
            world.run(1000);
            // The node that has joined must still report its import after a reload.
            world.reload_node(expected_node);
            world.run(1000);
            let has_joined = |node| world.get_status(node).leader.is_some();
            assert!(has_joined(expected_node) && !has_joined(3 - expected_node));
            let site = world.begin_write(0, 0);
            world.run(100);
            world.propose_import(expected_node);
            world.desired_nodes = vec![0, 1, 2];
            assert_converges(world, 3000);
            assert!(world.is_acknowledged(&site));
            assert_eq!(world.get_served_version(0).unwrap().1, expected_count + 1);
            world.load.interval_ms = Some(10);
        });
    }
}

#[test]
fn an_import_stops_waiting_for_a_dead_node_once_it_is_unlisted() {
    run_scenario(2, |world| {
        start_empty_cluster_and_import(world);
        world.push_peers_to_all(&[0, 1]);
        assert!(world.run_until(3000, |world| world.get_voters(1).len() == 2));
        world.run(2000);
        world.propose_import(1);
        assert_converges(world, 3000);
        assert!(world.serves_site(0, "import8x"));
        world.load.interval_ms = Some(10);
    });
}

fn start_two_single_nodes(world: &mut World) {
    world.load.interval_ms = None;
    (0..2).for_each(|node| world.start_node(node, &[node]));
    world.run(200);
}

#[test]
fn a_single_node_with_no_write_yields_to_one_with_data() {
    run_scenario(6, |world| {
        start_two_single_nodes(world);
        let used = world.rng.usize(..2);
        let (site, expected_id) = (write_and_wait(world, used), get_cluster_id(world, used));
        world.push_peers_to_all(&[0, 1]);
        assert_converges(world, 3000);
        assert!(
            world.serves_site(1 - used, &site) && get_cluster_id(world, 1 - used) == expected_id
        );
        world.load.interval_ms = Some(10);
    });
}

#[test]
fn of_two_empty_clusters_the_higher_id_yields() {
    run_scenario(6, |world| {
        start_two_single_nodes(world);
        let lower = get_cluster_id(world, 0).min(get_cluster_id(world, 1));
        world.push_peers_to_all(&[0, 1]);
        assert_converges(world, 3000);
        assert_eq!(
            [get_cluster_id(world, 0), get_cluster_id(world, 1)],
            [lower; 2]
        );
        world.load.interval_ms = Some(10);
    });
}

#[test]
fn two_clusters_that_both_hold_data_never_merge_and_report_it() {
    run_scenario(3, |world| {
        start_two_single_nodes(world);
        let sites = [write_and_wait(world, 0), write_and_wait(world, 1)];
        world.push_peers_to_all(&[0, 1]);
        world.run(15_000);
        for node in 0..2 {
            assert_reports_problem(world, node, "never merge");
            assert!(
                world.serves_site(node, &sites[node]) && !world.serves_site(node, &sites[1 - node])
            );
        }
        (world.allows_intervention, world.load.interval_ms) = (true, Some(10));
    });
}

#[test]
fn a_node_destroyed_and_then_unlisted_is_removed() {
    run_scenario(6, |world| {
        let (leader, follower) = start_cluster(world, 3);
        let destroyed = world.choose_random(&[leader, follower]);
        world.destroy_node(destroyed);
        world.run(2000);
        assert_eq!(world.get_voters((destroyed + 1) % 3).len(), 3);
        world.push_peers_to_all(&scenarios::exclude_nodes(&[0, 1, 2], &[destroyed]));
        assert_converges(world, 2000);
    });
}

#[test]
fn no_single_list_decides_membership_not_even_the_leaders() {
    run_scenario(3, |world| {
        let (leader, follower) = start_cluster(world, 3);
        world.start_node(3, &[0, 1, 2, 3]);
        world.push_peers(
            leader,
            &scenarios::exclude_nodes(&[0, 1, 2, 3], &[follower]),
        );
        world.run(3000);
        assert!(world.get_voters(leader).iter().eq(&[0, 1, 2]));
        world.push_peers_to_all(&[0, 1, 2]);
    });
}

#[test]
fn no_step_leaves_less_than_a_majority_in_sync() {
    run_scenario(3, |world| {
        let (leader, dropped) = start_cluster(world, 4);
        let rest = scenarios::exclude_nodes(&[0, 1, 2, 3], &[dropped]);
        let stalled = scenarios::exclude_nodes(&rest, &[leader]);
        stalled
            .iter()
            .for_each(|&node| world.set_memory_full(node, true));
        world.run(1000);
        stalled
            .iter()
            .for_each(|&node| world.push_peers(node, &rest));
        world.run(3000);
        assert_eq!(world.get_voters(leader).len(), 4);
        world.stop_faults();
        assert!(world.run_until(2000, |world| world.get_voters(leader).len() == 3));
        world.push_peers_to_all(&rest);
    });
}

#[test]
fn a_dropped_node_that_still_runs_causes_no_election_and_rejoins_automatically() {
    run_scenario(6, |world| {
        let (leader, follower) = start_cluster(world, 3);
        let dropped = world.choose_random(&[leader, follower]);
        let (site, rest) = (
            write_and_wait(world, dropped),
            scenarios::exclude_nodes(&[0, 1, 2], &[dropped]),
        );
        world.push_peers_to_all(&rest);
        assert_converges(world, 2500);
        world.run(500);
        let term = world.get_status(rest[0]).term;
        world.run(15_000);
        assert_eq!(world.get_status(rest[0]).term, term);
        assert!(world.serves_site(dropped, &site) && !world.get_status(dropped).ready);
        rest.iter()
            .for_each(|&node| world.push_peers(node, &[0, 1, 2]));
        world.desired_nodes = vec![0, 1, 2];
        assert_converges(world, 2000);
    });
}

#[test]
fn a_removed_node_stays_until_the_rest_can_elect_without_it() {
    run_scenario(40, scenarios::lose_the_leader_while_shrinking);
}

#[test]
fn a_name_reused_on_an_empty_disk_is_a_new_member() {
    run_scenario(6, |world| {
        let (leader, follower) = start_cluster(world, 3);
        let node = world.choose_random(&[leader, follower]);
        let old = get_member_id(world, node);
        world.wipe_node(node);
        assert_converges(world, 3000);
        assert!(get_member_id(world, node) != old && world.get_bootstrap_count() == 1);
    });
}
