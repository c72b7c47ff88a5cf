//! Cacheability, cache keys, and responses served from the cache.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;

use serde_json::json;
use waypost_e2e::{Response, wait_until};

use crate::support::*;
use crate::traffic::replace_workers;

/// Returns whether an anonymous request gets the response that a request with `headers` got.
fn is_shared(fixture: &ApplicationFixture, path: &str, headers: Headers, reply: &str) -> bool {
    let first = fixture.send(
        &format!("GET {path}"),
        &[headers, &[("X-Reply", reply)]].concat(),
    );
    assert_eq!(first.header(CACHE_STATUS_HEADER), "MISS", "{first:?}");
    // The access log line is written after the cache entry is stored.
    wait_for_access_log_line(fixture.node(), &format!("{path} "));
    fixture.get(path, "200|Cache-Control: no-store").text == first.text
}

#[test]
fn private_responses_are_not_cached_in_either_behavior() {
    let (cookie, authorization) = (
        &[("Cookie", "id=1")][..],
        &[("Authorization", "Basic YTpi")][..],
    );
    let table: [(Headers, _, _); _] = [
        (&[], "200", [false, true]),
        (&[("X-Api-Key", "secret")], "200", [false, true]),
        (
            &[],
            "200|Last-Modified: Thu, 01 Jan 2015 00:00:00 GMT",
            [false, true],
        ),
        (&[], "200|Cache-Control: max-age=0", [false, true]),
        (&[], "200|Cache-Control: no-cache", [false, true]),
        (
            &[],
            "200|Expires: Thu, 01 Jan 1970 00:00:00 GMT",
            [false, true],
        ),
        (
            &[],
            "200|Expires: Fri, 01 Jan 2100 00:00:00 GMT",
            [true, true],
        ),
        (
            &[],
            "200|Set-Cookie: a=1|Cache-Control: public, max-age=60",
            [false, false],
        ),
        (&[], "200|set-cookie: a=1|Set-Cookie: b=2", [false, false]),
        (&[], "200|Cache-Control: max-age=60,Private", [false, false]),
        (
            &[],
            "200|Cache-Control: public, max-age=60|cache-control: no-store",
            [false, false],
        ),
        (
            &[],
            "200|Cache-Control: private|X-Accel-Expires: 60",
            [false, false],
        ),
        (
            &[],
            "200|Cache-Control: max-age=60|X-Accel-Expires: 0|X-Accel-Buffering: no",
            [true, true],
        ),
        (&[], "200|Cache-Control: max-age=60|Vary: *", [false, false]),
        (
            &[],
            "200|Cache-Control: max-age=60|Vary: Accept, *",
            [false, false],
        ),
        (
            &[],
            "200|Cache-Control: max-age=60|Vary: Accept|Vary: X-Real-IP",
            [false, false],
        ),
        (
            &[],
            "200|Cache-Control: max-age=60|Vary: x-forwarded-for",
            [false, false],
        ),
        (&[], "301|Location: /b", [false, true]),
        (&[], "302|Location: /b", [false, false]),
        (&[], "404", [false, false]),
        (&[], "404|Cache-Control: max-age=60", [true, false]),
        (&[], "500|Cache-Control: max-age=60", [false, false]),
        (
            authorization,
            "200|Cache-Control: max-age=60",
            [false, false],
        ),
        (
            authorization,
            "200|Cache-Control: public, max-age=60",
            [true, true],
        ),
        (cookie, "200", [false, false]),
        (cookie, "200|Cache-Control: max-age=60", [false, false]),
        (
            cookie,
            "200|Expires: Fri, 01 Jan 2100 00:00:00 GMT",
            [false, false],
        ),
        (cookie, "200|Cache-Control: public", [false, true]),
        (
            cookie,
            "200|Cache-Control: public, max-age=60",
            [true, true],
        ),
        (cookie, "200|Cache-Control: s-maxage=60", [true, true]),
        (
            cookie,
            "200|Cache-Control: max-age=60, x=\"a, public, b\"",
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: private|Cache-Control: public, max-age=60",
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: no-store|Cache-Control: max-age=60",
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: max-age=0|Cache-Control: max-age=60",
            [false, true],
        ),
        (
            &[],
            "200|CDN-Cache-Control: max-age=60|Cache-Control: no-store",
            [true, true],
        ),
        (
            &[],
            "200|CDN-Cache-Control: public|Expires: Fri, 01 Jan 2100 00:00:00 GMT",
            [false, true],
        ),
        (
            cookie,
            "200|Cache-Control: no-cache, s-maxage=0",
            [false, false],
        ),
        (
            cookie,
            r#"200|Cache-Control: max-age=60, x="a\", public, b""#,
            [false, false],
        ),
        (
            &[],
            r#"200|Cache-Control: max-age=60, x="a, private"#,
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: no-cache|Cache-Control: private",
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: max-age=0|Cache-Control: no-store",
            [false, false],
        ),
        (
            &[],
            "200|CDN-Cache-Control: ???|Cache-Control: private",
            [false, false],
        ),
        (
            &[],
            "200|Connection: Cache-Control|Cache-Control: private",
            [false, false],
        ),
    ];
    for (column, behavior) in ["honor", "override"].into_iter().enumerate() {
        let fixture = ApplicationFixture::start(json!({"behavior": behavior}));
        for (row, (headers, reply, shared)) in table.iter().enumerate() {
            let observed = is_shared(&fixture, &format!("/{row}"), headers, reply);
            assert_eq!(observed, shared[column], "{behavior}: {headers:?} {reply}");
        }
    }
}

#[test]
fn an_entry_expires_after_the_lifetime_from_the_origin_or_the_rule() {
    let fixture = ApplicationFixture::start(build_override_settings(1));
    let rules = json!([
        {"path_prefix": "/", "connector": "origin", "cache": {"max_age": 1}},
        {"path_prefix": "/honor", "cache": {"max_age": 600}},
        {"path_prefix": "/override", "cache": {"behavior": "override", "max_age": 1}},
    ]);
    fixture.set_field("applications/shop", "rules", rules);
    let (long, short) = (
        "200|Cache-Control: max-age=600",
        "200|Cache-Control: max-age=1",
    );
    let long_lived = fixture.warm_cache("/long", long);
    let short_lived = [("/honor", short), ("/override", long)];
    let first_responses = short_lived.map(|(path, reply)| fixture.warm_cache(path, reply));
    for ((path, reply), first) in short_lived.iter().zip(first_responses) {
        assert_ne!(
            fixture.wait_for_cache_status(path, reply, "EXPIRED").text,
            first.text
        );
    }
    assert_eq!(fixture.get("/long", long).text, long_lived.text);
}

#[test]
fn the_cache_key_is_the_scheme_host_raw_path_and_query() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let node = fixture.node();
    node.set_domain("other.test", "application:shop")
        .expect(200);
    let cached_response = fixture.warm_cache("/a?b=1", "200");
    for path in ["/a", "/a?b=2", "/A?b=1", "/%61?b=1", "https:/a?b=1"] {
        assert_eq!(
            fixture.get(path, "200").header(CACHE_STATUS_HEADER),
            "MISS",
            "{path}"
        );
    }
    assert_eq!(
        node.fetch_http("other.test", "/a?b=1")
            .header(CACHE_STATUS_HEADER),
        "MISS"
    );
    assert_eq!(
        node.fetch_http("Shop.Waypost.Localhost.:80", "/a?b=1").text,
        cached_response.text
    );
    let claim = [
        ("X-Forwarded-Proto", "https"),
        ("Cache-Control", "no-cache"),
    ];
    assert_eq!(
        fixture.send("GET /a?b=1", &claim).text,
        cached_response.text
    );
}

#[test]
fn each_variant_has_its_own_cache_entry() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let send_request = |language, colour| {
        let reply = ("X-Reply", "200|Vary: Accept-Language|Vary: X-Colour");
        fixture.send(
            "GET /",
            &[reply, ("Accept-Language", language), ("X-Colour", colour)],
        )
    };
    let variants = [("en", "red"), ("de", "red"), ("en", "blue")];
    let first_responses = variants.map(|(language, colour)| send_request(language, colour));
    assert!(
        first_responses
            .iter()
            .all(|first| first.header(CACHE_STATUS_HEADER) == "MISS")
    );
    for ((language, colour), first) in variants.into_iter().zip(first_responses) {
        assert_eq!(send_request(language, colour).text, first.text);
    }
}

#[test]
fn a_cache_entry_serves_head_range_and_conditional_requests() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let date = "Fri, 01 Jan 2021 00:00:00 GMT";
    let reply =
        format!("200|ETag: \"v1\"|Accept-Ranges: bytes|Last-Modified: {date}|Link: <a>|Link: <b>");
    for scheme in ["", "https:"] {
        let table: [(_, Headers, _, _); _] = [
            ("HEAD", &[], 200, ""),
            ("GET", &[("Range", "bytes=1-3")], 206, "eri"),
            ("GET", &[("If-None-Match", "\"v1\"")], 304, ""),
            ("GET", &[("If-Modified-Since", date)], 304, ""),
        ];
        for (row, (method, headers, status, text)) in table.into_iter().enumerate() {
            let path = format!("{scheme}/{row}");
            let headers = [headers, &[("X-Reply", &reply)]].concat();
            let send_request = || fixture.send(&format!("{method} {path}"), &headers);
            let (request_count, miss) = (fixture.requests().len(), send_request());
            let full_response = fixture.warm_cache(&path, &reply).expect(200);
            for (response, state) in [(miss, "MISS"), (send_request(), "HIT")] {
                assert_eq!(
                    (
                        response.status,
                        &*response.text,
                        response.header(CACHE_STATUS_HEADER)
                    ),
                    (status, text, state)
                );
            }
            assert_eq!(
                (full_response.text.len(), fixture.requests().len()),
                (13, request_count + 1)
            );
            assert_eq!(full_response.headers.get_all("Link").iter().count(), 2);
        }
        fixture
            .send(&format!("GET {scheme}/0"), &[("Range", "bytes=50-")])
            .expect(416);
    }
}

#[test]
fn other_methods_and_requests_with_bodies_bypass_the_cache() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let cached_response = fixture.warm_cache("/", "200");
    for method in ["POST", "PUT", "DELETE", "GET"] {
        let response = Response::fetch(
            fixture
                .node()
                .http_request(method, SHOP_HOST, "/")
                .body("x"),
        );
        assert_eq!(
            (response.status, response.header(CACHE_STATUS_HEADER)),
            (200, "BYPASS")
        );
        assert_ne!(response.text, cached_response.text);
    }
    assert_eq!(fixture.get("/", "200").text, cached_response.text);
}

#[test]
fn concurrent_misses_make_one_origin_request() {
    let sent = Arc::new(AtomicUsize::new(0));
    let observed = sent.clone();
    let fixture = ApplicationFixture::start_with_handler(
        1,
        build_override_settings(60),
        move |request, connection| {
            wait_until("every client to send its request", || {
                observed.load(SeqCst) == 20
            });
            respond_as_scripted(request, connection)
        },
    );
    let clients = [(); 20].map(|()| connect(IPV4, fixture.node().http_port));
    let clients = clients.map(|mut client| {
        client.send(crate::traffic::format_get_request(SHOP_HOST, "/"));
        sent.fetch_add(1, SeqCst);
        client
    });
    for mut client in clients {
        assert!(client.read_remaining().starts_with(b"HTTP/1.1 200"));
    }
    assert_eq!(fixture.requests().len(), 1);
}

#[test]
fn uncacheable_requests_do_not_wait_for_the_cache_lock() {
    let concurrent = Barrier::new(10);
    let fixture = ApplicationFixture::start_with_handler(
        1,
        build_override_settings(60),
        move |request, connection| {
            if request.header("x-together") == "yes" {
                concurrent.wait();
            }
            respond_as_scripted(request, connection)
        },
    );
    let conf = fixture.node().resolve_path("nginx.conf");
    // nginx logs cache lock timeouts at level `info`.
    let text = std::fs::read_to_string(&conf).unwrap();
    assert!(text.contains(" notice;"), "{text}");
    std::fs::write(&conf, text.replace(" notice;", " info;")).unwrap();
    fixture.node().reload();
    let private = ("X-Reply", "200|Cache-Control: private");
    // One connection, so that the worker that gets the ten requests has handled the first.
    let client = fixture
        .cluster
        .client_builder()
        .pool_max_idle_per_host(1)
        .build()
        .unwrap();
    let url = format!("https://{SHOP_HOST}:{}/", fixture.node().https_port);
    let send_request = |concurrent| {
        Response::fetch(
            client
                .get(&url)
                .header(private.0, private.1)
                .header("X-Together", concurrent),
        )
    };
    send_request("no").expect(200);
    assert!(
        send_concurrently(10, |_| send_request("yes"))
            .iter()
            .all(|response| response.status == 200)
    );
    assert!(
        !fixture
            .node()
            .read_error_log()
            .contains("cache lock timeout")
    );
}

#[test]
fn reloads_under_load_fail_no_request_and_keep_cache_entries() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let (cached_response, done, serial) = (
        fixture.warm_cache("/kept", "200"),
        AtomicBool::new(false),
        AtomicUsize::new(0),
    );
    thread::scope(|scope| {
        let client = || {
            while !done.load(SeqCst) {
                fixture
                    .get(&format!("/{}", serial.fetch_add(1, SeqCst)), "200")
                    .expect(200);
                assert_eq!(fixture.get("/kept", "200").text, cached_response.text);
            }
        };
        let clients = [(); 4].map(|()| scope.spawn(client));
        let reloads = scope
            .spawn(|| (0..5).for_each(|_| replace_workers(fixture.node())))
            .join();
        done.store(true, SeqCst);
        reloads.unwrap();
        clients.into_iter().for_each(|it| it.join().unwrap());
    });
    assert_eq!(fixture.requests().len(), serial.into_inner() + 1);
}
