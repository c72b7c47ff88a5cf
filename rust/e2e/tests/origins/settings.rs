//! A connector's defaults and limits. No request is sent to these addresses.

use serde_json::{Value, json};

use crate::support::*;

fn build_addresses(count: u8) -> Vec<Value> {
    let build_address = |number| json!({ "address": format!("127.0.2.{number}") });
    (1..=count).map(build_address).collect()
}

#[test]
fn a_stored_connector_has_the_defaults_and_round_trips() {
    let edge = EdgeFixture::start();
    let stored = edge.put_resource(
        "connectors/shop",
        json!({ "addresses": build_addresses(2) }),
    );
    let build_address = |ip| {
        json!({
            "address": ip, "http_port": 80, "https_port": 443, "server_role": "primary",
            "weight": 1, "active": true,
        })
    };
    let defaults = json!({
        "type": "http", "addresses": [build_address("127.0.2.1"), build_address("127.0.2.2")],
        "method": "round_robin", "max_retries": 20, "connection_timeout": 5,
        "read_write_timeout": 60, "retry_on_5xx": false, "host": "${host}", "path_prefix": null,
        "transport_policy": "preserve", "tls_verify": true, "proxy_protocol": false,
        "health_check": null,
    });
    assert_eq!(merge_json(stored.clone(), defaults), stored);
    assert_eq!(edge.put_resource("connectors/shop", stored.clone()), stored);

    let checked =
        json!({ "addresses": [build_primary(edge.allocate_address())], "health_check": {} });
    let defaults = json!({
        "path": "/", "interval": 2, "timeout": 1, "fall": 2, "rise": 2, "statuses": ["200-399"],
        "host": null,
    });
    assert_eq!(
        edge.put_resource("connectors/shop", checked)["health_check"],
        defaults
    );
}

#[test]
fn each_limit_is_accepted_and_a_value_beyond_it_gets_422() {
    let edge = EdgeFixture::start();
    let address = edge.allocate_address();
    let put_connector = |overrides| {
        let connector = merge_json(json!({ "addresses": [build_primary(address)] }), overrides);
        edge.call_api("PUT", "/v1/connectors/shop", connector)
    };
    let build_single_address =
        |overrides| json!([merge_json(build_addresses(1).remove(0), overrides)]);
    for (field, within, beyond) in [
        (
            "addresses",
            json!(build_addresses(64)),
            json!(build_addresses(65)),
        ),
        ("addresses", json!(build_addresses(1)), json!([])),
        (
            "addresses",
            build_single_address(json!({ "weight": 100 })),
            build_single_address(json!({ "weight": 101 })),
        ),
        (
            "addresses",
            build_single_address(json!({ "weight": 1 })),
            build_single_address(json!({ "weight": 0 })),
        ),
        (
            "addresses",
            build_single_address(json!({ "address": "[::1]" })),
            build_single_address(json!({ "address": "127.1" })),
        ),
        (
            "addresses",
            build_single_address(json!({ "max_open_requests": 1 })),
            build_single_address(json!({ "max_open_requests": 0 })),
        ),
        ("idle_timeout", json!(0), json!(3601)),
        ("max_retries", json!(20), json!(21)),
        ("connection_timeout", json!(300), json!(300.5)),
        ("read_write_timeout", json!(3600), json!(3601)),
        ("read_write_timeout", json!(0.001), json!(0)),
        ("host", json!("[::1]:8080"), json!("a.test\r\nX: y")),
        ("host", json!("a.test:8080"), json!("a.test:+80")),
        ("path_prefix", json!("/a"), json!("/a/..")),
        (
            "health_check",
            json!({ "interval": 3600 }),
            json!({ "fall": 0 }),
        ),
    ] {
        put_connector(json!({ field: within })).expect(200);
        let rejection = put_connector(json!({ field: beyond }));
        assert_eq!(rejection.status, 422, "{field}: {beyond}");
        assert!(rejection.text.contains(field), "{}", rejection.text);
    }
    let standby = build_single_address(json!({ "server_role": "backup" }));
    let rejection = put_connector(json!({ "method": "ip_hash", "addresses": standby })).expect(422);
    assert!(
        rejection.text.contains("\"code\":28005"),
        "{}",
        rejection.text
    );
}
