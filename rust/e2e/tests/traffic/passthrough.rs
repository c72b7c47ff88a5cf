//! TLS passthrough for custom domains.

use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::thread;

use rustls::version::{TLS12, TLS13};
use serde_json::Value;
use waypost_e2e::{Cluster, Node, wait_until};

use crate::hellos::{
    build_client_hello, build_handshake_message, build_rustls_hello, encode_records,
};
use crate::support::*;

struct TlsOrigin(TcpListener);

impl TlsOrigin {
    fn start_behind(node: &Node, ip: IpAddr) -> Self {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        node.set_domain(DOMAIN, listener.local_addr().unwrap())
            .expect(200);
        Self(listener)
    }

    /// Accepts the relayed connection of `client`, and checks its PROXY header.
    fn accept(&self, client: &TcpStream) -> TcpStream {
        let (stream, addresses) = accept_relayed(&self.0);
        let endpoints = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        assert_eq!(addresses, endpoints.into());
        stream
    }

    fn open(&self, node: &Node) -> (TcpStream, TcpStream) {
        let (mut client, hello) = (connect(IPV4, node.https_port), build_client_hello(DOMAIN));
        client.send(&hello);
        let mut origin = self.accept(&client);
        origin.expect(&hello);
        (client, origin)
    }
}

#[test]
fn any_hello_arrives_byte_for_byte_behind_a_proxy_header() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let early_data = [&[23, 3, 3, 0, 5][..], b"early"].concat();
    let hellos = [
        build_client_hello(DOMAIN),
        build_rustls_hello(DOMAIN, &TLS12, None),
        build_rustls_hello(DOMAIN, &TLS13, Some(64)),
        [build_client_hello(DOMAIN), early_data].concat(),
        encode_records(&build_handshake_message(Some("CUSTOMER.Test."), 0), 1),
        encode_records(&build_handshake_message(Some(DOMAIN), 2500), 16_384),
        encode_records(&build_handshake_message(Some(DOMAIN), 40_000), 16_384),
    ];
    for (client_ip, origin_ip) in [(IPV4, IPV6), (IPV6, IPV4)] {
        let origin = TlsOrigin::start_behind(node, origin_ip);
        for (hello, packet_bytes) in hellos
            .iter()
            .flat_map(|hello| [(hello, 3), (hello, 1 << 16)])
        {
            let mut client = connect(client_ip, node.https_port);
            let (first, others) = hello.split_at(packet_bytes.min(hello.len()));
            client.send(first);
            // This round trip gives nginx time to read the first packet alone.
            node.get("/healthz").expect(204);
            others
                .chunks(packet_bytes)
                .for_each(|packet| client.send(packet));
            let mut origin = origin.accept(&client);
            origin.expect(hello);
            origin.send("response");
            client.expect(b"response");
            drop(client);
            assert_eq!(origin.read_remaining(), b"");
        }
    }
}

#[test]
fn either_side_may_half_close_and_still_receive() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let origin = TlsOrigin::start_behind(node, IPV4);
    let bulk: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
        .take(8 << 20)
        .collect();
    let (one, other) = (origin.open(node), origin.open(node));
    for (mut first, mut second) in [one, (other.1, other.0)] {
        first.send("request");
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(second.read_remaining(), b"request");
        thread::scope(|scope| {
            let bulk = &bulk;
            scope.spawn(move || second.send(bulk));
            assert!(first.read_remaining() == *bulk);
        });
    }
}

#[test]
fn a_client_that_half_closes_after_its_hello_still_gets_a_response() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let (origin, hello) = (
        TlsOrigin::start_behind(node, IPV4),
        build_client_hello(DOMAIN),
    );
    let mut client = connect(IPV4, node.https_port);
    client.send(&hello);
    client.shutdown(Shutdown::Write).unwrap();
    let mut origin = origin.accept(&client);
    assert_eq!(origin.read_remaining(), hello);
    origin.send("response");
    client.expect(b"response");
}

#[test]
fn open_connections_outlive_three_reloads_and_their_route() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let origin = TlsOrigin::start_behind(node, IPV4);
    let mut open = Vec::new();
    for _ in 0..3 {
        open.extend([origin.open(node), origin.open(node)]);
        node.reload();
    }
    node.call_api("DELETE", &format!("/v1/domains/{DOMAIN}"), Value::Null)
        .expect(204);
    for (mut client, mut origin) in open {
        client.send("request");
        origin.expect(b"request");
        origin.send("response");
        client.expect(b"response");
    }
    wait_until("the old workers to exit", || {
        node.list_worker_pids().len() == 2
    });
}

#[test]
fn client_aborts_log_no_error() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let (client, mut origin) = TlsOrigin::start_behind(node, IPV4).open(node);
    origin.send("never read, so closing resets the connection");
    client.peek(&mut [0]).unwrap();
    drop(client);
    assert_eq!(origin.read_remaining(), b"");
    drop(origin);

    for name in [SHOP_HOST, "unknown.test"] {
        let mut client = connect(IPV4, node.https_port);
        client.send(build_client_hello(name));
        assert_eq!(client.peek(&mut [0]).unwrap(), 1);
    }
    replace_workers(node);
}

#[test]
fn a_dead_origin_or_a_routing_loop_closes_the_connection() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["cannot relay TLS"]);
    let node = &cluster.nodes[0];
    for target in [
        format!("127.0.0.1:{}", cluster.allocate_port()),
        format!("127.0.0.1:{}", node.https_port),
        format!("[::1]:{}", node.https_port),
    ] {
        node.set_domain(DOMAIN, target).expect(200);
        let mut client = connect(IPV4, node.https_port);
        client.send(build_client_hello(DOMAIN));
        assert_eq!(client.read_remaining(), b"");
    }
    node.wait_for_log("Connection refused");
    node.wait_for_log("leads back to this proxy");
}
