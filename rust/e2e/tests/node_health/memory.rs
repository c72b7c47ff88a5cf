//! A former owner releases the state while its connections drain.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Node, Origin, format_site_host, wait_until};

/// Replaces every site's target, as a controller does with each owner.
fn replace_sites(node: &Node, origin: &Origin, route_count: usize, round: usize) {
    let target = format!("127.0.0.1:{}", 1 + round);
    let sites = (0..route_count).map(|index| (format!("site{index}"), target.clone()));
    let sites: Value = sites
        .chain([("held".into(), origin.address.to_string())])
        .collect();
    // On a busy machine a large write may time out.
    assert!((0..5).any(|_| node.call_api("PUT", "/v1/sites", sites.clone()).status == 200));
}

/// Sends a request that keeps `worker` alive, while the other `workers` are suspended.
fn hold_connection(node: &Node, origin: &Origin, worker: i32, workers: &[i32]) -> TcpStream {
    let others = || workers.iter().copied().filter(|&pid| pid != worker);
    for pid in others() {
        process::send_signal(pid, Signal::SIGSTOP);
        wait_until("a worker to stop", || {
            process::read_stat(pid).unwrap()[0] == "T"
        });
    }
    let request_count = origin.requests().len();
    let mut client = TcpStream::connect(("127.0.0.1", node.http_port)).unwrap();
    let host = format_site_host("held");
    write!(client, "GET / HTTP/1.0\r\nHost: {host}\r\n\r\n").unwrap();
    wait_until("the request to arrive", || {
        origin.requests().len() > request_count
    });
    others().for_each(|pid| process::send_signal(pid, Signal::SIGCONT));
    client
}

fn get_heap_kib(pid: i32) -> u64 {
    process::read_status_field(pid, "RssAnon")
}

/// The proportional set size of the master and its children.
fn measure_node_mib(node: &Node) -> u64 {
    let read_kib = |pid: i32| {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix("Pss:"))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    let master = node.get_master_pid();
    let pids = process::list_children(master).into_iter().chain([master]);
    pids.filter_map(read_kib).sum::<u64>() >> 10
}

fn assert_former_owners_release_memory(route_count: usize, reload_count: usize) {
    /// What a former owner may keep: the stacks and allocator caches of its threads.
    const TOLERANCE_KIB: u64 = 4 << 10;

    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let origin = Origin::serve("silent", "127.0.0.1:0", None, |_, _| Ok(()));
    let mut initial_mib = None;

    let (mut clients, mut old_workers, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..reload_count {
        replace_sites(node, &origin, route_count, round);
        initial_mib.get_or_insert_with(|| measure_node_mib(node));
        let (owner, mut workers) = (node.get_owner_pid(), node.list_worker_pids());
        workers.retain(|pid| !old_workers.contains(pid));
        for &worker in &workers {
            clients.push(hold_connection(node, &origin, worker, &workers));
        }
        let other = *workers.iter().find(|&&pid| pid != owner).unwrap();
        assert!(get_heap_kib(owner) > get_heap_kib(other) + TOLERANCE_KIB);
        pairs.push((owner, other));
        old_workers.extend(workers);
        node.reload();
        node.wait_until_ready();
    }

    let list_excess_kib = || -> Vec<_> {
        let subtract = |&(owner, other)| get_heap_kib(owner).saturating_sub(get_heap_kib(other));
        pairs.iter().map(subtract).collect()
    };
    let print_usage = || {
        let (mib, excess) = (measure_node_mib(node), list_excess_kib());
        let initial_mib = initial_mib.unwrap();
        println!("node: {initial_mib} MiB, then {mib} MiB; former owners keep {excess:?} KiB");
    };
    print_usage();
    wait_until("the former owners to release their memory", || {
        list_excess_kib().iter().all(|&kib| kib <= TOLERANCE_KIB)
    });
    print_usage();
    cluster.expect_errors(&["upstream prematurely closed"]);
}

#[test]
fn former_owners_release_the_state() {
    assert_former_owners_release_memory(200_000, 2);
}

#[test]
#[ignore = "uses 1,000,000 routes: run by `make soak`"]
fn eight_former_owners_release_a_million_routes() {
    assert_former_owners_release_memory(1_000_000, 8);
}
