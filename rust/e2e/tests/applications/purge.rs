//! Cache invalidation by purges and by configuration changes.

use serde_json::{Value, json};
use waypost_e2e::{Node, Origin, wait_until};

use crate::support::*;

const OTHER_HOST: &str = "other.test";

fn is_hit(node: &Node, host: &str, path: &str) -> bool {
    node.fetch_http(host, path)
        .expect(200)
        .header(CACHE_STATUS_HEADER)
        == "HIT"
}

fn purge_cache(node: &Node, body: Value) {
    assert!(
        node.call_api("POST", "/v1/purge", body)
            .expect(200)
            .generation()
            > 0
    );
}

#[test]
fn a_purge_applies_on_all_nodes_and_keeps_other_entries() {
    let fixture =
        ApplicationFixture::start_with_handler(3, build_override_settings(60), respond_as_scripted);
    let nodes = &fixture.cluster.nodes;
    nodes[0]
        .set_domain(OTHER_HOST, "application:shop")
        .expect(200);
    let urls = [
        (SHOP_HOST, "/a?v=1"),
        (SHOP_HOST, "/a"),
        (OTHER_HOST, "/a?v=1"),
        (OTHER_HOST, "/%C3%BC"),
    ];
    for (body, expected_hits) in [
        (
            json!({"urls": [format!("https://{SHOP_HOST}/a?v=1#top")]}),
            [false, true, true, true],
        ),
        (
            json!({"urls": ["HTTP://Other.Test:8080/ü"]}),
            [true, true, true, false],
        ),
        (json!({"hosts": [SHOP_HOST]}), [false, false, true, true]),
        (
            json!({"hosts": ["OTHER.test."]}),
            [true, true, false, false],
        ),
    ] {
        for node in nodes {
            wait_until("cache entries", || {
                urls.map(|(host, path)| is_hit(node, host, path)) == [true; 4]
            });
        }
        purge_cache(&nodes[1], body.clone());
        for node in nodes {
            assert_eq!(
                urls.map(|(host, path)| is_hit(node, host, path)),
                expected_hits,
                "{body}"
            );
        }
    }
}

#[test]
fn a_purged_entry_is_not_served_stale_or_after_a_restart() {
    let mut fixture = ApplicationFixture::start(build_override_settings(60));
    for path in ["/purged", "https:/purged", "/kept"] {
        fixture.warm_cache(path, "200");
    }
    purge_cache(
        fixture.node(),
        json!({"urls": [format!("http://{SHOP_HOST}/purged")]}),
    );
    fixture.stop_origin();
    fixture.node().kill();
    fixture.node().start();
    fixture.node().wait_until_ready();
    assert_eq!(fixture.get("/kept", "").header(CACHE_STATUS_HEADER), "HIT");
    fixture.get("/purged", "").expect(502);
    fixture.get("https:/purged", "").expect(502);
}

#[test]
fn changing_a_hosts_target_or_rules_invalidates_its_cache() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let node = fixture.node();
    put_resource(
        node,
        "applications/twin",
        build_application(build_override_settings(60)),
    );
    let entry_survives = |change: &dyn Fn()| {
        let cached_response = fixture.warm_cache("/", "200");
        change();
        fixture.get("/", "200").expect(200).text == cached_response.text
    };
    let set_target = |target: &str| drop(node.set_site("shop", target).expect(200));
    let replace_sites = |target| drop(put_resource(node, "sites", json!({"shop": target})));

    assert!(entry_survives(&|| set_target("application:shop")));
    assert!(entry_survives(&|| replace_sites("application:shop")));
    assert!(entry_survives(
        &|| fixture.install_page_set(&[(502, 503)], false)
    ));
    assert!(entry_survives(&|| fixture.set_field(
        "connectors/origin",
        "max_retries",
        json!(3)
    )));
    assert!(!entry_survives(&|| set_target("application:twin")));
    assert!(!entry_survives(&|| replace_sites("application:shop")));
    assert!(!entry_survives(&|| ["-", "application:shop"]
        .into_iter()
        .for_each(set_target)));
    assert!(!entry_survives(&|| {
        node.call_api("DELETE", "/v1/sites/shop", Value::Null)
            .expect(204);
        set_target("application:shop");
    }));
    assert!(!entry_survives(&|| drop(put_resource(
        node,
        "applications/shop",
        build_application(json!({"stale": 1}))
    ))));
}

#[test]
fn a_connector_keeps_its_cache_only_while_it_serves_the_same_content() {
    let fixture = ApplicationFixture::start(build_override_settings(60));
    let others =
        ["second", "third"].map(|name| Origin::serve(name, (IPV4, 0), None, respond_as_scripted));
    let [second, third] = others.each_ref().map(|origin| origin.address.port());
    let build_address = |port, role, weight, active| json!({"address": "127.0.0.1", "http_port": port, "server_role": role, "weight": weight, "active": active});
    let build_primary = |port| build_address(port, "primary", 1, true);
    let standby = build_address(second, "backup", 1, true);
    for (field, value, expected) in [
        (
            "addresses",
            json!([build_address(fixture.port, "primary", 7, true)]),
            "HIT",
        ),
        (
            "addresses",
            json!([build_primary(fixture.port), standby]),
            "HIT",
        ),
        (
            "addresses",
            json!([build_address(fixture.port, "primary", 1, false), standby]),
            "HIT",
        ),
        ("read_write_timeout", json!(9), "HIT"),
        ("addresses", json!([build_primary(third), standby]), "MISS"),
        ("addresses", json!([build_primary(second)]), "HIT"),
        ("addresses", json!([build_primary(fixture.port)]), "MISS"),
        ("host", json!("other.test"), "MISS"),
        ("host", json!("${host}"), "MISS"),
        ("path_prefix", json!("/v2"), "MISS"),
        ("transport_policy", json!("preserve"), "MISS"),
    ] {
        fixture.warm_cache("/", "200");
        fixture.set_field("connectors/origin", field, value.clone());
        assert_eq!(
            fixture.get("/", "200").header(CACHE_STATUS_HEADER),
            expected,
            "{field} {value}"
        );
    }
}
