//! ETags, If-Match and If-None-Match.

use std::sync::Barrier;
use std::thread;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node};

use crate::support::*;

fn get_etag(node: &Node, path: &str) -> String {
    let etag = node.get(path).expect(200).header("ETag").to_owned();
    assert!(etag.starts_with('"'), "{path}: {etag:?}");
    etag
}

#[test]
fn exactly_one_concurrent_conditional_write_succeeds_across_nodes() {
    let cluster = Cluster::start(3);
    cluster.nodes[0].set_site("erp", "10.0.0.0").expect(200);
    for round in 0..20 {
        cluster.wait_until_converged();
        let (etag, start) = (
            get_etag(&cluster.nodes[round % 3], "/v1/sites/erp"),
            Barrier::new(6),
        );
        // One writer sets the current target again.
        let write_route = |writer: usize| {
            start.wait();
            let body = build_route_body(&format!("10.0.0.{writer}"));
            call_api_with_header(
                &cluster.nodes[writer % 3],
                "PATCH /v1/sites/erp",
                ("If-Match", &etag),
                body,
            )
        };
        let mut responses: Vec<_> = thread::scope(|scope| {
            let writers: Vec<_> = (0..6)
                .map(|writer| scope.spawn(move || write_route(writer)))
                .collect();
            writers
                .into_iter()
                .map(|writer| writer.join().unwrap())
                .collect()
        });
        responses.sort_by_key(|response| response.status);
        let statuses: Vec<_> = responses.iter().map(|response| response.status).collect();
        assert_eq!(statuses, [200, 412, 412, 412, 412, 412]);
        cluster.wait_until_converged();
        let now = cluster.nodes[0].get("/v1/sites/erp");
        assert_eq!(
            (now.json(), now.header("ETag")),
            (responses[0].json(), responses[0].header("ETag"))
        );
        assert_eq!(now.generation(), round as u64 + 2);
    }
}

#[test]
fn an_etag_is_valid_until_its_resource_changes_even_if_it_changes_back() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.call_api("PUT", "/v1/connectors/files", json!({"type": "storage"}))
        .expect(200);
    for (line, first, second) in [
        (
            "PATCH /v1/sites/erp",
            build_route_body("10.0.0.1"),
            build_route_body("10.0.0.2"),
        ),
        ("PUT /v1/domains", json!({"a.test": "10.0.0.1"}), json!({})),
        (
            "PUT /v1/connectors/pool",
            build_connector("10.0.0.1"),
            build_connector("10.0.0.2"),
        ),
        (
            "PUT /v1/connectors/files/objects/a.json",
            json!(1),
            json!(2),
        ),
        (
            "PUT /v1/certificates/a.test",
            issue_certificate("a.test"),
            issue_certificate("a.test"),
        ),
    ] {
        let (method, path) = line.split_once(' ').unwrap();
        let send_request = |header: (&str, &str), body: &Value| {
            call_api_with_header(node, line, header, body.clone())
        };
        let create_resource = |status| send_request(("If-None-Match", "*"), &first).expect(status);
        if path != "/v1/domains" {
            send_request(("If-Match", "*"), &first).expect(412);
            create_resource(200);
        }
        create_resource(412);
        node.call_api(method, path, first.clone()).expect(200);

        let read_etag = get_etag(node, path);
        node.call_api(method, path, first.clone()).expect(200);
        node.set_site("other", format!("10.1.0.{}", line.len()))
            .expect(200);
        node.reload();
        assert_eq!(get_etag(node, path), read_etag, "{line}");
        let unchanged = call_api_with_header(
            node,
            &format!("GET {path}"),
            ("If-None-Match", &read_etag),
            Value::Null,
        );
        assert_eq!((unchanged.status, &*unchanged.text), (304, ""));

        let next =
            send_request(("If-Match", &format!("\"other\", W/{read_etag}")), &second).expect(200);
        let last =
            send_request(("If-Match", next.header("ETag").trim_matches('"')), &first).expect(200);
        for stale in [&*read_etag, next.header("ETag"), "junk", ""] {
            let rejected = send_request(("If-Match", stale), &second).expect(412);
            assert!(rejected.text.contains("read it again"), "{}", rejected.text);
        }
        assert_eq!(node.get(path).generation(), last.generation());
    }
}

#[test]
fn an_etag_from_another_cluster_matches_nothing() {
    let [local, foreign] = [(); 2].map(|()| Cluster::start(1));
    for cluster in [&local, &foreign] {
        cluster.nodes[0].set_site("erp", "10.0.0.1").expect(200);
    }
    let delete_site = |etag_source: &Cluster| {
        let etag = get_etag(&etag_source.nodes[0], "/v1/sites/erp");
        call_api_with_header(
            &local.nodes[0],
            "DELETE /v1/sites/erp",
            ("If-Match", &etag),
            Value::Null,
        )
        .status
    };
    assert_eq!([delete_site(&foreign), delete_site(&local)], [412, 204]);
}

#[test]
fn an_export_etag_guards_a_batch_or_a_rollback_and_409_precedes_412() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let build_set_operation = |target| json!({"operations": [build_operation("PATCH /v1/sites/erp", build_route_body(target))]});
    let read_etag = get_etag(node, "/v1/export");
    let send_request =
        |line, body| call_api_with_header(node, line, ("If-Match", &read_etag), body).status;
    assert_eq!(
        send_request("POST /v1/batch", build_set_operation("10.0.0.1")),
        200
    );
    assert_eq!(
        send_request("POST /v1/batch", build_set_operation("10.0.0.2")),
        412
    );
    assert_eq!(
        send_request("POST /v1/rollback", json!({"generation": 0})),
        412
    );
    assert_eq!(
        send_request("POST /v1/batch", build_set_operation("connector:none")),
        409
    );
    let dated = ("If-Unmodified-Since", "Sat, 01 Jan 2000 00:00:00 GMT");
    assert_eq!(
        call_api_with_header(
            node,
            "POST /v1/batch",
            dated,
            build_set_operation("10.0.0.3")
        )
        .expect(200)
        .generation(),
        2
    );
}

#[test]
fn an_operation_can_require_that_its_own_resource_is_unchanged() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("a", "-").expect(200);
    node.set_site("unrelated", "-").expect(200);
    let send_batch = |name: &str| {
        let mut write = build_operation(
            &format!("PATCH /v1/sites/{name}"),
            build_route_body("127.0.0.1"),
        );
        write["if_unchanged_since"] = 1.into();
        post_batch(node, [write])
    };
    for name in ["a", "new"] {
        assert_eq!(send_batch(name).expect(200).json()["operations"], 1);
        let expected = format!("/v1/sites/{name} has changed since generation 1");
        assert!(send_batch(name).expect(412).text.contains(&expected));
    }
}
