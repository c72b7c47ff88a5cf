//! Responses that are truncated, are not HTTP, or have parts that a client must not get.

use std::io::{self, Read, Write};

use serde_json::json;
use waypost_e2e::{Connection, Origin, Request, Response, format_site_host, wait_until};

use crate::support::*;

/// Starts an origin that sends `bytes` for each request, one byte at a time for the path `/split`.
fn start_raw_origin(bytes: &'static str, closes: bool) -> Origin {
    Origin::serve("raw", "127.0.0.1:0", None, move |request, connection| {
        connection.read_body(request, &mut io::sink())?;
        let chunk_size = if request.target == "/split" {
            1
        } else {
            bytes.len()
        };
        for chunk in bytes.as_bytes().chunks(chunk_size) {
            connection.send(chunk)?;
        }
        if closes { abort_connection() } else { Ok(()) }
    })
}

/// Routes the sites `direct`, `shop` and `cached` to `origin`.
fn route_every_kind(edge: &EdgeFixture, origin: &Origin) -> [&'static str; 3] {
    edge.set_site("direct", origin.address).expect(200);
    edge.route_to_connector("shop", [build_primary(origin.address)], json!({}));
    edge.route_to_cache("cached", "shop", json!({ "behavior": "override" }));
    ["direct", "shop", "cached"]
}

fn fetch_http2(edge: &EdgeFixture, name: &str, path: &str) -> Response {
    let client = edge
        .0
        .client_builder()
        .http2_prior_knowledge()
        .build()
        .unwrap();
    let url = format!(
        "https://{}:{}{path}",
        format_site_host(name),
        edge.https_port
    );
    Response::fetch(client.get(url))
}

#[test]
fn a_reset_in_the_body_is_a_failure_in_health_metrics_and_traffic() {
    for bytes in [
        "HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\npart",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
    ] {
        let edge = EdgeFixture::with_one_worker();
        let (primary, standby) = (start_raw_origin(bytes, true), Origin::start("standby"));
        edge.route_to_connector("shop", build_failover_pair(&primary, &standby), json!({}));
        edge.route_to_cache("cached", "shop", json!({ "behavior": "override" }));
        edge.set_site("direct", primary.address).expect(200);
        for name in ["direct", "shop", "cached"] {
            edge.fetch_site(name, "/").expect(0);
        }
        assert_eq!(edge.get_states("shop"), ["down", "up"]);
        assert_eq!(edge.sum_metric("origin_failures_total", &["reset"]), 2.0);
        assert_eq!(edge.sum_metric("truncated_responses_total", &[]), 3.0);
        let get_summary = |query| edge.get(&format!("/v1/traffic{query}")).json()["summary"].take();
        assert_eq!(get_summary("")["requests"], 3);
        for query in ["", "?host=shop", "?host=cached"] {
            assert_eq!(get_summary(query)["success_share"], 0.0, "{query}");
        }
        edge.route_to_connector("shop", build_failover_pair(&primary, &standby), json!({}));
        wait_until("the standby to serve", || {
            edge.fetch_site("shop", "/").origin() == "standby"
        });
    }
}

#[test]
fn a_client_that_leaves_during_the_body_is_no_failure() {
    let edge = EdgeFixture::with_one_worker();
    let origin = start_raw_origin("HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\npart", false);
    edge.route_to_connector("shop", [build_primary(origin.address)], json!({}));
    for _ in 0..3 {
        assert_eq!(read_status(&mut edge.open_request("shop", "/", "")), 200);
    }
    edge.wait_for_open_requests("shop", &[0]);
    assert_eq!(edge.get_states("shop"), ["up"]);
    assert_eq!(edge.sum_metric("truncated_responses_total", &[]), 0.0);
}

#[test]
fn a_response_that_is_not_http_fails_over_and_never_reaches_the_client() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["no live upstreams"]);
    let standby = Origin::start("standby");
    for bytes in [
        "HTTP/1.1 OK\r\n\r\nsecret",
        "SSH-2.0-OpenSSH\r\n",
        "<html>secret",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n",
    ] {
        let origin = start_raw_origin(bytes, false);
        for name in route_every_kind(&edge, &origin) {
            for path in ["/", "/split"] {
                let response = edge.fetch_site(name, path).expect(502);
                assert!(response.text.contains("Site not responding"), "{bytes:?}");
            }
        }
        assert_eq!(edge.get_states("shop"), ["down"]);
        // The first attempt reads a whole 502, so the check must apply again to the second.
        let failing = start_flaky_origin("failing");
        let addresses = [
            build_primary(failing.address),
            build_primary(origin.address),
            build_backup(standby.address),
        ];
        edge.route_to_connector("pair", addresses, json!({ "retry_on_5xx": true }));
        assert_eq!(
            edge.fetch_site("pair", "/502").expect(200).origin(),
            "standby"
        );
    }
    edge.wait_for_log("an origin sent no valid HTTP status line: \"HTTP/1.1 OK\\r\\n");
}

#[test]
fn the_client_gets_the_final_response_after_informational_ones() {
    let edge = EdgeFixture::start();
    let origin = start_raw_origin(
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n\
         HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n\
         HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nfinal",
        false,
    );
    for name in route_every_kind(&edge, &origin) {
        let response = fetch_http2(&edge, name, "/split").expect(200);
        assert_eq!((&*response.text, response.header("link")), ("final", ""));
        let mut client = edge.open_request(name, "/first", "");
        for _ in 0..2 {
            assert_eq!(read_status(&mut client), 200);
            assert_eq!(read_bytes(&mut client, 5), b"final");
            let host = format_site_host(name);
            write!(client, "GET /next HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
        }
    }
}

#[test]
fn endless_informational_responses_get_502() {
    let edge = EdgeFixture::start();
    let origin = Origin::serve("endless", "127.0.0.1:0", None, |_, connection| {
        loop {
            connection.send("HTTP/1.1 102 Processing\r\n\r\n")?;
        }
    });
    edge.set_site("direct", origin.address).expect(200);
    edge.fetch_site("direct", "/").expect(502);
    edge.wait_for_log("an origin sent too many informational responses");
}

#[test]
fn an_advertised_upgrade_is_removed() {
    let edge = EdgeFixture::start();
    for bytes in [
        "HTTP/1.1 200 OK\r\nUpgrade: h2,h2c\r\nConnection: Upgrade\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nupgrade: h2,h2c\r\nContent-Length: 0\r\n\r\n",
    ] {
        let origin = start_raw_origin(bytes, false);
        for name in route_every_kind(&edge, &origin) {
            assert_eq!(
                fetch_http2(&edge, name, "/").expect(200).header("upgrade"),
                ""
            );
            assert_eq!(edge.fetch_site(name, "/").expect(200).header("upgrade"), "");
        }
    }
}

fn echo_websocket(request: &Request, connection: &mut Connection) -> io::Result<()> {
    if request.target != "/socket" {
        return respond_by_path(request, connection);
    }
    connection
        .send("HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")?;
    let mut byte = [0];
    loop {
        connection.reader().read_exact(&mut byte)?;
        connection.send(byte)?;
    }
}

#[test]
fn a_websocket_handshake_has_the_connectors_timeout_and_the_socket_a_longer_one() {
    const HEADERS: &str = "Upgrade: websocket\r\nConnection: Upgrade\r\n";
    let edge = EdgeFixture::with_one_worker();
    let origin = Origin::serve("sockets", "127.0.0.1:0", None, echo_websocket);
    let settings = json!({ "read_write_timeout": 1 });
    edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    let mut socket = edge.open_request("shop", "/socket", HEADERS);
    assert_eq!(read_status(&mut socket), 101);
    // Meanwhile the socket is idle for twice the timeout.
    for _ in 0..2 {
        assert_eq!(
            read_status(&mut edge.open_request("shop", "/stall", HEADERS)),
            504
        );
    }
    socket.write_all(b"x").unwrap();
    assert_eq!(read_bytes(&mut socket, 1), b"x");
}
