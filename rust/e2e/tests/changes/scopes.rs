//! A scoped token cannot read or change anything outside its names.

use serde_json::{Value, json};

use crate::credentials::{call_api_as, start_cluster_with_key_server};
use crate::support::*;

#[test]
fn a_scoped_token_reads_only_its_own_names_through_every_route() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let constraints = json!({"site": {"prefix": "own-", "suffix": "-a", "names": ["named"]}});
    let token = signer.token_with(json!({"scope": "site:*", "constraints": constraints}));
    let mut watcher = Watcher::open(node, &token, "?since=0&brief");

    let mut sites =
        json!({"own-1-a": "10.0.0.1", "named": "10.0.0.1", "named-secret": "-", "own-secret": "-"});
    (0..20).for_each(|n| sites[format!("secret-{n}-a")] = json!("-"));
    let secrets = [
        build_operation("PUT /v1/connectors/secret", json!({"type": "storage"})),
        build_operation("PUT /v1/connectors/secret/objects/secret", json!("secret")),
        build_operation(
            "PUT /v1/certificates/secret.test",
            issue_certificate("secret.test"),
        ),
        build_operation(
            "PATCH /v1/domains/own-secret.test-a",
            build_route_body("10.9.9.9"),
        ),
        build_operation("PUT /v1/sites", sites),
    ];
    post_batch(node, secrets.to_vec()).expect(200);
    let other_token = signer.token_with(json!({"sub": "secret"}));
    call_api_as(
        node,
        &other_token,
        "POST /v1/purge",
        json!({"hosts": ["own-secret.test-a"]}),
    )
    .expect(200);
    call_api_as(
        node,
        &other_token,
        "DELETE /v1/sites/own-secret",
        Value::Null,
    )
    .expect(204);
    node.set_site("named", "10.0.0.2").expect(200);

    let get_as_scoped = |path: &str| call_api_as(node, &token, &format!("GET {path}"), Value::Null);
    let history = get_as_scoped("/v1/history?brief").expect(200).json();
    let events: Vec<_> = watcher.by_ref().take(2).collect();
    assert_eq!(history["entries"], json!([events[1], events[0]]));
    assert_eq!(
        events[0]["changes"],
        json!([
            build_change("/v1/sites/named", (), "10.0.0.1"),
            build_change("/v1/sites/own-1-a", (), "10.0.0.1")
        ])
    );
    assert_eq!(
        (&events[0]["omitted"], &events[1]["generation"]),
        (&Value::Null, &json!(4))
    );
    for path in [
        "/v1/history",
        "/v1/history?resource=/v1/sites/own-secret",
        "/v1/history?resource=/v1/connectors/secret",
        "/v1/history?resource=/v1/domains",
        "/v1/export",
        "/v1/sites",
        "/v1/sites?limit=1",
        "/v1/sites?limit=1&after=named",
        "/v1/sites?prefix=s&limit=1",
    ] {
        let response = get_as_scoped(path).expect(200);
        assert!(
            !format!("{response:?}").contains("secret"),
            "{path}: {response:?}"
        );
    }
    let in_scope = json!({"named": "10.0.0.2", "own-1-a": "10.0.0.1"});
    assert_eq!(
        (
            get_as_scoped("/v1/sites").json(),
            get_as_scoped("/v1/sites").header("ETag")
        ),
        (in_scope.clone(), "")
    );
    assert_eq!(get_as_scoped("/v1/export").json()["sites"], in_scope);
    assert_eq!(
        get_as_scoped("/v1/sites?limit=1&after=named").header("Link"),
        ""
    );
    for path in [
        "/metrics",
        "/v1/traffic",
        "/v1/health",
        "/v1/explain?url=http://a.test/",
        "/v1/connectors/secret/health",
    ] {
        get_as_scoped(path).expect(403);
    }
    let scraper = signer.token_with(json!({"scope": "metrics:read"}));
    for line in [
        "GET /v1/history",
        "GET /v1/watch",
        "GET /v1/export",
        "POST /v1/batch",
    ] {
        call_api_as(node, &scraper, line, Value::Null).expect(403);
    }
}

#[test]
fn a_scoped_token_changes_only_its_own_names_even_in_a_dry_run() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let token = signer.token_with(
        json!({"scope": "site:*", "sub": "team", "constraints": {"site": {"prefix": "own-"}}}),
    );
    let in_scope = build_operation("PATCH /v1/sites/own-1", build_route_body("10.0.0.1"));
    let invalid = build_operation("PATCH /v1/sites/own-2", build_route_body("nowhere"));
    for query in ["", "?dry_run=true"] {
        let send_request = |operations| {
            call_api_as(
                node,
                &token,
                &format!("POST /v1/batch{query}"),
                json!({ "operations": operations }),
            )
        };
        for foreign in [
            build_operation("PATCH /v1/sites/other", build_route_body("10.0.0.1")),
            build_operation("DELETE /v1/sites/own-%2F..%2Fother/../other", Value::Null),
            build_operation("DELETE /v1/sites/OWN-1", Value::Null),
            build_operation("PUT /v1/sites", json!({"own-1": "10.0.0.1"})),
            build_operation("PATCH /v1/domains/own-1.test", build_route_body("10.0.0.1")),
            build_operation("PATCH /v1/sites/own-2", build_route_body("127.0.0.1")),
            build_operation("PATCH /v1/sites/own-2", build_route_body("connector:pool")),
            build_operation("PUT /v1/connectors/own-1", build_connector("10.0.0.1")),
            build_operation("POST /v1/purge", json!({"hosts": ["a.test"]})),
        ] {
            let is_a_path = !foreign["path"].as_str().unwrap().contains("..");
            send_request(json!([in_scope, invalid, foreign])).expect(if is_a_path {
                403
            } else {
                422
            });
        }
        call_api_as(
            node,
            &token,
            &format!("POST /v1/rollback{query}"),
            json!({"generation": 0}),
        )
        .expect(403);
    }
    let applied = call_api_as(
        node,
        &token,
        "POST /v1/batch",
        json!({"operations": [in_scope]}),
    )
    .expect(200);
    assert_eq!(applied.generation(), 1);
    assert_eq!(
        node.get("/v1/history").json()["entries"][0]["subject"],
        "team"
    );
}
