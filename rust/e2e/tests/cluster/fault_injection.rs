//! Injects each kind of fault while every node serves writes, reads and site traffic.

use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Node, Origin, Response, SmallDisk, format_site_host, wait_until};

use crate::corruption::flip_bit_in_state_files;
use crate::history::{History, Write};
use crate::network::Network;

const REGISTER: &str = "/v1/domains/register.example.com";
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps the history short enough to check.
const REQUEST_INTERVAL: Duration = Duration::from_millis(3);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Suspend,
    KillOwner,
    SuspendOwner,
    ReloadAll,
    FullDisk,
    FlippedBit,
    Partition,
    OneWayPartition,
    PartialPartition,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [
        Kill,
        Suspend,
        KillOwner,
        SuspendOwner,
        ReloadAll,
        FullDisk,
        FlippedBit,
        Partition,
        OneWayPartition,
        PartialPartition,
    ]
};

struct FaultRun<'a> {
    cluster: &'a Cluster,
    network: Network,
    started: Instant,
    /// The register's initial generation.
    base_generation: u64,
    history: Mutex<History>,
    next_value: AtomicU32,
    acknowledged: AtomicU64,
    /// For each node, odd while its processes are disrupted and its site requests may fail.
    fault_counters: [AtomicU64; 3],
    violations: Mutex<Vec<String>>,
    request_count: AtomicU64,
    stop: AtomicBool,
}

impl FaultRun<'_> {
    fn get_elapsed_nanos(&self) -> i64 {
        self.started.elapsed().as_nanos() as i64
    }

    fn repeat_until_stopped(&self, mut step: impl FnMut()) {
        while !self.stop.load(SeqCst) {
            step();
            thread::sleep(REQUEST_INTERVAL);
        }
    }

    /// A `large` write replaces the whole map, with many other domains in it.
    fn write_register(&self, node: &Node, large: bool) {
        let (value, sent) = (
            self.next_value.fetch_add(1, SeqCst),
            self.get_elapsed_nanos(),
        );
        let address = Ipv4Addr::from(value);
        let request = if large {
            let names = (0..20_000)
                .map(|n| format!("d{n}.example.com"))
                .chain(["register.example.com".into()]);
            node.api_request("PUT", "/v1/domains").json(
                &names
                    .map(|name| (name, json!(address)))
                    .collect::<serde_json::Value>(),
            )
        } else {
            node.api_request("PATCH", REGISTER)
                .json(&json!({ "address": address }))
        };
        let response = Response::fetch(request.bearer_auth(&node.password).timeout(CLIENT_TIMEOUT));
        let acknowledged = (response.status == 200).then(|| {
            (
                self.get_elapsed_nanos(),
                response.generation() - self.base_generation,
            )
        });
        self.acknowledged
            .fetch_add(acknowledged.is_some().into(), SeqCst);
        if !response.text.contains("ConnectionRefused") {
            self.history.lock().unwrap().writes.push(Write {
                value,
                sent,
                acknowledged,
            });
        }
    }

    /// Returns the generation.
    fn read_register(&self, node: &Node) -> Option<u64> {
        let response = Response::fetch(
            node.api_request("GET", REGISTER)
                .bearer_auth(&node.password)
                .timeout(CLIENT_TIMEOUT),
        );
        let address: Ipv4Addr = (response.status == 200).then(|| {
            response.json()["address"]
                .as_str()
                .unwrap()
                .parse()
                .unwrap()
        })?;
        let key = (response.generation() - self.base_generation, address.into());
        self.history
            .lock()
            .unwrap()
            .reads
            .entry(key)
            .or_insert(self.get_elapsed_nanos());
        Some(key.0)
    }

    fn request_site(&self, index: usize) {
        let before = self.fault_counters[index].load(SeqCst);
        let response = Response::fetch(
            self.cluster.nodes[index]
                .http_request("GET", &format_site_host("erp"), "/")
                .timeout(CLIENT_TIMEOUT),
        );
        self.request_count.fetch_add(1, SeqCst);
        if response.status != 200
            && before.is_multiple_of(2)
            && self.fault_counters[index].load(SeqCst) == before
        {
            self.violations
                .lock()
                .unwrap()
                .push(format!("a client of node {index} got {response:?}"));
        }
    }

    fn wait_for_writes(&self) {
        let target_count = self.acknowledged.load(SeqCst) + 40;
        wait_until("more writes", || {
            self.acknowledged.load(SeqCst) >= target_count
        });
    }

    fn with_node_disrupted(&self, index: usize, disrupt: impl FnOnce()) {
        self.fault_counters[index].fetch_add(1, SeqCst);
        disrupt();
        self.cluster.nodes[index].wait_until_ready();
        self.fault_counters[index].fetch_add(1, SeqCst);
    }

    fn inject_partition(
        &self,
        directions: impl IntoIterator<Item = (usize, usize)>,
        observer: &Node,
        unreachable_index: usize,
    ) {
        self.network.block(directions);
        let is_lost = |member: &serde_json::Value| {
            member["node_id"] == self.cluster.nodes[unreachable_index].node_id
                && member["in_contact"] == false
        };
        wait_until("the partition to be detected", || {
            observer.get_status()["nodes"]
                .as_array()
                .is_some_and(|all| all.iter().any(is_lost))
        });
        self.wait_for_writes();
        self.network.heal();
    }

    fn inject_fault(&self, fault: Fault, index: usize) {
        let (nodes, (next, last)) = (&self.cluster.nodes, ((index + 1) % 3, (index + 2) % 3));
        let target_node = &nodes[index];
        let suspend_with = |send: &dyn Fn(Signal)| {
            send(Signal::SIGSTOP);
            self.wait_for_writes();
            send(Signal::SIGCONT);
        };
        match fault {
            Fault::Kill => self.with_node_disrupted(index, || {
                target_node.kill();
                self.wait_for_writes();
                target_node.start();
            }),
            Fault::Suspend => self.with_node_disrupted(index, || {
                suspend_with(&|signal| target_node.signal_all(signal))
            }),
            Fault::KillOwner => self.with_node_disrupted(index, || {
                let owner = target_node.get_owner_pid();
                process::send_signal(owner, Signal::SIGKILL);
                wait_until("the owner to exit", || !process::is_alive(owner));
            }),
            Fault::SuspendOwner => self.with_node_disrupted(index, || {
                let owner = target_node.get_owner_pid();
                suspend_with(&|signal| process::send_signal(owner, signal));
            }),
            Fault::ReloadAll => thread::scope(|scope| {
                nodes
                    .iter()
                    .for_each(|node| drop(scope.spawn(|| node.reload())))
            }),
            Fault::FullDisk => {
                let mut disk = None;
                self.with_node_disrupted(index, || disk = Some(SmallDisk::install(target_node)));
                let disk = disk.unwrap();
                disk.fill();
                // The log has preallocated space, which large writes soon exhaust.
                wait_until("the disk to be found full", || {
                    self.write_register(&nodes[next], true);
                    target_node.get_status()["problem"]
                        .as_str()
                        .is_some_and(|problem| problem.contains("No space"))
                });
                self.wait_for_writes();
                disk.free_space();
                target_node.wait_until_ready();
                // The tmpfs is unmounted when the process exits, so this also tests a wiped node.
                self.with_node_disrupted(index, || {
                    target_node.destroy();
                    target_node.start();
                });
            }
            Fault::FlippedBit => self.with_node_disrupted(index, || {
                target_node.kill();
                assert!(flip_bit_in_state_files(target_node, "register.example.com"));
                target_node.start();
            }),
            Fault::Partition => self.inject_partition(
                [(index, next), (next, index), (index, last), (last, index)],
                &nodes[next],
                index,
            ),
            Fault::OneWayPartition => {
                self.inject_partition([(next, index), (last, index)], target_node, next)
            }
            Fault::PartialPartition => {
                self.inject_partition([(index, next), (next, index)], &nodes[next], index)
            }
        }
    }
}

fn run_fault_rounds(rounds: usize) {
    let (cluster, origin) = (Cluster::start(3), Origin::start("a"));
    cluster.expect_errors(&[
        "exited on signal 9",
        "calls.sock",
        "Connection reset",
        "Broken pipe",
        "is corrupt",
        "No space left",
    ]);
    let run = FaultRun {
        network: Network::interpose(&cluster),
        base_generation: cluster.nodes[0]
            .set_site("erp", origin.address)
            .generation(),
        cluster: &cluster,
        started: Instant::now(),
        history: Mutex::default(),
        next_value: AtomicU32::new(10 << 24),
        acknowledged: AtomicU64::default(),
        fault_counters: Default::default(),
        violations: Mutex::default(),
        request_count: AtomicU64::default(),
        stop: AtomicBool::default(),
    };
    thread::scope(|scope| {
        for (index, node) in cluster.nodes.iter().enumerate() {
            let run = &run;
            (0..2).for_each(|_| {
                drop(
                    scope.spawn(move || {
                        run.repeat_until_stopped(|| run.write_register(node, false))
                    }),
                )
            });
            scope.spawn(move || run.repeat_until_stopped(|| run.request_site(index)));
            let mut highest = 0;
            scope.spawn(move || {
                run.repeat_until_stopped(|| match run.read_register(node) {
                    Some(generation) if generation < highest => run
                        .violations
                        .lock()
                        .unwrap()
                        .push(format!("node {index} went from {highest} to {generation}")),
                    generation => highest = generation.unwrap_or(highest),
                })
            });
        }
        let faults = scope.spawn(|| {
            for round in 0..rounds {
                let mut faults = FAULTS;
                fastrand::shuffle(&mut faults);
                for fault in faults {
                    let leader = cluster.wait_for_leader();
                    let leader = cluster
                        .nodes
                        .iter()
                        .position(|node| node.node_id == leader.node_id)
                        .unwrap();
                    let index = if round == 0 {
                        leader
                    } else {
                        fastrand::usize(..3)
                    };
                    println!("{fault:?} on node {index}, with node {leader} leading");
                    run.inject_fault(fault, index);
                    cluster.nodes.iter().for_each(Node::wait_until_ready);
                    run.wait_for_writes();
                }
            }
        });
        let outcome = faults.join();
        run.stop.store(true, SeqCst);
        outcome.unwrap();
    });
    cluster.wait_until_converged();
    cluster
        .nodes
        .iter()
        .for_each(|node| assert!(run.read_register(node).is_some()));
    assert_eq!(run.violations.lock().unwrap().first(), None);
    assert!(run.request_count.load(SeqCst) > 100);
    assert!(run.history.lock().unwrap().is_linearizable());
}

#[test]
fn writes_are_linearizable_and_traffic_succeeds_under_each_leader_fault() {
    run_fault_rounds(1);
}

#[test]
#[ignore = "takes minutes: run by `make soak`"]
fn writes_are_linearizable_and_traffic_succeeds_under_random_faults() {
    (0..5).for_each(|_| run_fault_rounds(4));
}
