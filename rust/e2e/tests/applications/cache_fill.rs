//! A cache miss passes through the internal cache fill server, which must be transparent to clients
//! and origins.

use std::net::IpAddr;
use std::sync::{Mutex, mpsc};
use std::{fs, io};

use serde_json::json;
use waypost_e2e::{Node, Response, wait_for};

use crate::support::*;
use crate::traffic::format_get_request;

#[test]
fn the_origin_sees_the_same_request_with_and_without_a_cache() {
    let fixture = ApplicationFixture::start(json!(false));
    fixture.set_field("connectors/origin", "path_prefix", json!("/base"));
    let client = fixture
        .cluster
        .client_builder()
        .local_address(IpAddr::from([127, 0, 0, 9]));
    let (client, node) = (client.build().unwrap(), fixture.node());
    let capture_origin_requests = || {
        [("http", node.http_port), ("https", node.https_port)].map(|(scheme, port)| {
            let mut request = client.get(format!("{scheme}://{SHOP_HOST}:{port}/a%2Fb//c?d=%20&e"));
            for name in [
                "X-Real-IP",
                "X-Forwarded-For",
                "X-Forwarded-For",
                "X-Forwarded-Proto",
                "X-Waypost-Note",
                "X-Atlas-Cluster-Password",
                "Cookie",
                "Cookie",
                "Accept-Encoding",
                CACHE_STATUS_HEADER,
            ] {
                request = request.header(name, "127.0.0.7");
            }
            Response::fetch(request).expect(200);
            let request = fixture.requests().pop().unwrap();
            assert_eq!(request.header("x-real-ip"), "127.0.0.9");
            assert_eq!(request.header("x-forwarded-proto"), scheme);
            (request.target, request.headers)
        })
    };
    for host in ["${host}", "fixed.test"] {
        fixture.set_field("connectors/origin", "host", json!(host));
        put_resource(node, "applications/shop", build_application(json!(false)));
        let direct = capture_origin_requests();
        put_resource(
            node,
            "applications/shop",
            build_application(build_override_settings(60)),
        );
        assert_eq!(capture_origin_requests(), direct);
    }
    assert_eq!(fixture.requests().len(), 8);
}

#[test]
fn an_origin_cannot_control_the_cache_and_clients_get_no_internal_headers() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let reply = "200|X-Accel-Redirect: /b|X-Accel-Limit-Rate: 1|X-Waypost-Stale-Until: 9999999999\
        |X-Cache-Status: STALE|X-Powered-By: PHP|Server: Apache|X-Frame-Options: DENY";
    for (response, state) in [
        (fixture.get("https:/", reply), "MISS"),
        (fixture.warm_cache("https:/", reply), "HIT"),
        (
            fixture.send("POST https:/", &[("X-Reply", reply)]),
            "BYPASS",
        ),
    ] {
        let get_all_values = |name| response.headers.get_all(name).iter().collect::<Vec<_>>();
        assert_eq!(get_all_values(CACHE_STATUS_HEADER), [state]);
        assert!(get_all_values("Server") == ["nginx"] || get_all_values("Server") == ["openresty"]);
        assert_eq!(get_all_values("X-Frame-Options"), ["DENY"]);
        assert_eq!(get_all_values("X-Content-Type-Options"), ["nosniff"]);
        let names = format!("{:?}", response.headers.keys().collect::<Vec<_>>());
        // A bypass skips the cache fill, so the origin's header passes through with no effect.
        let names = match state {
            "BYPASS" => names.replace("x-waypost-stale-until", ""),
            _ => names,
        };
        for hidden in ["x-accel", "x-waypost", "x-powered"] {
            assert!(!names.contains(hidden), "{names}");
        }
    }
    assert_eq!(
        fixture
            .warm_cache("/", "200")
            .header("X-Content-Type-Options"),
        ""
    );
}

#[test]
fn a_cached_routing_loop_does_not_block_on_its_own_cache_lock() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let (node, include) = (
        fixture.node(),
        fixture.node().resolve_path("include/connectors.conf"),
    );
    // A looped request that waited for the cache lock would now exceed the client's timeout.
    let text = fs::read_to_string(&include).unwrap();
    let with_long_timeout = text.replace(
        "proxy_cache_lock_timeout 2s;",
        "proxy_cache_lock_timeout 1h; proxy_cache_lock_age 1h;",
    );
    assert_ne!(with_long_timeout, text);
    fs::write(include, with_long_timeout).unwrap();
    node.reload();
    put_resource(
        node,
        "connectors/origin",
        build_connector(&[node.http_port]),
    );
    fixture.get("/loop", "").expect(508);
}

#[test]
fn each_request_logs_one_line_with_its_origin_attempts() {
    let mut fixture = ApplicationFixture::start(build_override_settings(1));
    fixture.cluster.expect_errors(&["upstream", "is down"]);
    let closed_port = fixture.cluster.allocate_port();
    let mut connector = build_connector(&[closed_port, fixture.port]);
    connector["addresses"][1]["server_role"] = json!("backup");
    put_resource(fixture.node(), "connectors/origin", connector);
    let wait_for_log_lines = |fixture: &ApplicationFixture, count| {
        wait_for("the access log lines", || {
            let mut lines = read_access_log(fixture.node());
            lines.retain(|line| line["request"].as_str().unwrap().contains("/logged"));
            (lines.len() >= count).then_some(lines)
        })
    };

    fixture.get("/logged", "200").expect(200);
    let miss = &wait_for_log_lines(&fixture, 1)[0];
    assert_eq!(
        miss["upstream_addr"],
        format!("{IPV4}:{closed_port}, {IPV4}:{}", fixture.port)
    );
    assert_eq!(miss["upstream_status"], "502, 200");
    let times = miss["upstream_response_time"].as_str().unwrap().split(", ");
    assert_eq!(
        times.filter_map(|time| time.parse::<f64>().ok()).count(),
        2,
        "{miss}"
    );

    fixture.stop_origin();
    let mut states = vec!["MISS".to_owned()];
    wait_for("a stale response", || {
        states.push(
            fixture
                .get("/logged", "200")
                .header(CACHE_STATUS_HEADER)
                .into(),
        );
        wait_for_log_lines(&fixture, states.len());
        states.last().filter(|state| *state == "STALE").map(drop)
    });
    let lines = wait_for_log_lines(&fixture, states.len());
    assert_eq!(lines.len(), states.len());
    for (line, state) in lines.iter().zip(states).skip(1) {
        let attempts = if state == "HIT" { "" } else { "502, 502" };
        assert_eq!(
            (&line["status"], &line["upstream_status"]),
            (&json!("200"), &json!(attempts))
        );
    }
}

#[test]
fn a_large_chunked_response_is_cached_and_a_truncated_one_is_not() {
    let fixture = ApplicationFixture::start_with_handler(
        1,
        build_override_settings(60),
        |request, connection| {
            connection.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
            for number in 0..200 {
                connection.send(format!(
                    "10000\r\n{}\r\n",
                    format!("{number:08}").repeat(8192)
                ))?;
            }
            match request.header("x-reply") {
                "cut" => Err(io::ErrorKind::Interrupted.into()),
                _ => connection.send("0\r\n\r\n"),
            }
        },
    );
    fixture
        .cluster
        .expect_errors(&["upstream prematurely closed"]);
    let expected: String = (0..200)
        .map(|number| format!("{number:08}").repeat(8192))
        .collect();
    for path in ["/", "https:/"] {
        assert_eq!(fixture.get(path, "cut").status, 0);
        let miss = fixture.get(path, "");
        assert_eq!(miss.header(CACHE_STATUS_HEADER), "MISS");
        assert!(miss.text == expected && fixture.warm_cache(path, "").text == expected);
    }
}

#[test]
fn uncacheable_responses_are_streamed() {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    let fixture = ApplicationFixture::start_with_handler(
        1,
        json!({"behavior": "override"}),
        move |request, connection| {
            let header = match &*request.target {
                "/events" => "Content-Type: text/event-stream; charset=utf-8",
                _ => "Cache-Control: no-store",
            };
            connection.send(format!(
                "HTTP/1.1 200 OK\r\n{header}\r\nContent-Length: 11\r\n\r\nfirst"
            ))?;
            released.lock().unwrap().recv().ok();
            connection.send("second")
        },
    );
    for path in ["/events", "/report"] {
        let mut client = connect(IPV4, fixture.node().http_port);
        client.send(format_get_request(SHOP_HOST, path));
        client.read_through("first");
        release.send(()).unwrap();
        assert_eq!(client.read_remaining(), b"second");
    }
}

#[test]
fn a_get_with_a_chunked_body_bypasses_the_cache() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let build_body = || reqwest::blocking::Body::new(io::Cursor::new("not in the key"));
    for request in [Node::http_request, Node::https_request] {
        let request = request(fixture.node(), "GET", SHOP_HOST, "/").body(build_body());
        // Over HTTP/1.1 the client would drop the body of a GET.
        let request = request.header("Transfer-Encoding", "chunked");
        assert_eq!(
            Response::fetch(request)
                .expect(200)
                .header(CACHE_STATUS_HEADER),
            "BYPASS"
        );
    }
}

#[test]
fn operator_http_directives_do_not_alter_responses_or_apply_to_the_cache_fill() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let directives = r#"
        expires 1h; charset koi8-r; add_header X-Own 1 always;
        proxy_cache_min_uses 9; proxy_no_cache 1; proxy_cache_bypass 1;
        limit_conn_zone $http_x_reply zone=own:1m; limit_conn own 1;
        access_by_lua_block {
            local passes = ngx.req.get_headers()["X-Passes"] or ""
            ngx.req.set_header("X-Passes", passes .. "1")
        }"#;
    let node = fixture.node();
    node.add_http_directives(directives);

    let private = fixture.get(
        "/private",
        "200|Cache-Control: private|Content-Type: text/html",
    );
    assert_eq!(fixture.requests()[0].header("x-passes"), "1");
    let actual = ["Cache-Control", "Content-Type", "X-Own"].map(|name| private.header(name));
    assert_eq!(
        (private.status, actual),
        (200, ["private", "text/html", ""])
    );
    // These requests have no `limit_conn` key, since one may start while nginx still counts the
    // last.
    fixture.warm_cache("/kept", "");
    assert!(fixture.requests().len() < 9);
    assert_eq!(node.get("/v1/sites").expect(200).header("Expires"), "");
}
