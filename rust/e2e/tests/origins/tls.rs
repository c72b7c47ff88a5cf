//! TLS to origins.

use std::collections::HashSet;
use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};
use waypost_e2e::{Origin, format_site_host};

use crate::pki::{CertificateAuthority, build_params, start_tls_origin};
use crate::support::*;

fn build_https_settings(overrides: Value) -> Value {
    merge_json(json!({ "transport_policy": "force_https" }), overrides)
}

#[test]
fn hosts_on_one_origin_each_reuse_only_their_own_connections() {
    let edge = EdgeFixture::with_one_worker();
    let long = "a-name-of-well-over-thirty-two-bytes";
    let hosts = ["a", "b", &format!("{long}-1"), &format!("{long}-2")].map(|n| format!("{n}.test"));
    let origin = CertificateAuthority::new_trusted_by(&edge)
        .start_origin("o", &hosts.each_ref().map(|host| &**host));
    for (round, overrides) in [json!({}), json!({ "path_prefix": "/p" })]
        .into_iter()
        .enumerate()
    {
        edge.route_to_connector(
            "shop",
            [build_primary(origin.address)],
            build_https_settings(overrides),
        );
        for host in hosts.iter().cycle().take(12) {
            edge.set_domain(host, "connector:shop").expect(200);
            let echo = edge.fetch_http(host, "/").expect(200).json();
            assert_eq!([&echo["tls_name"], &echo["headers"]["host"]], [host; 2]);
        }
        let connections: HashSet<_> = origin.requests().iter().map(|r| r.connection).collect();
        assert_eq!(connections.len(), hosts.len(), "round {round}");
    }
}

#[test]
fn a_certificate_without_the_request_host_fails_on_a_warm_pool_and_marks_nothing_down() {
    let edge = EdgeFixture::with_one_worker();
    let origin =
        CertificateAuthority::new_trusted_by(&edge).start_origin("o", &[&format_site_host("shop")]);
    edge.route_to_connector(
        "shop",
        [build_primary(origin.address)],
        build_https_settings(json!({})),
    );
    edge.set_site("uncertified", "connector:shop").expect(200);
    edge.get_serving_origin("shop");
    for _ in 0..5 {
        edge.fetch_site("uncertified", "/").expect(502);
        assert_eq!(edge.get_states("shop"), ["up"]);
    }
    assert_eq!(origin.requests().len(), 1);
    assert_eq!(edge.fetch_site("shop", "/").json()["connection"], 0);
}

#[test]
fn a_certificate_without_a_fixed_host_fails_over_only_the_connectors_that_verify_it() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    let origin = authority.start_origin("primary", &["right.test"]);
    let standby = authority.start_origin("standby", &["right.test", "wrong.test"]);
    for (name, host, verify) in [
        ("right", "right.test:8443", true),
        ("wrong", "wrong.test", true),
        ("unverified", "wrong.test", false),
    ] {
        let settings = build_https_settings(json!({ "host": host, "tls_verify": verify }));
        edge.route_to_connector(name, build_failover_pair(&origin, &standby), settings);
    }
    let response = edge.send("POST", "wrong", "/", "whole").expect(200);
    assert_eq!(
        (response.origin(), &response.json()["body_bytes"]),
        ("standby", &json!(5))
    );
    assert_eq!(edge.get_states("wrong"), ["down", "up"]);
    assert_eq!(edge.get_serving_origin("unverified"), "primary");
    let response = edge.fetch_site("right", "/").expect(200);
    assert_eq!(response.origin(), "primary");
    assert_eq!(response.json()["tls_name"], "right.test");
    assert_eq!(response.json()["headers"]["host"], "right.test:8443");
}

#[test]
fn an_unverified_connection_is_never_reused_under_a_stricter_check_or_for_plain_http() {
    let edge = EdgeFixture::with_one_worker();
    let origin = CertificateAuthority::new().start_origin("o", &[&format_site_host("shop")]);
    let put_connector =
        |settings| edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    put_connector(build_https_settings(json!({ "tls_verify": false })));
    for _ in 0..2 {
        assert_eq!(
            edge.fetch_site("shop", "/").expect(200).json()["connection"],
            0
        );
    }
    for overrides in [
        json!({}),
        json!({ "path_prefix": "/p" }),
        json!({ "retry_on_5xx": true }),
    ] {
        put_connector(build_https_settings(overrides));
        edge.fetch_site("shop", "/").expect(502);
    }
    put_connector(json!({}));
    edge.fetch_site("shop", "/");
    assert_eq!(origin.requests().len(), 2);
}

#[test]
fn a_chain_is_trusted_once_its_root_is_in_the_extra_ca_file_and_until_it_expires() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new();
    let mut params = build_params(&["*.waypost.localhost"]);
    let origin = start_tls_origin("good", &authority.issue_chain(&params));
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let expired = start_tls_origin("expired", &authority.issue_chain(&params));
    edge.route_to_connector(
        "shop",
        [build_primary(origin.address)],
        build_https_settings(json!({})),
    );
    edge.route_to_connector(
        "old",
        [build_primary(expired.address)],
        build_https_settings(json!({})),
    );
    edge.fetch_site("shop", "/").expect(502);
    authority.install(&edge);
    edge.fetch_site("shop", "/").expect(200);
    edge.fetch_site("old", "/").expect(502);
    edge.wait_for_log("certificate has expired");
}

#[test]
fn the_placeholder_certificate_is_never_trusted() {
    let edge = EdgeFixture::start();
    let conf = fs::read_to_string(edge.resolve_path("include/connectors.conf")).unwrap();
    let path = conf
        .split('"')
        .find(|part| part.ends_with("placeholder.pem"));
    let origin = start_tls_origin("o", &fs::read_to_string(path.unwrap()).unwrap());
    for (verify, status) in [(false, 200), (true, 502)] {
        let settings = json!({ "host": "not-configured.invalid", "tls_verify": verify });
        edge.route_to_connector(
            "shop",
            [build_primary(origin.address)],
            build_https_settings(settings),
        );
        edge.fetch_site("shop", "/").expect(status);
    }
    edge.wait_for_log("certificate verify error");
}

#[test]
fn a_refusing_or_unresponsive_tls_port_is_marked_down_and_the_http_port_is_not() {
    let edge = EdgeFixture::start();
    let standby = CertificateAuthority::new_trusted_by(&edge)
        .start_origin("standby", &[&format_site_host("shop")]);
    let (plain, silent) = (
        Origin::start("plain"),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    for port in [
        edge.allocate_address().port(),
        silent.local_addr().unwrap().port(),
    ] {
        let first = merge_json(build_primary(plain.address), json!({ "https_port": port }));
        let settings = json!({ "transport_policy": "preserve", "connection_timeout": 1.5 });
        edge.route_to_connector("shop", [first, build_backup(standby.address)], settings);
        let response = edge.fetch_https(&format_site_host("shop"), "/").expect(200);
        assert_eq!(response.origin(), "standby");
        edge.wait_for_states("shop", &["up", "down", "up", "up"]);
        assert_eq!(edge.get_serving_origin("shop"), "plain");
    }
}

#[test]
fn the_transport_policy_selects_the_scheme_and_the_client_scheme_is_forwarded() {
    let edge = EdgeFixture::start();
    let host = format_site_host("shop");
    let secure = CertificateAuthority::new_trusted_by(&edge).start_origin("tls", &[&host]);
    let plain = Origin::start("plain");
    let ports = json!({ "https_port": secure.address.port() });
    for (policy, origins) in [
        ("preserve", ["plain", "tls"]),
        ("force_http", ["plain", "plain"]),
        ("force_https", ["tls", "tls"]),
    ] {
        let addresses = [merge_json(build_primary(plain.address), ports.clone())];
        edge.route_to_connector("shop", addresses, json!({ "transport_policy": policy }));
        let responses = [edge.fetch_http(&host, "/"), edge.fetch_https(&host, "/")];
        assert_eq!(
            responses.each_ref().map(|response| response.origin()),
            origins
        );
        let schemes =
            responses.map(|response| response.json()["headers"]["x-forwarded-proto"].take());
        assert_eq!(schemes, ["http", "https"]);
    }
}
