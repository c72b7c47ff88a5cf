//! Request headers sent to origins, and response headers sent to clients.

use serde_json::json;
use waypost_e2e::{Response, format_site_host};

use crate::support::*;

const ZONE_HEADERS: [(&str, &str); 4] = [
    (
        "Strict-Transport-Security",
        "max-age=63072000; includeSubDomains; preload",
    ),
    ("X-Frame-Options", "SAMEORIGIN"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "strict-origin-when-cross-origin"),
];

fn get_header_values<'a>(response: &'a Response, name: &str) -> Vec<&'a str> {
    let values = response.headers.get_all(name).iter();
    values.map(|value| value.to_str().unwrap()).collect()
}

#[test]
fn the_origin_gets_forwarding_headers_that_a_client_cannot_forge() {
    let (cluster, _origin) = start_echo_site();
    let node = &cluster.nodes[0];
    let with_port = format!("{SHOP_HOST}:{}", node.https_port);
    for (scheme, host, request) in [
        ("http", SHOP_HOST, node.http_request("GET", SHOP_HOST, "/")),
        (
            "https",
            &with_port,
            node.https_request("GET", SHOP_HOST, "/"),
        ),
    ] {
        let request = request
            .header("X-Real-IP", "192.0.2.1")
            .header("X_Real_IP", "192.0.2.1")
            .header("X-Forwarded-For", "192.0.2.2")
            .header("X-Forwarded-Proto", "gopher")
            .header("Cookie", "a=b")
            .bearer_auth("the site's own");
        let received = &Response::fetch(request).json()["headers"];
        for (name, value) in [
            ("host", json!(host)),
            ("x-real-ip", json!("127.0.0.1")),
            ("x_real_ip", json!(null)),
            ("x-forwarded-for", json!("192.0.2.2, 127.0.0.1")),
            ("x-forwarded-proto", json!(scheme)),
            ("cookie", json!("a=b")),
            ("authorization", json!("Bearer the site's own")),
        ] {
            assert_eq!(received[name], value, "{scheme} {name}");
        }
    }
}

#[test]
fn path_and_query_arrive_byte_for_byte_over_one_pooled_connection() {
    let (cluster, origin) = start_echo_site();
    let long = format!("/{}", "long".repeat(1500));
    for target in [
        "//a///b/./c/../d",
        "/a%2Fb%2fc%20%25%7e;x=1",
        "/?",
        "/?a=1&a=%32&&b=+%zz?c",
        "/bücher/%FF|{}^",
        "/internal/cluster/status",
        &long,
    ] {
        for mut client in connect_with_both_schemes(&cluster) {
            client.send(format_get_request(SHOP_HOST, target));
            assert!(
                client.read_remaining().starts_with(b"HTTP/1.1 200"),
                "{target}"
            );
            let received = origin.requests().pop().unwrap();
            assert_eq!((received.target.as_str(), received.connection), (target, 0));
        }
    }
}

#[test]
fn https_responses_in_the_zone_carry_the_security_headers_and_no_others_do() {
    let (cluster, origin) = start_site(|request, connection| {
        connection.respond(
            request,
            request.target[1..].parse().unwrap(),
            &[],
            "the origin's",
        )
    });
    cluster.expect_errors(&["Connection refused"]);
    let node = &cluster.nodes[0];
    set_origin_http_port(node, origin.address.port());
    node.set_domain(DOMAIN, IPV4).expect(200);
    node.set_site("off", "-").expect(200);
    node.set_site("dead", format!("{IPV4}:{}", cluster.allocate_port()))
        .expect(200);

    for (label, status) in [
        ("shop", 200),
        ("shop", 502),
        ("absent", 404),
        ("off", 503),
        ("dead", 502),
        ("proxy", 404),
    ] {
        let response = node
            .fetch_https(&format_site_host(label), &format!("/{status}"))
            .expect(status);
        assert_eq!(response.text == "the origin's", label == "shop");
        assert!(
            !response.header("Server").contains('/'),
            "a version is shown"
        );
        for (name, value) in ZONE_HEADERS {
            assert_eq!(get_header_values(&response, name), [value], "{label}");
        }
    }
    for host in [SHOP_HOST, DOMAIN] {
        let response = node.fetch_http(host, "/200").expect(200);
        assert!(
            ZONE_HEADERS
                .iter()
                .all(|(name, _)| response.header(name).is_empty())
        );
    }
}

#[test]
fn an_origins_own_security_header_is_the_only_one_sent() {
    let (cluster, _origin) = start_site(|request, connection| {
        connection.respond(request, 200, &[(&request.target[1..], "own")], "")
    });
    for (origin_header, _) in ZONE_HEADERS {
        let response = cluster.nodes[0].fetch_https(SHOP_HOST, &format!("/{origin_header}"));
        for (name, value) in ZONE_HEADERS {
            assert_eq!(
                get_header_values(&response, name),
                [if name == origin_header { "own" } else { value }]
            );
        }
    }
}

#[test]
fn an_origin_neither_exposes_its_software_nor_controls_nginx() {
    let (cluster, origin) = start_site(|request, connection| {
        let headers = [
            ("Server", "disclosed/1.0"),
            ("X-Powered-By", "disclosed"),
            ("X-Accel-Redirect", "/disclosed"),
            ("X-Accel-Expires", "3600"),
            ("Location", "http://waypost/login"),
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
        ];
        connection.respond(request, 302, &headers, "as sent")
    });
    let node = &cluster.nodes[0];
    for response in [
        node.fetch_http(SHOP_HOST, "/"),
        node.fetch_http(SHOP_HOST, "/"),
        node.fetch_https(SHOP_HOST, "/"),
    ] {
        assert_eq!((response.status, response.text.as_str()), (302, "as sent"));
        assert_eq!(response.header("Location"), "http://waypost/login");
        assert_eq!(get_header_values(&response, "Set-Cookie"), ["a=1", "b=2"]);
        assert!(
            !format!("{response:?}").contains("disclosed"),
            "{response:?}"
        );
    }
    assert_eq!(origin.requests().len(), 3);
}
