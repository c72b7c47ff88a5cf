//! Calls every documented operation, and compares the responses with the document.

use rcgen::generate_simple_self_signed;
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Response};

use crate::iter_entries;

const DOMAIN: &str = "www.customer.test";

/// Returns the write that creates each route and resource, as its method, path and body.
fn list_seed_writes() -> Vec<(&'static str, String, Value)> {
    let pair = generate_simple_self_signed([DOMAIN.into()]).unwrap();
    let certificate = json!({"fullchain_pem": pair.cert.pem(), "private_key_pem": pair.signing_key.serialize_pem()});
    let page = json!({"code": 502, "connector": "a", "uri": "/a.html"});
    let rule = json!({"path_prefix": "/", "connector": "a"});
    vec![
        ("PUT", "/v1/connectors/a".into(), json!({"type": "storage"})),
        ("PUT", "/v1/connectors/a/objects/a.html".into(), json!("a")),
        ("PUT", "/v1/page-sets/a".into(), json!({"pages": [page]})),
        ("PUT", "/v1/applications/a".into(), json!({"rules": [rule]})),
        ("PUT", format!("/v1/certificates/{DOMAIN}"), certificate),
        ("PUT", "/v1/sites".into(), json!({"a": "::1", "b": "::1"})),
        (
            "PUT",
            "/v1/domains".into(),
            json!({DOMAIN: "::1", "b.test": "::1"}),
        ),
        ("PATCH", "/v1/sites/a".into(), json!({"address": "::1"})),
        (
            "PATCH",
            format!("/v1/domains/{DOMAIN}"),
            json!({"address": "::1"}),
        ),
    ]
}

fn fill_template(template: &str) -> String {
    let is_domain = template.contains("/domains/") || template.contains("/certificates/");
    template
        .replace("{name}", if is_domain { DOMAIN } else { "a" })
        .replace("{path}", "a.html")
}

/// Returns the head of the response, since the body of a watch never ends.
fn send_request(
    node: &Node,
    method: &str,
    path: &str,
    body: &Value,
    header: Option<(&str, &str)>,
) -> Response {
    let mut request = node.api_request(method, path).bearer_auth(&node.password);
    if let Some((name, value)) = header {
        request = request.header(name, value);
    }
    let response = request.json(body).send().unwrap();
    Response {
        status: response.status().as_u16(),
        headers: response.headers().clone(),
        text: format!("{method} {path} {header:?}"),
    }
}

#[test]
fn each_operation_is_routed_and_documents_304_412_and_link_exactly_where_it_sends_them() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let mut writes = list_seed_writes();
    for (method, path, body) in &writes {
        node.call_api(method, path, body.clone()).expect(200);
    }
    let deletion = json!({"method": "DELETE", "path": "/v1/sites/a"});
    writes.extend([
        (
            "POST",
            "/v1/batch".into(),
            json!({"operations": [deletion]}),
        ),
        ("POST", "/v1/purge".into(), json!({"hosts": [DOMAIN]})),
        ("POST", "/v1/revert".into(), json!({"generation": 8})),
        ("POST", "/v1/rollback".into(), json!({"generation": 8})),
        (
            "POST",
            "/v1/cluster/recovery".into(),
            json!({"node_id": node.node_id}),
        ),
    ]);
    // Unlike `a`, nothing references this connector, so it can be deleted.
    node.call_api("PUT", "/v1/connectors/b", json!({"type": "storage"}))
        .expect(200);

    let document = node.get("/docs/swagger.json").json();
    let mut operation_count = 0;
    for (template, operations) in iter_entries(&document["paths"]) {
        for (method, operation) in iter_entries(operations) {
            let (method, responses) = (method.to_uppercase(), &operation["responses"]);
            let path = match operation["operationId"].as_str().unwrap() {
                "delete_connector" => "/v1/connectors/b".into(),
                _ => fill_template(template),
            };
            let write = writes.iter().find(|it| (it.0, &it.1) == (&method, &path));
            let body = write.map_or(&Value::Null, |write| &write.2);
            let send = |query: &str, header| {
                send_request(node, &method, &format!("{path}?{query}"), body, header)
            };
            let query = format!("dry_run=true&url={DOMAIN}");

            // A cluster that has a leader refuses a recovery.
            let is_recovery = operation["tags"][0] == "Recovery";
            let response = send(&query, None);
            let status = response.status;
            assert!(
                if is_recovery {
                    status == 409
                } else {
                    status < 300
                },
                "{response:?}"
            );
            assert!(responses[status.to_string()].is_object(), "{response:?}");

            for (header, status) in [
                (("If-None-Match", "*"), 304),
                (("If-Match", "\"old\""), 412),
            ] {
                let response = send(&query, Some(header));
                let is_documented = responses[status.to_string()].is_object();
                assert_eq!(response.status == status, is_documented, "{response:?}");
            }

            let response = send(&format!("{query}&limit=1"), None);
            let is_documented = responses["200"]["headers"]["Link"].is_object();
            assert_eq!(
                response.headers.contains_key("Link"),
                is_documented,
                "{response:?}"
            );
            operation_count += 1;
        }
    }
    assert!(operation_count >= 40, "{operation_count}");
}
