//! One limit on the size of a request's URL and headers.

use waypost_e2e::{Response, format_site_host};

use crate::support::*;

const LIMIT_BYTES: usize = 32 << 10;
const URL_LIMIT_BYTES: usize = 24 << 10;
/// More than the client's other headers take.
const MARGIN_BYTES: usize = 256;

#[test]
fn every_listener_and_protocol_has_the_same_limit() {
    let fixture = Fixture::start("");
    let api_urls = [
        fixture.format_url("https", &format_site_host("proxy")),
        format!("http://127.0.0.1:{}", fixture.node().control_port),
    ];
    let site_cases = fixture.list_urls().into_iter().map(|url| (url, [200, 400]));
    let cases: Vec<_> = site_cases
        .chain(api_urls.map(|url| (url, [204, 413])))
        .collect();
    for uses_http2 in [false, true] {
        let client = fixture.build_client(IPV4, uses_http2);
        for (url, [accepted, rejected]) in &cases {
            for (size, expected) in [
                (URL_LIMIT_BYTES - MARGIN_BYTES, *accepted),
                (URL_LIMIT_BYTES, 414),
            ] {
                let request = client.get(format!("{url}/healthz?{}", "a".repeat(size)));
                assert_eq!(
                    Response::fetch(request).status,
                    expected,
                    "{url}, a query of {size} bytes"
                );
            }
            for (size, expected) in [
                (9000, accepted),
                (LIMIT_BYTES - MARGIN_BYTES, accepted),
                (LIMIT_BYTES, rejected),
                (60_000, rejected),
            ] {
                let start_request = |query: &str| {
                    client
                        .get(format!("{url}/healthz?{query}"))
                        .header("X-Reply", "Cache-Control: max-age=9")
                };
                let half = "a".repeat(size / 2);
                for (layout, request) in [
                    (
                        "one header",
                        start_request("1").header("Cookie", "a".repeat(size)),
                    ),
                    (
                        "two headers",
                        start_request("2").header("X-A", &half).header("X-B", &half),
                    ),
                    (
                        "the URL and a header",
                        start_request(&"a".repeat(size / 4))
                            .header("X-A", "a".repeat(size - size / 4)),
                    ),
                ] {
                    let status = Response::fetch(request).status;
                    assert_eq!(
                        status, *expected,
                        "{url}, HTTP/2 {uses_http2}, {size} bytes in {layout}"
                    );
                }
            }
        }
    }
}
