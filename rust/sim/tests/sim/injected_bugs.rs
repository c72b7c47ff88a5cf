//! Each checker detects an injected bug.

use waypost_sim::{Bug, Crash, Invariant, World, run_seed, scenarios, simulate};

use crate::support::start_cluster;

/// Asserts that a subset of the seeds that the tests run reports `bug` as a violation of `invariant`.
#[track_caller]
fn assert_seeds_detect(bug: Bug, invariant: Invariant) {
    let mut failures = (100..400).filter_map(|seed| run_seed(seed, Some(bug)).err());
    let failure = failures
        .find(|failure| failure.invariant == invariant)
        .expect("no seed detected it");
    assert!(
        failure
            .to_string()
            .starts_with(&format!("seed {} violated {invariant}", failure.seed))
    );
}

#[track_caller]
fn assert_scenario_detects(bug: Bug, invariant: Invariant, scenario: impl Fn(&mut World)) {
    simulate(0, None, &scenario).unwrap();
    assert_eq!(
        simulate(0, Some(bug), &scenario).unwrap_err().invariant,
        invariant
    );
}

#[test]
fn a_skipped_sync_is_detected() {
    assert_seeds_detect(Bug::SkippedSync, Invariant::Durable);
}

#[test]
fn an_early_acknowledgement_is_detected() {
    assert_seeds_detect(Bug::EarlyAcknowledgement, Invariant::Durable);
}

#[test]
fn an_unsafe_shrink_is_detected() {
    assert_seeds_detect(Bug::UnsafeShrink, Invariant::Membership);
}

#[test]
fn a_lost_write_is_detected() {
    let failure = simulate(0, None, |world| {
        start_cluster(world, 1);
        world.wipe_node(0);
    });
    assert_eq!(failure.unwrap_err().invariant, Invariant::Durable);
}

#[test]
fn a_write_applied_twice_is_detected() {
    assert_seeds_detect(Bug::NewIdOnResend, Invariant::Linearizable);
}

#[test]
fn a_response_before_publishing_is_detected() {
    assert_seeds_detect(Bug::LatePublish, Invariant::Live);
}

#[test]
fn a_response_before_another_node_publishes_is_detected() {
    let failure = simulate(0, Some(Bug::LatePublishOnIdleNode), |world| {
        world.load.excluded_node = Some(0);
        world.desired_nodes = vec![0, 1, 2];
        (0..3).for_each(|node| world.start_node(node, &[0, 1, 2]));
        world.expect_steady_state();
        world.run(1000);
    });
    assert!(failure.unwrap_err().detail.contains("before n0 served it"));
}

#[test]
fn a_write_failed_by_a_reload_is_detected() {
    assert_seeds_detect(Bug::NoResend, Invariant::Available);
}

#[test]
fn nodes_that_differ_at_one_generation_are_detected() {
    assert_seeds_detect(Bug::DroppedChange, Invariant::Generations);
}

#[test]
fn a_generation_that_goes_back_is_detected() {
    assert_seeds_detect(Bug::UnreportedGeneration, Invariant::Generations);
}

#[test]
fn routes_withdrawn_for_a_disk_fault_are_detected() {
    assert_seeds_detect(Bug::UnpublishOnError, Invariant::Contained);
}

#[test]
fn a_corrupt_node_that_bootstraps_a_cluster_is_detected() {
    assert_seeds_detect(Bug::WipeOnCorruption, Invariant::Contained);
}

fn write_large_log(world: &mut World) {
    start_cluster(world, 1);
    scenarios::force_log_compaction(world, 0);
    scenarios::force_log_compaction(world, 0);
}

#[test]
fn a_log_that_grows_without_bound_is_detected() {
    assert_scenario_detects(Bug::SkippedRemove, Invariant::Bounded, write_large_log);
}

#[test]
fn a_log_that_stays_in_memory_is_detected() {
    let scenario = |world: &mut World| {
        write_large_log(world);
        scenarios::force_log_compaction(world, 0);
    };
    let failure = simulate(0, Some(Bug::LostCheckpoint), scenario).unwrap_err();
    assert!(failure.detail.contains("of log in memory"), "{failure}");
}

#[test]
fn removing_a_node_that_every_file_lists_is_detected() {
    assert_scenario_detects(Bug::MisreadList, Invariant::Membership, |world| {
        start_cluster(world, 3);
        world.push_peers_to_all(&[0, 1, 2]);
        world.run(2500);
    });
}

#[test]
fn a_cluster_that_does_not_converge_is_detected() {
    assert_seeds_detect(Bug::NoRedial, Invariant::Progress);
}

#[test]
fn a_run_with_too_little_load_fails() {
    let failure = simulate(0, None, |world| {
        world.load.interval_ms = None;
        world.bootstrap_cluster(1);
        world.crash_node(0, Crash::PowerCut, 10);
    });
    assert_eq!(failure.unwrap_err().invariant, Invariant::Load);
}
