//! Client addresses and schemes that a load balancer or CDN reports in HTTP headers.

use std::collections::HashSet;

use serde_json::json;
use waypost_e2e::{Origin, Response, format_site_host};

use crate::support::*;

const CLIENT: &str = "203.0.113.7";

#[test]
fn a_trusted_proxys_client_and_scheme_apply_on_every_listener() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    let (trusted, untrusted) = (
        fixture.build_client(IPV4, true),
        fixture.build_client(UNTRUSTED_IP, true),
    );
    for (index, url) in fixture.list_urls().iter().enumerate() {
        let connection_scheme = url.split_once(':').unwrap().0;
        let other_scheme = if connection_scheme == "http" {
            "https"
        } else {
            "http"
        };
        let headers = [
            ("X-Forwarded-For", CLIENT),
            ("X-Forwarded-Proto", other_scheme),
        ];
        for (client, peer, address, scheme) in [
            (&trusted, "127.0.0.1", CLIENT, other_scheme),
            (&untrusted, "127.0.0.9", "127.0.0.9", connection_scheme),
        ] {
            let path = format!("/{index}/{peer}");
            let received = fetch_origin_headers(client.get(format!("{url}{path}")), &headers);
            assert_eq!(received["x-real-ip"], address, "{url}");
            assert_eq!(received["x-forwarded-proto"], scheme, "{url}");
            assert_eq!(
                received["x-forwarded-for"],
                format!("{CLIENT}, {peer}"),
                "{url}"
            );
            assert_eq!(
                wait_for_access_log_line(fixture.node(), &path)["remote_addr"],
                address,
                "{url}"
            );
        }
    }
    let api_request =
        trusted.get(fixture.format_url("https", &format_site_host("proxy")) + "/healthz");
    Response::fetch(api_request.header("X-Forwarded-For", CLIENT)).expect(204);
    assert_eq!(
        wait_for_access_log_line(fixture.node(), "/healthz")["remote_addr"],
        CLIENT
    );
}

#[test]
fn the_client_is_the_last_address_that_is_not_a_trusted_proxy() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    // One connection, to detect an address that leaks from one request into the next.
    let client = fixture
        .cluster
        .client_builder()
        .pool_max_idle_per_host(1)
        .build()
        .unwrap();
    for (addresses, schemes, expected_address, expected_scheme) in [
        (&["192.0.2.1, 203.0.113.7"][..], "https", CLIENT, "https"),
        (&[], "", "127.0.0.1", "http"),
        (
            &["192.0.2.1", "203.0.113.7", "10.1.2.3"],
            "https, http",
            CLIENT,
            "https",
        ),
        (&["203.0.113.7"], "https, http", CLIENT, "http"),
        (&["203.0.113.7:4711"], "HTTPS", CLIENT, "https"),
        (
            &["::ffff:203.0.113.7, 2001:db8:1::5"],
            "wss",
            CLIENT,
            "https",
        ),
        (&["[2001:db8:2::7]:4711"], "gopher", "2001:db8:2::7", "http"),
        (&["192.0.2.1, unknown, 10.1.2.3"], "", "10.1.2.3", "http"),
        (&["192.0.2.1, \"<script>"], "", "127.0.0.1", "http"),
    ] {
        let lines = addresses.iter().map(|line| ("X-Forwarded-For", *line));
        let headers: Vec<_> = lines.chain([("X-Forwarded-Proto", schemes)]).collect();
        let received =
            fetch_origin_headers(client.get(fixture.format_url("http", SHOP_HOST)), &headers);
        assert_eq!(received["x-real-ip"], expected_address, "{addresses:?}");
        assert_eq!(
            received["x-forwarded-proto"], expected_scheme,
            "{addresses:?}"
        );
    }
}

#[test]
fn client_ip_header_names_the_only_trusted_header() {
    for (name, value) in [
        ("CF-Connecting-IP", CLIENT),
        (
            "Forwarded",
            "for=192.0.2.9, proto=https;For=\"203.0.113.7:80\"",
        ),
    ] {
        let fixture = Fixture::start(&format!(
            "{TRUST_LOOPBACK}\nwaypost.client_ip_header = {name:?}"
        ));
        let headers = [
            (name, value),
            ("X-Forwarded-For", "192.0.2.1"),
            ("X-Forwarded-Proto", "https"),
        ];
        let received =
            fetch_origin_headers(fixture.node().http_request("GET", SHOP_HOST, "/"), &headers);
        assert_eq!(received["x-real-ip"], CLIENT);
        assert_eq!(received["x-forwarded-proto"], "https");
        assert_eq!(
            received["x-forwarded-for"],
            format!("192.0.2.1, {CLIENT}, 127.0.0.1")
        );
    }
}

#[test]
fn the_reported_scheme_is_in_the_cache_key_and_does_not_change_the_origins_port() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    let node = fixture.node();
    let address = json!({"address": "127.0.0.1", "http_port": fixture.origin.address.port(), "https_port": fixture.cluster.allocate_port()});
    node.call_api(
        "PUT",
        "/v1/connectors/origin",
        json!({"addresses": [address]}),
    )
    .expect(200);
    for (round, expected) in ["MISS", "HIT"].into_iter().enumerate() {
        for (index, scheme) in ["https", "http"].into_iter().enumerate() {
            let address = format!("203.0.113.1{round}{index}");
            let request = node
                .http_request("GET", &format_site_host("cached"), "/")
                .header("X-Forwarded-Proto", scheme);
            let request = request
                .header("X-Forwarded-For", &address)
                .header("X-Reply", "Cache-Control: max-age=60");
            let response = Response::fetch(request).expect(200);
            assert_eq!(response.header("X-Cache-Status"), expected, "{scheme}");
            assert_eq!(response.json()["x-forwarded-proto"], scheme);
            // The line is written after the response has been stored.
            waypost_e2e::wait_until("the access log line", || {
                crate::traffic::read_access_log(node)
                    .iter()
                    .any(|line| line["remote_addr"] == address)
            });
        }
    }
}

#[test]
fn ip_hash_uses_the_reported_address() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    let (node, second) = (fixture.node(), Origin::start("second"));
    let addresses = [&fixture.origin, &second]
        .map(|origin| json!({"address": "127.0.0.1", "http_port": origin.address.port()}));
    node.call_api(
        "PUT",
        "/v1/connectors/origin",
        json!({"addresses": addresses, "method": "ip_hash"}),
    )
    .expect(200);
    let get_origin = |host: &str, number| {
        let request = node
            .http_request("GET", host, "/")
            .header("X-Forwarded-For", format!("203.0.113.{number}"));
        Response::fetch(request).expect(200).origin().to_owned()
    };
    let choices = [format_site_host("pool"), format_site_host("cached")].map(|host| {
        (0..40)
            .map(|number| get_origin(&host, number))
            .collect::<Vec<_>>()
    });
    assert_eq!(choices[0], choices[1]);
    assert_eq!(choices[0].iter().collect::<HashSet<_>>().len(), 2);
}

#[test]
fn the_operators_own_realip_and_access_rules_work_on_every_listener() {
    let fixture = Fixture::start("");
    fixture.node().add_http_directives(
        "set_real_ip_from 127.0.0.1; real_ip_header True-Client-IP; deny 192.0.2.1;",
    );
    fixture.cluster.expect_errors(&["access forbidden by rule"]);
    for (index, url) in fixture.list_urls().iter().enumerate() {
        for (source, expected) in [([127, 0, 0, 1], CLIENT), (UNTRUSTED_IP, "127.0.0.9")] {
            let path = format!("/{index}/{expected}");
            let request = fixture
                .build_client(source, true)
                .get(format!("{url}{path}"));
            assert_eq!(
                fetch_origin_headers(request, &[("True-Client-IP", CLIENT)])["x-real-ip"],
                expected,
                "{url}"
            );
            assert_eq!(
                wait_for_access_log_line(fixture.node(), &path)["remote_addr"],
                expected,
                "{url}"
            );
        }
        let denied = fixture
            .build_client(IPV4, true)
            .get(url)
            .header("True-Client-IP", "192.0.2.1");
        Response::fetch(denied).expect(403);
    }
    for (index, url) in [
        fixture.format_url("https", &format_site_host("proxy")),
        format!("http://127.0.0.1:{}", fixture.node().control_port),
    ]
    .iter()
    .enumerate()
    {
        let path = format!("/healthz?{index}");
        let request = fixture.build_client(IPV4, true).get(format!("{url}{path}"));
        Response::fetch(request.header("True-Client-IP", CLIENT)).expect(204);
        let line = wait_for_access_log_line(fixture.node(), &path);
        assert_eq!(line["remote_addr"], CLIENT, "{url}");
    }
}

#[test]
fn an_operators_server_keeps_its_peer_and_evaluates_its_root_in_time() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    let port = fixture.cluster.allocate_port();
    fixture.node().add_http_directives(&format!(
        r#"map $tenant $directory {{ a /a; default /unset; }}
           server {{ listen 127.0.0.1:{port}; root $directory; set $tenant a;
                     return 200 "$document_root $remote_addr"; }}"#
    ));
    let request = fixture
        .node()
        .client()
        .get(format!("http://127.0.0.1:{port}/"));
    let response = Response::fetch(request.header("X-Forwarded-For", CLIENT));
    assert_eq!(response.text, "/a 127.0.0.1");
}
