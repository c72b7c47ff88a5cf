//! Requests with cookies in front of the cache.

use serde_json::json;
use waypost_e2e::Response;

use crate::support::*;

/// Returns once nginx has stored the response, if it does.
fn get_with_cookie(fixture: &ApplicationFixture, cookie: &str, reply: &str) -> Response {
    let line_count = read_access_log(fixture.node())
        .iter()
        .filter(|line| line["host"] == SHOP_HOST)
        .count();
    let response = fixture.send("GET /page", &[("Cookie", cookie), ("X-Reply", reply)]);
    waypost_e2e::wait_until("the access log line", || {
        read_access_log(fixture.node())
            .iter()
            .filter(|line| line["host"] == SHOP_HOST)
            .count()
            > line_count
    });
    response
}

#[test]
fn a_response_to_one_cookie_is_not_served_for_another_unless_it_is_public() {
    for (reply, is_shared) in [
        ("200|Cache-Control: max-age=30", false),
        ("200|CDN-Cache-Control: max-age=30", false),
        ("200|Cache-Control: public, max-age=30", true),
    ] {
        let fixture = ApplicationFixture::start(json!(true));
        let [first, second] =
            ["sid=1", "sid=2"].map(|cookie| get_with_cookie(&fixture, cookie, reply).expect(200));
        assert_eq!(first.text == second.text, is_shared, "{reply}");
    }
}

#[test]
fn a_response_that_varies_on_cookie_is_stored_for_each_cookie() {
    let fixture = ApplicationFixture::start(json!(true));
    let reply = "200|Cache-Control: max-age=30|Vary: Accept, cookie";
    let [first, second] = ["sid=1", "sid=2"].map(|cookie| get_with_cookie(&fixture, cookie, reply));
    assert_ne!(first.text, second.text);
    for (cookie, expected) in [("sid=1", &first), ("sid=2", &second)] {
        let response = get_with_cookie(&fixture, cookie, reply);
        assert_eq!(
            (response.header(CACHE_STATUS_HEADER), &response.text),
            ("HIT", &expected.text)
        );
    }
    assert_eq!(
        fixture.get("/page", reply).header(CACHE_STATUS_HEADER),
        "MISS"
    );
}

#[test]
fn ignore_cookies_withholds_them_from_the_origin_and_shares_one_entry() {
    let fixture = ApplicationFixture::start(json!({"ignore_cookies": true}));
    let reply = "200|Cache-Control: max-age=30|Vary: Cookie, Accept-Encoding";
    let first = get_with_cookie(&fixture, "sid=1", reply);
    let second = get_with_cookie(&fixture, "sid=2", reply);
    assert_eq!(
        (second.header(CACHE_STATUS_HEADER), &second.text),
        ("HIT", &first.text)
    );
    assert_eq!(second.header("Vary"), "Accept-Encoding");

    let uncached = fixture.send("POST /page", &[("Cookie", "sid=3")]);
    assert_eq!(uncached.header(CACHE_STATUS_HEADER), "BYPASS");
    let requests = fixture.requests();
    let cookies: Vec<_> = requests
        .iter()
        .map(|request| request.header("cookie"))
        .collect();
    assert_eq!(cookies, ["", "sid=3"]);
}

#[test]
fn ignore_cookies_is_stored_only_when_it_is_true() {
    let fixture = ApplicationFixture::start(json!({"ignore_cookies": false}));
    let get_settings =
        || fixture.node().get("/v1/applications/shop").json()["rules"][0]["cache"].take();
    assert_eq!(
        get_settings(),
        json!({"behavior": "honor", "max_age": 60, "stale": 300})
    );
    put_resource(
        fixture.node(),
        "applications/shop",
        build_application(json!({"ignore_cookies": true})),
    );
    assert_eq!(get_settings()["ignore_cookies"], true);
}
