//! Proxy directives in an operator's `http {}` do not apply to Waypost's origins.

use serde_json::json;
use waypost_e2e::{Origin, Response, format_site_host};

use crate::pki::CertificateAuthority;
use crate::support::*;

fn start_edge_with_directives(directives: &str) -> EdgeFixture {
    let edge = EdgeFixture::with_one_worker();
    edge.add_http_directives(directives);
    edge
}

#[test]
fn pages_and_cookies_pass_unchanged_and_a_late_failure_is_still_retried() {
    let edge = start_edge_with_directives(
        "ssi on; proxy_cookie_domain shop.test own.test; proxy_cookie_path / /own;
         proxy_cookie_flags ~ secure; proxy_next_upstream_timeout 1ms;
         proxy_temp_file_write_size 16k; proxy_max_temp_file_size 16k;",
    );
    let (page, cookie) = (
        r#"<!--# echo var="pid" -->"#,
        "a=1; Domain=shop.test; Path=/",
    );
    let standby = Origin::serve("standby", "127.0.0.1:0", None, move |request, peer| {
        let headers = [("Content-Type", "text/html"), ("Set-Cookie", cookie)];
        peer.respond(request, 200, &headers, page)
    });
    let (silent, settings) = (
        start_flaky_origin("primary"),
        json!({ "read_write_timeout": 1 }),
    );
    edge.route_to_connector("shop", build_failover_pair(&silent, &standby), settings);
    let response = edge.fetch_site("shop", "/stall").expect(200);
    assert_eq!(
        (&*response.text, response.header("Set-Cookie")),
        (page, cookie)
    );
}

#[test]
fn no_client_certificate_is_loaded_and_a_client_cannot_choose_the_caches_scheme() {
    let edge = start_edge_with_directives(
        "proxy_ssl_certificate /missing/$host; proxy_ssl_certificate_key /missing/$host;
         underscores_in_headers on;",
    );
    let origin = CertificateAuthority::new_trusted_by(&edge)
        .start_origin("tls", &[&format_site_host("shop")]);
    let settings = json!({ "transport_policy": "preserve" });
    edge.route_to_connector("shop", [build_primary(origin.address)], settings);
    let rule = json!({ "path_prefix": "/", "connector": "shop", "cache": true });
    edge.put_resource("applications/shop", json!({ "rules": [rule] }));
    edge.set_site("shop", "application:shop").expect(200);
    let request = edge.https_request("GET", &format_site_host("shop"), "/");
    let response = Response::fetch(request.header("X_Forwarded_Proto", "http")).expect(200);
    assert_eq!(response.json()["headers"]["x-forwarded-proto"], "https");
}
