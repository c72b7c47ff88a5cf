//! Reloads under load. Every config change is applied by a reload.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use waypost_e2e::{Cluster, Node, Origin, format_site_host, process, wait_for, wait_until};

use crate::writers::WriteLoad;

/// Returns the threads, descriptors and heap KiB of the master and its workers. The owner's heap is
/// excluded, because it holds the history, which is expected to grow.
fn measure_resource_usage(node: &Node) -> [u64; 3] {
    let workers = wait_for("the old workers to exit", || {
        Some(node.list_worker_pids()).filter(|workers| workers.len() == 2)
    });
    let owner = node.get_owner_pid();
    let sum_over_processes = |metric: &dyn Fn(i32) -> u64| {
        workers
            .iter()
            .chain([&node.get_master_pid()])
            .map(|&pid| metric(pid))
            .sum()
    };
    [
        sum_over_processes(&|pid| process::read_status_field(pid, "Threads")),
        sum_over_processes(&process::count_descriptors),
        sum_over_processes(&|pid| {
            u64::from(pid != owner) * process::read_status_field(pid, "RssAnon")
        }),
    ]
}

fn reload_under_load(times: usize) {
    let (cluster, origin) = (Cluster::start(3), Origin::start("a"));
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    let (reloaded, done) = (nodes[0], AtomicBool::new(false));
    reloaded.set_site("erp", origin.address).expect(200);
    // The first few reloads grow the master's heap to the size of two configs.
    (0..4).for_each(|_| reloaded.reload());
    let before = measure_resource_usage(reloaded);

    let writes = WriteLoad::run_during(&nodes, |writes| {
        thread::scope(|scope| {
            for fetch in [Node::fetch_http, Node::fetch_https] {
                let done = &done;
                scope.spawn(move || {
                    while !done.load(Ordering::Relaxed) {
                        fetch(reloaded, &format_site_host("erp"), "/").expect(200);
                    }
                });
            }
            let reloading = scope.spawn(|| {
                for round in 0..times {
                    // Every other reload is of the leader, which has more state to transfer.
                    if round % 2 == 0 {
                        reloaded
                    } else {
                        cluster.wait_for_leader()
                    }
                    .reload();
                    writes.wait_for_more_writes();
                }
            });
            let outcome = reloading.join();
            done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
    });
    writes.assert_none_failed();
    cluster.wait_until_converged();
    writes.assert_applied_once_on(reloaded);

    // New workers are forked from the master, so they inherit its leaks.
    reloaded
        .call_api("PUT", "/v1/sites", serde_json::json!({}))
        .expect(200);
    reloaded.reload();
    let tolerance = [4, 8, 8 << 10];
    wait_until(
        &format!(
            "resource usage to return to {before:?} from {:?}",
            measure_resource_usage(reloaded)
        ),
        || {
            measure_resource_usage(reloaded)
                .iter()
                .zip(before)
                .zip(tolerance)
                .all(|((after, before), tolerance)| *after <= before + tolerance)
        },
    );
    assert!(reloaded.read_run_dir().read_dir().unwrap().count() < 20);
    assert!(!reloaded.read_error_log().contains("exited on signal"));
}

#[test]
fn twenty_reloads_fail_nothing_and_leak_nothing() {
    reload_under_load(20);
}

#[test]
#[ignore = "takes minutes: run by `make soak`"]
fn two_hundred_reloads_of_one_node_fail_nothing_and_leak_nothing() {
    reload_under_load(400);
}
