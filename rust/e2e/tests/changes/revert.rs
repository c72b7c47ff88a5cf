//! `POST /v1/revert`.

use std::sync::Barrier;
use std::thread;

use serde_json::{Map, Value, json};
use waypost_e2e::{Cluster, Node, Origin, Response, format_site_host, wait_until};

use crate::credentials::{call_api_as, start_cluster_with_key_server};
use crate::support::*;

fn revert_write(node: &Node, generation: u64) -> Response {
    node.call_api("POST", "/v1/revert", json!({ "generation": generation }))
}

/// Returns the generation of the write.
fn put_resource(node: &Node, path: &str, body: Value) -> u64 {
    node.call_api("PUT", &format!("/v1/{path}"), body)
        .expect(200)
        .generation()
}

#[track_caller]
fn assert_conflict(node: &Node, generation: u64, expected: &str) {
    let latest = node.get_status()["generation"].clone();
    let response = revert_write(node, generation).expect(409).json();
    let detail = response["detail"].as_str().unwrap();
    assert!(detail.contains(expected), "{detail}");
    assert_eq!(node.get_status()["generation"], latest);
}

#[test]
fn a_revert_restores_traffic_and_keeps_later_writes_on_every_node() {
    let cluster = Cluster::start(3);
    let (node, [right, wrong]) = (&cluster.nodes[0], ["right", "wrong"].map(Origin::start));
    let set_origin = |origin: &Origin| {
        let addresses = json!([{"address": "127.0.0.1", "http_port": origin.address.port()}]);
        put_resource(node, "connectors/pool", json!({ "addresses": addresses }))
    };
    set_origin(&right);
    node.set_site("shop", "connector:pool").expect(200);
    put_resource(node, "certificates/a.test", issue_certificate("a.test"));
    let bad_generation = set_origin(&wrong);
    node.set_site("tenant", "127.0.0.1").expect(200);
    let renewed = issue_certificate("a.test");
    put_resource(node, "certificates/a.test", renewed.clone());

    let response = revert_write(&cluster.nodes[1], bad_generation)
        .expect(200)
        .json();
    assert_eq!(
        response,
        json!({"generation": 7, "reverted": bad_generation})
    );
    for node in &cluster.nodes {
        assert_eq!(
            node.fetch_http(&format_site_host("shop"), "/").origin(),
            "right"
        );
        node.get("/v1/sites/tenant").expect(200);
        let stored = node.get("/v1/certificates/a.test").json();
        assert_eq!(stored["fullchain_pem"], renewed["fullchain_pem"]);
        let entry = &node.get("/v1/history?limit=1").json()["entries"][0];
        assert_eq!(entry["reverted"], bad_generation);
        assert_eq!(entry["changes"].as_array().unwrap().len(), 1);
    }
    assert_conflict(
        node,
        bad_generation,
        r#"cannot revert generation 4: connector "pool" was changed in generation 7 by "password""#,
    );
    revert_write(node, 7).expect(200);
    assert_eq!(
        node.fetch_http(&format_site_host("shop"), "/").origin(),
        "wrong"
    );
}

#[test]
fn a_revert_invalidates_entries_cached_from_the_wrong_origin() {
    let cluster = Cluster::start(1);
    let (node, origins) = (&cluster.nodes[0], ["right", "wrong"].map(Origin::start));
    let [_, bad_generation] = origins.each_ref().map(|origin| {
        let addresses = json!([{"address": "127.0.0.1", "http_port": origin.address.port()}]);
        put_resource(node, "connectors/pool", json!({ "addresses": addresses }))
    });
    let cache = json!({"behavior": "override", "max_age": 600});
    let rules = json!([{"path_prefix": "/", "connector": "pool", "cache": cache}]);
    put_resource(node, "applications/shop", json!({ "rules": rules }));
    node.set_site("shop", "application:shop").expect(200);
    let get_page = || node.fetch_http(&format_site_host("shop"), "/").expect(200);
    wait_until("a cache hit", || {
        get_page().header("X-Cache-Status") == "HIT"
    });
    revert_write(node, bad_generation).expect(200);
    assert_eq!(get_page().origin(), "right");
}

#[test]
fn a_map_replace_is_reverted_route_by_route() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let build_map = |target: &str| -> Map<_, _> {
        (0..20_000)
            .map(|number| (format!("s{number}"), target.into()))
            .collect()
    };
    let mut expected = build_map("127.0.0.1");
    put_resource(node, "sites", expected.clone().into());
    let emptied = put_resource(node, "sites", json!({"stray": "-"}));
    node.set_site("tenant", "127.0.0.2").expect(200);
    revert_write(node, emptied).expect(200);
    expected.insert("tenant".into(), "127.0.0.2".into());
    assert_eq!(node.get("/v1/sites").json(), Value::from(expected));

    put_resource(node, "sites", build_map("127.0.0.3").into());
    assert_conflict(
        node,
        1,
        r#"site "s0" was changed in generation 5 by "password"; site "s1" was"#,
    );
    assert_conflict(node, 1, "; and 19990 more");
}

#[test]
fn a_batch_is_reverted_atomically_with_its_objects_and_keys() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let created = json!([
        build_operation("PUT /v1/connectors/files", json!({"type": "storage"})),
        build_operation(
            "PUT /v1/connectors/files/objects/index.html",
            json!("hello")
        ),
        build_operation("PUT /v1/certificates/a.test", issue_certificate("a.test")),
        build_operation("PATCH /v1/sites/docs", build_route_body("connector:files")),
        build_operation(
            "POST /v1/purge",
            json!({"hosts": [format_site_host("old")]})
        ),
    ]);
    node.set_site("old", "-").expect(200);
    let original_digest = node.get_status()["digest"].clone();
    let generation = post_batch(node, created).expect(200).generation();
    let digest = node.get_status()["digest"].clone();

    let route = node.set_site("later", "connector:files").generation();
    assert_conflict(
        node,
        generation,
        r#"connector "files" is in use by the site "later""#,
    );
    revert_write(node, route).expect(200);
    let object = put_resource(node, "connectors/files/objects/later", json!(1));
    assert_conflict(
        node,
        generation,
        r#"holds later objects, such as "files/later""#,
    );
    revert_write(node, object).expect(200);
    let renewal = put_resource(node, "certificates/a.test", issue_certificate("a.test"));
    assert_conflict(
        node,
        generation,
        r#"certificate "a.test" was changed in generation 7"#,
    );
    revert_write(node, renewal).expect(200);

    let deleted = revert_write(node, generation).expect(200).generation();
    assert_eq!(node.get_status()["digest"], original_digest);
    revert_write(node, deleted).expect(200);
    // The digest covers the private key.
    assert_eq!(node.get_status()["digest"], digest);
    assert_eq!(
        node.fetch_http(&format_site_host("docs"), "/")
            .expect(200)
            .text,
        "hello"
    );
    assert!(!node.get("/v1/history").text.contains("PRIVATE KEY"));
}

#[test]
fn rollbacks_no_ops_purges_and_unknown_generations_each_get_their_response() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("a", "-").expect(200);
    let no_op = node.set_site("a", "-").generation();
    let rollback = roll_back(node, 0).expect(200).generation();
    node.set_site("b", "-").expect(200);
    for generation in [rollback, no_op] {
        revert_write(node, generation).expect(200);
        assert_eq!(node.get("/v1/sites").json(), json!({"a": "-", "b": "-"}));
    }
    let purge = node.call_api(
        "POST",
        "/v1/purge",
        json!({"hosts": [format_site_host("a")]}),
    );
    assert_conflict(node, purge.generation(), "is a purge");
    for generation in [0, 8, u64::MAX] {
        let violation = &revert_write(node, generation).expect(422).json()["detail"][0];
        assert_eq!(violation["loc"], json!(["body", "generation"]));
        assert!(
            violation["msg"]
                .as_str()
                .unwrap()
                .ends_with("the latest generation is 7")
        );
    }
    post_batch(
        node,
        [build_operation("POST /v1/revert", json!({"generation": 1}))],
    )
    .expect(422);
}

#[test]
fn a_revert_supports_dry_run_and_export_etags_and_requires_full_permissions() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let (node, body) = (&cluster.nodes[0], || json!({"generation": 1}));
    node.set_site("a", "-").expect(200);
    let get_etag = || node.get("/v1/export").header("ETag").to_owned();
    let stale_etag = get_etag();
    node.set_site("b", "-").expect(200);

    let token = signer.token_with(json!({"scope": "site:*"}));
    for line in ["POST /v1/revert", "POST /v1/revert?dry_run=true"] {
        call_api_as(node, &token, line, body()).expect(403);
    }
    let history = call_api_as(node, &token, "GET /v1/history", Value::Null);
    assert_eq!(history.json()["may_revert"], false);
    assert_eq!(node.get("/v1/history").json()["may_revert"], true);

    assert_eq!(
        node.call_api("POST", "/v1/revert?dry_run=true", body())
            .expect(200)
            .json(),
        json!({"dry_run": true, "generation": 2, "changes": [build_change("/v1/sites/a", "-", Value::Null)]})
    );
    call_api_with_header(node, "POST /v1/revert", ("If-Match", &stale_etag), body()).expect(412);
    call_api_with_header(node, "POST /v1/revert", ("If-Match", &get_etag()), body()).expect(200);
    assert_eq!(node.get("/v1/sites").json(), json!({"b": "-"}));
    node.call_api("POST", "/v1/revert?dry_run=true", body())
        .expect(409);
}

#[test]
fn the_first_revert_needs_the_feature_level_of_every_member() {
    let cluster = Cluster::start(3);
    let (node, stopped) = (&cluster.nodes[0], &cluster.nodes[2]);
    let generation = node.set_site("a", "-").expect(200).generation();
    stopped.stop();
    assert_conflict(
        node,
        generation,
        "needs feature level 1 on every node: start or remove proxy-003",
    );

    stopped.start();
    cluster.wait_until_converged();
    revert_write(node, generation).expect(200);
    assert_eq!(node.get_status()["used_feature_level"], 1);
}

#[test]
fn a_concurrent_write_on_another_node_is_never_lost() {
    let cluster = Cluster::start(3);
    let nodes = &cluster.nodes;
    for round in 0..30 {
        let name = format!("s{round}");
        let created = nodes[0].set_site(&name, "-").generation();
        let barrier = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                nodes[1].set_site(&name, "127.0.0.2").expect(200);
            });
            barrier.wait();
            let status = revert_write(&nodes[2], created).status;
            assert!([200, 409].contains(&status), "{status}");
        });
        let route = nodes[1].get(&format!("/v1/sites/{name}")).expect(200);
        assert_eq!(route.json()["address"], "127.0.0.2");
    }
}
