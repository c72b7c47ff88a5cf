//! `GET /v1/watch`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::UNIX_EPOCH;

use serde_json::json;
use waypost_e2e::{Cluster, wait_until};

use crate::credentials::start_cluster_with_key_server;
use crate::support::*;

#[test]
fn a_watcher_that_resumes_after_a_leader_crash_gets_each_event_once() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream"]);
    let leader = cluster.wait_for_leader();
    let (others, done) = (cluster.list_other_nodes(leader), AtomicBool::new(false));
    let mut watcher = Watcher::open(leader, &leader.password, "?since=0");
    let mut events = Vec::new();
    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let names = (0..5000)
                .take_while(|_| !done.load(Ordering::Relaxed))
                .map(|n| format!("s{n}"));
            names
                .map(|name| {
                    (
                        others[0]
                            .set_site(&name, "10.0.0.1")
                            .expect(200)
                            .generation(),
                        name,
                    )
                })
                .collect::<Vec<_>>()
        });
        events.extend(watcher.by_ref().take(50));
        leader.kill();
        events.extend(watcher.by_ref());
        assert!(watcher.was_interrupted);
        watcher = watcher.resume(others[1]);
        events.extend(watcher.by_ref().take(50));
        done.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    events.extend(watcher.take(written.len() - events.len()));
    let actual: Vec<_> = events
        .iter()
        .map(|event| (event["generation"].clone(), event["changes"].clone()))
        .collect();
    let expected = written.iter().map(|(generation, name)| {
        (
            json!(generation),
            json!([build_change(&format!("/v1/sites/{name}"), (), "10.0.0.1")]),
        )
    });
    assert_eq!(actual, expected.collect::<Vec<_>>());
}

#[test]
fn watchers_do_not_block_a_reload_and_resume_from_their_initial_cursor() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("earlier", "10.0.0.1").expect(200);
    let old = node.list_worker_pids();
    let watchers: Vec<_> = (0..8)
        .map(|_| Watcher::open(node, &node.password, ""))
        .collect();
    node.reload();
    wait_until("the old workers to exit", || {
        !node.list_worker_pids().iter().any(|pid| old.contains(pid))
    });
    node.set_site("later", "10.0.0.1").expect(200);
    for mut watcher in watchers {
        assert_eq!((watcher.next(), watcher.was_interrupted), (None, false));
        assert_eq!(watcher.resume(node).next().unwrap()["generation"], 2);
    }
}

#[test]
fn a_cursor_that_is_ahead_of_the_node_waits_for_it() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let mut watcher = Watcher::open(node, &node.password, "?since=2");
    for name in ["a", "b", "c"] {
        node.set_site(name, "10.0.0.1").expect(200);
    }
    assert_eq!(watcher.next().unwrap()["generation"], 3);
    node.get("/v1/watch?since=yesterday").expect(422);
}

#[test]
fn a_watch_ends_when_its_token_expires() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let get_unix_time = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let expiry = get_unix_time() + 3;
    let mut watcher = Watcher::open(
        &cluster.nodes[0],
        &signer.token_with(json!({ "exp": expiry })),
        "",
    );
    assert_eq!((watcher.next(), watcher.was_interrupted), (None, false));
    assert!(get_unix_time() >= expiry);
}
