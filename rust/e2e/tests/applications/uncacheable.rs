//! Paths with a cache rule whose responses are uncacheable.

use waypost_e2e::wait_for;

use crate::support::*;

#[test]
fn range_and_conditional_headers_reach_the_origin_once_a_key_is_uncacheable() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let reply = ("X-Reply", "200|Cache-Control: private");
    let received = wait_for("a range to reach the origin", || {
        fixture
            .send(
                "GET /",
                &[reply, ("Range", "bytes=1-"), ("If-None-Match", "\"v1\"")],
            )
            .expect(200);
        fixture
            .requests()
            .pop()
            .filter(|received| received.header("range") == "bytes=1-")
    });
    assert_eq!(received.header("if-none-match"), "\"v1\"");
    fixture
        .get("/", "206|Cache-Control: max-age=60")
        .expect(206);
    assert_eq!(
        fixture
            .get("/", "200")
            .expect(200)
            .header(CACHE_STATUS_HEADER),
        "MISS"
    );
}
