//! The error pages that clients get when no origin responds.

use std::fs;

use serde_json::json;
use waypost_e2e::{Cluster, format_site_host};

use crate::support::*;

#[test]
fn each_page_is_self_contained_html_until_a_file_replaces_it() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["Connection refused"]);
    let node = &cluster.nodes[0];
    node.set_site("off", "-").expect(200);
    node.set_site("dead", format!("{IPV4}:{}", cluster.allocate_port()))
        .expect(200);
    let pages = [
        ("site-not-found", format_site_host("absent"), 404),
        ("domain-not-configured", DOMAIN.into(), 404),
        ("unavailable", format_site_host("off"), 503),
        ("bad-gateway", format_site_host("dead"), 502),
    ];
    let fetch_page = |host: &str, status| {
        let response = node.fetch_http(host, "/style.css").expect(status);
        assert_eq!(response.header("Content-Type"), "text/html; charset=utf-8");
        response.text
    };
    let directory = node.resolve_path("pages");
    fs::create_dir(&directory).unwrap();
    node.set_config_value("waypost", "pages_dir", json!(directory));

    for (name, host, status) in pages {
        let built_in = fetch_page(&host, status);
        assert!(built_in.starts_with("<!doctype html>"), "{built_in}");
        for reference in ["src=", "href=", "url(", "<script"] {
            assert!(!built_in.contains(reference), "{built_in}");
        }
        let custom_page = format!("<p>Our own {name} — {{title}}");
        fs::write(directory.join(format!("{name}.html")), &custom_page).unwrap();
        node.reload();
        assert_eq!(fetch_page(&host, status), custom_page);
    }
}
