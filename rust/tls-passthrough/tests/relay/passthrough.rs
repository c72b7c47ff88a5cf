//! Data transfer after a destination has accepted the connection.

use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use waypost_tls_passthrough::Timeouts;

use crate::hellos::{build_client_hello, build_handshake_message, encode_records};
use crate::support::*;

/// Returns a relay, both ends of an established connection, and the ClientHello's length.
async fn establish_connection(timeouts: Timeouts) -> (Relay, UnixStream, TcpStream, usize) {
    let origin = Origin::start().await;
    let relay = Relay::with_timeouts(&[origin.destination(true)], timeouts);
    let hello = build_client_hello("shop.example");
    let client = relay.send_hello(&hello).await;
    let mut upstream = origin.accept().await;
    assert_receives(&mut upstream, &[PROXY_HEADER, &hello].concat()).await;
    (relay, client, upstream, hello.len())
}

async fn send_and_shut_down(
    from: &mut (impl AsyncWrite + Unpin),
    to: &mut (impl AsyncRead + Unpin),
    bytes: &[u8],
) {
    let sending = async {
        from.write_all(bytes).await.unwrap();
        from.shutdown().await.unwrap();
    };
    tokio::join!(sending, assert_receives(to, bytes));
    assert_closed(to).await;
}

#[tokio::test]
async fn hello_is_forwarded_unmodified_for_any_fragmentation() {
    run_with_timeout(async {
        let origin = Origin::start().await;
        let relay = Relay::start(&[origin.destination(false)]);
        let early_data = [23, 3, 3, 0, 2, 8, 9];
        for (bytes, packet_bytes) in [
            (build_client_hello("shop.example"), 1),
            (
                [&build_client_hello("shop.example")[..], &early_data].concat(),
                9999,
            ),
            (
                encode_records(&build_handshake_message(Some("shop.example"), 10), 1),
                7,
            ),
            (
                encode_records(
                    &build_handshake_message(Some("shop.example"), 60_000),
                    16_384,
                ),
                1400,
            ),
        ] {
            let mut client = relay.send(b"").await;
            for packet in [PROXY_LINE, &bytes].concat().chunks(packet_bytes) {
                client.write_all(packet).await.unwrap();
                tokio::task::yield_now().await;
            }
            client.shutdown().await.unwrap();
            let mut upstream = origin.accept().await;
            assert_receives(&mut upstream, &bytes).await;
            assert_closed(&mut upstream).await;
        }
    })
    .await;
}

#[tokio::test]
async fn either_peer_can_half_close_and_still_receive() {
    run_with_timeout(async {
        for client_first in [true, false] {
            let (relay, mut client, mut origin, hello_bytes) =
                establish_connection(Timeouts::default()).await;
            if client_first {
                send_and_shut_down(&mut client, &mut origin, b"req").await;
            }
            send_and_shut_down(&mut origin, &mut client, b"output").await;
            if !client_first {
                send_and_shut_down(&mut client, &mut origin, b"req").await;
            }
            relay
                .wait_for_event(&format!("finished {} 6", hello_bytes + 3))
                .await;
        }
    })
    .await;
}

#[tokio::test]
async fn backpressure_loses_no_data_and_does_not_block_the_other_direction() {
    run_with_timeout(async {
        let (_relay, mut client, mut origin, _) = establish_connection(Timeouts::default()).await;
        let upload: Vec<u8> = (0..8_000_000u32).flat_map(u32::to_le_bytes).collect();
        let download: Vec<u8> = upload.iter().rev().copied().collect();
        let (mut client_reader, mut client_writer) = client.split();
        let (mut origin_reader, mut origin_writer) = origin.split();
        let (sent, ()) = tokio::join!(client_writer.write_all(&upload), async {
            send_and_shut_down(&mut origin_writer, &mut client_reader, &download).await;
            assert_receives(&mut origin_reader, &upload).await;
        });
        sent.unwrap();
    })
    .await;
}

#[tokio::test]
async fn response_is_forwarded_when_the_origin_closes_during_an_upload() {
    run_with_timeout(async {
        let (relay, mut client, mut origin, _) = establish_connection(Timeouts::default()).await;
        client.write_all(b"never read").await.unwrap();
        origin.readable().await.unwrap();
        origin.write_all(b"alert").await.unwrap();
        drop(origin);
        while client.write_all(&[0; 1000]).await.is_ok() {}
        assert_receives(&mut client, b"alert").await;
        relay.wait_for_event("finished").await;
    })
    .await;
}

#[tokio::test]
async fn idle_timeout_closes_only_an_inactive_connection() {
    run_with_timeout(async {
        let idle = Duration::from_millis(600);
        let (_relay, mut client, mut origin, _) = establish_connection(Timeouts {
            idle,
            ..Timeouts::default()
        })
        .await;
        let (started, mut sent_at) = (Instant::now(), Instant::now());
        let mut interval = tokio::time::interval(idle / 20);
        while started.elapsed() < 2 * idle {
            interval.tick().await;
            sent_at = Instant::now();
            origin.write_all(b".").await.unwrap();
            assert_receives(&mut client, b".").await;
        }
        assert_closed(&mut client).await;
        assert_closed(&mut origin).await;
        assert!(sent_at.elapsed() >= idle);
    })
    .await;
}
