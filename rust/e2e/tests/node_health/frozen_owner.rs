//! A frozen owner is replaced, and a slow one is not.

use std::fs;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use waypost_e2e::process::{self, Signal, build_supervised_command};
use waypost_e2e::{Cluster, Node, wait_until};

use crate::metrics::assert_metrics;

/// Longer than the 10 s after which a frozen owner is killed.
const PAUSE: Duration = Duration::from_secs(12);

/// strace, which delays system calls of the owner's Raft threads until it is dropped.
struct DelayInjector(Child);

impl DelayInjector {
    fn attach(owner: i32, system_calls: &str) -> Self {
        let mut command = build_supervised_command("strace");
        command.args(["-qq", "-o", "/dev/null"]);
        command.arg(format!("--trace={system_calls}"));
        command.arg(format!("--inject={system_calls}:delay_enter=600s"));
        let mut thread_ids = Vec::new();
        for task in fs::read_dir(format!("/proc/{owner}/task")).unwrap() {
            let task = task.unwrap();
            let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
            if name.trim() == "waypost-raft" {
                let thread_id: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                command.arg(format!("--attach={thread_id}"));
                thread_ids.push(thread_id);
            }
        }
        let mut injector = Self(command.stdin(Stdio::null()).spawn().unwrap());
        wait_until("strace to attach", || {
            let status = injector.0.try_wait().unwrap();
            assert_eq!(status, None, "this test needs strace, and CAP_SYS_PTRACE");
            (thread_ids.iter()).all(|&id| process::read_status_field(id, "TracerPid") != 0)
        });
        injector
    }
}

impl Drop for DelayInjector {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[track_caller]
fn assert_is_replaced(node: &Node, owner: i32) {
    wait_until("the owner to be killed", || !process::is_alive(owner));
    node.wait_until_ready();
    assert_ne!(node.get_owner_pid(), owner);
    assert_eq!(node.set_site("after", "-").generation(), 2);
    assert_metrics(node, &[("replaced_owners_total", 1)]);
}

#[track_caller]
fn assert_is_kept(node: &Node, owner: i32) {
    node.wait_until_ready();
    node.set_site("after", "-").expect(200);
    assert_eq!(node.get_owner_pid(), owner);
    assert_metrics(node, &[("replaced_owners_total", 0)]);
}

#[test]
fn a_stopped_owner_is_killed_once_and_replaced() {
    let cluster = Cluster::with_workers(1, 3);
    cluster.expect_errors(&["has been frozen", "exited on signal 9", "calls.sock failed"]);
    let node = &cluster.nodes[0];
    node.set_site("before", "-").expect(200);
    let owner = node.get_owner_pid();
    process::send_signal(owner, Signal::SIGSTOP);
    assert_is_replaced(node, owner);
    let message = format!("the owner (process {owner}) has been frozen for 10s");
    node.wait_for_log(&message);
    assert_eq!(node.read_error_log().matches(&message).count(), 1);
}

#[test]
fn an_owner_with_a_stuck_raft_thread_is_replaced_even_as_the_only_worker() {
    let cluster = Cluster::with_workers(1, 1);
    cluster.expect_errors(&["has been stuck", "exited on signal 9", "calls.sock failed"]);
    let node = &cluster.nodes[0];
    node.set_site("before", "-").expect(200);
    let owner = node.get_owner_pid();
    let injector = DelayInjector::attach(owner, "/^epoll_p?wait");
    node.wait_for_log("the Raft thread has been stuck for 10s");
    // A tracer delays the end of a killed process.
    wait_until("the owner to be killed", || {
        process::read_stat(owner).is_none_or(|stat| stat[0] == "Z")
    });
    drop(injector);
    assert_is_replaced(node, owner);
}

#[test]
fn an_owner_that_waits_for_its_disk_is_logged_and_kept() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("before", "-").expect(200);
    let owner = node.get_owner_pid();
    let injector = DelayInjector::attach(owner, "fdatasync");
    node.set_site("delayed", "-").expect(503);
    node.wait_for_log("the Raft thread has been waiting for the disk");
    drop(injector);
    assert_is_kept(node, owner);
}

#[test]
fn a_node_that_is_paused_as_a_whole_keeps_its_owner() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let (owner, workers) = (node.get_owner_pid(), node.list_worker_pids());
    node.signal_all(Signal::SIGSTOP);
    thread::sleep(PAUSE);
    // The worst order: the owner resumes after the worker that watches it.
    for &pid in workers.iter().filter(|&&pid| pid != owner) {
        process::send_signal(pid, Signal::SIGCONT);
    }
    node.get("/readyz").expect(503);
    node.signal_all(Signal::SIGCONT);
    assert_is_kept(node, owner);
}
