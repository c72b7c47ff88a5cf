//! The host, path and upgrade headers that an origin receives.

use std::io::{BufRead, BufReader, Write};

use serde_json::json;
use waypost_e2e::{Origin, Response, format_site_host};

use crate::support::*;

fn get_raw(edge: &EdgeFixture, target: &str) -> Response {
    let host = format_site_host("shop");
    let request = format!("GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    Response::fetch_raw(edge.http_port, request)
}

#[test]
fn every_address_gets_the_same_host_and_the_prefix_once() {
    let edge = EdgeFixture::start();
    let (origin, standby) = (start_flaky_origin("primary"), Origin::start("standby"));
    for (host, expected) in [
        ("${host}", &*format_site_host("shop")),
        ("App.Test", "app.test"),
    ] {
        let settings = json!({ "host": host, "path_prefix": "/503/", "retry_on_5xx": true });
        edge.route_to_connector("shop", build_failover_pair(&origin, &standby), settings);
        edge.fetch_site("shop", "/cart?id=1").expect(200);
        for received in [&origin, &standby].map(|origin| origin.requests().pop().unwrap()) {
            assert_eq!(
                (received.header("host"), &*received.target),
                (expected, "/503/cart?id=1")
            );
        }
    }
    // A retry on the same address takes a different code path in nginx.
    let settings = json!({ "host": "app.test", "path_prefix": "/close" });
    edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    edge.fetch_site("shop", "/again").expect(502);
    assert_eq!(count_requests(&origin, "/close/again"), 2);
    assert_eq!(origin.requests().pop().unwrap().header("host"), "app.test");
}

#[test]
fn the_path_and_query_arrive_byte_for_byte() {
    let edge = EdgeFixture::start();
    let origin = Origin::start("primary");
    for prefix in ["", "/shop", "/a%2Fb/$host"] {
        let settings = json!({ "path_prefix": prefix });
        edge.route_to_connector("shop", [build_primary(origin.address)], settings);
        for target in [
            "/",
            "/?",
            "//a//b/",
            "/a%2Fb%2fc%20d+e%25",
            "/%E2%82%AC/€;v=1",
            "/a?b=%26&c=/../?&$host",
            "/...",
        ] {
            let echo = get_raw(&edge, target).expect(200).json();
            assert_eq!(echo["target"], format!("{prefix}{target}"));
        }
        for (rest, target) in [("", "/"), ("/a?b", "/a?b"), ("?b", "/?b")] {
            let response = get_raw(&edge, &format!("http://{}{rest}", format_site_host("shop")));
            assert_eq!(
                response.expect(200).json()["target"],
                format!("{prefix}{target}")
            );
        }
    }
}

#[test]
fn no_path_traverses_out_of_the_prefix() {
    let edge = EdgeFixture::start();
    let origin = Origin::start("primary");
    let settings = json!({ "path_prefix": "/shop" });
    edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    for target in ["/a/..", "/a/%2e%2E/b", "/a/..%2fb", "/a/..#", "/a#/../../b"] {
        assert_eq!(get_raw(&edge, target).status, 400, "{target}");
    }
    assert_eq!(origin.requests().len(), 0);
}

#[test]
fn a_websocket_fails_over_counts_as_open_and_outlasts_the_read_timeout() {
    let edge = EdgeFixture::start();
    let standby = Origin::serve("standby", "127.0.0.1:0", None, |request, connection| {
        if request.header("upgrade") != "websocket" {
            return stall_connection(connection);
        }
        connection.send("HTTP/1.1 101 -\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")?;
        let frame = read_bytes(connection.reader(), 4);
        connection.send(frame)?;
        stall_connection(connection)
    });
    for prefix in ["", "/shop"] {
        let addresses = [
            build_primary(edge.allocate_address()),
            build_backup(standby.address),
        ];
        let settings = json!({ "read_write_timeout": 0.2, "path_prefix": prefix });
        edge.route_to_connector("shop", addresses, settings);
        let upgrade = "Upgrade: websocket\r\nConnection: upgrade\r\n";
        let mut client = BufReader::new(edge.open_request("shop", "/live", upgrade));
        let lines = (&mut client).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert!(head[0].starts_with("HTTP/1.1 101"), "{head:?}");
        edge.send("POST", "shop", "/", "").expect(504);
        edge.wait_for_open_requests("shop", &[0, 1]);
        client.get_mut().write_all(b"ping").unwrap();
        assert_eq!(read_bytes(&mut client, 4), b"ping");
        drop(client);
        edge.wait_for_open_requests("shop", &[0, 0]);
    }
}
