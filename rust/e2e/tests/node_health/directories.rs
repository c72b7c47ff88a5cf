//! Deleted run and cache directories. The install suite repeats this with unprivileged workers.

use std::fs;
use std::path::Path;

use serde_json::Value;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Node, Origin, Response, format_site_host, wait_for, wait_until};

use crate::commands::{fetch_www, run_cli, seed_resources};

const RUN_DIR_PROBLEM: &str = "or a file in it, was deleted";
const WORKER_START_ERROR: &str = "if it was deleted, reload nginx";
const RELOAD_HINT: &str = "reload nginx";

/// A cluster with a cached site, and a domain whose TLS the nodes terminate.
struct Fixture {
    cluster: Cluster,
    certificate: Value,
    _origin: Origin,
}

impl Fixture {
    fn start(node_count: usize) -> Self {
        let (cluster, origin) = (Cluster::start(node_count), Origin::start("a"));
        Self {
            certificate: seed_resources(&cluster.nodes[0], origin.address.port()),
            cluster,
            _origin: origin,
        }
    }

    fn node(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    fn fetch_static(&self, name: &str) -> Response {
        self.node()
            .fetch_http(&format_site_host("shop"), &format!("/static/{name}"))
    }

    /// Every response until the cache hit must be a success.
    #[track_caller]
    fn assert_is_cached(&self, name: &str) {
        wait_until("a cache hit", || {
            let response = self.fetch_static(name).expect(200);
            response.header("X-Cache-Status") == "HIT"
        });
    }

    #[track_caller]
    fn assert_reports(&self, problem: &str, hint: &str) {
        let node = self.node();
        node.wait_for_log(problem);
        node.wait_for_problem(problem);
        node.wait_for_problem(hint);
        for path in ["/healthz", "/readyz"] {
            wait_until(&format!("{path} to name the problem"), || {
                let response = node.get(path);
                response.status == 503 && response.text.contains(problem)
            });
        }
        run_cli(node, "check")
            .assert_exit_code(1)
            .assert_output(problem)
            .assert_output(hint);
        assert_eq!(node.read_error_log().matches(problem).count(), 1);
    }

    /// Returns once only the workers of the reload are left.
    fn reload(&self) {
        let master = self.node().get_master_pid();
        let old_workers = list_workers(master);
        process::send_signal(master, Signal::SIGHUP);
        wait_until("the old workers to exit", || {
            !old_workers.iter().copied().any(process::is_alive)
        });
    }

    #[track_caller]
    fn assert_is_healthy(&self) {
        let node = self.node();
        self.cluster.wait_until_converged();
        node.get("/healthz").expect(204);
        self.assert_is_cached("new");
        fetch_www(&self.cluster, node, &self.certificate).expect(200);
        node.set_site("added", "connector:origin").expect(200);
        node.fetch_http(&format_site_host("added"), "/").expect(200);
        wait_until("`waypost check` to pass", || {
            run_cli(node, "check").code == 0
        });
    }
}

/// `Node::list_worker_pids` needs the run directory.
fn list_workers(master: i32) -> Vec<i32> {
    let is_worker = |pid: &i32| {
        let title = fs::read_to_string(format!("/proc/{pid}/cmdline"));
        title.is_ok_and(|title| title.contains("worker process"))
    };
    let children = process::list_children(master);
    children.into_iter().filter(is_worker).collect()
}

fn delete_entries(directory: &Path, filter: impl Fn(&str) -> bool) {
    let mut paths: Vec<_> = (directory.read_dir().unwrap())
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.retain(|path| filter(path.file_name().unwrap().to_str().unwrap()));
    assert!(!paths.is_empty());
    for path in paths {
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .unwrap();
    }
}

fn assert_reported_until_a_reload(node_count: usize, delete: impl FnOnce(&Node, &Path)) {
    let fixture = Fixture::start(node_count);
    (fixture.cluster).expect_errors(&[RUN_DIR_PROBLEM, "calls.sock failed"]);
    delete(fixture.node(), &fixture.node().read_run_dir());
    fixture.assert_reports(RUN_DIR_PROBLEM, RELOAD_HINT);
    fixture.reload();
    fixture.assert_is_healthy();
}

#[test]
fn a_deleted_run_directory_is_reported_until_a_reload() {
    for node_count in [1, 3] {
        assert_reported_until_a_reload(node_count, |_, run_dir| {
            fs::remove_dir_all(run_dir).unwrap();
        });
    }
}

#[test]
fn an_emptied_run_directory_is_reported_until_a_reload() {
    assert_reported_until_a_reload(1, |_, run_dir| delete_entries(run_dir, |_| true));
}

#[test]
fn deleted_sockets_are_reported_until_a_reload() {
    assert_reported_until_a_reload(1, |_, run_dir| {
        delete_entries(run_dir, |name| name.ends_with(".sock"));
    });
}

#[test]
fn each_required_file_is_reported_until_a_reload() {
    for part in ["hop.", "domains.", "calls.", "links.", ".board", ".routes."] {
        assert_reported_until_a_reload(1, |_, run_dir| {
            delete_entries(run_dir, |name| name.contains(part));
        });
    }
}

#[test]
fn the_owner_reports_another_workers_deleted_socket() {
    assert_reported_until_a_reload(1, |node, run_dir| {
        let owner = node.get_owner_pid();
        let mut workers = node.list_worker_pids().into_iter();
        let other = workers.find(|&pid| pid != owner).unwrap();
        fs::remove_file(run_dir.join(format!("relay.{other}.sock"))).unwrap();
    });
}

#[test]
fn a_worker_that_starts_in_a_recreated_run_directory_is_not_a_second_owner() {
    let fixture = Fixture::start(1);
    let (node, run_dir) = (fixture.node(), fixture.node().read_run_dir());
    (fixture.cluster).expect_errors(&[RUN_DIR_PROBLEM, "calls.sock failed", "signal 9"]);
    let (master, owner) = (node.get_master_pid(), node.get_owner_pid());
    let other = list_workers(master).into_iter().find(|&pid| pid != owner);
    fs::remove_dir_all(&run_dir).unwrap();
    fs::create_dir(&run_dir).unwrap();
    process::send_signal(other.unwrap(), Signal::SIGKILL);

    // The new worker has a control block of its own, and so logs the problem again.
    wait_until("the new worker to start", || {
        node.read_error_log().matches(RUN_DIR_PROBLEM).count() == 2
    });
    assert!(!run_dir.join("calls.sock").exists());
    assert_eq!(node.get_owner_pid(), owner);

    fixture.reload();
    fixture.assert_is_healthy();
}

#[test]
fn the_problem_is_named_when_no_owner_is_left() {
    let fixture = Fixture::start(1);
    let node = fixture.node();
    fixture.cluster.expect_errors(&[
        RUN_DIR_PROBLEM,
        "calls.sock failed",
        "connect() to unix:/proc/self/fd",
        "signal 9",
        "cannot be the owner",
        WORKER_START_ERROR,
    ]);
    let (master, owner) = (node.get_master_pid(), node.get_owner_pid());
    // Delays the owner's replacement, so that the other worker gets every request.
    process::send_signal(master, Signal::SIGSTOP);
    fs::remove_dir_all(node.read_run_dir()).unwrap();
    process::send_signal(owner, Signal::SIGKILL);
    wait_until("`waypost check` to name the problem", || {
        run_cli(node, "check").stdout.contains(RUN_DIR_PROBLEM)
    });
    process::send_signal(master, Signal::SIGCONT);
    node.wait_for_log(WORKER_START_ERROR);
    fixture.reload();
    fixture.assert_is_healthy();
}

#[test]
fn a_deleted_or_emptied_cache_directory_heals() {
    let fixture = Fixture::start(1);
    let (node, cache_dir) = (fixture.node(), fixture.node().resolve_path("cache"));
    fixture.assert_is_cached("old");
    delete_entries(&cache_dir, |_| true);
    fixture.assert_is_cached("old");
    fs::remove_dir_all(&cache_dir).unwrap();
    fixture.assert_is_cached("old");
    node.wait_for_log("was deleted, and has been recreated");
    fixture.assert_is_healthy();
}

#[test]
fn a_cache_directory_that_cannot_be_recreated_is_reported_and_fails_no_miss() {
    let fixture = Fixture::start(1);
    let (node, cache_dir) = (fixture.node(), fixture.node().resolve_path("cache"));
    let problem = "so nothing is cached";
    // nginx's cache loader may find no directory.
    fixture.cluster.expect_errors(&[problem, "opendir()"]);
    // A link to a volume that has been removed.
    let volume = fixture.cluster.dir().join("volume");
    wait_for("the link", || {
        fs::remove_dir_all(&cache_dir).ok();
        std::os::unix::fs::symlink(&volume, &cache_dir).ok()
    });
    fixture.assert_reports(problem, "cache directory");
    fixture.fetch_static("old").expect(200);

    fs::create_dir(volume).unwrap();
    wait_until("/healthz to succeed", || node.get("/healthz").status == 204);
    fixture.assert_is_cached("old");
}
