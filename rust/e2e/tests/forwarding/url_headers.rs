//! Headers from which an origin may take the request's host, port, scheme or URL.

use waypost_e2e::{Response, format_site_host, wait_for};

use crate::support::*;

const FORGED: &str = "forged.example";
const URL_HEADERS: [&str; 27] = [
    "Forwarded",
    "X-Forwarded-Host",
    "X-Forwarded-Server",
    "X-Forwarded-Port",
    "X-Forwarded-Proto",
    "X-Forwarded-Protocol",
    "X-Forwarded-Scheme",
    "X-Forwarded-Ssl",
    "X-Forwarded-Prefix",
    "X-Forwarded-Uri",
    "X-Host",
    "X-HTTP-Host-Override",
    "X-Original-Host",
    "X-Original-URL",
    "X-Original-URI",
    "X-Rewrite-URL",
    "X-Envoy-Original-Path",
    "X-Scheme",
    "X-Url-Scheme",
    "Front-End-Https",
    "X-ARR-SSL",
    "CF-Visitor",
    "X-Script-Name",
    "X-Frappe-Site-Name",
    "X-Real-Port",
    "X-Waypost-Connection-Scheme",
    "Proxy",
];

#[track_caller]
fn assert_removed(fixture: &Fixture, source: [u8; 4], names: &[&str]) {
    let kept = [("X-Original-Filename", "a.txt"), ("X_Custom", "b")];
    let headers: Vec<_> = names
        .iter()
        .chain(names)
        .map(|name| (*name, FORGED))
        .chain(kept)
        .collect();
    for uses_http2 in [false, true] {
        let client = fixture.build_client(source, uses_http2);
        for url in fixture.list_urls() {
            let received = fetch_origin_headers(client.get(&url), &headers);
            assert!(!received.to_string().contains(FORGED), "{url}: {received}");
            assert_eq!(received["x-original-filename"], "a.txt");
        }
    }
}

#[test]
fn no_url_header_reaches_the_origin_even_through_a_trusted_proxy() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    assert_removed(&fixture, UNTRUSTED_IP, &URL_HEADERS);
    assert_removed(&fixture, [127, 0, 0, 1], &URL_HEADERS);
}

#[test]
fn only_a_trusted_proxy_may_send_other_x_forwarded_headers() {
    let fixture = Fixture::start(TRUST_LOOPBACK);
    assert_removed(&fixture, UNTRUSTED_IP, &["X-Forwarded-User"]);
    let client = fixture.build_client(IPV4, true);
    for url in fixture.list_urls() {
        let received = fetch_origin_headers(client.get(&url), &[("X-Forwarded-User", "ada")]);
        assert_eq!(received["x-forwarded-user"], "ada", "{url}");
    }
}

#[test]
fn underscores_are_dropped_and_never_disguise_a_forwarding_header() {
    let fixture = Fixture::start("");
    let get_custom_header = || {
        let request = fixture.node().http_request("GET", SHOP_HOST, "/");
        fetch_origin_headers(request, &[("X_Custom", "b")])["x_custom"].take()
    };
    assert!(get_custom_header().is_null());
    fixture
        .node()
        .add_http_directives("underscores_in_headers on; ignore_invalid_headers off;");
    assert_eq!(get_custom_header(), "b");
    let names = [
        "X_Forwarded_Host",
        "X.Forwarded.Host",
        "X_Forwarded_For",
        "X_Real_IP",
        "X-Original_URL",
    ];
    assert_removed(&fixture, UNTRUSTED_IP, &names);
}

#[test]
fn a_forged_host_does_not_poison_the_cache() {
    let fixture = Fixture::start("");
    let (node, host) = (fixture.node(), format_site_host("cached"));
    let request = node
        .http_request("GET", &host, "/")
        .header("X-Forwarded-Host", FORGED);
    Response::fetch(request.header("X-Reply", "Cache-Control: max-age=60")).expect(200);
    wait_for_access_log_line(node, "GET / ");
    let hit = wait_for("a cache hit", || {
        Some(node.fetch_http(&host, "/"))
            .filter(|response| response.header("X-Cache-Status") == "HIT")
    });
    assert!(!hit.text.contains(FORGED), "{}", hit.text);
}
