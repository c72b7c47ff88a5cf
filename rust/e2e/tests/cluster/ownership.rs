use std::io::{Read, Write};
use std::net::TcpStream;

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Origin, format_site_host, wait_until};

use crate::writers::WriteLoad;

#[test]
fn reloads_fail_no_write_and_log_no_error() {
    let cluster = Cluster::start(3);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    let writes = WriteLoad::run_during(&nodes, |writes| {
        for round in 0..6 {
            if round % 2 == 0 {
                cluster.wait_for_leader()
            } else {
                nodes[round % 3]
            }
            .reload();
            writes.wait_for_more_writes();
        }
        std::thread::scope(|scope| {
            nodes
                .iter()
                .for_each(|node| drop(scope.spawn(|| node.reload())))
        });
        writes.wait_for_more_writes();
    });
    writes.assert_none_failed();
    cluster.wait_until_converged();
    nodes
        .iter()
        .for_each(|node| writes.assert_applied_once_on(node));
    wait_until("the old workers to exit", || {
        nodes.iter().all(|node| node.list_worker_pids().len() == 2)
    });
}

#[test]
fn an_old_worker_releases_ownership_while_it_still_serves_a_client() {
    let cluster = Cluster::with_workers(1, 1);
    let (node, origin) = (&cluster.nodes[0], Origin::start("a"));
    node.set_site("erp", origin.address).expect(200);
    let mut upload = TcpStream::connect(("127.0.0.1", node.http_port)).unwrap();
    write!(
        upload,
        "POST / HTTP/1.0\r\nHost: {}\r\nContent-Length: 2\r\n\r\nx",
        format_site_host("erp")
    )
    .unwrap();
    wait_until("the upload to begin", || !origin.requests().is_empty());
    let old = node.get_owner_pid();
    node.reload();
    assert_eq!(node.set_site("other", "-").generation(), 2);
    assert!(process::is_alive(old));
    let mut response = String::new();
    upload
        .write_all(b"y")
        .and_then(|()| upload.read_to_string(&mut response))
        .unwrap();
    assert!(response.contains("\"body_bytes\":2"), "{response}");
}

#[test]
fn another_worker_takes_over_from_a_killed_owner_and_applies_each_write_once() {
    let cluster = Cluster::with_workers(3, 3);
    cluster.expect_errors(&[
        "exited on signal 9",
        "calls.sock failed",
        "Connection reset",
        "Broken pipe",
    ]);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    let writes = WriteLoad::run_during(&nodes, |writes| {
        for round in 0..8 {
            let node = if round % 2 == 0 {
                cluster.wait_for_leader()
            } else {
                nodes[round % 3]
            };
            process::send_signal(node.get_owner_pid(), Signal::SIGKILL);
            writes.wait_for_more_writes();
        }
    });
    // A client that was connected to the killed worker gets no response.
    writes
        .failed
        .lock()
        .unwrap()
        .retain(|failure| !failure.contains("status: 0"));
    writes.assert_none_failed();
    cluster.wait_until_converged();
    nodes
        .iter()
        .for_each(|node| writes.assert_applied_once_on(node));
}

#[test]
fn traffic_needs_no_live_owner() {
    let cluster = Cluster::start(1);
    let (node, origin) = (&cluster.nodes[0], Origin::start("a"));
    node.set_site("erp", origin.address).expect(200);
    let owner = node.get_owner_pid();
    process::send_signal(owner, Signal::SIGSTOP);
    wait_until("the owner to stop", || {
        process::read_stat(owner).unwrap()[0] == "T"
    });
    assert!((0..50).all(|_| node.fetch_http(&format_site_host("erp"), "/").origin() == "a"));
    assert_eq!(
        (node.get("/healthz").status, node.get("/readyz").status),
        (204, 503)
    );
    process::send_signal(owner, Signal::SIGCONT);
    node.set_site("erp", "-").expect(200);
}

#[test]
fn a_reload_with_a_bad_config_changes_nothing_even_for_a_worker_started_later() {
    let cluster = Cluster::with_workers(1, 1);
    cluster.expect_errors(&["tls.wildcard_domain", "exited on signal 9"]);
    let (node, origin) = (&cluster.nodes[0], Origin::start("a"));
    node.set_site("erp", origin.address).expect(200);
    let owner = node.get_owner_pid();
    node.set_config_value("tls", "wildcard_domain", 7);
    process::send_signal(node.get_master_pid(), Signal::SIGHUP);
    node.wait_for_log("tls.wildcard_domain: wrong type");
    assert_eq!(node.get_owner_pid(), owner);
    process::send_signal(owner, Signal::SIGKILL);
    wait_until("the worker to exit", || !process::is_alive(owner));
    assert_eq!(node.fetch_http(&format_site_host("erp"), "/").origin(), "a");
    assert_eq!(node.set_site("other", "-").generation(), 2);
}
