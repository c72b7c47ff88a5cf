//! Batches and dry runs.

use serde_json::{Value, json};
use waypost_e2e::{Cluster, format_site_host};

use crate::support::*;

#[test]
fn a_batch_of_every_kind_is_one_generation_and_is_live_on_every_node() {
    let cluster = Cluster::start(3);
    let rules = json!({"rules": [{"path_prefix": "/", "connector": "files"}]});
    let operations = [
        build_operation("PUT /v1/connectors/files", json!({"type": "storage"})),
        build_operation(
            "PUT /v1/connectors/files/objects/index.html",
            json!("<p>Grüße</p>"),
        ),
        json!({"method": " put", "path": "/v1/connectors/files/objects/a%20b", "body_base64": "/wA=", "content_type": "image/png"}),
        build_operation("PUT /v1/applications/shop", rules),
        build_operation(
            "PUT /v1/certificates/shop.test",
            issue_certificate("shop.test"),
        ),
        build_operation(
            "PUT /v1/sites",
            json!({"gone": "10.0.0.1", "kept": "10.0.0.2"}),
        ),
        build_operation("PATCH /v1/sites/Shop", build_route_body("application:shop")),
        json!({"method": "DELETE", "path": "/v1/sites/gone"}),
    ];
    let response = post_batch(&cluster.nodes[1], operations.to_vec()).expect(200);
    assert_eq!(
        (response.generation(), response.json()),
        (1, json!({"generation": 1, "operations": 8}))
    );
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(
            node.fetch_http(&format_site_host("shop"), "/")
                .expect(200)
                .text,
            "<p>Grüße</p>"
        );
        let export = node.get("/v1/export").expect(200);
        assert!(!export.text.contains("PRIVATE KEY"));
        let export = export.json();
        assert_eq!(
            export["sites"],
            json!({"kept": "10.0.0.2", "shop": "application:shop"})
        );
        assert_eq!(
            export["objects"]["files/a b"],
            json!({"content_type": "image/png", "body_base64": "/wA="})
        );
        assert_eq!(
            export["certificates"]["shop.test"]["fullchain_pem"],
            operations[4]["body"]["fullchain_pem"]
        );
    }
}

#[test]
fn one_invalid_operation_rejects_the_batch_and_is_named() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let valid = build_operation("PATCH /v1/sites/good", build_route_body("10.0.0.1"));
    let get_rejection_detail = |invalid: &Value, status| {
        post_batch(node, [valid.clone(), invalid.clone()].to_vec())
            .expect(status)
            .json()["detail"]
            .take()
    };
    for (invalid, field_path) in [
        (
            build_operation("PATCH /v1/sites/a", build_route_body("nowhere")),
            json!(["body", "address"]),
        ),
        (
            build_operation("PUT /v1/sites", json!({"a b": "10.0.0.1"})),
            json!(["body", "a b"]),
        ),
        (
            build_operation("PATCH /v1/sites/a", Value::Null),
            json!(["body"]),
        ),
        (
            build_operation(
                "PATCH /v1/sites/a?dry_run=true",
                build_route_body("10.0.0.1"),
            ),
            json!(["path"]),
        ),
        (
            build_operation("PUT /v1/sites/", json!({})),
            json!(["path"]),
        ),
        (
            build_operation("PUT /v1/sites/a", build_route_body("10.0.0.1")),
            json!(["method"]),
        ),
        (build_operation("GET /v1/sites", json!({})), json!(["path"])),
        (
            build_operation("POST /v1/rollback", json!({"generation": 0})),
            json!(["path"]),
        ),
        (
            build_operation("POST /v1/batch", json!({"operations": [valid]})),
            json!(["path"]),
        ),
        (
            json!({"method": "DELETE", "path": "/v1/sites/a", "if_match": "*"}),
            json!(["if_match"]),
        ),
        (json!(["DELETE", "/v1/sites/a"]), json!([])),
    ] {
        let detail = get_rejection_detail(&invalid, 422);
        let loc = detail[0]["loc"].as_array().unwrap();
        assert_eq!(
            (json!(loc[..3]), json!(loc[3..])),
            (json!(["body", "operations", 1]), field_path),
            "{invalid}"
        );
    }
    for (invalid, status) in [
        (
            build_operation("PATCH /v1/sites/a", build_route_body("connector:none")),
            409,
        ),
        (
            build_operation("PATCH /v1/sites/proxy", build_route_body("10.0.0.1")),
            409,
        ),
        (
            build_operation("PUT /v1/connectors/none/objects/a", json!("a")),
            409,
        ),
        (
            build_operation(
                "PUT /v1/connectors/none/objects/a",
                json!("a".repeat((1 << 20) + 1)),
            ),
            413,
        ),
    ] {
        assert!(
            get_rejection_detail(&invalid, status)
                .as_str()
                .unwrap()
                .starts_with("operation 1: ")
        );
    }
    assert!(
        post_batch(node, json!([]))
            .expect(422)
            .text
            .contains("1 to 100000 operations")
    );
    let sites = node.get("/v1/sites");
    assert_eq!((sites.generation(), sites.json()), (0, json!({})));
}

#[test]
fn a_dry_run_reports_the_writes_changes_and_applies_nothing() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let build_set_operation = |name| {
        build_operation(
            &format!("PATCH /v1/sites/{name}"),
            build_route_body("10.0.0.3"),
        )
    };
    for (line, body, count) in [
        (
            "PUT /v1/sites",
            json!({"a": "10.0.0.1", "b": "10.0.0.2"}),
            2,
        ),
        ("PATCH /v1/sites/a", build_route_body("10.0.0.1"), 0),
        ("DELETE /v1/sites/b", Value::Null, 1),
        ("PUT /v1/connectors/files", json!({"type": "storage"}), 1),
        ("PUT /v1/connectors/files/objects/a", json!("a"), 1),
        ("DELETE /v1/connectors/files", Value::Null, 2),
        (
            "POST /v1/purge",
            json!({"hosts": [format_site_host("a")]}),
            1,
        ),
        (
            "POST /v1/batch",
            json!({"operations": [build_set_operation("a"), build_set_operation("c"), build_set_operation("c")]}),
            2,
        ),
        ("POST /v1/rollback", json!({"generation": 0}), 2),
    ] {
        let (method, path) = line.split_once(' ').unwrap();
        let before = node.get_status();
        let dry_run_result = node
            .call_api(method, &format!("{path}?dry_run=true"), body.clone())
            .expect(200)
            .json();
        assert_eq!(node.get_status(), before, "{line}");
        node.call_api(method, &format!("{path}?dry_run=false"), body)
            .generation();
        let changes = &node.get("/v1/history?limit=1").json()["entries"][0]["changes"];
        assert_eq!(
            dry_run_result,
            json!({"dry_run": true, "generation": before["generation"], "changes": changes})
        );
        assert_eq!(changes.as_array().unwrap().len(), count, "{line}");
    }
    node.call_api(
        "PATCH",
        "/v1/sites/a?dry_run",
        build_route_body("connector:none"),
    )
    .expect(409);
}

#[test]
fn a_mistyped_dry_run_does_not_write() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let send_request = |query| {
        node.call_api(
            "PATCH",
            &format!("/v1/sites/a?{query}"),
            build_route_body("10.0.0.1"),
        )
    };
    for query in [
        "dryrun=true",
        "dry-run=1",
        "dryRun=true",
        "DRY_RUN=true",
        "dry",
        "dry_run=ture",
        "dry_run=0&dry_run=1",
    ] {
        assert!(
            send_request(query).expect(422).text.contains("dry_run"),
            "{query}"
        );
    }
    for query in ["dry_run", "dry_run=True", "dry_run=1"] {
        assert_eq!(send_request(query).expect(200).json()["dry_run"], true);
    }
    assert_eq!(send_request("trace=1").expect(200).generation(), 1);
}

#[test]
fn a_409_or_413_identifies_its_operation_in_typed_fields() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let valid = build_operation("DELETE /v1/sites/a", Value::Null);
    for (line, body, status, reserved_name) in [
        (
            "PUT /v1/sites",
            json!({"a": "-", "PROXY": "-"}),
            409,
            json!("proxy"),
        ),
        (
            "PATCH /v1/sites/a",
            build_route_body("connector:none"),
            409,
            Value::Null,
        ),
        (
            "PATCH /v1/sites/a",
            build_route_body(&"a".repeat(1 << 20)),
            413,
            Value::Null,
        ),
    ] {
        let (method, path) = line.split_once(' ').unwrap();
        let alone = node
            .call_api(method, path, body.clone())
            .expect(status)
            .json();
        assert_eq!(alone.get("operation"), None);
        let operations = vec![valid.clone(), build_operation(line, body)];
        let operation = &post_batch(node, operations).expect(status).json()["operation"];
        assert_eq!(operation["index"], 1);
        assert_eq!(operation["reserved_name"], reserved_name);
        assert_eq!(operation["cause"], alone["detail"]);
    }
}
