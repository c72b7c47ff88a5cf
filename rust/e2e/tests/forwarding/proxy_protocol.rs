//! Client addresses that a load balancer reports in a PROXY protocol header.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;

use ppp::v2;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};
use waypost_e2e::{Cluster, format_site_host, wait_for};

use crate::hellos;
use crate::support::*;
use crate::traffic::{IPV6, accept_relayed};

/// Source and destination.
const ADDRESS_PAIRS: [[&str; 2]; 2] = [
    ["203.0.113.7:4711", "198.51.100.1:443"],
    ["[2001:db8:2::7]:4711", "[2001:db8:3::1]:443"],
];
const LOCAL_COMMAND: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

fn start_fixture(node_count: usize) -> Fixture {
    let overlay = format!("{TRUST_LOOPBACK}\nwaypost.accept_proxy_protocol = true");
    Fixture::start_on(Cluster::with_overlay(node_count, 1, &overlay))
}

/// The header in versions 1 and 2.
fn encode_headers([source, destination]: [SocketAddr; 2]) -> [Vec<u8>; 2] {
    let command = v2::Version::Two | v2::Command::Proxy;
    [
        ppp::v1::Addresses::from((source, destination))
            .to_string()
            .into(),
        v2::Builder::with_addresses(command, v2::Protocol::Stream, (source, destination))
            .build()
            .unwrap(),
    ]
}

fn parse_pair(pair: [&str; 2]) -> [SocketAddr; 2] {
    pair.map(|address| address.parse().unwrap())
}

/// Sends `header` and a request to `ip`, which is then also the peer's address. Returns the headers
/// that the origin received.
fn fetch_after_header(
    fixture: &Fixture,
    ip: IpAddr,
    header: &[u8],
    uses_tls: bool,
    host: &str,
    path: &str,
) -> Value {
    let node = fixture.node();
    let mut socket = connect(
        ip,
        if uses_tls {
            node.https_port
        } else {
            node.http_port
        },
    );
    socket.send(header);
    let mut stream: Box<dyn TestStream> = if uses_tls {
        let mut roots = RootCertStore::empty();
        roots.add(fixture.certificate.der().clone()).unwrap();
        roots
            .add(CertificateDer::from_pem_file(&fixture.cluster.ca_file).unwrap())
            .unwrap();
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let session = ClientConnection::new(Arc::new(config), host.to_owned().try_into().unwrap());
        Box::new(StreamOwned::new(session.unwrap(), socket))
    } else {
        Box::new(socket)
    };
    let forged = "X-Forwarded-For: 192.0.2.1\r\nX-Forwarded-Proto: ws";
    write!(
        stream,
        "GET {path} HTTP/1.0\r\nHost: {host}\r\n{forged}\r\n\r\n"
    )
    .unwrap();
    stream.read_through("\r\n\r\n");
    serde_json::from_str(&stream.read_through("}")).unwrap()
}

fn read_relayed_addresses(origin: &TcpListener, expected_hello: &[u8]) -> v2::Addresses {
    let (mut stream, addresses) = accept_relayed(origin);
    stream.expect(expected_hello);
    addresses
}

#[test]
fn both_versions_name_the_client_on_every_listener_of_a_cluster() {
    let fixture = start_fixture(3);
    fixture.cluster.wait_until_converged();
    let mut request_count = 0;
    for pair in ADDRESS_PAIRS.map(parse_pair) {
        for header in encode_headers(pair) {
            for host in [
                SHOP_HOST,
                &format_site_host("cached"),
                DOMAIN,
                CACHED_DOMAIN,
            ] {
                for (uses_tls, scheme) in [(false, "http"), (true, "https")] {
                    request_count += 1;
                    let (path, client) = (format!("/{request_count}/"), pair[0].ip().to_string());
                    let received =
                        fetch_after_header(&fixture, IPV4, &header, uses_tls, host, &path);
                    assert_eq!(received["x-real-ip"], client, "{scheme} {host}");
                    assert_eq!(received["x-forwarded-for"], format!("192.0.2.1, {client}"));
                    assert_eq!(received["x-forwarded-proto"], scheme);
                    assert_eq!(
                        wait_for_access_log_line(fixture.node(), &path)["remote_addr"],
                        client
                    );
                }
            }
        }
    }
}

#[test]
fn a_header_applies_only_from_a_trusted_peer_and_may_name_another_proxy() {
    let fixture = start_fixture(1);
    let [client_header, _] = encode_headers(parse_pair(ADDRESS_PAIRS[0]));
    let [cdn_header, _] = encode_headers(parse_pair(["10.1.2.3:4711", "198.51.100.1:443"]));
    for (peer, header, expected) in [
        (IPV6, &client_header[..], "::1"),
        (IPV6, &cdn_header, "::1"),
        (IPV6, LOCAL_COMMAND, "::1"),
        (IPV4, &cdn_header, "192.0.2.1"),
    ] {
        for (uses_tls, host) in [(false, SHOP_HOST), (true, SHOP_HOST), (true, DOMAIN)] {
            let received = fetch_after_header(&fixture, peer, header, uses_tls, host, "/");
            assert_eq!(received["x-real-ip"], expected, "{host}, TLS {uses_tls}");
        }
    }
}

#[test]
fn passthrough_sends_the_reported_addresses_to_the_origin() {
    let fixture = start_fixture(1);
    let (node, origin) = (fixture.node(), TcpListener::bind((IPV4, 0)).unwrap());
    origin.set_nonblocking(true).unwrap();
    node.set_domain("passed.test", origin.local_addr().unwrap())
        .expect(200);
    let hello = hellos::build_client_hello("passed.test");
    for pair in ADDRESS_PAIRS.map(parse_pair) {
        for header in encode_headers(pair) {
            for peer in [IPV4, IPV6] {
                let mut client = connect(peer, node.https_port);
                client.send([&header[..], &hello].concat());
                let socket_pair = [client.local_addr().unwrap(), client.peer_addr().unwrap()];
                let [source, destination] = if peer == IPV4 { pair } else { socket_pair };
                assert_eq!(
                    read_relayed_addresses(&origin, &hello),
                    (source, destination).into()
                );
            }
        }
    }
}

/// Calls `select_origin` with the headers of 30 clients in both versions. It returns the index of
/// the origin that got the connection.
#[track_caller]
fn assert_hashed_by_source(select_origin: impl Fn(&[u8]) -> usize) {
    let destination = parse_pair(ADDRESS_PAIRS[0])[1];
    let mut client_counts = [0; 2];
    for number in 0..30 {
        let source = SocketAddr::from(([203, 0, 113, number], 4711));
        let [first, second] =
            encode_headers([source, destination]).map(|header| select_origin(&header));
        assert_eq!(first, second, "{source}");
        client_counts[first] += 1;
    }
    assert!(!client_counts.contains(&0), "{client_counts:?}");
}

#[test]
fn ip_hash_uses_the_reported_address_for_requests_and_for_passthrough() {
    let fixture = start_fixture(1);
    let (node, second) = (fixture.node(), start_echo_origin("second", None));
    let listeners = [(); 2].map(|()| TcpListener::bind((IPV4, 0)).unwrap());
    let addresses =
        [(&fixture.origin, &listeners[0]), (&second, &listeners[1])].map(|(origin, listener)| {
            listener.set_nonblocking(true).unwrap();
            let ports =
                [origin.address, listener.local_addr().unwrap()].map(|address| address.port());
            json!({"address": "127.0.0.1", "http_port": ports[0], "https_port": ports[1]})
        });
    let connector =
        json!({"addresses": addresses, "method": "ip_hash", "transport_policy": "force_http"});
    node.call_api("PUT", "/v1/connectors/origin", connector)
        .expect(200);
    for uses_tls in [false, true] {
        for host in [&format_site_host("pool"), DOMAIN, CACHED_DOMAIN] {
            assert_hashed_by_source(|header| {
                let request_count = second.requests().len();
                fetch_after_header(&fixture, IPV4, header, uses_tls, host, "/");
                second.requests().len() - request_count
            });
        }
    }

    let connector = json!({"addresses": addresses, "method": "ip_hash"});
    node.call_api("PUT", "/v1/connectors/passed", connector)
        .expect(200);
    node.set_domain("passed.test", "connector:passed")
        .expect(200);
    let hello = hellos::build_client_hello("passed.test");
    assert_hashed_by_source(|header| {
        let mut client = connect(IPV4, node.https_port);
        client.send([header, &hello].concat());
        let (index, mut stream) = wait_for("a relayed connection", || {
            (0..2).find_map(|index| Some((index, listeners[index].accept().ok()?.0)))
        });
        stream.expect(&hello);
        index
    });
}

#[test]
fn a_passthrough_routing_loop_is_closed() {
    let fixture = start_fixture(1);
    let node = fixture.node();
    fixture.cluster.expect_errors(&["leads back to this proxy"]);
    node.set_domain("loop.test", format!("127.0.0.1:{}", node.https_port))
        .expect(200);
    let [header, _] = encode_headers(parse_pair(ADDRESS_PAIRS[0]));
    let mut client = connect(IPV4, node.https_port);
    client.send([header, hellos::build_client_hello("loop.test")].concat());
    assert_eq!(client.read_remaining(), b"");
    node.wait_for_log("leads back to this proxy");
}
