//! Origin failures and routing loops.

use std::io;

use waypost_e2e::{Origin, Response, format_site_host};

use crate::support::*;

#[test]
fn a_malformed_response_fails_only_its_own_request() {
    let (cluster, _origin) = start_site(|request, connection| {
        connection.send(match request.target.as_str() {
            "/silence" => "".into(),
            "/garbage" => "\0\x01\x02 not HTTP\r\n\r\n".into(),
            "/bad-header" => "HTTP/1.1 200 -\r\nContent-Length: many\r\n\r\n".into(),
            "/huge-header" => format!("HTTP/1.1 200 -\r\nX: {}\r\n\r\n", "x".repeat(100_000)),
            "/half-head" => "HTTP/1.1 200 -\r\nContent-Le".into(),
            "/half-body" => "HTTP/1.1 200 -\r\nContent-Length: 8\r\n\r\nhalf".into(),
            "/half-chunks" => {
                "HTTP/1.1 200 -\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n".into()
            }
            _ => return connection.echo(request),
        })?;
        Err(io::ErrorKind::ConnectionAborted.into())
    });
    cluster.expect_errors(&["upstream"]);
    let (node, workers) = (&cluster.nodes[0], cluster.nodes[0].list_worker_pids());
    // Status 0 means that the client detected the truncation.
    for (path, status) in [
        ("/silence", 502),
        ("/garbage", 502),
        ("/bad-header", 502),
        ("/huge-header", 502),
        ("/half-head", 502),
        ("/half-body", 0),
        ("/half-chunks", 0),
    ] {
        for response in [
            node.fetch_http(SHOP_HOST, path),
            node.fetch_https(SHOP_HOST, path),
        ] {
            assert_eq!(response.status, status, "{path}: {}", response.text);
        }
        assert_eq!(
            node.fetch_http(SHOP_HOST, "/next").json()["target"],
            "/next"
        );
    }
    assert_eq!(node.list_worker_pids(), workers);
}

#[test]
fn a_dead_origin_gets_502_and_an_error_log_line_until_it_restarts() {
    let (cluster, origin) = start_echo_site();
    cluster.expect_errors(&["upstream"]);
    let (node, address, other_origin) = (&cluster.nodes[0], origin.address, Origin::start("next"));
    node.set_site("next", other_origin.address).expect(200);
    node.fetch_http(SHOP_HOST, "/").expect(200);
    drop(origin);

    for method in ["GET", "POST", "GET"] {
        Response::fetch(node.http_request(method, SHOP_HOST, "/").body("body")).expect(502);
        node.fetch_http(&format_site_host("next"), "/").expect(200);
    }
    node.wait_for_log("Connection refused");
    let _origin = Origin::start_at("shop", address);
    node.fetch_http(SHOP_HOST, "/").expect(200);
}

#[test]
fn a_closed_pooled_connection_fails_no_get_and_repeats_no_post() {
    let used = std::sync::Mutex::new(std::collections::HashSet::new());
    let (cluster, origin) = start_site(move |request, connection| {
        if used.lock().unwrap().insert(request.connection) {
            connection.echo(request)
        } else {
            Err(io::ErrorKind::ConnectionAborted.into())
        }
    });
    cluster.expect_errors(&["upstream"]);
    let node = &cluster.nodes[0];
    for _ in 0..3 {
        node.fetch_http(SHOP_HOST, "/").expect(200);
    }
    Response::fetch(node.http_request("POST", SHOP_HOST, "/")).expect(502);
    let posts = origin
        .requests()
        .into_iter()
        .filter(|received| received.method == "POST");
    assert_eq!(posts.count(), 1);
}

#[test]
fn a_routing_loop_ends_in_508_after_a_few_hops() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    let host = format_site_host("loop");
    node.set_site("loop", format!("{IPV4}:{}", node.http_port))
        .expect(200);
    let forged = node
        .http_request("GET", &host, "/loop")
        .header("X-Waypost-Hops", "-9");
    for response in [Response::fetch(forged), node.fetch_https(&host, "/loop")] {
        assert!(response.expect(508).text.contains("Loop detected"));
    }
    node.fetch_http(SHOP_HOST, "/after").expect(200);
    wait_for_access_log_line(node, "/after");
    let loop_lines = read_access_log(node)
        .into_iter()
        .filter(|line| line["host"] == host);
    assert!(loop_lines.count() <= 10);
}
