//! Origins that are given by name.

use std::time::Instant;

use hickory_proto::op::ResponseCode::{NXDomain, ServFail};
use serde_json::json;
use waypost_e2e::{Cluster, Origin, format_site_host, wait_until};

use crate::dns_server::{DnsServer, Reply, reply_with_ips};
use crate::support::*;

const NAME: &str = "origin.test";

fn start_edge_with_dns(addresses: &[&str]) -> (EdgeFixture, DnsServer, u16) {
    let edge = EdgeFixture::start();
    let (dns, port) = (
        DnsServer::serve(&edge.0, reply_with_ips(addresses)),
        edge.0.allocate_port(),
    );
    (edge, dns, port)
}

fn start_origin_on(ip: &str, port: u16) -> Origin {
    Origin::start_at(ip, (ip, port))
}

#[test]
fn a_dns_server_that_fails_recovers_and_changes_its_records_causes_no_outage() {
    let (edge, dns, port) = start_edge_with_dns(&["127.0.0.2"]);
    let _origins = ["127.0.0.2", "127.0.0.3"].map(|ip| start_origin_on(ip, port));
    edge.route_to_connector("shop", [build_address(NAME, port)], json!({}));
    edge.run_under_load("shop", |traffic| {
        traffic.wait_for_origin("127.0.0.2");
        dns.fail_with(Reply::Code(ServFail));
        edge.wait_for_log("cannot resolve origin.test");
        for failure in [Reply::Code(NXDomain), Reply::NoResponse] {
            dns.fail_with(failure);
            dns.wait_for_queries(1);
            traffic.wait_for_origin("127.0.0.2");
        }
        dns.set_default_replies(reply_with_ips(&["127.0.0.3"]), reply_with_ips(&[]));
        traffic.wait_for_origin("127.0.0.3");
    });
    edge.wait_for_log("origin.test resolves again");
    assert_eq!(edge.read_error_log().matches("cannot resolve").count(), 1);
    assert_eq!(edge.get_health_field("shop", "ip"), ["127.0.0.3"]);
}

#[test]
fn resolved_addresses_survive_a_reload_and_an_edit_during_a_dns_outage() {
    let (edge, dns, port) = start_edge_with_dns(&["127.0.0.2"]);
    let _origin = start_origin_on("127.0.0.2", port);
    edge.route_to_connector("shop", [build_address(NAME, port)], json!({}));
    edge.get_serving_origin("shop");
    dns.fail_with(Reply::Code(NXDomain));
    edge.reload();
    edge.get_serving_origin("shop");
    edge.wait_for_log("its last 1 addresses stay in use");
    edge.route_to_connector(
        "shop",
        [build_address(NAME, port)],
        json!({ "max_retries": 3 }),
    );
    assert_eq!(
        count_by_origin(4, 20, |_| edge.get_serving_origin("shop"))["127.0.0.2"],
        20
    );
}

#[test]
fn new_dns_records_do_not_mark_a_down_origin_up() {
    let (edge, dns, port) = start_edge_with_dns(&["127.0.0.2", "127.0.0.3"]);
    let _origins = ["127.0.0.3", "127.0.0.4"].map(|ip| start_origin_on(ip, port));
    edge.route_to_connector("shop", [build_address(NAME, port)], json!({}));
    count_by_origin(1, 12, |_| edge.get_serving_origin("shop"));
    assert_eq!(edge.get_states("shop"), ["down", "up"]);
    dns.set_default_replies(reply_with_ips(&["127.0.0.3"]), reply_with_ips(&[]));
    edge.wait_for_states("shop", &["up"]);
    dns.set_default_replies(
        reply_with_ips(&["127.0.0.4", "127.0.0.3", "127.0.0.2"]),
        reply_with_ips(&[]),
    );
    edge.wait_for_states("shop", &["down", "up", "up"]);
    edge.assert_state_changes(([127, 0, 0, 2], port).into(), &["down"]);
}

#[test]
fn a_names_addresses_share_its_traffic_and_failover_among_them_uses_no_retry() {
    let all = ["127.0.0.2", "127.0.0.3", "127.0.0.4"];
    let (edge, _dns, port) = start_edge_with_dns(&all);
    let settings = json!({ "max_retries": 0 });
    edge.route_to_connector("shop", [build_address(NAME, port)], settings.clone());
    edge.fetch_site("shop", "/none").expect(502);
    assert_eq!(edge.get_attempt_statuses("/none"), [502; 3]);

    let port = edge.0.allocate_port();
    let [first, second, _third] = all.map(|ip| start_origin_on(ip, port));
    edge.route_to_connector("shop", [build_address(NAME, port)], settings);
    let counts = count_by_origin(1, 60, |_| edge.get_serving_origin("shop"));
    assert!(all.iter().all(|&ip| counts[ip] >= 17), "{counts:?}");
    drop((first, second));
    assert_eq!(
        count_by_origin(1, 20, |_| edge.get_serving_origin("shop"))["127.0.0.4"],
        20
    );
}

#[test]
fn a_name_is_resolved_again_only_when_its_ttl_expires() {
    let (edge, dns, port) = start_edge_with_dns(&["127.0.0.2"]);
    let _origin = start_origin_on("127.0.0.2", port);
    dns.set_ttl(3);
    let started = Instant::now();
    for name in ["shop", "other"] {
        edge.route_to_connector(name, [build_address(NAME, port)], json!({}));
        edge.get_serving_origin(name);
    }
    dns.wait_for_queries(1);
    assert!(started.elapsed().as_millis() >= 2900);
}

#[test]
fn a_failed_lookup_of_one_family_keeps_that_familys_addresses() {
    let (edge, dns, port) = start_edge_with_dns(&[]);
    dns.set_default_replies(reply_with_ips(&["127.0.0.2"]), reply_with_ips(&["::1"]));
    edge.route_to_connector("shop", [build_address(NAME, port)], json!({}));
    let get_resolved_ips = || edge.get_health_field("shop", "ip");
    wait_until("both families", || {
        get_resolved_ips() == ["127.0.0.2", "::1"]
    });
    dns.set_default_replies(Reply::Code(ServFail), reply_with_ips(&["::1"]));
    edge.wait_for_log("cannot resolve origin.test");
    assert_eq!(get_resolved_ips(), ["127.0.0.2", "::1"]);
    dns.set_default_replies(reply_with_ips(&[]), reply_with_ips(&["::1"]));
    wait_until("IPv6 alone", || get_resolved_ips() == ["::1"]);
    let _origin = start_origin_on("::1", port);
    assert_eq!(edge.get_serving_origin("shop"), "::1");
}

#[test]
fn a_new_connector_serves_its_first_request_on_every_node() {
    let edge = EdgeFixture::from_cluster(Cluster::start(3));
    let (dns, port) = (
        DnsServer::serve(&edge.0, reply_with_ips(&[])),
        edge.0.allocate_port(),
    );
    let (_origin, standby) = (start_origin_on("127.0.0.2", port), Origin::start("standby"));
    // Some DNS servers never respond to AAAA queries.
    for (name, aaaa) in [("one", reply_with_ips(&[])), ("two", Reply::NoResponse)] {
        dns.set_default_replies(reply_with_ips(&["127.0.0.2"]), aaaa);
        let addresses = [
            build_address(&format!("{name}.test"), port),
            build_backup(standby.address),
        ];
        edge.route_to_connector(name, addresses, json!({}));
        for node in &edge.0.nodes {
            assert_eq!(
                node.fetch_http(&format_site_host(name), "/").origin(),
                "127.0.0.2",
                "{name}"
            );
        }
    }
}

#[test]
fn an_unresolved_name_fails_over_to_the_standby_or_gets_502() {
    let (edge, dns, port) = start_edge_with_dns(&[]);
    dns.fail_with(Reply::Code(NXDomain));
    let (_origin, standby) = (start_origin_on("127.0.0.2", port), Origin::start("standby"));
    edge.route_to_connector("alone", [build_address(NAME, port)], json!({}));
    let addresses = [build_address(NAME, port), build_backup(standby.address)];
    edge.route_to_connector("shop", addresses, json!({ "max_retries": 0 }));
    edge.fetch_site("alone", "/").expect(502);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    assert_eq!(edge.get_states("shop"), ["unresolved", "up"]);
    dns.set_default_replies(reply_with_ips(&["127.0.0.2"]), reply_with_ips(&[]));
    edge.wait_until_served_by("shop", "127.0.0.2");
}

#[test]
fn localhost_needs_no_server_and_is_probed_under_its_name() {
    let (edge, dns, port) = start_edge_with_dns(&[]);
    dns.fail_with(Reply::NoResponse);
    let origin = start_origin_on("127.0.0.1", port);
    let settings = json!({ "health_check": { "path": "/up", "interval": 0.05, "timeout": 30 } });
    edge.route_to_connector("shop", [build_address("localhost", port)], settings);
    assert_eq!(
        count_by_origin(1, 6, |_| edge.get_serving_origin("shop"))["127.0.0.1"],
        6
    );
    wait_until("a probe", || count_requests(&origin, "/up") > 0);
    let probe = origin
        .requests()
        .into_iter()
        .find(|received| received.target == "/up");
    assert_eq!(probe.unwrap().header("host"), "localhost");
    assert_eq!(dns.count_a_queries(), 0);
}
