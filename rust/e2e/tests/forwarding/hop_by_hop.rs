//! Headers that apply to one connection only.

use waypost_e2e::Response;

use crate::support::*;

#[test]
fn hop_by_hop_request_headers_do_not_reach_the_origin() {
    let fixture = Fixture::start("");
    let client = fixture.build_client(IPV4, false);
    for url in fixture.list_urls() {
        let received = fetch_origin_headers(
            client.get(&url),
            &[
                ("Connection", "keep-alive, X-First ,,COOKIE"),
                ("Connection", "x-second, Host, X-Real-IP, X-Forwarded-Proto"),
                ("X-First", "removed"),
                ("X-First", "removed"),
                ("X-Second", "removed"),
                ("Cookie", "removed"),
                ("Proxy-Connection", "removed"),
                ("Keep-Alive", "removed"),
                ("Trailer", "removed"),
                ("X-Third", "kept"),
            ],
        );
        assert!(
            !received.to_string().contains("removed"),
            "{url}: {received}"
        );
        assert_eq!(received["x-third"], "kept");
        assert_eq!(received["x-real-ip"], "127.0.0.1");
        let origin_url = format!(
            "{}://{}",
            received["x-forwarded-proto"].as_str().unwrap(),
            received["host"].as_str().unwrap()
        );
        assert_eq!(origin_url, url);
    }
}

#[test]
fn hop_by_hop_response_headers_do_not_reach_the_client() {
    let fixture = Fixture::start("");
    let reply = "Connection: keep-alive, X-First, Upgrade|Connection: X-SECOND|X-First: removed|x-first: removed|\
        X-Second: removed|Upgrade: removed|Proxy-Connection: removed|Keep-Alive: removed|Trailer: removed|\
        X-Third: kept|Cache-Control: max-age=60";
    for (uses_http2, cache_status) in [(false, "MISS"), (true, "HIT")] {
        let client = fixture.build_client(IPV4, uses_http2);
        for url in fixture.list_urls() {
            let response = Response::fetch(client.get(&url).header("X-Reply", reply)).expect(200);
            let headers = format!("{:?}", response.headers);
            assert!(!headers.contains("removed"), "{url}: {headers}");
            assert_eq!(response.header("X-Third"), "kept");
            if url.contains("//cached.") {
                assert_eq!(response.header("X-Cache-Status"), cache_status, "{url}");
            }
        }
    }
}
