//! SNI routing and TLS termination on port 443.

use std::net::{IpAddr, SocketAddr};

use reqwest::tls::TlsInfo;
use rustls::HandshakeKind::{Full, Resumed};
use rustls::version::{TLS12, TLS13};
use waypost_e2e::{Cluster, Response, ZONE, format_site_host};

use crate::hellos;
use crate::support::*;

#[test]
fn a_connection_without_sni_is_closed_without_a_handshake() {
    let (cluster, mut clients) = (Cluster::start(1), Vec::new());
    for ip in [IPV4, IPV6] {
        for preamble in [
            hellos::build_client_hello("127.0.0.1"),
            hellos::encode_records(&hellos::build_handshake_message(None, 0), 512),
            format_get_request(SHOP_HOST, "/").into_bytes(),
            vec![b'x'; 20_000],
        ] {
            let mut client = connect(ip, cluster.nodes[0].https_port);
            client.send(preamble);
            assert_eq!(client.read_remaining(), b"");
            clients.push(client);
        }
    }
    // The clients have not closed their side, which must not delay the workers' exit.
    replace_workers(&cluster.nodes[0]);
}

#[test]
fn the_zone_supports_http2_and_the_origin_gets_the_client_address() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    for (from, to) in [(IpAddr::from([127, 0, 0, 9]), IPV4), (IPV6, IPV6)] {
        let client = cluster.client_builder().local_address(from);
        let client = client
            .resolve(SHOP_HOST, SocketAddr::new(to, 0))
            .build()
            .unwrap();
        for (scheme, port, version) in [
            ("https", node.https_port, "HTTP/2.0"),
            ("http", node.http_port, "HTTP/1.1"),
        ] {
            let path = format!("/{scheme}/{from}");
            let echo = Response::fetch(client.get(format!("{scheme}://{SHOP_HOST}:{port}{path}")));
            let (headers, line) = (
                &echo.expect(200).json()["headers"],
                wait_for_access_log_line(node, &path),
            );
            for actual in [
                &headers["x-real-ip"],
                &headers["x-forwarded-for"],
                &line["remote_addr"],
            ] {
                assert_eq!(actual, &from.to_string());
            }
            assert_eq!(line["request"], format!("GET {path} {version}"));
        }
    }
}

#[test]
fn any_other_name_gets_the_placeholder_and_never_a_site() {
    let (cluster, origin) = start_echo_site();
    let node = &cluster.nodes[0];
    for ip in [IPV4, IPV6] {
        let send_request = |name: &str, host: &str| {
            let client = cluster
                .client_builder()
                .tls_danger_accept_invalid_certs(true);
            let client = client
                .http1_only()
                .tls_info(true)
                .resolve(name, SocketAddr::new(ip, 0));
            let url = format!("https://{name}:{}/v1/sites?{ip}&{name}", node.https_port);
            let response = client
                .build()
                .unwrap()
                .get(url)
                .header("Host", host)
                .send()
                .unwrap();
            let tls = response.extensions().get::<TlsInfo>().unwrap();
            (tls.peer_certificate().unwrap().to_vec(), response)
        };
        let (wildcard, _) = send_request(&format_site_host("absent"), &format_site_host("absent"));
        for name in [
            DOMAIN,
            ZONE,
            &format!("x{ZONE}"),
            &format!("{SHOP_HOST}.test"),
        ] {
            for host in [name, SHOP_HOST, &format_site_host("proxy")] {
                let (certificate, response) = send_request(name, host);
                assert_ne!(certificate, wildcard, "{name}");
                assert_eq!(response.status(), 404);
                assert!(!response.headers().contains_key("strict-transport-security"));
                assert!(response.text().unwrap().contains("Domain not configured"));
            }
        }
        let line = wait_for_access_log_line(node, &format!("?{ip}&{DOMAIN}"));
        assert_eq!(line["remote_addr"], ip.to_string());
    }
    assert!(origin.requests().is_empty());
}

#[test]
fn tls_12_and_13_work_and_resume() {
    let (cluster, _origin) = start_echo_site();
    for version in [&TLS12, &TLS13] {
        let config = build_tls_config(&cluster, version);
        for kind in [Full, Resumed] {
            let mut client = connect_tls(&cluster.nodes[0], config.clone(), SHOP_HOST);
            client.send(format_get_request(SHOP_HOST, "/"));
            assert!(client.read_remaining().starts_with(b"HTTP/1.1 200"));
            let resumed = client.conn.handshake_kind() == Some(Resumed);
            assert_eq!(resumed, kind == Resumed, "{version:?}");
        }
    }
}

#[test]
fn older_versions_get_a_protocol_version_alert() {
    const MINOR_VERSION_OFFSET: usize = 5;
    let cluster = Cluster::start(1);
    for (name, minor) in [(SHOP_HOST, 1), (SHOP_HOST, 2), (DOMAIN, 1), (DOMAIN, 2)] {
        let mut hello = hellos::build_handshake_message(Some(name), 0);
        hello[MINOR_VERSION_OFFSET] = minor;
        let mut client = connect(IPV4, cluster.nodes[0].https_port);
        client.send(hellos::encode_records(&hello, 512));
        let response = client.read_remaining();
        assert!(
            matches!(response[..], [21, 3, _, 0, 2, 2, 70]),
            "{response:?}"
        );
    }
}

#[test]
fn the_zone_is_recognised_in_any_case_and_in_a_hello_of_many_records() {
    let (cluster, _origin) = start_echo_site();
    let mut config = (*build_tls_config(&cluster, &TLS13)).clone();
    config.max_fragment_size = Some(64);
    let mut client = connect_tls(&cluster.nodes[0], config.into(), &SHOP_HOST.to_uppercase());
    client.send(format_get_request(SHOP_HOST, "/"));
    assert!(client.read_remaining().starts_with(b"HTTP/1.1 200"));
}

#[test]
fn a_reload_between_connecting_and_the_hello_drops_nothing() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    let mut client = connect_tls(node, build_tls_config(&cluster, &TLS13), SHOP_HOST);
    node.reload();
    client.send(format_get_request(SHOP_HOST, "/"));
    assert!(client.read_through("\r\n").contains(" 200 "));
}

#[test]
fn a_reload_between_two_packets_of_a_hello_drops_nothing() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    let mut client = connect_tls(
        node,
        build_tls_config(&cluster, &rustls::version::TLS13),
        SHOP_HOST,
    );
    let mut hello = Vec::new();
    client.conn.write_tls(&mut hello).unwrap();
    let (first, second) = hello.split_at(20);
    client.sock.send(first);
    // After this round trip, the only worker has accepted the connection.
    node.get("/healthz").expect(204);
    node.reload();
    client.sock.send(second);
    client.send(format_get_request(SHOP_HOST, "/"));
    assert!(client.read_remaining().starts_with(b"HTTP/1.1 200"));
}
