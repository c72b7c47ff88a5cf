//! Traffic that must be streamed without buffering.

use std::fs;
use std::io::{self, BufRead, Read, Write};
use std::sync::{Mutex, mpsc};

use reqwest::blocking::Body;
use waypost_e2e::{Node, Response, TIMEOUT, process, wait_until};

use crate::support::*;

const GIB: u64 = 1 << 30;
const GROWTH_KIB_MAX: u64 = 16 << 10;

#[test]
fn a_websocket_works_on_any_path_and_outlives_the_read_timeout_and_a_reload() {
    // The key, the accept value and the frames are RFC 6455's examples.
    const MASKED_HELLO: &[u8] = b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58";
    const HELLO: &[u8] = b"\x81\x05Hello";
    let (cluster, origin) = start_site(|request, connection| {
        if request.target == "/no-response" {
            return Ok(());
        }
        connection.send(
            "HTTP/1.1 101 -\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n",
        )?;
        let mut frame = MASKED_HELLO.to_vec();
        while frame == MASKED_HELLO {
            connection.send(HELLO)?;
            connection.reader().read_exact(&mut frame)?;
        }
        Err(io::ErrorKind::InvalidData.into())
    });
    cluster.expect_errors(&["upstream timed out"]);
    let node = &cluster.nodes[0];
    // The default read timeout is too long for a test.
    let include = node.resolve_path("include/proxy.conf");
    let shortened = fs::read_to_string(&include)
        .unwrap()
        .replace("proxy_read_timeout 600s", "proxy_read_timeout 1s");
    fs::write(include, shortened).unwrap();
    node.reload();

    let mut clients = connect_with_both_schemes(&cluster);
    for client in &mut clients {
        client.send(format!(
            "GET /any/path?at=all HTTP/1.1\r\nHost: {SHOP_HOST}\r\nUpgrade: WebSocket\r\n\
             Connection: keep-alive, Upgrade\r\nSec-WebSocket-Version: 13\r\n\
             Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
        ));
        let head = client.read_through("\r\n\r\n");
        for part in [
            "HTTP/1.1 101",
            "Upgrade: websocket",
            "Connection: upgrade",
            "s3pPLMBiTxaQ",
        ] {
            assert!(head.contains(part), "{head}");
        }
        client.expect(HELLO);
        let received = origin.requests().pop().unwrap();
        let upgrade_headers =
            ["upgrade", "connection", "sec-websocket-key"].map(|name| received.header(name));
        assert_eq!(
            upgrade_headers,
            ["websocket", "upgrade", "dGhlIHNhbXBsZSBub25jZQ=="]
        );
    }
    for _ in 0..2 {
        let page = node.fetch_http(SHOP_HOST, "/no-response").expect(504);
        assert!(page.text.contains("took too long"));
    }
    node.reload();
    for mut client in clients {
        client.send(MASKED_HELLO);
        client.expect(HELLO);
    }
}

#[test]
fn each_server_sent_event_arrives_before_the_next_is_sent() {
    let (events, queue) = mpsc::channel::<String>();
    let queue = Mutex::new(queue);
    let (cluster, _origin) = start_site(move |_, connection| {
        let queue = queue.lock().unwrap();
        connection.send(
            "HTTP/1.1 200 -\r\nContent-Type: text/event-stream\r\nX-Accel-Buffering: yes\r\n\
             Transfer-Encoding: chunked\r\n\r\n",
        )?;
        for event in queue.iter().take(3) {
            connection.send(format!("{:x}\r\n{event}\r\n", event.len()))?;
        }
        connection.send("0\r\n\r\n")
    });
    let node = &cluster.nodes[0];
    for request in [
        node.http_request("GET", SHOP_HOST, "/"),
        node.https_request("GET", SHOP_HOST, "/"),
    ] {
        let mut stream = io::BufReader::new(request.send().unwrap());
        for number in 0..3 {
            let (sent, mut received) = (format!("data: {number}\n\n"), String::new());
            events.send(sent.clone()).unwrap();
            stream.read_line(&mut received).unwrap();
            stream.read_line(&mut received).unwrap();
            assert_eq!(received, sent);
        }
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_request_reaches_the_origin_before_its_body_has_ended() {
    let (cluster, _origin) = start_site(|request, connection| {
        let mut line = String::new();
        while !line.contains("first") && connection.reader().read_line(&mut line)? > 0 {}
        connection.respond(request, 200, &[("Connection", "close")], "received")
    });
    for start in [
        "Content-Length: 99\r\n\r\nfirst\n",
        "Transfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n",
    ] {
        for mut client in connect_with_both_schemes(&cluster) {
            client.send(format!("POST / HTTP/1.1\r\nHost: {SHOP_HOST}\r\n{start}"));
            assert!(client.read_through("received").starts_with("HTTP/1.1 200"));
        }
    }
}

/// Runs `transfer`, and fails if the one worker's peak memory grew or nginx made a temporary file.
fn assert_not_buffered(node: &Node, transfer: impl FnOnce()) {
    // nginx unlinks a temporary file immediately, which still updates its directory's mtime.
    let get_modification_times = || {
        let directories =
            ["temp/body", "temp/proxy"].map(|name| fs::metadata(node.resolve_path(name)));
        directories.map(|directory| directory.unwrap().modified().unwrap())
    };
    let worker = node.get_owner_pid();
    let (peak_kib, before) = (
        process::read_status_field(worker, "VmHWM"),
        get_modification_times(),
    );
    transfer();
    // `VmHWM` is an estimate, so it can decrease.
    let growth_kib = process::read_status_field(worker, "VmHWM").saturating_sub(peak_kib);
    assert!(growth_kib < GROWTH_KIB_MAX, "grew by {growth_kib} KiB");
    assert_eq!(get_modification_times(), before, "a body was spooled");
}

#[test]
fn a_1_gib_upload_uses_constant_memory_and_is_not_spooled() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    let read_zeros = |bytes| io::repeat(0).take(bytes);
    for (request, body, bytes) in [
        (
            node.http_request("PUT", SHOP_HOST, "/"),
            Body::sized(read_zeros(GIB), GIB),
            GIB,
        ),
        (
            node.https_request("PUT", SHOP_HOST, "/"),
            Body::new(read_zeros(GIB / 4)),
            GIB / 4,
        ),
    ] {
        assert_not_buffered(node, || {
            let response = Response::fetch(request.body(body).timeout(TIMEOUT * 10));
            assert_eq!(response.expect(200).json()["body_bytes"], bytes);
        });
    }
}

#[test]
fn a_large_download_is_not_spooled() {
    const BYTES: u64 = GIB / 4;
    let (cluster, _origin) = start_site(|_, connection| {
        connection.send(format!("HTTP/1.1 200 -\r\nContent-Length: {BYTES}\r\n\r\n"))?;
        (0..BYTES >> 16).try_for_each(|_| connection.send([0; 1 << 16]))
    });
    let node = &cluster.nodes[0];
    assert_not_buffered(node, || {
        let request = node
            .https_request("GET", SHOP_HOST, "/")
            .timeout(TIMEOUT * 10);
        assert_eq!(
            request.send().unwrap().copy_to(&mut io::sink()).unwrap(),
            BYTES
        );
    });
}

/// nginx's default client timeouts are 60 s, which is longer than the test's timeout.
#[test]
fn a_stalled_client_is_disconnected_but_a_slow_origin_is_not() {
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let (cluster, origin) = start_site(move |request, connection| {
        if request.target == "/unread" {
            connection.send("HTTP/1.1 200 -\r\n\r\n")?;
            loop {
                connection.send([0; 1 << 16])?;
            }
        }
        if request.target == "/quiet" {
            released.lock().unwrap().recv().ok();
        }
        connection.echo(request)
    });
    let node = &cluster.nodes[0];
    let connect_and_send = |port, bytes: &[u8]| {
        let mut client = connect(IPV4, port);
        client.write_all(bytes).unwrap();
        client
    };
    let mut waiting_client = connect_and_send(
        node.http_port,
        format_get_request(SHOP_HOST, "/quiet").as_bytes(),
    );
    wait_until("the origin to receive the request", || {
        origin.requests().len() == 1
    });
    let _non_reading_client = connect_and_send(
        node.http_port,
        format_get_request(SHOP_HOST, "/unread").as_bytes(),
    );
    let half_body =
        format!("POST / HTTP/1.1\r\nHost: {SHOP_HOST}\r\nContent-Length: 9\r\n\r\nhalf");
    for mut stalled in [
        connect_and_send(node.http_port, b"GET / HTTP/1.1\r\nHo"),
        connect_and_send(node.http_port, half_body.as_bytes()),
        connect_and_send(node.https_port, &[22, 3, 1]),
        connect_and_send(
            node.https_port,
            &crate::hellos::build_client_hello(SHOP_HOST),
        ),
        connect_and_send(node.https_port, &crate::hellos::build_client_hello(DOMAIN)),
    ] {
        stalled.read_remaining();
    }
    wait_for_access_log_line(node, "/unread");
    drop(release);
    assert!(waiting_client.read_remaining().starts_with(b"HTTP/1.1 200"));
}
