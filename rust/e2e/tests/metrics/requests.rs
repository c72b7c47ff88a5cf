//! Each kind of request counts once, with the status that its client got.

use std::io;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use waypost_e2e::{Cluster, Origin, Response, format_site_host, wait_until};

use crate::applications::{
    ApplicationFixture, CACHE_STATUS_HEADER, build_connector, put_resource, respond_as_scripted,
    send_concurrently,
};
use crate::support::*;
use crate::traffic::{
    IPV4, SHOP_HOST, TestStream, connect, format_get_request, replace_workers, start_site,
};

#[test]
fn direct_upstreams_route_errors_and_rejected_requests_count_once() {
    let (cluster, _origin) = start_site(respond_as_scripted);
    cluster.expect_errors(&["upstream"]);
    let node = &cluster.nodes[0];
    let closed_address = format!("127.0.0.1:{}", cluster.allocate_port());
    node.set_site("dead", closed_address).expect(200);
    node.set_site("off", "-").expect(200);
    let send_with_header =
        |name, value| Response::fetch(node.http_request("GET", SHOP_HOST, "/").header(name, value));

    node.fetch_http(SHOP_HOST, "/").expect(200);
    node.fetch_https(SHOP_HOST, "/").expect(200);
    send_with_header("X-Reply", "418").expect(418);
    send_with_header("X-Reply", "502").expect(502);
    send_with_header("X-Waypost-Hops", "4").expect(508);
    node.fetch_http(&format_site_host("dead"), "/").expect(502);
    node.fetch_http(&format_site_host("off"), "/").expect(503);
    node.fetch_https(&format_site_host("nobody"), "/")
        .expect(404);
    node.fetch_http(SHOP_HOST, "/.well-known/frappe-pre-authorize/")
        .expect(200);
    node.fetch_http(SHOP_HOST, "/.well-known/acme-challenge/x")
        .expect(404);
    Response::fetch_raw(node.http_port, "GET / HTTP/1.1\r\n\r\n").expect(400);
    Response::fetch_raw(node.http_port, format_get_request(SHOP_HOST, "/../..")).expect(400);
    // API requests are not counted as traffic, on either listener.
    node.fetch_https(&format_site_host(&node.node_id), "/healthz")
        .expect(204);

    let statuses = json!({"200": 3, "400": 2, "404": 2, "418": 1, "502": 2, "503": 1, "508": 1});
    let expected = json!({"statuses": statuses, "origins": {"direct": 4}, "error_pages": 4});
    assert_totals(node, "", expected);
}

#[test]
fn a_websocket_counts_when_it_opens_and_a_client_abort_counts_as_499() {
    let (cluster, origin) = start_site(|request, connection| {
        match request.target.as_str() {
            "/socket" => connection.send("HTTP/1.1 101 -\r\nUpgrade: websocket\r\n\r\n")?,
            "/" => return connection.echo(request),
            _ => {}
        }
        io::copy(connection.reader(), &mut io::sink()).map(drop)
    });
    let node = &cluster.nodes[0];
    let mut socket = connect(IPV4, node.http_port);
    socket.send(format!(
        "GET /socket HTTP/1.1\r\nHost: {SHOP_HOST}\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n"
    ));
    socket.read_through("\r\n\r\n");
    let expected = json!({"statuses": {"101": 1}, "origins": {"direct": 1}});
    assert_totals(node, "", expected);
    drop(socket);

    let mut aborting_client = connect(IPV4, node.http_port);
    aborting_client.send(format_get_request(SHOP_HOST, "/slow"));
    wait_until("the origin to receive the request", || {
        origin.requests().len() == 2
    });
    drop(aborting_client);
    let expected = json!({"statuses": {"101": 1, "499": 1}, "origins": {"direct": 1}});
    assert_totals(node, "", expected);
}

#[test]
fn a_request_retried_after_a_closed_connection_counts_once() {
    let (cluster, origin) = start_site(|request, connection| match request.connection {
        0 | 2 => Err(io::ErrorKind::ConnectionReset.into()),
        _ => connection.respond(request, 200, &[("Connection", "close")], ""),
    });
    cluster.expect_errors(&["upstream"]);
    let (node, port) = (&cluster.nodes[0], origin.address.port());
    put_resource(node, "connectors/pooled", build_connector(&[port]));
    node.set_site("pooled", "connector:pooled").expect(200);
    node.fetch_http(SHOP_HOST, "/").expect(200);
    node.fetch_http(&format_site_host("pooled"), "/")
        .expect(200);
    assert_eq!(origin.requests().len(), 4);
    let origins = json!({"direct": 1, port.to_string(): 1});
    assert_totals(
        node,
        "",
        json!({"statuses": {"200": 2}, "origins": origins}),
    );
}

#[test]
fn a_cache_miss_counts_the_client_request_and_not_the_cache_fill() {
    let mut fixture = ApplicationFixture::start(json!({"behavior": "override", "max_age": 600}));
    fixture.install_page_set(&[(502, 503), (404, 200)], true);
    let (mut hits, mut misses) = (0, 0);
    while hits < 5 {
        match fixture
            .get("/a", "200")
            .expect(200)
            .header(CACHE_STATUS_HEADER)
        {
            "HIT" => hits += 1,
            _ => misses += 1,
        }
    }
    fixture.send("POST /a", &[]).expect(200);
    fixture.get("/absent", "404").expect(200);
    let origin_request_count = fixture.requests().len();
    fixture.stop_origin();
    fixture.get("/b", "").expect(503);

    let expected = json!({
        "statuses": {"200": hits + misses + 2, "503": 1},
        "origins": {fixture.port.to_string(): origin_request_count},
        "cache": {"HIT": hits, "MISS": misses + 2, "BYPASS": 1},
        "error_pages": 2,
    });
    for query in ["", "?host=shop", "?host=%20SHOP.waypost.localhost."] {
        assert_totals(fixture.node(), query, expected.clone());
    }
    let expected = [
        (r#"cache_requests_total{result="HIT"}"#, hits),
        (r#"cache_requests_total{result="MISS"}"#, misses + 2),
        (r#"requests_total{status="502"}"#, 0),
        (r#"requests_total{status="503"}"#, 1),
        ("error_pages_total", 2),
    ];
    assert_metrics(fixture.node(), &expected);
}

#[test]
fn counts_are_summed_over_workers_and_survive_their_exit() {
    let cluster = Cluster::with_workers(1, 3);
    cluster.expect_errors(&["exited on signal", "calls.sock failed"]);
    let (node, origin) = (&cluster.nodes[0], Origin::start("origin"));
    let port = origin.address.port();
    put_resource(node, "connectors/shop", build_connector(&[port]));
    node.set_site("shop", "connector:shop").expect(200);
    let send_request =
        || Response::fetch_raw(node.http_port, format_get_request(SHOP_HOST, "/")).expect(200);
    let generate_load = || {
        send_concurrently(8, |_| {
            (0..25).fold(Response::default(), |_, _| send_request())
        })
    };
    let assert_counts = |count: u64| {
        let expected = json!({"statuses": {"200": count}, "origins": {port.to_string(): count}});
        assert_totals(node, "", expected.clone());
        assert_totals(node, "?host=shop", expected);
        assert_metrics(node, &[(r#"requests_total{status="200"}"#, count)]);
    };

    generate_load();
    replace_workers(node);
    generate_load();
    assert_counts(400);
    let killed = node.list_worker_pids();
    for &pid in &killed {
        kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    }
    wait_until("new workers", || {
        node.list_worker_pids()
            .iter()
            .all(|pid| !killed.contains(pid))
    });
    node.wait_until_ready();
    generate_load();
    assert_counts(600);
}
