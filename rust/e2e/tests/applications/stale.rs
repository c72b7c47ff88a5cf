//! Expired cache entries, which are served while the origin fails until the stale window ends.

use std::time::Instant;

use serde_json::json;
use waypost_e2e::wait_for;

use crate::support::*;

const FILE_REPLY: &str =
    "200|ETag: \"v1\"|Accept-Ranges: bytes|Content-Type: text/css; charset=latin1";

#[test]
fn a_stale_entry_takes_precedence_over_the_page_for_any_origin_failure() {
    let mut fixture = ApplicationFixture::start(build_override_settings(1));
    fixture.install_page_set(&[(500, 503), (502, 503), (503, 503), (504, 503)], true);
    fixture.cluster.expect_errors(&["timed out"]);
    let cached_response = fixture.warm_cache("/", FILE_REPLY);
    fixture.wait_for_cache_status("/", "503", "STALE");
    let assert_stale = |fixture: &ApplicationFixture, reply| {
        let response = fixture.get("/", reply);
        assert_eq!(
            (
                response.status,
                response.header(CACHE_STATUS_HEADER),
                &response.text
            ),
            (200, "STALE", &cached_response.text),
            "{reply}"
        );
    };
    for reply in ["500", "501", "502", "504", "507", "522"] {
        assert_stale(&fixture, reply);
    }
    fixture.get("/", "403").expect(403);
    assert!(
        fixture
            .get("/uncached", "522")
            .expect(522)
            .text
            .starts_with("serial")
    );
    fixture.set_field("connectors/origin", "read_write_timeout", json!(0.1));
    assert_stale(&fixture, "hang");

    fixture.stop_origin();
    assert_stale(&fixture, "");
    assert_eq!(
        fixture
            .send("GET /", &[("Range", "bytes=0-2")])
            .expect(206)
            .text,
        "ser"
    );
    let unchanged = fixture.send("GET /", &[("If-None-Match", "\"v1\"")]);
    assert_eq!(unchanged.expect(200).text, cached_response.text);
    assert_eq!(
        fixture
            .send("HEAD /", &[])
            .expect(200)
            .header(CACHE_STATUS_HEADER),
        "STALE"
    );
    assert_is_page(&fixture.get("/uncached", ""), 503);
}

#[test]
fn a_stale_entry_is_not_served_after_its_window() {
    let mut fixture =
        ApplicationFixture::start(json!({"behavior": "override", "max_age": 1, "stale": 2}));
    fixture.install_page_set(&[(502, 503)], false);
    let started = Instant::now();
    fixture
        .get("/", "200|X-Waypost-Stale-Until: 9999999999")
        .expect(200);
    let fetched = Instant::now();
    fixture.stop_origin();
    let page = wait_for("the page", || {
        let (age, response) = (fetched.elapsed(), fixture.get("/", ""));
        assert!(response.status != 200 || age.as_secs_f64() < 4.1, "{age:?}");
        (response.status != 200).then_some(response)
    });
    assert!(started.elapsed().as_secs() >= 3);
    assert_is_page(&page, 503);
    assert_eq!(page.header(CACHE_STATUS_HEADER), "EXPIRED");
}

#[test]
fn no_part_of_an_entry_past_its_stale_window_is_sent() {
    let mut fixture =
        ApplicationFixture::start(json!({"behavior": "override", "max_age": 1, "stale": 0}));
    fixture.install_page_set(&[(502, 503), (500, 500), (504, 504)], true);
    for path in ["/", "https:/"] {
        fixture.get(path, FILE_REPLY).expect(200);
    }
    assert_is_page(
        &fixture.wait_for_cache_status("https:/", "500", "EXPIRED"),
        500,
    );
    assert_is_page(&fixture.get("/", "504"), 504);
    assert_is_page(&fixture.get("/", "507"), 503);

    fixture.stop_origin();
    for status in [503, 200] {
        fixture.install_page_set(&[(502, status)], false);
        for path in ["/", "https:/"] {
            for header in [
                ("Accept", "*/*"),
                ("Range", "bytes=0-2"),
                ("Range", "bytes=0-2,5-6"),
                ("Range", "bytes=900-"),
                ("If-None-Match", "\"v1\""),
                ("If-Match", "\"v0\""),
            ] {
                let response = fixture.send(&format!("GET {path}"), &[header]);
                assert_is_page(&response, status);
                assert_eq!(response.header("ETag"), "");
                assert_eq!(
                    response.header("Content-Type").trim_end_matches(';'),
                    "text/html"
                );
            }
            let head = fixture.send(&format!("HEAD {path}"), &[]).expect(status);
            assert_eq!(head.header("Content-Length"), PAGE_BODY.len().to_string());
        }
    }
}

#[test]
fn a_large_must_revalidate_entry_is_replaced_by_the_built_in_page() {
    let mut fixture =
        ApplicationFixture::start_with_handler(1, json!(true), |request, connection| {
            let headers = [("Cache-Control", "max-age=1, must-revalidate")];
            connection.respond(request, 200, &headers, &"old ".repeat(1 << 20))
        });
    fixture.get("/", "").expect(200);
    fixture.stop_origin();
    fixture
        .wait_for_cache_status("/", "", "EXPIRED")
        .expect(502);
    let mut client = connect(IPV4, fixture.node().http_port);
    for _ in 0..2 {
        client.send(format!("GET / HTTP/1.1\r\nHost: {SHOP_HOST}\r\n\r\n"));
        let response = client.read_through("</html>\n");
        assert!(
            response.starts_with("HTTP/1.1 502") && response.contains("Site not responding"),
            "{response}"
        );
    }
}
