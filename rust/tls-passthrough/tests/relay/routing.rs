//! Destination selection, rejected connections and loop detection.

use std::net::Ipv6Addr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpSocket, TcpStream, UnixSocket, UnixStream};
use tokio::task::spawn_local;
use waypost_tls_passthrough::{Destination, Timeouts};

use crate::hellos::{build_client_hello, build_handshake_message, encode_records};
use crate::support::*;

#[tokio::test]
async fn proxy_header_contains_ipv6_client_addresses() {
    run_with_timeout(async {
        let origin = Origin::start().await;
        let relay = Relay::start(&[origin.destination(true)]);
        let hello = encode_records(&build_handshake_message(Some("Shop.Example."), 0), 999);
        let line = b"PROXY TCP6 2001:db8::1 2001:db8::2 258 443\r\n";
        let _client = relay.send(&[&line[..], &hello].concat()).await;

        let [source, listener] =
            [1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets());
        let expected = [
            &PROXY_HEADER[..13],
            &[0x21, 0, 36],
            &source,
            &listener,
            &[1, 2, 1, 187],
            &hello,
        ];
        assert_receives(&mut origin.accept().await, &expected.concat()).await;
        assert_eq!(
            relay.events(),
            ["Shop.Example. from [2001:db8::1]:258", "connected"]
        );
    })
    .await;
}

#[tokio::test]
async fn local_connect_retries_on_a_full_backlog_and_sends_a_proxy_header() {
    run_with_timeout(async {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("tls.sock");
        let socket = UnixSocket::new_stream().unwrap();
        socket.bind(&path).unwrap();
        let listener = socket.listen(0).unwrap();
        let _queued = UnixStream::connect(&path).await.unwrap();

        let relay = Relay::start(&[Destination::Local(path.into())]);
        let hello = build_client_hello("shop.example");
        let _client = relay.send_hello(&hello).await;
        relay.wait_for_event("shop.example").await;
        listener.accept().await.unwrap();
        assert_receives(
            &mut listener.accept().await.unwrap().0,
            &[PROXY_HEADER, &hello].concat(),
        )
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_refused_or_slow_connect_moves_to_the_next_destination() {
    run_with_timeout(async {
        let [closed, full] = [(); 2].map(|()| TcpSocket::new_v4().unwrap());
        let [first, second] = [&closed, &full].map(|socket| {
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            Destination::Origin {
                address: socket.local_addr().unwrap(),
                proxy_protocol: true,
            }
        });
        let full = full.listen(0).unwrap();
        let _queued = TcpStream::connect(full.local_addr().unwrap())
            .await
            .unwrap();
        let origin = Origin::start().await;

        let relay = Relay::start(&[first, second, origin.destination(false)]);
        let hello = build_client_hello("shop.example");
        let _client = relay.send_hello(&hello).await;
        assert_receives(&mut origin.accept().await, &hello).await;
        assert_eq!(
            relay.events()[1..4],
            ["failed ConnectionRefused", "failed TimedOut", "connected"]
        );
    })
    .await;
}

#[tokio::test]
async fn a_name_with_no_destination_is_closed() {
    run_with_timeout(async {
        let relay = Relay::start(&[]);
        assert_closed(&mut relay.send_hello(&build_client_hello("shop.example")).await).await;
        assert_eq!(relay.events(), ["shop.example from 192.0.2.1:4660"]);
    })
    .await;
}

#[tokio::test]
async fn preamble_without_server_name_or_client_address_is_closed_before_routing() {
    run_with_timeout(async {
        let relay = Relay::start(&[]);
        let hello = build_client_hello("shop.example");
        for preamble in [
            [PROXY_LINE, &build_client_hello("127.0.0.1")],
            [PROXY_LINE, b"GET / HTTP/1.1\r\n"],
            [PROXY_LINE, PROXY_HEADER],
            [b"PROXY UNKNOWN\r\n", &hello],
            [b"PROXY TCP4 nonsense\r\n", &hello],
            [b"PROXY ", &[b'x'; 200]],
        ] {
            assert_closed(&mut relay.send(&preamble.concat()).await).await;
        }
        assert!(relay.events().is_empty());
    })
    .await;
}

#[tokio::test]
async fn slow_hello_times_out() {
    run_with_timeout(async {
        let hello = Duration::from_millis(100);
        let relay = Relay::with_timeouts(
            &[],
            Timeouts {
                hello,
                ..Timeouts::default()
            },
        );
        let mut client = relay.send_hello(&[22, 3, 1, 63, 0]).await;
        let mut interval = tokio::time::interval(hello / 10);
        while client.write_all(&[1]).await.is_ok() {
            interval.tick().await;
        }
        assert!(relay.events().is_empty());
    })
    .await;
}

#[tokio::test]
async fn routing_loop_ends_after_a_bounded_number_of_connections() {
    run_with_timeout(async {
        for (proxy_protocol, behind_nat, expected_connections) in
            [(true, true, 1), (false, false, 1), (false, true, 32)]
        {
            // Simulates nginx's listener on port 443.
            let public_listener = Origin::start().await;
            let relay = Rc::new(Relay::start(&[public_listener.destination(proxy_protocol)]));
            let port = if behind_nat {
                443
            } else {
                public_listener.address().port()
            };
            let inner_relay = relay.clone();
            spawn_local(async move {
                loop {
                    let mut outer = public_listener.accept().await;
                    let line = format!("PROXY TCP4 127.0.0.1 127.0.0.1 1 {port}\r\n");
                    let mut inner = inner_relay.send(line.as_bytes()).await;
                    spawn_local(async move { copy_bidirectional(&mut outer, &mut inner).await });
                }
            });
            assert_closed(&mut relay.send_hello(&build_client_hello("shop.example")).await).await;
            assert_eq!(
                relay
                    .events()
                    .iter()
                    .filter(|event| *event == "connected")
                    .count(),
                expected_connections
            );
        }
    })
    .await;
}

#[tokio::test]
async fn replayed_hello_with_responses_is_not_treated_as_a_loop() {
    run_with_timeout(async {
        let origin = Origin::start().await;
        let relay = Relay::start(&[origin.destination(false)]);
        let hello = build_client_hello("shop.example");
        let mut open = Vec::new();
        for _ in 0..50 {
            let mut client = relay.send_hello(&hello).await;
            let mut upstream = origin.accept().await;
            upstream.write_all(b"hello").await.unwrap();
            assert_receives(&mut client, b"hello").await;
            open.push((client, upstream));
        }
    })
    .await;
}
