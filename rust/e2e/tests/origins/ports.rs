//! The health of a connector's two ports.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};
use waypost_e2e::{Origin, format_site_host, wait_until};

use crate::pki::{CertificateAuthority, build_params, start_tls_origin};
use crate::support::*;

fn build_two_ports(http: SocketAddr, https: SocketAddr) -> Value {
    json!({ "address": "127.0.0.1", "http_port": http.port(), "https_port": https.port() })
}

fn build_settings(health_check: Value) -> Value {
    let health_check = merge_json(json!({ "interval": 0.05, "timeout": 30 }), health_check);
    json!({ "transport_policy": "preserve", "health_check": health_check })
}

#[test]
fn a_plain_probe_does_not_mark_up_a_tls_port_that_hangs() {
    let edge = EdgeFixture::start();
    let (plain, hanging) = (
        Origin::start("plain"),
        TcpListener::bind(edge.allocate_address()).unwrap(),
    );
    let address = build_two_ports(plain.address, hanging.local_addr().unwrap());
    edge.route_to_connector("shop", [address], build_settings(json!({ "timeout": 1 })));
    edge.wait_for_states("shop", &["up", "down"]);
    let probe_count = plain.requests().len();
    wait_until("more probes", || plain.requests().len() > probe_count + 2);
    assert_eq!(edge.get_states("shop"), ["up", "down"]);
    edge.assert_state_changes(hanging.local_addr().unwrap(), &["down"]);
}

#[test]
fn an_origin_with_only_a_tls_port_keeps_its_https_traffic() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    let host = format_site_host("shop");
    let [primary, standby] =
        ["primary", "standby"].map(|name| authority.start_origin(name, &[&host]));
    let plain = Origin::start("plain");
    let addresses = [
        build_two_ports(edge.allocate_address(), primary.address),
        merge_json(
            build_two_ports(plain.address, standby.address),
            json!({ "server_role": "backup" }),
        ),
    ];
    // The probes name the IP address, which the certificates do not have.
    edge.route_to_connector("shop", addresses, build_settings(json!({})));
    wait_until("probes", || primary.requests().len() > 3);
    assert_eq!(edge.get_states("shop"), ["down", "up", "up", "up"]);
    assert_eq!(edge.fetch_https(&host, "/").expect(200).origin(), "primary");
    assert_eq!(edge.get_serving_origin("shop"), "plain");
}

#[test]
fn a_closed_https_port_is_reported_under_its_own_number() {
    let edge = EdgeFixture::start();
    let (plain, closed) = (Origin::start("plain"), edge.allocate_address());
    let settings = json!({ "transport_policy": "preserve" });
    edge.route_to_connector("shop", [build_two_ports(plain.address, closed)], settings);
    edge.get_serving_origin("shop");
    edge.fetch_https(&format_site_host("shop"), "/").expect(502);
    assert_eq!(edge.get_states("shop"), ["up", "down"]);
    edge.assert_state_changes(closed, &["down"]);
    for (address, is_up, failure_count) in [(plain.address, 1.0, 0.0), (closed, 0.0, 1.0)] {
        let port = format!("port=\"{}\"", address.port());
        assert_eq!(edge.sum_metric("origin_up", &[&port]), is_up);
        assert_eq!(edge.sum_metric("origin_attempts_total", &[&port]), 1.0);
        assert_eq!(
            edge.sum_metric("origin_failures_total", &[&port]),
            failure_count
        );
    }
}

#[test]
fn a_failing_status_also_applies_to_a_port_that_cannot_be_probed() {
    let edge = EdgeFixture::start();
    let (plain, listener) = (
        start_flaky_origin("plain"),
        TcpListener::bind(edge.allocate_address()).unwrap(),
    );
    let address = build_two_ports(plain.address, listener.local_addr().unwrap());
    // It closes each handshake, as an origin does that needs a known server name.
    std::thread::spawn(move || listener.incoming().for_each(drop));
    for (path, state) in [("/503", "down"), ("/200", "up")] {
        edge.route_to_connector(
            "shop",
            [address.clone()],
            build_settings(json!({ "path": path })),
        );
        edge.wait_for_states("shop", &[state; 2]);
    }
}

#[test]
fn a_failed_probe_names_its_cause() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    let mut expired = build_params(&["app.test"]);
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let closing = TcpListener::bind(edge.allocate_address()).unwrap();
    let origins = [
        CertificateAuthority::new().start_origin("untrusted", &["app.test"]),
        authority.start_origin("other", &["other.test"]),
        start_tls_origin("expired", &authority.issue_chain(&expired)),
    ];
    let cases = [
        (origins[0].address, "its certificate is not trusted"),
        (origins[1].address, "its certificate is for another name"),
        (
            origins[2].address,
            "its certificate has expired or is not valid yet",
        ),
        (closing.local_addr().unwrap(), "the TLS handshake failed"),
        (edge.allocate_address(), "connecting failed"),
    ];
    std::thread::spawn(move || closing.incoming().for_each(drop));
    let settings = json!({ "transport_policy": "force_https", "host": "app.test" });
    let addresses = cases.map(|(address, _)| build_primary(address));
    edge.route_to_connector(
        "shop",
        addresses,
        merge_json(build_settings(json!({})), settings),
    );
    edge.wait_for_states("shop", &["down"; 5]);
    assert_eq!(
        edge.get_health_field("shop", "reason"),
        cases.map(|(_, reason)| reason)
    );
}

/// A plain HTTP origin that closes each TLS handshake.
#[derive(Default)]
struct StatusOrigin {
    status: AtomicU16,
    handshake_count: AtomicUsize,
}

impl StatusOrigin {
    fn start(address: SocketAddr, status: u16) -> Arc<Self> {
        let (origin, listener) = (
            Arc::new(Self::default()),
            TcpListener::bind(address).unwrap(),
        );
        origin.status.store(status, SeqCst);
        let server = origin.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut request = [0; 4096];
                if stream.read(&mut request).is_ok() && request.starts_with(b"GET") {
                    let status = server.status.load(SeqCst);
                    let response = format!("HTTP/1.1 {status} -\r\nContent-Length: 0\r\n\r\n");
                    stream.write_all(response.as_bytes()).ok();
                } else {
                    server.handshake_count.fetch_add(1, SeqCst);
                }
            }
        });
        origin
    }
}

#[test]
fn a_port_that_cannot_be_probed_recovers_when_it_is_the_only_one_in_use() {
    let edge = EdgeFixture::start();
    let address = edge.allocate_address();
    let origin = StatusOrigin::start(address, 503);
    edge.route_to_connector(
        "shop",
        [build_two_ports(address, address)],
        build_settings(json!({})),
    );
    let wait_for_state = |state| {
        wait_until(state, || {
            edge.get_states("shop").iter().all(|it| it == state)
        });
    };
    wait_for_state("down");
    edge.fetch_https(&format_site_host("shop"), "/").expect(502);
    wait_until("TLS probes", || origin.handshake_count.load(SeqCst) > 5);
    origin.status.store(200, SeqCst);
    wait_for_state("up");
}

#[test]
fn the_reason_follows_the_latest_probe() {
    let edge = EdgeFixture::start();
    let address = edge.allocate_address();
    let settings = json!({ "health_check": { "interval": 0.05, "timeout": 30 } });
    edge.route_to_connector("shop", [build_primary(address)], settings);
    edge.fetch_site("shop", "/").expect(502);
    let wait_for_reason = |reason| {
        wait_until(reason, || {
            edge.get_health_field("shop", "reason") == [reason]
        });
    };
    wait_for_reason("connecting failed");
    let origin = StatusOrigin::start(address, 503);
    wait_for_reason("it returned 503");
    origin.status.store(500, SeqCst);
    wait_for_reason("it returned 500");
    edge.assert_state_changes(address, &["down"]);
}
