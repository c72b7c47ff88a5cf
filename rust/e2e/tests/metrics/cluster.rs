//! `/v1/traffic` and health over several nodes.

use std::fs;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, Response, format_site_host, wait_for};

use crate::applications::{build_connector, put_resource};
use crate::credentials::{call_api_as, start_cluster_with_key_server};
use crate::support::*;
use crate::traffic::{IPV4, SHOP_HOST};

/// Retries until `missing_nodes` equals `missing`, since a live node may time out under CPU load.
fn wait_for_query(node: &Node, path: &str, missing: Value) -> Value {
    wait_for("the expected nodes to respond", || {
        let response = node.get(path).expect(200).json();
        (response["missing_nodes"] == missing).then_some(response)
    })
}

#[test]
fn a_failover_shows_on_any_node_and_a_dead_node_is_named() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream", "connect() failed"]);
    let [first, second, third] = &cluster.nodes[..] else {
        unreachable!()
    };
    let ports = [cluster.allocate_port(), cluster.allocate_port()];
    let [primary, standby] = ports.map(|port| Origin::start_at("origin", (IPV4, port)));
    put_resource(
        first,
        "connectors/shop",
        build_failover_connector(ports[0], ports[1]),
    );
    put_resource(first, "connectors/cart", build_connector(&[ports[1]]));
    first.set_site("shop", "connector:shop").expect(200);
    first.set_site("cart", "connector:cart").expect(200);
    cluster.wait_until_converged();

    for node in &cluster.nodes {
        node.fetch_http(SHOP_HOST, "/").expect(200);
        node.fetch_http(&format_site_host("cart"), "/").expect(200);
    }
    let baseline = wait_for_query(first, "/v1/traffic", json!([]));
    assert_eq!(baseline["summary"]["error_rate_while_moving"], Value::Null);
    assert_eq!(baseline["statuses"]["200"].as_array().unwrap().len(), 360);
    drop(primary);
    second.fetch_http(SHOP_HOST, "/").expect(200);

    let health = wait_for_query(third, "/v1/connectors/shop/health", json!([]));
    let get_states =
        |node: &Node| [0, 1].map(|n| health["nodes"][&node.node_id][n]["state"].clone());
    assert_eq!(get_states(first), ["up", "up"]);
    assert_eq!(get_states(second), ["down", "up"]);
    let all = wait_for_query(first, "/v1/health?limit=1", json!([]));
    assert_eq!((&all["total"], &all["unhealthy"]), (&json!(2), &json!(1)));
    let list_connectors = |query| {
        let all = wait_for_query(first, &format!("/v1/health{query}"), json!([]));
        Vec::from_iter(all["connectors"].as_object().unwrap().keys().cloned())
    };
    assert_eq!(list_connectors("?limit=1"), ["shop"]);
    assert_eq!(list_connectors("?unhealthy=true"), ["shop"]);
    assert_eq!(list_connectors("?prefix=CA"), ["cart"]);
    assert_eq!(list_connectors(""), ["cart", "shop"]);

    drop(standby);
    third.fetch_http(SHOP_HOST, "/").expect(502);
    let origins = json!({ports[0].to_string(): 3, ports[1].to_string(): 1});
    let statuses = json!({"200": 4, "502": 1});
    let expected =
        json!({"statuses": statuses, "origins": origins, "failovers": 2, "error_pages": 1});
    assert_totals(first, "?host=shop", expected);
    let shop_traffic = wait_for_query(second, "/v1/traffic?host=shop", json!([]));
    let summary = &shop_traffic["summary"];
    assert_eq!(summary["success_share"], 0.8);
    let moving = summary["requests_while_moving"].as_f64().unwrap();
    assert_eq!(summary["error_rate_while_moving"], 1.0 / moving);
    assert_eq!(shop_traffic["origins"][1]["server_role"], "backup");
    let recent = wait_for_query(first, &format!("/v1/traffic?since={}", i64::MAX), json!([]));
    assert_eq!(recent["failovers"].as_array().unwrap().len(), 1);

    third.kill();
    let remaining = wait_for_query(first, "/v1/traffic?host=shop", json!([third.node_id]));
    assert_eq!(remaining["nodes"], json!([first.node_id, second.node_id]));
    assert_eq!(remaining["summary"]["requests"], 3);
    wait_for_query(second, "/v1/health", json!([third.node_id]));
    wait_for_query(second, "/v1/connectors/shop/health", json!([third.node_id]));
}

#[test]
fn one_node_is_not_counted_as_another() {
    let cluster = Cluster::start(3);
    let [first, second, third] = &cluster.nodes[..] else {
        unreachable!()
    };
    third.kill();
    // Every node serves the shared name.
    let node_address = format!("{}:{}", format_site_host(&third.node_id), third.https_port);
    let shared = format!("{}:{}", format_site_host("proxy"), second.https_port);
    let config = fs::read_to_string(&first.config).unwrap();
    assert!(config.contains(&node_address));
    fs::write(&first.config, config.replace(&node_address, &shared)).unwrap();
    first.reload();
    second.fetch_http(SHOP_HOST, "/").expect(404);
    assert_converges_to(json!({"404": 1}), || {
        get_totals(first, "")["statuses"].take()
    });
    wait_for_query(first, "/v1/traffic", json!([third.node_id]));

    let path = "/internal/survey?question=%7B%22unhealthy%22:%7B%22prefix%22:%22%22%7D%7D";
    let build_request = || second.https_request("GET", &format_site_host(&second.node_id), path);
    Response::fetch(build_request()).expect(401);
    Response::fetch(build_request().header("X-Atlas-Cluster-Password", "guess")).expect(401);
    assert_metrics(
        second,
        &[(r#"refused_credentials_total{reason="cluster_password"}"#, 2)],
    );
}

#[test]
fn a_host_that_is_not_counted_is_rejected_with_the_reason() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("direct", "127.0.0.1:9").expect(200);
    for (query, status, reason) in [
        ("host=direct", 404, "connector or an application"),
        ("host=typo.example.com", 404, "there is no domain"),
        ("host=*.example.com", 422, "wildcards"),
        ("since=yesterday", 422, "whole number"),
    ] {
        let response = node.get(&format!("/v1/traffic?{query}")).expect(status);
        assert!(response.text.contains(reason), "{}", response.text);
    }
}

#[test]
fn a_scoped_token_cannot_read_traffic_or_health() {
    let (cluster, _keys, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    put_resource(node, "connectors/shop", build_connector(&[9]));
    node.set_site("shop", "connector:shop").expect(200);
    let get_status_as = |claims: &Value, path| {
        let token = signer.token_with(claims.clone());
        call_api_as(node, &token, &format!("GET {path}"), Value::Null).status
    };
    let scraper = json!({"scope": "metrics:read"});
    let tenant = json!({"scope": "site:*"});
    for path in [
        "/v1/traffic",
        "/v1/traffic?host=shop",
        "/v1/health",
        "/v1/connectors/shop/health",
    ] {
        assert_eq!(get_status_as(&json!({}), path), 200, "{path}");
        assert_eq!(get_status_as(&scraper, path), 403, "{path}");
        assert_eq!(get_status_as(&tenant, path), 403, "{path}");
    }
    let constrained = json!({"constraints": {"site": {"names": ["shop"]}}});
    assert_eq!(get_status_as(&constrained, "/v1/traffic?host=shop"), 403);
    for (claims, expected) in [(&scraper, 200), (&tenant, 403), (&constrained, 403)] {
        assert_eq!(get_status_as(claims, "/metrics"), expected, "{claims}");
    }
    assert_eq!(get_status_as(&tenant, "/v1/traffic?host=absent"), 403);
    assert_eq!(get_status_as(&tenant, "/v1/connectors/absent/health"), 403);
    assert_metrics(
        node,
        &[(r#"refused_credentials_total{reason="forbidden"}"#, 13)],
    );
}
