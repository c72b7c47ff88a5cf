//! TLS for a domain that has a connector and no certificate.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use ppp::v2;
use serde_json::json;
use waypost_e2e::{TIMEOUT, wait_for, wait_until};

use crate::dns_server::{DnsServer, reply_with_ips};
use crate::hellos::build_client_hello;
use crate::support::*;

const DOMAIN: &str = "customer.test";

fn bind_listener(address: std::net::SocketAddr) -> TcpListener {
    let listener = TcpListener::bind(address).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

fn send_client_hello(edge: &EdgeFixture) -> TcpStream {
    let mut client = connect_to_port(edge.https_port);
    client.write_all(&build_client_hello(DOMAIN)).unwrap();
    client
}

fn accept_connection(listener: &TcpListener) -> TcpStream {
    let (stream, _) = wait_for("a relayed connection", || listener.accept().ok());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

#[test]
fn passthrough_fails_over_on_connect_and_sends_a_proxy_header_only_if_configured() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["cannot relay TLS"]);
    let standby = bind_listener(edge.allocate_address());
    for proxy_protocol in [false, true] {
        let addresses = [
            build_primary(edge.allocate_address()),
            build_backup(standby.local_addr().unwrap()),
        ];
        let settings =
            json!({ "proxy_protocol": proxy_protocol, "transport_policy": "force_https" });
        edge.route_to_connector("shop", addresses, settings);
        edge.set_domain(DOMAIN, "connector:shop").expect(200);
        let (mut client, hello) = (connect_to_port(edge.https_port), build_client_hello(DOMAIN));
        client.write_all(&hello).unwrap();
        let mut origin = accept_connection(&standby);
        if proxy_protocol {
            let header = read_bytes(&mut origin, 28);
            let endpoints = (client.local_addr().unwrap(), client.peer_addr().unwrap());
            assert_eq!(
                v2::Header::try_from(&header[..]).unwrap().addresses,
                endpoints.into()
            );
        }
        assert_eq!(read_bytes(&mut origin, hello.len()), hello);
        origin.write_all(b"back").unwrap();
        assert_eq!(read_bytes(&mut client, 4), b"back");
        assert_eq!(edge.get_states("shop"), ["down", "up"]);
        edge.wait_for_open_requests("shop", &[0, 1]);
        drop((client, origin));
        edge.wait_for_open_requests("shop", &[0, 0]);
    }
}

#[test]
fn passthrough_closes_without_an_origin_and_a_half_open_request_restores_the_primary() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["cannot relay TLS"]);
    let (first, second) = (edge.allocate_address(), edge.allocate_address());
    let settings = json!({ "transport_policy": "force_https" });
    edge.route_to_connector(
        "shop",
        [build_primary(first), build_backup(second)],
        settings,
    );
    edge.set_domain(DOMAIN, "connector:shop").expect(200);
    assert_eq!(send_client_hello(&edge).read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(edge.get_states("shop"), ["down", "down"]);

    let standby = bind_listener(second);
    let _open = (send_client_hello(&edge), accept_connection(&standby));
    edge.wait_for_states("shop", &["down", "up"]);
    let listeners = [bind_listener(first), standby];
    wait_until("a half-open request", || {
        let _client = send_client_hello(&edge);
        let accepted = || {
            listeners
                .iter()
                .position(|listener| listener.accept().is_ok())
        };
        wait_for("a relayed connection", accepted) == 0
    });
    edge.assert_state_changes(first, &["down", "up"]);
}

#[test]
fn the_first_connection_waits_for_a_names_first_lookup() {
    let edge = EdgeFixture::start();
    let _dns = DnsServer::serve(&edge.0, reply_with_ips(&["127.0.0.1"]));
    let address = edge.allocate_address();
    let listener = bind_listener(address);
    edge.route_to_connector("shop", [build_primary(edge.allocate_address())], json!({}));
    edge.set_domain(DOMAIN, "connector:shop").expect(200);
    let addresses = [build_address("origin.test", address.port())];
    edge.put_resource("connectors/shop", json!({ "addresses": addresses }));
    let _client = send_client_hello(&edge);
    assert_eq!(read_bytes(&mut accept_connection(&listener), 1), [22]);
}
