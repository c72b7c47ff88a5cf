//! Which requests are retried, and how often.

use std::collections::HashSet;
use std::io::{self, Cursor};
use std::sync::Mutex;

use reqwest::blocking::Body;
use serde_json::json;
use waypost_e2e::{Origin, Response, format_site_host, wait_until};

use crate::support::*;

/// Starts an origin that closes each connection at its second request, like an idle timeout.
fn start_idle_closing_origin(name: &str) -> Origin {
    let used = Mutex::new(HashSet::new());
    Origin::serve(name, "127.0.0.1:0", None, move |request, connection| {
        if used.lock().unwrap().insert(request.connection) {
            respond_by_path(request, connection)
        } else {
            abort_connection()
        }
    })
}

#[test]
fn attempts_stop_at_max_retries_plus_one_with_502() {
    let edge = EdgeFixture::start();
    let addresses: Vec<_> = (0..25)
        .map(|_| build_primary(edge.allocate_address()))
        .collect();
    for (count, retries, attempts) in [
        (5, json!(0), 1),
        (5, json!(2), 3),
        (5, json!(20), 5),
        (5, json!(null), 5),
        (25, json!(null), 21),
    ] {
        let settings = json!({ "max_retries": retries });
        edge.route_to_connector("shop", &addresses[..count], settings);
        for method in ["GET", "POST"] {
            let path = format!("/{method}-{count}-{retries}");
            edge.send(method, "shop", &path, "").expect(502);
            assert_eq!(
                edge.get_attempt_statuses(&path),
                vec![502; attempts],
                "{path}"
            );
        }
    }
}

#[test]
fn a_standby_added_by_read_modify_write_is_tried() {
    let (edge, standby) = (EdgeFixture::start(), Origin::start("standby"));
    edge.route_to_connector("shop", [build_primary(edge.allocate_address())], json!({}));
    let mut connector = edge.get("/v1/connectors/shop").json();
    let addresses = connector["addresses"].as_array_mut().unwrap();
    addresses.push(build_backup(standby.address));
    edge.put_resource("connectors/shop", connector);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
}

#[test]
fn a_request_that_reached_no_origin_is_retried_with_its_whole_body() {
    let edge = EdgeFixture::start();
    let bytes: Vec<_> = (0..10 << 20).map(|_| fastrand::u8(..)).collect();
    let expected = bytes.clone();
    let standby = Origin::serve("standby", "127.0.0.1:0", None, move |request, peer| {
        let mut body = Vec::new();
        peer.read_body(request, &mut body)?;
        let matched_length = expected.starts_with(&body).then_some(body.len());
        peer.respond(request, 200, &[], &format!("{matched_length:?}"))
    });
    for (method, length, chunked) in [
        ("POST", bytes.len(), false),
        ("POST", bytes.len(), true),
        ("POST", 5, true),
        ("PATCH", 5, false),
        ("PUT", 5, false),
        ("PURGE", 0, false),
    ] {
        let addresses = [
            build_primary(edge.allocate_address()),
            build_backup(standby.address),
        ];
        edge.route_to_connector("shop", addresses, json!({}));
        let body = match bytes[..length].to_vec() {
            body if chunked => Body::new(Cursor::new(body)),
            body => body.into(),
        };
        let path = format!("/{method}-{length}-{chunked}");
        let response = Response::fetch(
            edge.http_request(method, &format_site_host("shop"), &path)
                .body(body),
        );
        assert_eq!(response.expect(200).text, format!("Some({length})"));
        assert_eq!(edge.get_attempt_statuses(&path), [502, 200]);
    }
}

#[test]
fn a_sent_request_is_retried_only_if_idempotent_and_without_a_body() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["no live upstreams"]);
    let standby = Origin::start("standby");
    let replayed = ["GET", "HEAD", "OPTIONS", "PUT", "DELETE"].map(|method| (method, "", true));
    let by_method = ["POST", "PATCH", "PURGE", "MOVE"].map(|method| (method, "", false));
    let by_body = ["GET", "PUT", "DELETE"].map(|method| (method, "small", false));
    for (method, body, is_resent) in [&replayed[..], &by_method, &by_body].concat() {
        let origin = Origin::serve("primary", edge.allocate_address(), None, respond_by_path);
        edge.route_to_connector("shop", build_failover_pair(&origin, &standby), json!({}));
        edge.set_site("direct", origin.address).expect(200);
        for (name, fails_over) in [("shop", is_resent), ("direct", false)] {
            let path = format!("/close/{name}/{method}/{body}");
            let status = edge.send(method, name, &path, body).status;
            let actual = (
                status,
                count_requests(&origin, &path),
                count_requests(&standby, &path),
            );
            let (expected_status, sent) = (
                if fails_over { 200 } else { 502 },
                1 + usize::from(is_resent),
            );
            assert_eq!(actual, (expected_status, sent, fails_over.into()), "{path}");
        }
    }
}

#[test]
fn an_http2_body_without_a_length_is_never_retried() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["no live upstreams"]);
    let standby = Origin::start("standby");
    for method in ["PUT", "DELETE", "GET"] {
        let origin = Origin::serve("primary", edge.allocate_address(), None, |_, _| {
            abort_connection()
        });
        let settings = json!({ "transport_policy": "force_http" });
        edge.route_to_connector("shop", build_failover_pair(&origin, &standby), settings);
        edge.set_site("direct", origin.address).expect(200);
        for name in ["shop", "direct"] {
            // The body exceeds nginx's preread buffer, so the first attempt consumes its start.
            let body = Body::new(Cursor::new(vec![0; 1 << 20]));
            let path = format!("/{name}/{method}");
            Response::fetch(
                edge.https_request(method, &format_site_host(name), &path)
                    .body(body),
            );
            assert_eq!(edge.get_attempt_statuses(&path), [502], "{path}");
        }
    }
}

#[test]
fn a_timeout_gets_504_whether_or_not_the_request_is_retryable() {
    let edge = EdgeFixture::start();
    edge.0.expect_errors(&["no live upstreams"]);
    for (method, body, sent) in [("GET", "", 2), ("POST", "x", 1), ("PUT", "x", 1)] {
        let origins = [start_flaky_origin("primary"), start_flaky_origin("standby")];
        let settings = json!({ "read_write_timeout": 0.2 });
        edge.route_to_connector(
            "shop",
            build_failover_pair(&origins[0], &origins[1]),
            settings,
        );
        let status = edge.send(method, "shop", "/stall", body).status;
        assert_eq!(status, 504, "{method}");
        wait_until("the attempts to arrive", || {
            count_requests(&origins[0], "/stall") + count_requests(&origins[1], "/stall") == sent
        });
    }
}

#[test]
fn a_resend_after_a_closed_connection_uses_no_retry_and_no_other_idle_connection() {
    let edge = EdgeFixture::with_one_worker();
    let (pooled, direct) = (
        start_idle_closing_origin("pooled"),
        start_idle_closing_origin("direct"),
    );
    let settings = json!({ "max_retries": 0 });
    edge.route_to_connector("pooled", [build_primary(pooled.address)], settings);
    edge.set_site("direct", direct.address).expect(200);
    for (name, origin) in [("pooled", &pooled), ("direct", &direct)] {
        // Three concurrent requests leave three idle connections.
        let clients = [(); 3].map(|()| edge.open_request(name, "/", "Content-Length: 1\r\n"));
        wait_until("three connections", || origin.requests().len() == 3);
        for mut client in clients {
            io::Write::write_all(&mut client, b"x").unwrap();
            assert_eq!(read_bytes(&mut client, 12), b"HTTP/1.1 200");
        }
        for round in 0..3 {
            let path = format!("/{name}-{round}");
            edge.fetch_site(name, &path).expect(200);
            assert_eq!(edge.get_attempt_statuses(&path), [502, 200]);
        }
    }
    assert_eq!(edge.get_states("pooled"), ["up"]);
}

#[test]
fn retry_on_5xx_tries_each_address_once_and_passes_the_last_response_through() {
    let edge = EdgeFixture::start();
    let (origin, standby) = (start_flaky_origin("primary"), start_flaky_origin("standby"));
    let settings = json!({ "retry_on_5xx": true });
    edge.route_to_connector("shop", build_failover_pair(&origin, &standby), settings);
    for status in [500, 502, 503, 504, 501, 404] {
        let (path, retried) = (format!("/{status}"), ![501, 404].contains(&status));
        let response = edge.fetch_site("shop", &path).expect(status);
        assert_eq!(response.text, "the origin's own");
        assert_eq!(response.origin() == "standby", retried, "{status}");
        assert_eq!(
            edge.get_attempt_statuses(&path),
            vec![status; 1 + usize::from(retried)]
        );
    }
    for (method, body) in [("POST", ""), ("PUT", "small"), ("PURGE", "")] {
        let response = edge.send(method, "shop", "/503", body).expect(503);
        assert_eq!(response.origin(), "primary");
    }
    assert_eq!(edge.get_states("shop"), ["up", "up"]);

    let settings = json!({ "retry_on_5xx": true, "max_retries": 0 });
    edge.route_to_connector("shop", build_failover_pair(&origin, &standby), settings);
    assert_eq!(
        edge.fetch_site("shop", "/503").expect(503).origin(),
        "primary"
    );
}

#[test]
fn the_last_5xx_passes_through_after_connections_were_closed() {
    let edge = EdgeFixture::with_one_worker();
    let (origin, standby) = (
        start_idle_closing_origin("primary"),
        start_idle_closing_origin("standby"),
    );
    let settings = json!({ "retry_on_5xx": true });
    edge.route_to_connector("shop", build_failover_pair(&origin, &standby), settings);
    for (path, leaves_idle, attempts) in [
        ("/503/first", "/", [502, 503, 503]),
        ("/503/last", "/503", [503, 502, 503]),
    ] {
        edge.fetch_site("shop", leaves_idle);
        assert_eq!(
            edge.fetch_site("shop", path).expect(503).origin(),
            "standby"
        );
        assert_eq!(edge.get_attempt_statuses(path), attempts);
    }

    let closing = Origin::serve("closing", "127.0.0.1:0", None, |_, _| abort_connection());
    let settings = json!({ "retry_on_5xx": true });
    edge.route_to_connector("shop", build_failover_pair(&closing, &standby), settings);
    edge.fetch_site("shop", "/503/fresh").expect(503);
    assert_eq!(edge.get_attempt_statuses("/503/fresh"), [502, 502, 503]);
}
