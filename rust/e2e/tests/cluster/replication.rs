use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value, json};
use waypost_e2e::process::Signal;
use waypost_e2e::{Cluster, Origin, Response, ZONE, format_site_host, wait_until};

use crate::writers::WriteLoad;

#[test]
fn a_write_to_any_node_is_live_on_every_node_when_it_returns() {
    let cluster = Cluster::start(3);
    let origins = [Origin::start("0"), Origin::start_at("1", "[::1]:0")];
    for round in 0..60 {
        let response = cluster.nodes[round % 3]
            .set_site("erp", origins[round % 2].address)
            .expect(200);
        assert_eq!(response.generation(), round as u64 + 1);
        for node in &cluster.nodes {
            assert_eq!(
                node.fetch_http(&format_site_host("erp"), "/").origin(),
                (round % 2).to_string()
            );
        }
    }
    for node in &cluster.nodes {
        assert_eq!(
            node.fetch_https(&format_site_host("erp"), "/").origin(),
            "1"
        );
        let over_tls = node
            .https_request("GET", &format_site_host("proxy"), "/v1/sites/erp")
            .bearer_auth(&node.password);
        assert_eq!(Response::fetch(over_tls).generation(), 60);
    }
}

#[test]
fn ten_thousand_sites_in_one_put_are_each_routed_on_every_node() {
    let cluster = Cluster::start(3);
    let origins: Vec<_> = (0..17)
        .map(|n| Origin::start_at(&n.to_string(), format!("127.0.1.{}:0", n + 1)))
        .collect();
    let sites: Map<_, _> = (0..10_000)
        .map(|n| (format!("s{n}"), json!(origins[n % 17].address)))
        .collect();
    let response = cluster.nodes[1]
        .call_api("PUT", "/v1/sites", sites.clone().into())
        .expect(200);
    assert_eq!(
        response.json(),
        json!({ "synced": true, "entries": 10_000 })
    );
    let client = cluster
        .client_builder()
        .pool_max_idle_per_host(1)
        .build()
        .unwrap();
    for node in &cluster.nodes {
        for n in 0..10_000 {
            let request = client.head(format!("http://127.0.0.1:{}/", node.http_port));
            assert_eq!(
                Response::fetch(request.header("Host", format_site_host(&format!("s{n}"))))
                    .origin(),
                (n % 17).to_string()
            );
        }
        assert_eq!(node.get("/v1/sites").json(), Value::from(sites.clone()));
    }
}

#[test]
fn a_map_that_spans_log_entries_applies_atomically_among_small_writes() {
    let cluster = Cluster::start(3);
    let origins = [Origin::start("0"), Origin::start("1")];
    let build_map = |origin: usize| {
        (0..60_000)
            .map(|n| (format!("s{n:05}"), json!(origins[origin].address)))
            .collect::<Value>()
    };
    let (writer, reader, done) = (
        cluster.list_other_nodes(cluster.wait_for_leader())[0],
        &cluster.nodes[0],
        AtomicBool::new(false),
    );
    writer
        .call_api("PUT", "/v1/sites", build_map(0))
        .expect(200);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                reader
                    .set_domain("small.example.com", "10.0.0.1")
                    .expect(200);
                // Once the first or the last key has its new value, the other must too.
                let responses = ["s00000", "s59999", "s00000"]
                    .map(|name| reader.fetch_http(&format_site_host(name), "/").expect(200));
                assert!(responses.iter().map(Response::origin).is_sorted());
            }
        });
        let response = writer.call_api("PUT", "/v1/sites", build_map(1));
        done.store(true, Ordering::Relaxed);
        response.expect(200);
    });
    assert!(
        cluster
            .nodes
            .iter()
            .all(|node| node.fetch_http(&format_site_host("s31415"), "/").origin() == "1")
    );
    cluster.wait_until_converged();
}

#[test]
fn concurrent_writes_to_one_name_apply_in_generation_order() {
    let cluster = Cluster::start(3);
    for round in 0..20 {
        let mut writes: Vec<_> = std::thread::scope(|scope| {
            let write_site = |n: usize| {
                (
                    cluster.nodes[n % 3]
                        .set_site("erp", format!("10.0.{round}.{n}"))
                        .generation(),
                    n,
                )
            };
            let writers: Vec<_> = (0..9).map(|n| scope.spawn(move || write_site(n))).collect();
            writers
                .into_iter()
                .map(|writer| writer.join().unwrap())
                .collect()
        });
        writes.sort();
        assert!(
            writes
                .iter()
                .map(|write| write.0)
                .eq(round * 9 + 1..=round * 9 + 9)
        );
        for node in &cluster.nodes {
            assert_eq!(
                node.get("/v1/sites/erp").json()["address"],
                format!("10.0.{round}.{}", writes[8].1)
            );
        }
    }
}

#[test]
fn writes_continue_when_the_leader_is_killed_and_it_catches_up_after_a_restart() {
    let cluster = Cluster::start(3);
    let leader = cluster.wait_for_leader();
    let writes = WriteLoad::run_during(&cluster.list_other_nodes(leader), |writes| {
        leader.kill();
        writes.wait_for_more_writes();
    });
    writes.assert_none_failed();
    leader.start();
    writes.assert_applied_once_on_all(&cluster);
}

#[test]
fn writes_continue_when_the_leader_is_suspended() {
    let cluster = Cluster::start(3);
    let leader = cluster.wait_for_leader();
    let writes = WriteLoad::run_during(&cluster.list_other_nodes(leader), |writes| {
        leader.signal_all(Signal::SIGSTOP);
        writes.wait_for_more_writes();
        leader.signal_all(Signal::SIGCONT);
        writes.wait_for_more_writes();
    });
    writes.assert_none_failed();
    cluster.wait_until_converged();
    writes.assert_applied_once_on(leader);
}

#[test]
fn five_nodes_accept_writes_with_two_down_but_not_with_three() {
    let cluster = Cluster::with_workers(5, 1);
    let leader = cluster.wait_for_leader();
    let others = cluster.list_other_nodes(leader);
    leader.kill();
    others[0].kill();
    others[1].set_site("kept", "-").expect(200);
    others[2].kill();
    let rejected = others[1].set_site("maybe", "-").expect(503);
    assert_eq!(
        (
            rejected.header("Retry-After"),
            &rejected.json()["detail"]["retryable"]
        ),
        ("1", &json!(true))
    );
    assert!(
        rejected.json()["detail"]["error"]
            .as_str()
            .unwrap()
            .contains("no quorum"),
        "{}",
        rejected.text
    );
    assert_eq!(others[3].get("/v1/sites").json(), json!({ "kept": "-" }));
}

#[test]
fn a_node_behind_the_compacted_log_catches_up_by_snapshot() {
    let cluster = Cluster::start(3);
    let (leader, origin) = (cluster.wait_for_leader(), Origin::start("a"));
    let lagging = cluster.list_other_nodes(leader)[0];
    lagging.kill();
    // The maps differ in one entry, so they fill the log but not the history.
    for round in 0..12 {
        let sites = (0..30_000)
            .map(|n| (format!("site-{n}"), json!(origin.address)))
            .chain([(format!("round{round}"), json!(origin.address))])
            .collect();
        leader.call_api("PUT", "/v1/sites", sites).expect(200);
    }
    let get_state_bytes = || {
        leader
            .state_dir
            .read_dir()
            .unwrap()
            .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
            .sum::<u64>()
    };
    // The snapshot counts twice, with its mirror.
    wait_until("the log to be compacted", || get_state_bytes() < 6 << 20);
    let count_snapshots = || {
        lagging
            .read_error_log()
            .matches("starting from a snapshot")
            .count()
    };
    let before = count_snapshots();
    lagging.start();
    cluster.wait_until_converged();
    assert_eq!(
        lagging
            .fetch_http(&format_site_host("round11"), "/")
            .origin(),
        "a"
    );
    wait_until("the snapshot to be logged", || count_snapshots() > before);
}

#[test]
fn a_peer_link_requires_the_cluster_password_and_is_not_in_the_access_log() {
    let cluster = Cluster::start(2);
    let node = &cluster.nodes[0];
    let try_peer_password = |host: &str, path: &str, password: &str| {
        Response::fetch(
            node.https_request("GET", host, path)
                .header("X-Atlas-Cluster-Password", password),
        )
        .status
    };
    let host = format!("{}.{ZONE}", node.node_id);
    assert_eq!(try_peer_password(&host, "/internal/link", "wrong"), 401);
    assert_eq!(try_peer_password(&host, "/internal/link", ""), 401);
    assert_eq!(
        try_peer_password(&host, "/internal/cluster/status", &node.password),
        404
    );
    cluster.nodes[1].reload();
    assert!(
        !std::fs::read_to_string(&node.access_log)
            .unwrap()
            .contains("/internal/")
    );
}
