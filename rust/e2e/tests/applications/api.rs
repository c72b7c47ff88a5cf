//! The API of connectors, page sets, applications and certificates. All stored addresses are
//! loopback.

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, wait_until};

use crate::certificates::issue_valid_certificate;
use crate::credentials::{call_api_as, start_cluster_with_key_server};
use crate::support::*;

/// Returns one resource of each kind, in dependency order.
fn list_sample_resources() -> [(&'static str, &'static str, Value); 5] {
    let page = json!({"code": 502, "connector": "Pages", "uri": format!("/{}", "ü".repeat(170))});
    let mut application = build_application(json!(true));
    application["page_set"] = json!("down");
    [
        (
            "connectors",
            "origin",
            json!({"addresses": [{"address": "127.0.0.1", "active": false}], "connection_timeout": 0.25, "health_check": {}}),
        ),
        ("connectors", "pages", json!({"type": "storage"})),
        ("page-sets", "down", json!({"pages": [page]})),
        ("applications", "shop", application),
        (
            "certificates",
            "www.customer.test",
            issue_valid_certificate("www.customer.test"),
        ),
    ]
}

fn get_all_resources(node: &Node) -> [Value; 5] {
    [
        "connectors",
        "page-sets",
        "applications",
        "certificates",
        "connectors/pages/objects",
    ]
    .map(|path| node.get(&format!("/v1/{path}")).expect(200).json())
}

#[test]
fn stored_resources_have_defaults_replicate_and_round_trip() {
    let cluster = Cluster::start(3);
    let nodes = &cluster.nodes;
    for (collection, name, body) in list_sample_resources() {
        let path = format!("{collection}/{name}");
        let first = put_resource(&nodes[0], &path, body);
        for node in nodes {
            assert_eq!(node.get(&format!("/v1/{path}")).json(), first.json());
            assert_eq!(
                node.get(&format!("/v1/{collection}")).json()[name],
                first.json()
            );
        }
        let again = put_resource(&nodes[1], &path, first.json());
        assert_eq!(
            (again.json(), again.generation()),
            (first.json(), first.generation() + 1)
        );
    }
    let [connectors, page_sets, applications, ..] = get_all_resources(&nodes[2]);
    let address = json!({"address": "127.0.0.1", "http_port": 80, "https_port": 443, "server_role": "primary", "weight": 1, "active": false});
    let check = json!({"path": "/", "interval": 2, "timeout": 1, "fall": 2, "rise": 2, "statuses": ["200-399"], "host": null});
    let expected = json!({
        "type": "http", "addresses": [address], "method": "round_robin", "max_retries": 20,
        "connection_timeout": 0.25, "read_write_timeout": 60, "retry_on_5xx": false, "host": "${host}",
        "path_prefix": null, "transport_policy": "preserve", "tls_verify": true, "proxy_protocol": false,
        "health_check": check,
    });
    assert_eq!(connectors["origin"], expected);
    assert_eq!(
        applications["shop"]["rules"][0]["cache"],
        json!({"behavior": "honor", "max_age": 60, "stale": 300})
    );
    assert_eq!(page_sets["down"]["pages"][0]["ttl"], 300);
    for (collection, name, _) in list_sample_resources().into_iter().rev() {
        let path = format!("/v1/{collection}/{name}");
        nodes[0]
            .call_api("DELETE", &path, Value::Null)
            .expect(204)
            .generation();
        nodes[2].get(&path).expect(404);
    }
}

#[test]
fn a_conflict_names_the_resource_that_is_missing_or_in_use() {
    let fixture = ApplicationFixture::start(json!(false));
    fixture.install_page_set(&[(502, 503)], false);
    let node = fixture.node();
    let build_page_set = |code, connector| json!({"pages": [{"code": code, "connector": connector, "uri": "/"}], "replace_origin_errors": true});
    let build_application_with_pages =
        |name| json!({"rules": [{"path_prefix": "/", "connector": "origin"}], "page_set": name});
    put_resource(node, "page-sets/own", build_page_set(503, "origin"));
    let generation = node.get("/v1/sites").generation();
    for (line, body, cause) in [
        (
            "PUT applications/a",
            json!({"rules": [{"path_prefix": "/", "connector": "absent"}]}),
            "connector \"absent\"",
        ),
        (
            "PUT applications/a",
            build_application_with_pages("absent"),
            "page set \"absent\"",
        ),
        (
            "PUT page-sets/a",
            build_page_set(502, "absent"),
            "connector \"absent\"",
        ),
        (
            "PATCH sites/a",
            json!({"address": "application:absent"}),
            "application:absent",
        ),
        (
            "PUT domains",
            json!({"a.test": "connector:absent"}),
            "connector:absent",
        ),
        (
            "DELETE connectors/origin",
            Value::Null,
            "application \"shop\"",
        ),
        ("DELETE connectors/pages", Value::Null, "page set \"down\""),
        ("DELETE page-sets/down", Value::Null, "application \"shop\""),
        ("DELETE applications/shop", Value::Null, "site \"shop\""),
        (
            "PUT applications/a",
            build_application_with_pages("own"),
            "503 page from the connector \"origin\"",
        ),
        (
            "PUT page-sets/down",
            build_page_set(502, "origin"),
            "502 page from the connector \"origin\"",
        ),
        (
            "POST purge",
            json!({"hosts": ["absent.test"]}),
            "\"absent.test\" has no route",
        ),
    ] {
        let response =
            call_api_as(node, &node.password, &line.replace(' ', " /v1/"), body).expect(409);
        assert!(
            response.json()["detail"].as_str().unwrap().contains(cause),
            "{line}: {response:?}"
        );
    }
    assert_eq!(node.get("/v1/sites").generation(), generation);
    put_resource(node, "page-sets/down", build_page_set(404, "origin"));
}

#[test]
fn resource_routes_require_full_permissions() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let mut lines = vec![
        "POST /v1/purge".to_owned(),
        "GET /v1/connectors/pages/health".to_owned(),
    ];
    for (collection, name, body) in list_sample_resources() {
        let path = format!("/v1/{collection}/{name}");
        call_api_as(node, &signer.token(), &format!("PUT {path}"), body).expect(200);
        lines.push(format!("GET /v1/{collection}"));
        lines.extend(["GET", "PUT", "DELETE"].map(|method| format!("{method} {path}")));
    }
    lines.extend(
        ["GET", "PUT", "DELETE"].map(|method| format!("{method} /v1/connectors/pages/objects/a")),
    );
    let constrained = json!({"constraints": {"site": {"prefix": "s"}}});
    for token in
        [json!({"scope": "site:* domain:*"}), constrained].map(|claims| signer.token_with(claims))
    {
        for line in &lines {
            assert_eq!(
                call_api_as(node, &token, line, Value::Null).status,
                403,
                "{line}"
            );
            assert_eq!(
                call_api_as(node, "wrong", line, Value::Null).status,
                401,
                "{line}"
            );
        }
        call_api_as(
            node,
            &token,
            "PATCH /v1/sites/shop",
            json!({"address": "application:shop"}),
        )
        .expect(403);
    }
}

#[test]
fn resources_survive_a_restart_from_the_log_and_from_a_snapshot() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    for (collection, name, body) in list_sample_resources() {
        put_resource(node, &format!("{collection}/{name}"), body);
    }
    node.set_site("shop", "application:shop").expect(200);
    node.set_site("files", "connector:pages").expect(200);
    let get_state_bytes = || {
        let files = node.state_dir.read_dir().unwrap().flatten();
        files
            .filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum::<u64>()
    };
    for writes in [1, 16] {
        for _ in 0..writes {
            put_object(node, "pages/objects/big", "", vec![b'x'; 1 << 20]).expect(200);
        }
        wait_until("the log to be shorter than what was written", || {
            get_state_bytes() < 12 << 20
        });
        put_object(node, "pages/objects/last", "", writes.to_string()).expect(200);
        let before = get_all_resources(node);
        node.kill();
        std::fs::remove_dir_all(node.read_run_dir()).unwrap();
        node.start();
        node.wait_until_ready();
        assert_eq!(get_all_resources(node), before);
        assert_eq!(
            node.fetch_http("files.waypost.localhost", "/last").text,
            writes.to_string()
        );
        node.call_api("DELETE", "/v1/applications/shop", Value::Null)
            .expect(409);
    }
}
