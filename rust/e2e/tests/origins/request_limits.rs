//! `max_open_requests`.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};
use waypost_e2e::wait_until;

use crate::hellos::build_client_hello;
use crate::support::*;

fn limit_address(address: Value, limit: u32) -> Value {
    merge_json(address, json!({ "max_open_requests": limit }))
}

#[test]
fn a_full_address_passes_requests_on_and_503_comes_when_all_are_full() {
    let edge = EdgeFixture::start();
    let (primary, standby) = (start_flaky_origin("primary"), start_flaky_origin("standby"));
    let addresses = [
        limit_address(build_primary(primary.address), 3),
        limit_address(build_backup(standby.address), 2),
    ];
    edge.route_to_connector("shop", addresses, json!({}));
    edge.route_to_cache("cached", "shop", json!(true));
    edge.route_to_connector(
        "other",
        [limit_address(build_primary(primary.address), 1)],
        json!({}),
    );
    let mut clients = Vec::new();
    for counts in [[1, 0], [2, 0], [3, 0], [3, 1], [3, 2]] {
        clients.push(edge.open_request("shop", "/stall", ""));
        edge.wait_for_open_requests("shop", &counts);
    }
    edge.fetch_site("shop", "/").expect(503);
    edge.send("POST", "shop", "/", "x").expect(503);
    edge.fetch_site("cached", "/").expect(503);
    assert_eq!(
        edge.sum_metric("rejected_requests_total", &["max_open_requests"]),
        3.0
    );
    assert_eq!(edge.get_states("shop"), ["up", "up"]);
    assert_eq!(edge.get_serving_origin("other"), "primary");
    let explanation = edge.get("/v1/explain?url=http://shop.waypost.localhost/");
    assert_eq!(explanation.json()["status"], 503);
    assert!(explanation.text.contains("is at max_open_requests"));

    clients.remove(0);
    edge.wait_for_open_requests("shop", &[2, 2]);
    assert_eq!(edge.get_serving_origin("shop"), "primary");
}

#[test]
fn the_limit_holds_across_workers_under_a_burst() {
    let edge = EdgeFixture::start();
    // Two workers may both find the last place free, and one then rejects in its balancer.
    edge.0.expect_errors(&["no live upstreams"]);
    let origin = start_flaky_origin("origin");
    edge.route_to_connector(
        "shop",
        [limit_address(build_primary(origin.address), 10)],
        json!({}),
    );
    let _clients: Vec<_> = (0..200)
        .map(|_| edge.open_request("shop", "/stall", ""))
        .collect();
    wait_until("every request to be rejected or open", || {
        edge.sum_metric("requests_total", &["503"]) as usize + count_requests(&origin, "/stall")
            == 200
    });
    assert!((8..=10).contains(&count_requests(&origin, "/stall")));
}

#[test]
fn the_limit_applies_to_passthrough_connections() {
    let edge = EdgeFixture::start();
    let origin = TcpListener::bind(edge.allocate_address()).unwrap();
    let address = limit_address(build_primary(origin.local_addr().unwrap()), 1);
    edge.route_to_connector(
        "shop",
        [address],
        json!({ "transport_policy": "force_https" }),
    );
    edge.set_domain("shop.test", "connector:shop").expect(200);
    let connect = || {
        let mut client = connect_to_port(edge.https_port);
        client.write_all(&build_client_hello("shop.test")).unwrap();
        client
    };
    let _first = connect();
    edge.wait_for_open_requests("shop", &[1]);
    assert_eq!(connect().read(&mut [0]).unwrap(), 0);
    assert_eq!(
        edge.sum_metric("rejected_requests_total", &["max_open_requests"]),
        1.0
    );
}
