//! Rule matching: the connector and cache settings for each path.

use serde_json::json;
use waypost_e2e::{Origin, Response};

use crate::support::*;
use crate::traffic::format_get_request;

#[test]
fn the_last_matching_rule_wins_for_connector_and_cache_separately() {
    let (fixture, other) = (
        ApplicationFixture::start(json!(false)),
        Origin::start("other"),
    );
    put_resource(
        fixture.node(),
        "connectors/other",
        build_connector(&[other.address.port()]),
    );
    let rules = json!([
        {"path_prefix": "/shadowed", "connector": "other", "cache": true},
        {"path_prefix": "/", "connector": "origin"},
        {"path_prefix": "/static/", "cache": true},
        {"path_prefix": "/static/img", "connector": "other"},
        {"path_prefix": "/static/img/live", "cache": false},
        {"path_prefix": "/bücher", "connector": "other"},
    ]);
    fixture.set_field("applications/shop", "rules", rules);
    for (path, origin, state) in [
        ("/", "origin", ""),
        ("/shadowed", "origin", "MISS"),
        ("/static", "origin", ""),
        ("/STATIC/a", "origin", ""),
        ("/?/static/", "origin", ""),
        ("/static/a", "origin", "MISS"),
        ("/static/img.png", "other", "MISS"),
        ("/%73tatic%2Fimg", "other", "MISS"),
        ("//static//img", "other", "MISS"),
        ("/static/img/live?a", "other", ""),
        ("/b%c3%bccher", "other", ""),
    ] {
        let response = Response::fetch_raw(
            fixture.node().http_port,
            format_get_request(SHOP_HOST, path),
        )
        .expect(200);
        assert_eq!(
            (response.origin(), response.header(CACHE_STATUS_HEADER)),
            (origin, state),
            "{path}"
        );
        let received = [fixture.requests(), other.requests()].concat();
        assert!(
            received.iter().any(|request| request.target == path),
            "{path}"
        );
    }
}

#[test]
fn dot_segments_are_rejected_in_any_spelling() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let get_status = |path| {
        Response::fetch_raw(
            fixture.node().http_port,
            format_get_request(SHOP_HOST, path),
        )
        .status
    };
    for target in ["application:shop", "connector:origin"] {
        fixture.node().set_site("shop", target).expect(200);
        for path in [
            "/a/../b",
            "/a/./b",
            "/a/..",
            "/a/%2e%2E/b",
            "/a/.%2e?x",
            "/a%2f..%2fb",
            "/a/..%5cb",
            "/a/..;x/b",
        ] {
            assert_eq!(get_status(path), 400, "{path}");
        }
        for path in ["/a/...", "/.hidden", "/a..b", "/a?/../b"] {
            assert_eq!(get_status(path), 200, "{path}");
        }
    }
    assert_eq!(fixture.requests().len(), 8);
}
