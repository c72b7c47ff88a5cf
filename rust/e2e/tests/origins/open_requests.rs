//! The open request counters that `least_conn` uses.

use std::net::TcpStream;

use serde_json::json;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Origin, wait_until};

use crate::support::*;

/// Opens a stalled request on `worker`, by suspending the other workers meanwhile.
fn open_request_on_worker(edge: &EdgeFixture, worker: i32, origins: &[&Origin]) -> TcpStream {
    let count_stalled = || -> usize {
        origins
            .iter()
            .map(|origin| count_requests(origin, "/stall"))
            .sum()
    };
    let (before, mut others) = (count_stalled(), edge.list_worker_pids());
    others.retain(|&pid| pid != worker);
    for &pid in &others {
        process::send_signal(pid, Signal::SIGSTOP);
        wait_until("a worker to stop", || {
            process::read_stat(pid).unwrap()[0] == "T"
        });
    }
    let client = edge.open_request("shop", "/stall", "");
    wait_until("the request to arrive", || count_stalled() > before);
    for pid in others {
        process::send_signal(pid, Signal::SIGCONT);
    }
    client
}

#[test]
fn least_conn_counts_across_workers_and_drops_a_killed_workers_counts() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(KILLED_WORKER_ERRORS);
    let (a, b) = (start_flaky_origin("a"), start_flaky_origin("b"));
    let addresses = [build_primary(a.address), build_primary(b.address)];
    edge.route_to_connector("shop", addresses, json!({ "method": "least_conn" }));
    let workers = edge.list_worker_pids();
    // With per-worker counters, each worker would send its first request to the first address.
    let _first = open_request_on_worker(&edge, workers[0], &[&a, &b]);
    let second = open_request_on_worker(&edge, workers[1], &[&a, &b]);
    edge.wait_for_open_requests("shop", &[1, 1]);

    process::send_signal(workers[0], Signal::SIGKILL);
    edge.wait_for_open_requests("shop", &[0, 1]);
    for _ in 0..10 {
        assert_eq!(edge.get_serving_origin("shop"), "a");
        edge.wait_for_open_requests("shop", &[0, 1]);
    }
    drop(second);
    edge.wait_for_open_requests("shop", &[0, 0]);
}

#[test]
fn least_conn_shares_open_requests_by_weight_and_counts_those_of_old_workers() {
    let edge = EdgeFixture::start();
    let (a, b) = (start_flaky_origin("a"), start_flaky_origin("b"));
    let heavy = merge_json(build_primary(a.address), json!({ "weight": 3 }));
    let settings = json!({ "method": "least_conn" });
    edge.route_to_connector("shop", [heavy, build_primary(b.address)], settings);
    let mut clients = Vec::new();
    for count in 1..=12 {
        clients.push(edge.open_request("shop", "/stall", ""));
        wait_until("the request to arrive", || {
            count_requests(&a, "/stall") + count_requests(&b, "/stall") == count
        });
        if count == 6 {
            edge.reload();
        }
    }
    edge.wait_for_open_requests("shop", &[9, 3]);
    drop(clients);
    edge.wait_for_open_requests("shop", &[0, 0]);
}

#[test]
fn counts_return_to_zero_however_a_request_ends() {
    let edge = EdgeFixture::start();
    let (a, b) = (start_flaky_origin("a"), start_flaky_origin("b"));
    let addresses = [a.address, b.address, edge.allocate_address()].map(build_primary);
    let settings = json!({ "method": "least_conn", "read_write_timeout": 1 });
    edge.route_to_connector("shop", addresses, settings);
    edge.0.expect_errors(&["no live upstreams"]);
    let source = Origin::start("pages");
    edge.route_to_connector("pages", [build_primary(source.address)], json!({}));
    let build_page =
        |code| json!({ "code": code, "connector": "pages", "uri": "/", "custom_status_code": 503 });
    let pages =
        json!({ "pages": [build_page(500), build_page(502)], "replace_origin_errors": true });
    edge.put_resource("page-sets/down", pages);
    for (name, cache) in [
        ("paged", json!(false)),
        ("cached", json!({ "behavior": "override" })),
    ] {
        let rule = json!({ "path_prefix": "/", "connector": "shop", "cache": cache });
        let application = json!({ "rules": [rule], "page_set": "down" });
        edge.put_resource(&format!("applications/{name}"), application);
        edge.set_site(name, format!("application:{name}"))
            .expect(200);
    }
    for (method, name, path, status) in [
        ("GET", "shop", "/", 200),
        ("GET", "shop", "/500", 500),
        ("GET", "shop", "/close", 502),
        ("PURGE", "shop", "/close", 502),
        ("POST", "shop", "/stall", 504),
        ("GET", "paged", "/500", 503),
        ("GET", "paged", "/close", 503),
        ("GET", "cached", "/", 200),
        ("GET", "cached", "/close", 503),
    ] {
        let response = edge.send(method, name, path, "");
        assert_eq!(response.status, status, "{method} {name} {path}");
        edge.wait_for_open_requests("shop", &[0, 0, 0]);
    }
}
