//! Health checks.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Origin, wait_for, wait_until};

use crate::pki::CertificateAuthority;
use crate::support::*;

const PATH: &str = "/healthz";

fn build_health_check(overrides: Value) -> Value {
    let base = json!({ "path": PATH, "interval": 0.05, "timeout": 30 });
    json!({ "health_check": merge_json(base, overrides) })
}

/// Starts an origin that responds to probes with the returned status, and to clients with 200.
fn start_probed_origin(name: &str) -> (Origin, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(200));
    let set = status.clone();
    let origin = Origin::serve(
        name,
        "127.0.0.1:0",
        None,
        move |request, peer| match &*request.target {
            PATH => peer.respond(request, set.load(SeqCst), &[], ""),
            _ => respond_by_path(request, peer),
        },
    );
    (origin, status)
}

fn wait_for_probes(origin: &Origin, count: usize) {
    let before = count_requests(origin, PATH);
    wait_until("probes", || count_requests(origin, PATH) >= before + count);
}

#[test]
fn fall_consecutive_failures_mark_down_and_rise_successes_mark_up() {
    let edge = EdgeFixture::start();
    let script = Arc::new(Mutex::new(VecDeque::new()));
    let next = script.clone();
    let origin = Origin::serve("primary", "127.0.0.1:0", None, move |request, peer| {
        let status = wait_for("a status", || next.lock().unwrap().pop_front());
        peer.respond(request, status, &[], "")
    });
    let settings = build_health_check(json!({ "fall": 3, "rise": 2 }));
    edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    let statuses = [500, 500, 200, 500, 404, 503, 200, 500, 399, 200];
    for (number, status) in statuses.into_iter().enumerate() {
        script.lock().unwrap().push_back(status);
        // The next probe is sent only after this one's result is recorded.
        wait_until("the next probe", || origin.requests().len() == number + 2);
        let down = (5..9).contains(&number);
        assert_eq!(edge.get_states("shop"), [if down { "down" } else { "up" }]);
        assert_eq!(
            edge.get_health_field("shop", "reason")[0] == "it returned 503",
            down
        );
    }
    script.lock().unwrap().extend([200; 1000]);
    edge.assert_state_changes(origin.address, &["down", "up"]);
}

#[test]
fn probes_move_traffic_and_find_a_broken_standby_before_it_is_needed() {
    let edge = EdgeFixture::start();
    let [(origin, status), (standby, standby_status)] =
        ["primary", "standby"].map(start_probed_origin);
    edge.route_to_connector(
        "shop",
        build_failover_pair(&origin, &standby),
        build_health_check(json!({})),
    );
    standby_status.store(500, SeqCst);
    edge.wait_for_states("shop", &["up", "down"]);
    standby_status.store(200, SeqCst);
    status.store(500, SeqCst);
    edge.wait_for_states("shop", &["down", "up"]);
    // These probes take longer than the half-open interval.
    edge.run_under_load("shop", |_| wait_for_probes(&origin, 50));
    assert_eq!(count_requests(&origin, "/"), 0);

    standby_status.store(500, SeqCst);
    edge.wait_for_states("shop", &["down", "down"]);
    assert_eq!(edge.get_serving_origin("shop"), "primary");
    edge.wait_for_open_requests("shop", &[0, 0]);
    assert_eq!(edge.get_states("shop"), ["down", "down"]);
    status.store(200, SeqCst);
    edge.wait_for_states("shop", &["up", "down"]);
    edge.assert_state_changes(origin.address, &["down", "up"]);
    edge.assert_state_changes(standby.address, &["down", "up", "down"]);
}

#[test]
fn only_probes_mark_up_an_origin_that_a_client_request_marked_down() {
    let edge = EdgeFixture::start();
    let address = edge.allocate_address();
    let failing = build_health_check(json!({ "path": "/500", "fall": 100 }));
    edge.route_to_connector("shop", [build_primary(address)], failing);
    edge.fetch_site("shop", "/").expect(502);
    assert_eq!(edge.get_states("shop"), ["down"]);
    let _origin = Origin::serve("primary", address, None, respond_by_path);
    edge.get_serving_origin("shop");
    edge.wait_for_open_requests("shop", &[0]);
    assert_eq!(edge.get_states("shop"), ["down"]);
    // Each worker logs on its own timer, whose interval is longer than the probe interval.
    edge.assert_state_changes(address, &["down"]);
    edge.route_to_connector(
        "shop",
        [build_primary(address)],
        build_health_check(json!({})),
    );
    edge.wait_for_states("shop", &["up"]);
    edge.assert_state_changes(address, &["down", "up"]);
}

#[test]
fn two_connectors_evaluate_one_address_with_separate_checks() {
    let edge = EdgeFixture::start();
    let origin = start_flaky_origin("shared");
    for (name, overrides) in [
        ("strict", json!({ "path": "/404" })),
        (
            "lenient",
            json!({ "path": "/404/", "statuses": [204, "400-404"] }),
        ),
        ("narrow", json!({ "statuses": [204] })),
        ("slow", json!({ "path": "/stall", "timeout": 0.1 })),
        ("closing", json!({ "path": "/close" })),
    ] {
        edge.route_to_connector(
            name,
            [build_primary(origin.address)],
            build_health_check(overrides),
        );
    }
    edge.route_to_connector("unchecked", [build_primary(origin.address)], json!({}));
    for (name, reason) in [
        ("strict", "it returned 404"),
        ("narrow", "it returned 200"),
        ("slow", "it timed out"),
        ("closing", "it closed the connection or sent a bad reply"),
    ] {
        wait_until(reason, || edge.get_health_field(name, "reason") == [reason]);
    }
    wait_until("probes", || count_requests(&origin, "/404/") > 3);
    assert_eq!(edge.get_states("lenient"), ["up"]);
    assert_eq!(edge.get_states("unchecked"), ["up"]);
    edge.assert_state_changes(origin.address, &["down"; 4]);
}

#[test]
fn a_probe_names_the_checks_host_or_the_connectors_or_else_the_address() {
    let edge = EdgeFixture::start();
    for (connector_host, check_host, expected) in [
        ("${host}", json!(null), "127.0.0.1"),
        ("app.test", json!(null), "app.test"),
        ("app.test", json!("probe.test:81"), "probe.test:81"),
        ("app.test", json!("${host}"), "127.0.0.1"),
    ] {
        let origin = Origin::start("primary");
        let settings = json!({
            "host": connector_host, "path_prefix": "/shop", "transport_policy": "preserve",
        });
        let check = build_health_check(json!({ "host": check_host, "path": "/up?deep=1" }));
        edge.route_to_connector(
            "shop",
            [build_primary(origin.address)],
            merge_json(settings, check),
        );
        let probe = wait_for("a probe", || origin.requests().pop());
        assert_eq!(
            (probe.header("host"), &*probe.target),
            (expected, "/up?deep=1")
        );
    }
}

#[test]
fn with_force_https_probes_use_tls_and_check_the_certificate() {
    let edge = EdgeFixture::start();
    let origin = CertificateAuthority::new_trusted_by(&edge).start_origin("secure", &["app.test"]);
    for (name, host, verify) in [
        ("right", "app.test", true),
        ("wrong", "wrong.test", true),
        ("unverified", "any.test", false),
    ] {
        let settings =
            json!({ "host": host, "tls_verify": verify, "transport_policy": "force_https" });
        let addresses = [build_primary(origin.address)];
        edge.route_to_connector(
            name,
            addresses,
            merge_json(settings, build_health_check(json!({}))),
        );
    }
    edge.wait_for_states("wrong", &["down"]);
    for (name, host) in [("right", "app.test"), ("unverified", "any.test")] {
        wait_until("probes", || {
            let probes = origin.requests().into_iter();
            probes
                .filter(|probe| probe.tls_name.as_deref() == Some(host))
                .count()
                > 3
        });
        assert_eq!(edge.get_states(name), ["up"]);
    }
}

#[test]
fn health_survives_reloads_edits_and_an_owner_crash() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(KILLED_WORKER_ERRORS);
    let ((origin, status), standby) = (start_probed_origin("primary"), Origin::start("standby"));
    status.store(500, SeqCst);
    edge.route_to_connector(
        "shop",
        build_failover_pair(&origin, &standby),
        build_health_check(json!({})),
    );
    edge.assert_state_changes(origin.address, &["down"]);
    // From here on `fall` is too high for the probes to mark the origin down again.
    let [first, second] = build_failover_pair(&origin, &standby);
    edge.route_to_connector(
        "shop",
        [second, first],
        build_health_check(json!({ "fall": 100 })),
    );
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    edge.reload();
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    let owner = edge.get_owner_pid();
    process::send_signal(owner, Signal::SIGKILL);
    wait_until("the owner to exit", || !process::is_alive(owner));
    wait_for_probes(&origin, 3);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    status.store(200, SeqCst);
    edge.wait_until_served_by("shop", "primary");
    edge.assert_state_changes(origin.address, &["down", "up"]);
}

#[test]
fn each_node_tracks_health_independently() {
    let edge = EdgeFixture::from_cluster(Cluster::start(3));
    edge.route_to_connector("shop", [build_primary(edge.allocate_address())], json!({}));
    edge.fetch_site("shop", "/").expect(502);
    for (node, state) in edge.0.nodes.iter().zip(["down", "up", "up"]) {
        let health = node.get("/v1/connectors/shop/health").json();
        assert_eq!(health["nodes"][&node.node_id][0]["state"], state);
    }
}
