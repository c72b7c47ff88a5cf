//! An origin that drops SYN packets, as when its host has lost power.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use serde_json::json;
use waypost_e2e::wait_for;

use crate::hellos::build_client_hello;
use crate::support::*;

/// Fills a listener's accept queue, so that the kernel drops further connection attempts.
fn create_black_hole(address: SocketAddr) -> (TcpListener, Vec<TcpStream>) {
    let listener = TcpListener::bind(address).unwrap();
    let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(300)).ok();
    (listener, std::iter::from_fn(connect).collect())
}

#[test]
fn a_post_fails_over_to_the_standby_on_a_connect_timeout() {
    let edge = EdgeFixture::start();
    let (address, standby) = (edge.allocate_address(), edge.start_origin("standby"));
    let _black_hole = create_black_hole(address);
    let addresses = [build_primary(address), build_backup(standby.address)];
    edge.route_to_connector("shop", addresses, json!({ "connection_timeout": 1 }));
    let response = edge.send("POST", "shop", "/order", "whole").expect(200);
    assert_eq!(response.json()["body_bytes"], 5);
    assert_eq!(edge.get_attempt_statuses("/order"), [504, 200]);
    assert_eq!(edge.get_states("shop"), ["down", "up"]);
    // The address may be fast enough for a connector with a longer timeout.
    edge.route_to_connector("other", [build_primary(address)], json!({}));
    assert_eq!(edge.get_states("other"), ["up"]);
}

#[test]
fn tls_passthrough_fails_over_to_the_standby_on_a_connect_timeout() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["cannot relay TLS"]);
    let (address, standby) = (
        edge.allocate_address(),
        TcpListener::bind(edge.allocate_address()).unwrap(),
    );
    let _black_hole = create_black_hole(address);
    let addresses = [
        build_primary(address),
        build_backup(standby.local_addr().unwrap()),
    ];
    let settings = json!({ "connection_timeout": 1, "transport_policy": "force_https" });
    edge.route_to_connector("shop", addresses, settings);
    edge.set_domain("shop.test", "connector:shop").expect(200);

    let (mut client, hello) = (
        connect_to_port(edge.https_port),
        build_client_hello("shop.test"),
    );
    client.write_all(&hello).unwrap();
    standby.set_nonblocking(true).unwrap();
    let (mut relayed, _) = wait_for("a relayed connection", || standby.accept().ok());
    assert_eq!(read_bytes(&mut relayed, hello.len()), hello);
    edge.wait_for_states("shop", &["down", "up"]);
}
