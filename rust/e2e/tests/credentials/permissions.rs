//! The permissions of an authenticated token. No traffic is sent to these routes.

use serde_json::{Value, json};
use waypost_e2e::{Node, Response};

use crate::support::*;

const PUBLIC_ADDRESS: &str = "2001:db8::1";

fn set_route(node: &Node, credential: &str, path: &str, target: &str) -> u16 {
    let body = json!({ "address": target });
    call_api_as(node, credential, &format!("PATCH /v1/{path}"), body).status
}

#[test]
fn a_scope_grants_access_only_to_its_resource() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    for (scope, allowed) in [
        ("*", "sites domains status"),
        ("site:*", "sites"),
        ("domain:*", "domains"),
        ("site:* domain:* metrics:read", "sites domains"),
        ("metrics:read", ""),
    ] {
        let token = signer.token_with(json!({"scope": scope, "sub": "password"}));
        let assert_access = |resource, line: &str, body, success| {
            let response = call_api_as(node, &token, line, body);
            if allowed.contains(resource) {
                assert_eq!(response.status, success, "{scope}: {line}");
            } else {
                let forbidden = (403, json!({"detail": "forbidden"}));
                assert_eq!(
                    (response.status, response.json()),
                    forbidden,
                    "{scope}: {line}"
                );
            }
        };
        assert_access("status", "GET /v1/cluster/status", Value::Null, 200);
        for map in ["sites", "domains"] {
            for (method, name, body, success) in [
                ("PUT", "", json!({}), 200),
                ("PATCH", "/a", json!({"address": PUBLIC_ADDRESS}), 200),
                ("GET", "", Value::Null, 200),
                ("GET", "/a", Value::Null, 200),
                ("DELETE", "/a", Value::Null, 204),
                ("GET", "/a", Value::Null, 404),
            ] {
                assert_access(map, &format!("{method} /v1/{map}{name}"), body, success);
            }
        }
    }
    assert_eq!(
        node.get("/v1/sites").generation(),
        6 * 3,
        "a rejected write advanced the generation"
    );
    node.wait_for_log(r#"forbidden: "password" lacks the scope site:*"#);
}

#[test]
fn a_constraint_limits_reads_and_writes_even_with_the_wildcard_scope() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let names = ["a-b", "a-z", "b-z", "shop", "shops"];
    let all: Value = names.iter().map(|&name| (name, PUBLIC_ADDRESS)).collect();
    for (noun, other) in [("site", "domains"), ("domain", "sites")] {
        for (constraint, permitted) in [
            (json!({"prefix": "a-"}), &["a-b", "a-z"][..]),
            (json!({"suffix": "-z"}), &["a-z", "b-z"]),
            (json!({"names": ["shop"]}), &["shop"]),
            (
                json!({"names": ["shop"], "prefix": "a-", "suffix": "-z"}),
                &["a-z", "shop"],
            ),
        ] {
            let map = format!("/v1/{noun}s");
            node.call_api("PUT", &map, all.clone()).expect(200);
            let token = signer.token_with(json!({"constraints": { noun: constraint }}));
            let send_request = |line: String, body| call_api_as(node, &token, &line, body);
            let actual = send_request(format!("GET {map}"), Value::Null).json();
            assert!(
                actual.as_object().unwrap().keys().eq(permitted),
                "{constraint}: {actual}"
            );
            send_request(format!("PUT {map}"), actual).expect(403);
            send_request(format!("PUT /v1/{other}"), json!({"any": PUBLIC_ADDRESS})).expect(200);
            for name in names {
                let statuses = [
                    send_request(format!("GET {map}/{name}"), Value::Null).status,
                    set_route(node, &token, &format!("{noun}s/{name}"), PUBLIC_ADDRESS),
                    send_request(format!("DELETE {map}/{name}"), Value::Null).status,
                ];
                let expected = if permitted.contains(&name) {
                    [200, 200, 204]
                } else {
                    [403; 3]
                };
                assert_eq!(statuses, expected, "{constraint}: {name}");
            }
            send_request(format!("GET {map}/absent"), Value::Null).expect(403);
        }
    }
}

#[test]
fn a_name_must_satisfy_the_constraint_before_and_after_normalization() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    for (constraint, sent, status) in [
        (json!({"prefix": "a-"}), "a-B", 200),
        (json!({"prefix": "a-"}), "%61-b", 200),
        (json!({"prefix": "a-"}), "A-b", 403),
        (json!({"prefix": "A-"}), "A-b", 403),
        (json!({"prefix": "a-"}), "a-bücher", 403),
        (json!({"suffix": ".test"}), "a.test.", 403),
        (json!({"suffix": "."}), "a.test.", 403),
        (json!({"names": ["a"]}), "%20a", 403),
    ] {
        let token = signer.token_with(json!({"constraints": {"domain": constraint}}));
        let response = set_route(
            &cluster.nodes[0],
            &token,
            &format!("domains/{sent}"),
            PUBLIC_ADDRESS,
        );
        assert_eq!(response, status, "{constraint}: {sent}");
    }
}

#[test]
fn a_local_target_or_a_site_port_requires_full_permissions() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let scoped = signer.token_with(json!({"scope": "site:* domain:*"}));
    let constrained = signer.token_with(json!({"constraints": {"site": {"prefix": "a"}}}));
    let local = "127.0.0.1 127.9.9.9:443 0.0.0.0 169.254.7.7 224.0.0.1 ::1 0:0:0:0:0:0:0:1 [::1] :: \
        FE80::1 ff02::1 ::ffff:127.0.0.1 ::ffff:7f00:1 ::127.0.0.1 64:ff9b::7f00:1";
    for limited in [&scoped, &constrained] {
        for path in ["sites/a", "domains/a"] {
            for target in local.split(' ') {
                assert_eq!(
                    set_route(node, limited, path, target),
                    403,
                    "{path} {target}"
                );
                assert_eq!(
                    set_route(node, &signer.token(), path, target),
                    200,
                    "{path} {target}"
                );
            }
            for target in ["connector:a", "application:a"] {
                assert_eq!(
                    set_route(node, limited, path, target),
                    403,
                    "{path} {target}"
                );
            }
        }
        assert_eq!(set_route(node, limited, "sites/a", "192.0.2.1:80"), 403);
        assert_eq!(set_route(node, limited, "sites/a", "-"), 200);
        assert_eq!(set_route(node, limited, "domains/a", "192.0.2.1:8443"), 200);
    }
    assert_eq!(
        set_route(node, &node.password, "sites/a", "192.0.2.1:80"),
        200
    );
}

#[test]
fn a_put_may_keep_but_not_create_an_entry_that_requires_full_permissions() {
    let (cluster, _server, signer) = start_cluster_with_key_server(3);
    cluster.wait_until_converged();
    let node = cluster.list_other_nodes(cluster.wait_for_leader())[0];
    let token = signer.token_with(json!({"scope": "site:*"}));
    let put_sites = |map| call_api_as(node, &token, "PUT /v1/sites", map);
    node.set_site("kept", "[::1]:8080").expect(200);

    put_sites(json!({"kept": "[::1]:8081"})).expect(403);
    put_sites(json!({"kept": "[::1]:8080", "copy": "[::1]:8080"})).expect(403);
    put_sites(json!({"KEPT": " [0::1]:8080", "new": PUBLIC_ADDRESS})).expect(200);
    let expected = json!({"kept": "[::1]:8080", "new": PUBLIC_ADDRESS});
    assert_eq!(cluster.wait_for_leader().get("/v1/sites").json(), expected);
    put_sites(json!({})).expect(200);
    put_sites(expected).expect(403);
}

#[test]
fn errors_are_reported_in_the_order_401_403_413_422_409() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    cluster.expect_errors(&["client intended to send too large"]);
    let node = &cluster.nodes[0];
    let [sites, domains] =
        ["site:*", "domain:*"].map(|scope| signer.token_with(json!({ "scope": scope })));
    // These requests never send their body, so a response shows that the node did not wait for it.
    for (line, length) in [
        ("PATCH /v1/sites/proxy", 2 << 20),
        ("PUT /v1/sites", 1 << 30),
    ] {
        for (credential, status) in [("wrong", 401), (&domains, 403), (&sites, 413)] {
            let head = format!(
                "{line} HTTP/1.0\r\nAuthorization: Bearer {credential}\r\n\
                 Content-Length: {length}\r\n\r\n"
            );
            let response = Response::fetch_raw(node.control_port, head).expect(status);
            assert!(response.json()["detail"].is_string());
        }
    }
    for (credential, target, status) in [
        ("wrong", "nowhere", 401),
        (&domains, "nowhere", 403),
        (&sites, "::1", 403),
        (&sites, "nowhere", 422),
        (&sites, PUBLIC_ADDRESS, 409),
    ] {
        assert_eq!(
            set_route(node, credential, "sites/proxy", target),
            status,
            "{target}"
        );
    }
    for (map, status) in [
        (
            json!({"proxy": PUBLIC_ADDRESS, "x": "nowhere", "y": "::1"}),
            403,
        ),
        (json!({"proxy": PUBLIC_ADDRESS, "x": "nowhere"}), 422),
        (json!({"proxy": PUBLIC_ADDRESS}), 409),
    ] {
        call_api_as(node, &sites, "PUT /v1/sites", map).expect(status);
    }
    call_api_as(node, "wrong", "GET /v1/nothing", Value::Null).expect(404);
    call_api_as(node, "wrong", "POST /v1/sites", Value::Null).expect(405);
    assert_eq!(node.get("/v1/sites").generation(), 0);
}
