//! Tenants whose health checks, names or error pages never get a response.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde_json::json;
use waypost_e2e::{Origin, wait_until};

use crate::dns_server::{DnsServer, Reply, reply_with_ips};
use crate::fixture::Tenants;
use crate::support::*;

/// With the good tenant's, this is the limit on connectors.
const BAD_CONNECTOR_COUNT: usize = 9994;

/// Connectors fail over when their primary freezes, and back. One has the default health check, and
/// the other a timeout that moves its probes to a slow queue.
fn assert_health_check_works(tenants: &Tenants, before_freeze: impl FnOnce()) {
    let edge = &tenants.edge;
    let ((primary, is_frozen), standby) =
        (start_freezable_origin("primary"), Origin::start("standby"));
    let checks = [
        ("checked", json!({})),
        ("slow-check", json!({ "timeout": 2, "path": "/slow" })),
    ];
    for (name, check) in &checks {
        let settings = json!({ "health_check": check });
        edge.route_to_connector(name, build_failover_pair(&primary, &standby), settings);
    }
    wait_until("probes", || {
        ["/", "/slow"]
            .iter()
            .all(|path| count_requests(&primary, path) > 0)
    });
    before_freeze();
    for (state, origin) in [("down", "standby"), ("up", "primary")] {
        is_frozen.store(state == "down", SeqCst);
        for (name, _) in &checks {
            wait_until(state, || {
                tenants.assert_good_tenant_is_served();
                edge.get_states(name) == [state, "up"]
            });
            assert_eq!(edge.get_serving_origin(name), origin);
        }
    }
}

/// A new error page is fetched from a new host name.
fn assert_lookup_and_page_fetch_work(tenants: &Tenants) {
    let (edge, pages) = (&tenants.edge, Origin::start("pages"));
    let address = build_address("pages.localhost", pages.address.port());
    edge.route_to_connector("pages", [address], json!({}));
    let page = json!({ "code": 502, "connector": "pages", "uri": "/down" });
    edge.put_resource("page-sets/good", json!({ "pages": [page] }));
    wait_until("the page to be fetched", || {
        count_requests(&pages, "/down") > 0
    });
}

fn put_silent_health_checks(tenants: &Tenants, count: usize, timeout: u32) {
    let connector = json!({
        "addresses": [build_primary(tenants.silent.address)],
        "transport_policy": "force_http",
        "health_check": { "timeout": timeout },
    });
    tenants.put_bad_resources("connectors", count, |_| connector.clone());
}

#[test]
fn health_checks_that_hang_delay_only_each_other() {
    let tenants = Tenants::start();
    assert_health_check_works(&tenants, || {
        put_silent_health_checks(&tenants, BAD_CONNECTOR_COUNT, 300);
        wait_until("hanging probes", || tenants.silent.count_open() > 600);
    });
    assert_lookup_and_page_fetch_work(&tenants);
    let count_delays = |bound: &str| {
        let labels = ["task=\"probe\"", &format!("le=\"{bound}\"")];
        tenants
            .edge
            .sum_metric("background_delay_seconds_bucket", &labels)
    };
    assert!(
        count_delays("+Inf") > count_delays("1.0"),
        "late probes are counted"
    );
}

#[test]
#[ignore = "it takes over a minute"]
fn six_hundred_health_checks_that_hang_are_all_reported() {
    let tenants = Tenants::start();
    put_silent_health_checks(&tenants, 600, 30);
    assert_health_check_works(&tenants, || ());
    let deadline = Instant::now() + Duration::from_secs(150);
    while tenants.edge.get("/v1/health?prefix=bad&limit=1").json()["unhealthy"] != 600 {
        assert!(
            Instant::now() < deadline,
            "timed out waiting for 600 unhealthy connectors"
        );
        tenants.assert_good_tenant_is_served();
    }
}

#[test]
fn names_that_time_out_delay_only_each_other() {
    let tenants = Tenants::start();
    let (edge, good) = (&tenants.edge, Origin::start("named"));
    let dns = DnsServer::serve(&edge.0, Reply::NoResponse);
    dns.fail_with(Reply::NoResponse);
    assert_health_check_works(&tenants, || {
        tenants.put_bad_resources("connectors", BAD_CONNECTOR_COUNT, |index| {
            let build = |suffix| {
                build_address(
                    &format!("{suffix}.bad-{index}.test"),
                    tenants.silent.address.port(),
                )
            };
            json!({ "addresses": [build("a"), build("b")] })
        });
        dns.wait_for_queries(500);
    });
    dns.set_name(
        "new.test",
        reply_with_ips(&["127.0.0.1"]),
        reply_with_ips(&[]),
    );
    edge.route_to_connector(
        "named",
        [build_address("new.test", good.address.port())],
        json!({}),
    );
    edge.wait_for_states("named", &["up"]);
    assert_eq!(edge.get_serving_origin("named"), "named");
    assert_lookup_and_page_fetch_work(&tenants);
}

#[test]
fn page_fetches_that_hang_delay_only_each_other() {
    let tenants = Tenants::start();
    let addresses = [build_primary(tenants.silent.address)];
    tenants
        .edge
        .route_to_connector("bad", addresses, json!({ "read_write_timeout": 3600 }));
    assert_health_check_works(&tenants, || {
        tenants.put_bad_resources("page-sets", BAD_CONNECTOR_COUNT, |index| {
            json!({ "pages": [{ "code": 502, "connector": "bad", "uri": format!("/{index}") }] })
        });
        wait_until("hanging fetches", || tenants.silent.count_open() > 50);
    });
    assert_lookup_and_page_fetch_work(&tenants);
}
