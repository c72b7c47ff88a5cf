//! Page sets.

use std::io;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use waypost_e2e::{Origin, Response, wait_until};

use crate::support::*;
use crate::traffic::replace_workers;

#[test]
fn pages_replace_proxy_errors_but_not_origin_errors() {
    for cache in [false, true] {
        let mut fixture = ApplicationFixture::start(json!(cache));
        fixture.cluster.expect_errors(&["upstream"]);
        fixture.install_page_set(&[(502, 503), (503, 599), (504, 200)], false);
        for status in [502, 503, 504] {
            assert_eq!(
                fixture
                    .get("/", &status.to_string())
                    .expect(status)
                    .origin(),
                "origin"
            );
        }
        assert_is_page(&fixture.get("/", "200|Bad Header: x"), 503);
        fixture.set_field("connectors/origin", "read_write_timeout", json!(0.1));
        assert_is_page(&fixture.get("/", "hang"), 200);

        fixture.stop_origin();
        let page = fixture.get("https:/", "");
        assert_is_page(&page, 503);
        assert_eq!(page.header("X-Frame-Options"), "SAMEORIGIN");
        assert_eq!(
            page.headers
                .get_all("Strict-Transport-Security")
                .iter()
                .count(),
            1
        );
        assert_eq!(
            fixture
                .send("HEAD /", &[])
                .expect(503)
                .header("Content-Length"),
            "18"
        );
        fixture.set_field(
            "connectors/origin",
            "addresses",
            json!([{"address": "127.0.0.1", "active": false}]),
        );
        assert_is_page(&fixture.get("/", ""), 599);

        let pages = json!([{"code": 503, "connector": "pages", "uri": "/down.html"}]);
        fixture.set_field("page-sets/down", "pages", pages);
        assert_is_page(&fixture.get("/", ""), 503);
    }
}

#[test]
fn a_request_with_a_body_gets_the_page_and_its_body_is_not_parsed_as_a_request() {
    let mut fixture = ApplicationFixture::start(build_override_settings(60));
    fixture.install_page_set(&[(502, 503), (503, 503)], false);
    fixture.stop_origin();
    let inner = format!("GET /inner HTTP/1.1\r\nHost: {SHOP_HOST}\r\n\r\n");
    for active in [true, false] {
        let address = json!({"address": "127.0.0.1", "http_port": fixture.port, "active": active});
        fixture.set_field("connectors/origin", "addresses", json!([address]));
        for method in ["POST", "PUT", "PATCH", "PROPFIND"] {
            let request = fixture.node().https_request(method, SHOP_HOST, "/");
            assert_is_page(&Response::fetch(request.body(vec![b'x'; 30_000])), 503);
        }
        for (method, end) in [("POST", PAGE_BODY), ("HEAD", "\r\n\r\n")] {
            let mut client = connect(IPV4, fixture.node().http_port);
            let length = inner.len();
            client.send(format!(
                "{method} / HTTP/1.1\r\nHost: {SHOP_HOST}\r\nContent-Length: {length}\r\n\r\n"
            ));
            assert!(client.read_through(end).starts_with("HTTP/1.1 503"));
            client.send(inner.clone() + &crate::traffic::format_get_request(SHOP_HOST, "/next"));
            client.read_remaining();
        }
    }
    replace_workers(fixture.node());
    assert!(
        !json!(read_access_log(fixture.node()))
            .to_string()
            .contains("/inner")
    );
}

#[test]
fn replace_origin_errors_replaces_responses_with_any_body() {
    for cache in [false, true] {
        let fixture =
            ApplicationFixture::start_with_handler(1, json!(cache), |request, connection| {
                let (head, chunk) = (
                    "HTTP/1.1 500 Oops\r\nContent-Encoding: gzip\r\nSet-Cookie: a=1\r\n",
                    "x".repeat(1 << 20),
                );
                match &*request.target {
                    "/long" => connection.send(format!(
                        "{head}Content-Length: {}\r\n\r\n{chunk}",
                        chunk.len()
                    )),
                    "/chunked" => connection.send(format!(
                        "{head}Transfer-Encoding: chunked\r\n\r\n100000\r\n{chunk}\r\n0\r\n\r\n"
                    )),
                    "/empty" => connection.send(format!("{head}Content-Length: 0\r\n\r\n")),
                    "/stalled" => {
                        connection.send(format!("{head}Content-Length: 9\r\n\r\n"))?;
                        io::copy(connection.reader(), &mut io::sink()).map(drop)
                    }
                    _ => respond_as_scripted(request, connection),
                }
            });
        fixture.install_page_set(
            &[(500, 503), (404, 404), (401, 401), (405, 405), (522, 503)],
            true,
        );
        for scheme in ["", "https:"] {
            for path in ["/long", "/chunked", "/empty", "/stalled"] {
                let response = fixture.get(&format!("{scheme}{path}"), "");
                assert_is_page(&response, 503);
                assert_eq!(
                    [
                        response.header("Content-Encoding"),
                        response.header("Set-Cookie")
                    ],
                    ["", ""]
                );
            }
        }
        let mut client = connect(IPV4, fixture.node().http_port);
        for path in ["/long", "/chunked", "/empty", "/long"] {
            client.send(format!("GET {path} HTTP/1.1\r\nHost: {SHOP_HOST}\r\n\r\n"));
            assert!(
                client.read_through(PAGE_BODY).starts_with("HTTP/1.1 503"),
                "{path}"
            );
        }
        for _ in 0..2 {
            assert_is_page(&fixture.get("/kept", "404|Cache-Control: max-age=60"), 404);
        }
        assert_is_page(&fixture.send("POST /", &[("X-Reply", "522")]), 503);
        assert_is_page(&fixture.get("/", "522"), 503);
        assert_eq!(fixture.get("/", "403").expect(403).origin(), "origin");
        for (status, name) in [
            (401, "WWW-Authenticate"),
            (405, "Allow"),
            (500, "Retry-After"),
        ] {
            let response = fixture.get("/", &format!("{status}|{name}: kept"));
            assert_eq!(
                (&*response.text, response.header(name)),
                (PAGE_BODY, "kept")
            );
        }
    }
}

#[test]
fn a_stored_page_follows_its_object_and_the_connectors_prefix() {
    let mut fixture = ApplicationFixture::start(json!(false));
    fixture.install_page_set(&[(502, 503), (403, 403)], true);
    let node = fixture.node();
    let pages = json!([
        {"code": 502, "connector": "pages", "uri": "/down.html"},
        {"code": 403, "connector": "pages", "uri": "/absent.html"},
    ]);
    fixture.set_field("page-sets/down", "pages", pages);
    assert!(
        fixture
            .get("/", "403")
            .expect(403)
            .text
            .contains("Request failed")
    );
    put_object(node, "pages/objects/v2/down.html", "text/plain", "second").expect(200);
    fixture.stop_origin();
    assert_is_page(&fixture.get("/", ""), 502);
    put_object(
        fixture.node(),
        "pages/objects/down.html",
        "text/plain",
        "edited",
    )
    .expect(200);
    assert_eq!(fixture.get("/", "").text, "edited");
    fixture.set_field("connectors/pages", "path_prefix", json!("/v2"));
    let page = fixture.get("/", "");
    assert_eq!(
        (&*page.text, page.header("Content-Type")),
        ("second", "text/plain")
    );
}

#[test]
fn a_fetched_page_is_refreshed_and_kept_through_an_outage_and_a_reload() {
    let mut fixture = ApplicationFixture::start(json!(false));
    fixture.stop_origin();
    let served = Arc::new(Mutex::new((404, "absent")));
    let handler_state = served.clone();
    let server = Origin::serve(
        "pages",
        (IPV4, fixture.cluster.allocate_port()),
        None,
        move |request, connection| {
            let (status, body) = *handler_state.lock().unwrap();
            connection.respond(request, status, &[("Content-Type", "text/x-page")], body)
        },
    );
    let node = fixture.node();
    put_resource(
        node,
        "connectors/pages",
        build_connector(&[server.address.port()]),
    );
    fixture.set_field("connectors/pages", "path_prefix", json!("/base"));
    let page: Value = json!({"code": 502, "connector": "pages", "uri": "/down?v=1", "ttl": 0.1, "custom_status_code": 503});
    put_resource(node, "page-sets/down", json!({"pages": [page]}));
    wait_until("a prefetch", || !server.requests().is_empty());
    assert_eq!(server.requests()[0].target, "/base/down?v=1");
    fixture.set_field("applications/shop", "page_set", json!("down"));
    assert!(
        fixture
            .get("/", "")
            .expect(503)
            .text
            .contains("Site not responding")
    );

    for body in ["first", PAGE_BODY] {
        *served.lock().unwrap() = (200, body);
        wait_until(body, || fixture.get("/", "").text == body);
    }
    *served.lock().unwrap() = (500, "broken");
    let fetches = server.requests().len();
    wait_until("failed fetches", || server.requests().len() > fetches + 2);
    assert_is_page(&fixture.get("/", ""), 503);
    replace_workers(node);
    let fetches = server.requests().len();
    wait_until("the new owner's fetches", || {
        server.requests().len() > fetches + 1
    });
    drop(server);
    assert_is_page(&fixture.get("/", ""), 503);
    assert_eq!(fixture.get("/", "").header("Content-Type"), "text/x-page");
}
