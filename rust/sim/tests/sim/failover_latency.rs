//! Write latency during leader failover, in simulated time, which measures only the protocol.

use waypost_sim::{Crash, LinkFaults, World};

use crate::support::*;

/// Asserts that every write through a remaining node succeeds in less than `limit_ms`.
fn assert_failover_latency(
    limit_ms: u64,
    leader_stays: bool,
    inject_fault: impl Fn(&mut World, usize),
) {
    run_scenario(100, |world| {
        let size = world.choose_random(&[3, 3, 5]);
        let (leader, _) = start_cluster(world, size);
        world.load.interval_ms = Some(4);
        world.run(30);
        let started_ms = world.now_ms;
        inject_fault(world, leader);
        world.run(limit_ms);
        stop_writing(world);
        for node in (0..size).filter(|&node| leader_stays || node != leader) {
            for latency in world.get_latencies_ms(node, started_ms - 30..world.now_ms) {
                assert!(
                    latency.is_some_and(|ms| ms < limit_ms),
                    "{latency:?} ms on n{node}"
                );
            }
        }
        world.power_on(leader);
    });
}

#[test]
fn a_killed_leader_delays_writes_for_under_150_ms() {
    assert_failover_latency(150, false, |world, leader| {
        world.power_off(leader, Crash::Restart)
    });
}

#[test]
fn a_killed_owner_that_is_replaced_at_once_delays_writes_for_under_150_ms() {
    assert_failover_latency(150, true, |world, leader| {
        world.crash_node(leader, Crash::Kill, 2)
    });
}

#[test]
fn a_leader_that_is_back_before_its_links_close_delays_writes_for_under_150_ms() {
    assert_failover_latency(150, true, |world, leader| {
        world.set_link_faults(LinkFaults {
            close_delay_ms: 20,
            ..LinkFaults::default()
        });
        world.crash_node(leader, Crash::Kill, 2);
    });
}

#[test]
fn an_unresponsive_leader_delays_writes_for_under_700_ms() {
    assert_failover_latency(700, false, |world, leader| {
        world.power_off(leader, Crash::PowerCut)
    });
}

#[test]
fn a_reloaded_leader_delays_writes_for_under_50_ms() {
    assert_failover_latency(50, true, |world, leader| world.reload_node(leader));
}

#[test]
fn reloading_all_nodes_at_once_delays_writes_for_under_150_ms() {
    assert_failover_latency(150, true, |world, _| {
        for node in world.desired_nodes.clone() {
            let delay_ms = world.rng.u64(..8);
            world.schedule_after(delay_ms, move |world| world.reload_node(node));
        }
    });
}
