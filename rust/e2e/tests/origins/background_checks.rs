//! The state of addresses that get no requests, for a connector without a health check.

use serde_json::json;
use waypost_e2e::{Origin, wait_until};

use crate::support::*;

#[test]
fn an_idle_standby_goes_down_and_up_without_a_request() {
    let edge = EdgeFixture::start();
    let (primary, standby_address) = (edge.start_origin("primary"), edge.allocate_address());
    let addresses = [
        build_primary(primary.address),
        build_backup(standby_address),
    ];
    edge.route_to_connector("shop", addresses, json!({}));
    edge.route_to_connector(
        "unused",
        [build_primary(edge.allocate_address())],
        json!({}),
    );
    assert_eq!(
        edge.get_health_field("shop", "checked_at"),
        [json!(null), json!(null)]
    );
    edge.get_serving_origin("shop");
    // The record of the traffic is in shared memory, so the next owner checks too.
    edge.reload();

    edge.wait_for_states("shop", &["up", "down"]);
    let checked_at = edge.get_health_field("shop", "checked_at");
    assert!(
        checked_at
            .iter()
            .all(|time| time.as_str().unwrap().ends_with('Z'))
    );
    let standby = Origin::start_at("standby", standby_address);
    edge.wait_for_states("shop", &["up", "up"]);
    wait_until("a later check", || {
        edge.get_health_field("shop", "checked_at")[1].as_str() > checked_at[1].as_str()
    });
    assert!(standby.requests().is_empty());
    edge.assert_state_changes(standby_address, &["down", "up"]);
    assert_eq!(edge.get_health_field("unused", "checked_at"), [json!(null)]);
    assert_eq!(edge.get_states("unused"), ["up"]);
}

#[test]
fn a_standby_that_failed_its_requests_recovers_without_another() {
    let edge = EdgeFixture::start();
    let (primary_address, standby) = (edge.allocate_address(), start_flaky_origin("standby"));
    let addresses = [
        build_primary(primary_address),
        build_backup(standby.address),
    ];
    edge.route_to_connector("shop", addresses, json!({}));
    edge.0.expect_errors(&["no live upstreams"]);
    wait_until("the standby to go down", || {
        edge.send("POST", "shop", "/close", "x").expect(502);
        edge.get_states("shop") == ["down", "down"]
    });
    let _primary = Origin::start_at("primary", primary_address);
    edge.wait_for_states("shop", &["up", "up"]);
}

#[test]
fn only_a_failure_to_connect_is_shared_between_connectors() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["no live upstreams"]);
    let shared = Origin::serve("shared", edge.allocate_address(), None, respond_by_path);
    let standby = Origin::start("standby");
    edge.route_to_connector("good", build_failover_pair(&shared, &standby), json!({}));
    for (name, path, status) in [("slow", "/stall", 504), ("broken", "/close", 502)] {
        let settings = json!({ "read_write_timeout": if status == 504 { 0.5 } else { 60.0 } });
        edge.route_to_connector(name, [build_primary(shared.address)], settings);
        for _ in 0..2 {
            edge.send("POST", name, path, "x").expect(status);
        }
        assert_eq!(edge.get_states(name), ["down"]);
        assert_eq!(edge.get_states("good"), ["up", "up"]);
        assert_eq!(edge.get_serving_origin("good"), "shared");
    }
    drop(shared);
    edge.fetch_site("slow", "/").expect(502);
    assert_eq!(edge.get_states("good"), ["down", "up"]);
}
