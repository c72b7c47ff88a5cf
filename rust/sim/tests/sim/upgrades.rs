//! Clusters that mix feature levels.

use waypost_model::state::State;
use waypost_sim::{Bug, Crash, Invariant, World, build_feature_command, simulate};

use crate::support::*;

/// Bootstraps a cluster at level 0. Returns its leader and a follower.
fn start_old_cluster(world: &mut World, size: usize) -> (usize, usize) {
    (0..size).for_each(|node| world.install_version(node, 0));
    start_cluster(world, size)
}

fn install_and_wait(world: &mut World, node: usize, level: u32) {
    world.install_version(node, level);
    world.run(600);
    assert_converges(world, 3000);
}

#[track_caller]
fn assert_feature_rejected(world: &mut World, node: usize, expected: &str) {
    let site = world.write_feature(node);
    assert!(world.run_until(3000, |world| world.get_unsupported_message(&site).is_some()));
    assert_eq!(
        world.get_unsupported_message(&site).unwrap(),
        format!("this write needs feature level 1 on every node: {expected}")
    );
    assert!(accepts_write(world, node) && !world.serves_site(node, &site));
    assert_eq!(world.get_status(node).used_feature_level, 0);
}

#[track_caller]
fn assert_feature_accepted(world: &mut World, node: usize) {
    let site = world.write_feature(node);
    assert!(world.run_until(3000, |world| world.is_acknowledged(&site)));
    assert_eq!(world.get_status(node).used_feature_level, 1);
}

#[test]
fn a_follower_of_an_old_leader_rejects_a_feature_until_every_node_is_upgraded() {
    run_scenario(3, |world| {
        let (leader, follower) = start_old_cluster(world, 3);
        let other = 3 - leader - follower;
        install_and_wait(world, follower, 1);
        assert_eq!(world.find_leader(), Some(leader));
        let (low, high) = (leader.min(other), leader.max(other));
        assert_feature_rejected(world, follower, &format!("upgrade n{low}, n{high}"));
        install_and_wait(world, other, 1);
        assert_feature_rejected(world, follower, &format!("upgrade n{leader}"));
        install_and_wait(world, leader, 1);
        assert_feature_accepted(world, follower);
    });
}

#[test]
fn a_node_that_is_downgraded_blocks_the_feature_again() {
    run_scenario(3, |world| {
        start_cluster(world, 3);
        world.install_version(2, 0);
        world.run(5);
        assert_feature_rejected(world, 0, "upgrade n2");
        install_and_wait(world, 2, 1);
        assert_feature_accepted(world, 0);
    });
}

#[test]
fn a_member_that_is_down_blocks_only_the_first_use_of_a_level() {
    run_scenario(3, |world| {
        start_cluster(world, 3);
        world.power_off(2, Crash::Kill);
        world.run(5);
        assert_feature_rejected(world, 0, "start or remove n2 (unreachable, level unknown)");
        world.power_on(2);
        assert_converges(world, 3000);
        assert_feature_accepted(world, 0);
        world.power_off(2, Crash::Kill);
        (0..2).for_each(|node| world.crash_node(node, Crash::PowerCut, 1));
        world.run(3000);
        assert_feature_accepted(world, 1);
        world.power_on(2);
    });
}

#[test]
fn a_write_of_a_feature_waits_for_a_member_that_reloads() {
    run_scenario(6, |world| {
        start_cluster(world, 3);
        let node = world.choose_random(&[0, 1, 2]);
        world.reload_node(node);
        world.run_up_to(10);
        assert_feature_accepted(world, 0);
    });
}

#[test]
fn an_old_learner_or_joining_node_blocks_the_feature() {
    run_scenario(2, |world| {
        start_cluster(world, 3);
        world.install_version(3, 0);
        // Listed by one voter of three, it is not yet a member.
        world.start_node(3, &[0, 1, 2, 3]);
        world.push_peers(0, &[0, 1, 2, 3]);
        world.run(600);
        assert_feature_rejected(world, 0, "upgrade n3");
        world.set_task_delay(3, 900);
        world.push_peers(1, &[0, 1, 2, 3]);
        assert!(world.step_until(1, 3000, |world| world.get_status(2).members.len() == 4));
        assert!(!world.get_status(2).members[3].is_voter);
        assert_feature_rejected(world, 2, "upgrade n3");
        world.push_peers_to_all(&[0, 1, 2, 3]);
    });
}

#[test]
fn an_old_node_that_joins_after_the_first_use_never_votes() {
    run_scenario(3, |world| {
        start_cluster(world, 1);
        assert_feature_accepted(world, 0);
        world.install_version(1, 0);
        world.start_node(1, &[0, 1]);
        world.push_peers_to_all(&[0, 1]);
        world.run(6000);
        assert_reports_problem(world, 0, "the data uses feature level 1: upgrade n1");
        assert_eq!(world.get_voters(0), [0].into());
        assert_feature_accepted(world, 0);
        world.install_version(1, 1);
        assert_converges(world, 5000);
    });
}

#[test]
fn a_node_downgraded_after_the_first_use_keeps_its_identity_and_routes() {
    run_scenario(3, |world| {
        start_cluster(world, 3);
        assert_feature_accepted(world, 0);
        let (id, site) = (get_member_id(world, 2), write_and_wait(world, 2));
        world.install_version(2, 0);
        world.run(3000);
        assert!(world.serves_site(2, &site));
        assert_feature_accepted(world, 1);
        world.install_version(2, 1);
        assert_converges(world, 5000);
        assert_eq!(get_member_id(world, 2), id);
    });
}

#[test]
fn a_backup_with_a_feature_bootstraps_no_cluster_with_old_nodes() {
    run_scenario(2, |world| {
        let mut state = State::default();
        let mut command = build_feature_command();
        command.operations.push(waypost_sim::set_site("restoredx"));
        state.apply(command).unwrap();
        world.import_state(0, 1, state);
        world.install_version(2, 0);
        world.desired_nodes = vec![0, 1, 2];
        (0..3).for_each(|node| world.start_node(node, &[0, 1, 2]));
        world.run(2000);
        assert_reports_problem(world, 0, "the data uses feature level 1: upgrade n2");
        assert!(world.get_status(0).members.is_empty());
        install_and_wait(world, 2, 1);
        assert!(world.serves_site(2, "restoredx"));
    });
}

#[test]
fn a_write_that_skips_the_feature_check_is_detected() {
    let failure = simulate(0, Some(Bug::UncheckedFeature), |world| {
        start_old_cluster(world, 3);
        install_and_wait(world, 0, 1);
        world.write_feature(0);
    });
    let failure = failure.unwrap_err();
    assert_eq!(failure.invariant, Invariant::Available);
    assert!(failure.detail.contains("was sent level 1"), "{failure}");
}
