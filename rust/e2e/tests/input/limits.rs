//! The limits that are quick to reach, at the boundary and far beyond it.

use std::io::Cursor;

use reqwest::blocking::Body;
use waypost_e2e::Response;

use crate::support::*;

#[test]
fn a_body_is_limited_to_1_mib_with_or_without_content_length() {
    let (cluster, _origin) = start_node_with_site();
    let (node, line) = (&cluster.nodes[0], "PATCH /v1/sites/a");
    let build_body = |bytes| pad_json(r#"{"address": "-"}"#, bytes);
    let build_chunked_body = |bytes| Body::new(Cursor::new(build_body(bytes)));
    send_api_request(node, line, build_body(MIB)).expect(200);
    send_api_request(node, line, build_chunked_body(MIB)).expect(200);
    assert_rejected(node, 413, "1 MiB", || {
        send_api_request(node, line, build_body(MIB + 1))
    });
    for bytes in [MIB + 1, 20 * MIB] {
        assert_rejected(node, 413, "1 MiB", || {
            send_api_request(node, line, build_chunked_body(bytes))
        });
    }
}

#[test]
fn a_body_with_an_excessive_declared_length_is_rejected_before_it_is_sent() {
    let (cluster, _origin) = start_node_with_site();
    cluster.expect_errors(&["client intended to send too large"]);
    let node = &cluster.nodes[0];
    for (line, limit) in [
        ("POST /v1/purge", "1 MiB"),
        ("PUT /v1/domains", "256 MiB"),
        ("POST /v1/batch", "256 MiB"),
    ] {
        let sized = format_request_head(node, line, "Content-Length: 1000000000000\r\n");
        let chunked =
            format_request_head(node, line, "Transfer-Encoding: chunked\r\n") + "ffffffffff\r\na";
        for request in [sized, chunked] {
            assert_rejected(node, 413, limit, || {
                send_partial_request(node.control_port, &request)
            });
        }
    }
}

#[test]
fn an_application_has_at_most_200_rules() {
    let (cluster, _origin) = start_node_with_site();
    let node = &cluster.nodes[0];
    send_api_request(node, "PUT /v1/connectors/c", r#"{"type": "storage"}"#).expect(200);
    let put_rules = |count| {
        let build_rule = |_| r#"{"path_prefix": "/", "connector": "c"}"#.into();
        send_api_request(
            node,
            "PUT /v1/applications/a",
            join_items(r#"{"rules":["#, count, build_rule, "]}"),
        )
    };
    put_rules(200).expect(200);
    for count in [201, 20_000] {
        assert_rejected(node, 422, "1 to 200", || put_rules(count));
    }
}

#[test]
fn a_token_has_at_most_16_kib() {
    let (cluster, _origin) = start_node_with_site();
    let node = &cluster.nodes[0];
    let send_token = |bytes: usize| {
        let request = node.api_request("GET", "/v1/sites");
        Response::fetch(request.bearer_auth(format!("a.b.{}", "c".repeat(bytes - 4))))
    };
    send_token(16 << 10).expect(401);
    for bytes in [(16 << 10) + 1, 60_000] {
        assert_rejected(node, 413, "16 KiB", || send_token(bytes));
    }
}

#[test]
fn an_error_response_does_not_echo_a_long_value() {
    let (cluster, _origin) = start_node_with_site();
    let node = &cluster.nodes[0];
    let [long, longer] = [MIB / 2, 9 * MIB].map(|bytes| "\u{7f}".repeat(bytes));
    let operation = build_batch(1, |_| r#"{"method": "PUT", "path": "LONG"}"#.into());
    for (line, body, cause) in [
        ("PUT /v1/sites", r#"{"LONG": "-"}"#, "253 characters"),
        ("PUT /v1/sites", r#""LONG""#, "a string"),
        ("POST /v1/rollback", r#"{"generation": "LONG"}"#, "number"),
        (
            "PUT /v1/connectors/a",
            r#"{"health_check": {"LONG": 1}}"#,
            "unknown field",
        ),
        ("POST /v1/batch", &operation, "far longer"),
    ] {
        assert_rejected(node, 422, cause, || {
            send_api_request(node, line, body.replace("LONG", &long))
        });
    }
    let body = format!(r#"{{"operations": "{longer}"}}"#);
    assert_rejected(node, 413, "1 MiB", || {
        send_api_request(node, "POST /v1/batch", body)
    });
    let path = format!("/v1/sites/{}", "a".repeat(30_000));
    assert_rejected(node, 414, "24 KiB", || node.get(&path));
}
