//! Validation of each field, and the error location that a 422 reports.

use serde_json::{Value, json};
use waypost_e2e::Cluster;

use crate::support::*;

/// `invalid_values` maps each dotted field path in `valid` to values that must be rejected there.
fn assert_fields_rejected(line: &str, valid: Value, invalid_values: Value) {
    let fixture = ApplicationFixture::start(json!(false));
    let (node, (method, path)) = (fixture.node(), line.split_once(' ').unwrap());
    let generation = node
        .call_api(method, path, valid.clone())
        .expect(200)
        .generation();
    for (field_path, values) in invalid_values.as_object().unwrap() {
        let segment = |segment: &str| {
            segment
                .parse()
                .map_or(json!(segment), |index: usize| json!(index))
        };
        let loc: Vec<_> = ["body"]
            .into_iter()
            .chain(field_path.split('.'))
            .map(segment)
            .collect();
        for value in values.as_array().unwrap() {
            let mut body = valid.clone();
            *loc[1..]
                .iter()
                .fold(&mut body, |inner, segment| match segment.as_u64() {
                    Some(index) => &mut inner[index as usize],
                    None => &mut inner[segment.as_str().unwrap()],
                }) = value.clone();
            let response = node.call_api(method, path, body);
            let actual = (response.status, &response.json()["detail"][0]["loc"]);
            assert_eq!(actual, (422, &json!(loc)), "{value}: {}", response.text);
        }
    }
    assert_eq!(node.get("/v1/sites").generation(), generation);
}

#[test]
fn connector_errors_name_the_invalid_field() {
    let address = json!({"address": "127.0.0.1", "active": false});
    assert_fields_rejected(
        "PUT /v1/connectors/a",
        json!({"addresses": [address], "health_check": {"statuses": [200]}}),
        json!({
            "type": ["s3", "storage", null, {"http": null}],
            "addresses": [[], vec![&address; 65], "127.0.0.1"],
            "addresses.0": ["127.0.0.1", ["127.0.0.1", 80, 443, "primary", 1, false]],
            "addresses.0.address": ["", "127.0.0.1:80", "http://localhost", "127.1", "a b", 1],
            "addresses.0.http_port": [0, 65536, "80"],
            "addresses.0.https_port": [0, -1],
            "addresses.0.server_role": ["standby"],
            "addresses.0.weight": [0, 101, 1.5],
            "addresses.0.active": ["no"],
            "addresses.0.port": [80],
            "method": ["random"],
            "max_retries": [21, -1],
            "connection_timeout": [0, 300.5, "5"],
            "read_write_timeout": [-1, 3601],
            "retry_on_5xx": [1],
            "host": ["", "a b", "a\r\nX: y", "$host"],
            "path_prefix": ["a", "/a?b", "/a/../b"],
            "transport_policy": ["https"],
            "tls_verify": [null],
            "proxy_protocol": ["v2"],
            "health_check": [true, []],
            "health_check.path": ["healthz"],
            "health_check.interval": [0],
            "health_check.timeout": [0],
            "health_check.fall": [0],
            "health_check.rise": [101],
            "health_check.statuses": [[]],
            "health_check.statuses.0": [99, "400-200", "ok", true],
            "health_check.host": ["a b"],
            "name": ["a"],
        }),
    );
}

#[test]
fn application_errors_name_the_invalid_field() {
    let root = json!({"path_prefix": "/", "connector": "origin"});
    let mut rules = vec![root.clone(); 200];
    rules[1] = json!({"path_prefix": "/a", "cache": {}});
    assert_fields_rejected(
        "PUT /v1/applications/a",
        json!({"rules": rules}),
        json!({
            "rules": [[], vec![&root; 201], [{"path_prefix": "/a", "connector": "origin"}], [{"path_prefix": "/"}]],
            "rules.1": [["/a"], "/a"],
            "rules.1.path_prefix": ["", "static", "/a/*", "/a?b", "/%2e%2e/", format!("/{}", "ü".repeat(171))],
            "rules.1.connector": ["", "a.b", 1],
            "rules.1.cache": ["on", 60, []],
            "rules.1.cache.behavior": ["bypass", {"honor": null}],
            "rules.1.cache.max_age": [-1, 0.5, 31_536_001],
            "rules.1.cache.stale": ["300", 31_536_001],
            "rules.1.cache.ttl": [1],
            "page_set": ["", []],
        }),
    );
}

#[test]
fn page_set_errors_name_the_invalid_field() {
    let build_page = |code| json!({"code": code, "connector": "origin", "uri": "/"});
    assert_fields_rejected(
        "PUT /v1/page-sets/a",
        json!({"pages": [build_page(502), build_page(503)]}),
        json!({
            "pages": [[], {}],
            "pages.1.code": [200, 404, 500, 502, 600, "503"],
            "pages.1.connector": ["", null],
            "pages.1.uri": ["a.html", "/../a"],
            "pages.1.ttl": [0, "1d"],
            "pages.1.custom_status_code": [199, 204, 304, 600],
            "replace_origin_errors": ["yes"],
        }),
    );
}

#[test]
fn purge_errors_name_the_invalid_field() {
    assert_fields_rejected(
        "POST /v1/purge",
        json!({"hosts": [SHOP_HOST], "urls": [format!("http://{SHOP_HOST}")]}),
        json!({"hosts": [SHOP_HOST], "hosts.0": ["", "a b", 1], "urls.0": ["/a", SHOP_HOST, "ftp://a.test/"], "all": [true]}),
    );
}

#[test]
fn only_ip_hash_with_a_backup_has_an_error_code() {
    let cluster = Cluster::start(1);
    let get_violation = |path: &str, body| {
        let response = cluster.nodes[0].call_api("PUT", &format!("/v1/{path}"), body);
        response.expect(422).json()["detail"][0].clone()
    };
    let backup = json!({"address": "127.0.0.1", "server_role": "backup"});
    assert_eq!(
        get_violation(
            "connectors/a",
            json!({"method": "ip_hash", "addresses": [backup]})
        )["code"],
        28005
    );
    let missing = get_violation("page-sets/a", json!({"pages": [{"code": 502, "uri": "/"}]}));
    assert_eq!(missing["loc"], json!(["body", "pages", 0, "connector"]));
    assert_eq!(
        (&missing["type"], missing.get("code")),
        (&json!("missing"), None)
    );
    assert_eq!(
        get_violation("connectors/a.b", json!({"type": "storage"}))["loc"],
        json!(["path", "name"])
    );
}
