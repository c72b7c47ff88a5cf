use waypost_sim::{World, enable_trace_logging, simulate};

/// Runs `scenario` for each seed below `seed_count`, with every checker and no random faults.
pub fn run_scenario(seed_count: u64, scenario: impl Fn(&mut World)) {
    for seed in 0..seed_count {
        if let Err(failure) = simulate(seed, None, &scenario) {
            enable_trace_logging();
            simulate(seed, None, &scenario).ok();
            panic!("{failure}");
        }
    }
}

/// Bootstraps a cluster that holds some writes. Returns its leader and a follower.
pub fn start_cluster(world: &mut World, size: usize) -> (usize, usize) {
    world.bootstrap_cluster(size);
    world.run(600);
    world.run_up_to(100);
    let leader = world.find_leader().unwrap();
    (leader, (leader + 1) % size)
}

pub fn accepts_write(world: &mut World, node: usize) -> bool {
    let site = world.begin_write(node, 0);
    world.run_until(4100, |world| world.is_acknowledged(&site))
}

/// Writes through `node`, and returns the new site.
pub fn write_and_wait(world: &mut World, node: usize) -> String {
    let site = world.begin_write(node, 0);
    assert!(world.run_until(4100, |world| world.is_acknowledged(&site)));
    site
}

pub fn stop_writing(world: &mut World) {
    world.load.interval_ms = None;
    world.wait_for_pending_writes();
}

#[track_caller]
pub fn assert_reports_problem(world: &mut World, node: usize, fragment: &str) {
    let is_reported = world.run_until(3000, |world| world.get_problem(node).contains(fragment));
    assert!(is_reported, "n{node} reports {:?}", world.get_problem(node));
}

#[track_caller]
pub fn assert_converges(world: &mut World, limit_ms: u64) {
    let is_converged = world.run_until(limit_ms, World::is_converged);
    assert!(
        is_converged,
        "{:?}",
        world
            .desired_nodes
            .iter()
            .map(|&node| world.get_problem(node))
            .collect::<Vec<_>>()
    );
}

pub fn get_member_id(world: &World, node: usize) -> u64 {
    world.get_replica(node).unwrap().get_membership_version().id
}

pub fn get_cluster_id(world: &World, node: usize) -> u64 {
    world.get_served_version(node).unwrap().0
}
