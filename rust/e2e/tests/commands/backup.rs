//! Backup and restore.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, wait_for, wait_until};

use crate::support::*;

/// A cluster whose nodes were all destroyed after a backup to `FILE` in each node's directory.
struct DestroyedCluster {
    cluster: Cluster,
    _origin: Origin,
    pair: Value,
    status: Value,
}

impl DestroyedCluster {
    fn new(nodes: usize) -> Self {
        let cluster = Cluster::start(nodes);
        let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
        let origin = Origin::start_at("main", ("127.0.0.1", port));
        let pair = seed_resources(node, port);
        // Larger than one log entry.
        put_resource(node, "sites", build_sites(20_000));
        let status = node.get_status();
        assert_eq!(
            run_cli(node, "backup FILE --json")
                .assert_exit_code(0)
                .json()["digest"],
            status["digest"]
        );
        assert_eq!(
            node.resolve_path("FILE")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
        for other in cluster.list_other_nodes(node) {
            fs::copy(node.resolve_path("FILE"), other.resolve_path("FILE")).unwrap();
        }
        cluster.nodes.iter().for_each(Node::destroy);
        Self {
            cluster,
            _origin: origin,
            pair,
            status,
        }
    }

    fn start_all(&self) {
        self.cluster.nodes.iter().for_each(Node::start);
        self.cluster.wait_until_converged();
    }

    #[track_caller]
    fn assert_restored(&self) {
        for node in &self.cluster.nodes {
            node.wait_for_status("digest", self.status["digest"].clone());
            wait_until("the seed file to be consumed", || {
                !node.state_dir.join("seed").exists()
            });
            assert_eq!(
                fetch_www(&self.cluster, node, &self.pair)
                    .expect(200)
                    .origin(),
                "main"
            );
        }
        self.cluster.wait_until_converged();
        let (node, old) = (
            &self.cluster.nodes[0],
            self.status["generation"].as_u64().unwrap(),
        );
        assert_ne!(node.get_status()["cluster_id"], self.status["cluster_id"]);
        assert_eq!(node.set_site("new", "-").expect(200).generation(), old + 1);
        run_cli(node, &format!("rollback {}", old - 1)).assert_exit_code(0);
        assert_eq!(node.get_status()["sites"], 3);
        for path in ["export", "history", "certificates"] {
            assert!(
                !node
                    .get(&format!("/v1/{path}"))
                    .expect(200)
                    .text
                    .contains("PRIVATE KEY")
            );
        }
    }
}

#[test]
fn a_restore_on_empty_stopped_nodes_bootstraps_the_cluster() {
    let destroyed = DestroyedCluster::new(3);
    // Operators may restore on more than one node.
    for node in &destroyed.cluster.nodes[1..] {
        run_cli(node, "restore FILE")
            .assert_exit_code(0)
            .assert_output("takes effect once nginx is started");
    }
    destroyed.start_all();
    assert_eq!(
        get_digest(&destroyed.cluster.nodes[0]),
        destroyed.status["digest"]
    );
    destroyed.assert_restored();
}

#[test]
fn a_restore_into_a_running_empty_cluster_is_durable() {
    let destroyed = DestroyedCluster::new(3);
    destroyed.start_all();
    let node = destroyed
        .cluster
        .list_other_nodes(destroyed.cluster.wait_for_leader())[0];
    run_cli(node, "restore FILE --dry-run")
        .assert_exit_code(0)
        .assert_output("20000 sites, 1 domain");
    assert_eq!(get_generation(node), 0);
    run_cli(node, "restore FILE")
        .assert_exit_code(0)
        .assert_output("Restored FILE");
    assert_eq!(get_digest(node), destroyed.status["digest"]);
    run_cli(node, "restore FILE")
        .assert_exit_code(0)
        .assert_output("already");
    destroyed.cluster.nodes.iter().for_each(Node::kill);
    destroyed
        .cluster
        .nodes
        .iter()
        .for_each(|node| fs::remove_dir_all(node.read_run_dir()).unwrap());
    destroyed.start_all();
    destroyed.assert_restored();
    run_cli(node, "restore FILE")
        .assert_exit_code(5)
        .assert_output("waypost rollback");
}

#[test]
fn a_restore_on_a_stopped_member_of_an_empty_cluster_applies_when_it_starts() {
    let destroyed = DestroyedCluster::new(2);
    destroyed.start_all();
    let node = &destroyed.cluster.nodes[1];
    node.stop();
    assert_eq!(
        run_cli(node, "restore FILE --json")
            .assert_exit_code(0)
            .json()["result"],
        "pending"
    );
    node.start();
    destroyed.assert_restored();
}

#[test]
fn a_restore_never_replaces_data_and_reports_why() {
    let cluster = Cluster::start(3);
    let (node, others) = (&cluster.nodes[0], &cluster.nodes[1..]);
    run_cli(node, "backup FILE")
        .assert_exit_code(5)
        .assert_output("nothing to back up");
    node.set_site("old", "-").expect(200);
    run_cli(node, "backup FILE").assert_exit_code(0);
    node.set_site("new", "-").expect(200);
    let expected_digest = get_digest(node);
    run_cli(node, "restore FILE")
        .assert_exit_code(5)
        .assert_output("this node holds data, at generation 2");

    run_cli(node, "backup unmounted/FILE")
        .assert_exit_code(2)
        .assert_output("directory does not exist");
    let piped = build_command(node, "backup -").output().unwrap().stdout;
    write_file(node, "PIPED", piped);
    run_cli(node, "restore PIPED")
        .assert_exit_code(0)
        .assert_output("already");
    let snapshot = node.state_dir.join("snapshot");
    run_cli(node, &format!("restore {}", snapshot.display()))
        .assert_exit_code(2)
        .assert_output("is not from `waypost backup`");

    let valid = fs::read(node.resolve_path("FILE")).unwrap();
    let mut flipped = valid.clone();
    flipped[valid.len() / 2] ^= 1;
    for (bytes, cause) in [
        (&flipped[..], "checksum"),
        (&valid[..valid.len() - 1], "checksum"),
        (&valid[..17], "corrupt"),
        (b"[sites]", "waypost apply"),
    ] {
        write_file(node, "BAD", bytes);
        run_cli(node, "restore BAD")
            .assert_exit_code(2)
            .assert_output(cause);
    }

    node.destroy();
    run_cli(node, "restore FILE")
        .assert_exit_code(5)
        .assert_output("proxy-002 holds data");
    // With no reachable peer the command succeeds, and the cluster rejects the backup later.
    others.iter().for_each(Node::stop);
    run_cli(node, "restore FILE").assert_exit_code(0);
    cluster.expect_errors(&["the backup was not restored"]);
    cluster.nodes.iter().for_each(Node::start);
    node.wait_for_log("the backup was not restored: the cluster holds data");
    wait_until("the seed file to be removed", || {
        !node.state_dir.join("seed").exists()
    });
    run_cli(node, "check")
        .assert_exit_code(1)
        .assert_output("fault restore the cluster holds data");
    cluster.wait_until_converged();
    assert_eq!(get_digest(node), expected_digest);
}

#[test]
fn a_backup_is_one_consistent_generation_under_writes_and_snapshots_and_with_nginx_down() {
    let cluster = Cluster::start(1);
    let (node, done) = (&cluster.nodes[0], AtomicBool::new(false));
    let write_sites = || {
        // A few of these fill enough log for a snapshot.
        let sites = (0..5000).map(|n| {
            (
                format!("site{n}"),
                json!(format!("127.0.0.{}", fastrand::u8(1..))),
            )
        });
        put_resource(node, "sites", sites.collect());
        let status = node.get_status();
        (status["generation"].clone(), status["digest"].clone())
    };
    let back_up = || {
        let summary = run_cli(node, "backup FILE --json")
            .assert_exit_code(0)
            .json();
        (summary["generation"].clone(), summary["digest"].clone())
    };
    let mut states = vec![write_sites()];
    let backups = std::thread::scope(|scope| {
        let backup_thread = scope.spawn(|| {
            std::iter::repeat_with(back_up)
                .take_while(|_| !done.load(Ordering::Relaxed))
                .collect::<Vec<_>>()
        });
        states.extend((0..30).map(|_| write_sites()));
        done.store(true, Ordering::Relaxed);
        backup_thread.join().unwrap()
    });
    assert!(!backups.is_empty() && backups.iter().all(|backup| states.contains(backup)));
    let is_first_log =
        |entry: fs::DirEntry| entry.file_name().to_string_lossy().ends_with(".0000000000");
    wait_for("a snapshot to have dropped the first log", || {
        (!fs::read_dir(&node.state_dir)
            .unwrap()
            .flatten()
            .any(is_first_log))
        .then_some(())
    });
    node.kill();
    assert_eq!(Some(&back_up()), states.last());
}

#[test]
fn readiness_reports_a_restore_in_progress_in_a_typed_field() {
    let cluster = Cluster::start(3);
    let [node, peer, stopped_node] = &cluster.nodes[..] else {
        unreachable!()
    };
    // A backup that uses feature level 1 waits for every member's level, until it is rejected.
    cluster.expect_errors(&["the backup was not restored"]);
    put_resource(node, "connectors/pages", json!({"type": "storage"}));
    let rule = json!({"path_prefix": "/", "connector": "pages", "cache": {"ignore_cookies": true}});
    put_resource(node, "applications/shop", json!({"rules": [rule]}));
    run_cli(node, "backup FILE").assert_exit_code(0);
    cluster.nodes.iter().for_each(Node::destroy);
    cluster.nodes.iter().for_each(Node::start);
    cluster.wait_until_converged();
    stopped_node.stop();

    // The restore is repeated if it was rejected between two polls.
    wait_until("the node to report the restore", || {
        node.stop();
        run_cli(node, "restore FILE").assert_exit_code(0);
        node.start();
        wait_for("the report or the rejection", || {
            let response = node.get("/readyz");
            let is_reported =
                response.status == 503 && response.json()["detail"]["bootstrapping"] == true;
            (is_reported || !node.state_dir.join("seed").exists()).then_some(is_reported)
        })
    });

    peer.stop();
    node.wait_for_problem("no quorum");
    let body = node.get("/readyz").expect(503).json();
    assert_eq!(body["detail"].get("bootstrapping"), None);
}
