//! An origin that accepts connections and stops responding, with no health check and default timeouts.

use std::io::Write;
use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;
use waypost_e2e::{Origin, wait_until};

use crate::hellos::build_client_hello;
use crate::support::*;

const LIVENESS_PATH: &str = "/.well-known/waypost-liveness";

#[test]
fn a_frozen_primary_loses_its_traffic_and_its_waiting_gets_until_it_responds() {
    let edge = EdgeFixture::start();
    let ((primary, is_frozen), standby) =
        (start_freezable_origin("primary"), Origin::start("standby"));
    edge.route_to_connector("shop", build_failover_pair(&primary, &standby), json!({}));
    assert_eq!(edge.get_serving_origin("shop"), "primary");
    is_frozen.store(true, SeqCst);
    // The client's timeout is half of `read_write_timeout`.
    assert_eq!(
        edge.fetch_site("shop", "/waiting").expect(200).origin(),
        "standby"
    );
    assert_eq!(
        edge.get_health_field("shop", "reason")[0],
        "it has stopped responding"
    );
    assert_eq!(edge.sum_metric("origin_failures_total", &["timeout"]), 1.0);

    // Only liveness requests test it, so that no client waits.
    let liveness_count = count_requests(&primary, LIVENESS_PATH);
    wait_until("another liveness request", || {
        assert_eq!(edge.send("POST", "shop", "/order", "x").origin(), "standby");
        assert_eq!(edge.fetch_site("shop", "/page").origin(), "standby");
        count_requests(&primary, LIVENESS_PATH) > liveness_count
    });
    assert_eq!(
        count_requests(&primary, "/order") + count_requests(&primary, "/page"),
        0
    );
    is_frozen.store(false, SeqCst);
    edge.wait_until_served_by("shop", "primary");
    edge.assert_state_changes(primary.address, &["down", "up"]);
}

#[test]
fn a_get_that_was_sent_before_the_last_response_also_moves() {
    let edge = EdgeFixture::start();
    let (primary, is_frozen) = start_freezable_origin("primary");
    let standby = Origin::start("standby");
    edge.route_to_connector("shop", build_failover_pair(&primary, &standby), json!({}));
    let mut early_client = edge.open_request("shop", "/stall", "");
    wait_until("a liveness request", || {
        count_requests(&primary, LIVENESS_PATH) > 0
    });
    assert_eq!(edge.get_serving_origin("shop"), "primary");
    is_frozen.store(true, SeqCst);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    assert_eq!(read_status(&mut early_client), 200);
}

#[test]
fn a_waiting_post_is_not_sent_again() {
    let edge = EdgeFixture::start();
    let ((primary, is_frozen), standby) =
        (start_freezable_origin("primary"), Origin::start("standby"));
    let settings = json!({ "read_write_timeout": 8 });
    edge.route_to_connector("shop", build_failover_pair(&primary, &standby), settings);
    is_frozen.store(true, SeqCst);
    edge.send("POST", "shop", "/order", "x").expect(504);
    assert_eq!(edge.get_states("shop"), ["down", "up"]);
    assert_eq!(count_requests(&standby, "/order"), 0);
}

#[test]
fn a_health_check_that_times_out_also_moves_waiting_gets() {
    let edge = EdgeFixture::start();
    let ((primary, is_frozen), standby) =
        (start_freezable_origin("primary"), Origin::start("standby"));
    let settings = json!({ "health_check": { "fall": 3 } });
    edge.route_to_connector("shop", build_failover_pair(&primary, &standby), settings);
    is_frozen.store(true, SeqCst);
    assert_eq!(
        edge.fetch_site("shop", "/waiting").expect(200).origin(),
        "standby"
    );
    assert_eq!(count_requests(&primary, "/waiting"), 1);
    assert_eq!(count_requests(&primary, LIVENESS_PATH), 0);
}

#[test]
fn one_slow_url_moves_nothing() {
    let edge = EdgeFixture::start();
    let (primary, standby) = (start_flaky_origin("primary"), Origin::start("standby"));
    edge.route_to_connector("shop", build_failover_pair(&primary, &standby), json!({}));
    let mut clients = Vec::new();
    // Each liveness request is sent only after the result of the one before has been recorded.
    for count in 1..=2 {
        clients.push(edge.open_request("shop", "/stall", ""));
        wait_until("a liveness request", || {
            count_requests(&primary, LIVENESS_PATH) >= count
        });
    }
    assert_eq!(edge.get_states("shop"), ["up", "up"]);
    assert_eq!(edge.get_serving_origin("shop"), "primary");
    assert_eq!(count_requests(&primary, "/stall"), 2);
    assert!(standby.requests().is_empty());
}

#[test]
fn a_frozen_passthrough_origin_loses_its_connections() {
    let edge = EdgeFixture::start();
    let [primary, standby] = [(); 2].map(|()| TcpListener::bind(edge.allocate_address()).unwrap());
    let addresses = [
        build_primary(primary.local_addr().unwrap()),
        build_backup(standby.local_addr().unwrap()),
    ];
    edge.route_to_connector(
        "shop",
        addresses,
        json!({ "transport_policy": "force_https" }),
    );
    edge.set_domain("shop.test", "connector:shop").expect(200);
    let mut client = connect_to_port(edge.https_port);
    client.write_all(&build_client_hello("shop.test")).unwrap();
    edge.wait_for_states("shop", &["down", "up"]);
    edge.wait_for_open_requests("shop", &[1, 0]);
    // The origin never closes its side.
    drop(client);
    edge.wait_for_open_requests("shop", &[0, 0]);
}
