//! Slow clients, and large numbers of clients.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::TcpStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use waypost_e2e::{Node, format_site_host, process, wait_until};

use crate::support::*;

fn raise_descriptor_limit() {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
}

fn assert_responsive(node: &Node) {
    assert_serves(node);
    node.fetch_https(&format_site_host("shop"), "/").expect(200);
    node.set_site("other", "-").expect(200);
}

#[test]
fn stalled_clients_block_no_other_request_and_are_disconnected() {
    raise_descriptor_limit();
    let (cluster, _origin) = start_node_with_site();
    let node = &cluster.nodes[0];
    let upload = format_request_head(node, "PUT /v1/sites", "Content-Length: 100000000\r\n") + "{";
    let site_request = format!(
        "POST / HTTP/1.1\r\nHost: {}\r\nContent-Length: 9\r\n\r\na",
        format_site_host("shop")
    );
    let partial_requests = [
        (node.control_port, &b""[..]),
        (node.control_port, b"PUT /v1/sites HTTP/1.1\r\nHo"),
        (node.control_port, upload.as_bytes()),
        (node.http_port, b"GET / HTT"),
        (node.http_port, site_request.as_bytes()),
        (node.https_port, b"\x16\x03\x01\x02\x00\x01"),
    ];
    let stalled = partial_requests
        .repeat(50)
        .into_iter()
        .map(|(port, bytes)| connect_and_send(port, bytes));
    let stalled: Vec<_> = stalled.collect();
    assert_responsive(node);
    for mut stream in stalled {
        if let Err(error) = stream.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }
    assert_serves(node);
}

#[test]
fn watchers_that_never_read_block_no_other_request_and_are_limited_to_500() {
    raise_descriptor_limit();
    let (cluster, _origin) = start_node_with_site();
    let (node, worker) = (&cluster.nodes[0], cluster.nodes[0].get_owner_pid());
    let heap_kib = || process::read_status_field(worker, "RssAnon");
    let idle = (process::count_descriptors(worker), heap_kib());
    let open_watch = |_| {
        let mut stream = connect_and_send(
            node.control_port,
            format_request_head(node, "GET /v1/watch", ""),
        );
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        stream
    };
    let mut watchers: Vec<TcpStream> = (0..500).map(open_watch).collect();
    assert_rejected(node, 503, "500 watchers", || node.get("/v1/watch"));

    // If it were buffered for each watcher, this one event would take 200 MB.
    let name = "a".repeat(60);
    let map = join_items(
        "{",
        2000,
        |n| format!(r#""{n}.{name}.{name}.test":"::1""#),
        "}",
    );
    let generation = send_api_request(node, "PUT /v1/domains", map)
        .expect(200)
        .generation();
    let mut lines = BufReader::new(watchers.pop().unwrap()).lines();
    assert!(lines.any(|line| {
        line.unwrap()
            .contains(&format!("\"generation\":{generation}"))
    }));
    assert_responsive(node);
    assert!(heap_kib() < idle.1 + (120 << 10), "{} KiB", heap_kib());

    drop((watchers, lines));
    wait_until("their descriptors to be freed", || {
        process::count_descriptors(worker) < idle.0 + 20
    });
    open_watch(0);
}
