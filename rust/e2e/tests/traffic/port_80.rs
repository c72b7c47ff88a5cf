//! The ACME challenge and pre-authorize paths on port 80.

use std::fs;

use waypost_e2e::{Response, ZONE, format_site_host};

use crate::support::*;

const CHALLENGES: &str = "/.well-known/acme-challenge";
const PRE_AUTHORIZE: &str = "/.well-known/frappe-pre-authorize";

#[test]
fn only_a_mapped_domain_serves_its_own_acme_challenge() {
    let (cluster, origin) = start_echo_site();
    let node = &cluster.nodes[0];
    set_origin_http_port(node, origin.address.port());
    node.set_domain(DOMAIN, IPV4).expect(200);
    let directory = node.resolve_path(&format!("acme{CHALLENGES}"));
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("token"), "proof").unwrap();

    let path = format!("{CHALLENGES}/token");
    for host in [SHOP_HOST, ZONE, &format_site_host("proxy"), "unknown.test"] {
        assert_eq!(node.fetch_http(host, &path).expect(200).text, "proof");
        node.fetch_http(host, &format!("{CHALLENGES}/absent"))
            .expect(404);
        node.fetch_http(host, &format!("{CHALLENGES}/")).expect(404);
    }
    for spelling in [
        format!("/{path}"),
        path.replace("acme", "%61cme"),
        format!("/a/..{path}"),
    ] {
        assert_eq!(
            Response::fetch_raw(node.http_port, format_get_request(SHOP_HOST, &spelling)).text,
            "proof"
        );
    }
    assert!(origin.requests().is_empty());
    assert_eq!(node.fetch_http(DOMAIN, &path).json()["target"], path);
}

#[test]
fn the_pre_authorize_path_names_the_zone_for_any_host() {
    let (cluster, _origin) = start_echo_site();
    let (node, path) = (&cluster.nodes[0], format!("{PRE_AUTHORIZE}/"));
    for host in [SHOP_HOST, "unknown.test", "127.0.0.1"] {
        let response = node.fetch_http(host, &path).expect(200);
        assert_eq!(response.text, ZONE);
        assert_eq!(response.header("Content-Type"), "text/plain");
        assert_eq!(response.header("Cache-Control"), "no-store");
    }
    assert_eq!(node.fetch_https(SHOP_HOST, &path).origin(), "shop");
}

#[test]
fn similar_paths_go_to_the_origin_without_a_redirect() {
    let (cluster, _origin) = start_echo_site();
    for path in [PRE_AUTHORIZE, &format!("{PRE_AUTHORIZE}/more"), CHALLENGES] {
        assert_eq!(
            cluster.nodes[0]
                .fetch_http(SHOP_HOST, path)
                .expect(200)
                .json()["target"],
            path
        );
    }
}
