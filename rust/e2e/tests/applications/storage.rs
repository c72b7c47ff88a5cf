//! Storage connectors and their objects.

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Response};

use crate::support::*;

#[test]
fn objects_are_served_by_every_node_and_are_downloads_through_the_api() {
    let cluster = Cluster::start(3);
    let node = &cluster.nodes[0];
    put_resource(node, "connectors/files", json!({"type": "storage"}));
    node.set_site("shop", "connector:files").expect(200);
    put_object(node, "files/objects/index.html", "text/html", PAGE_BODY)
        .expect(200)
        .generation();
    put_object(node, "files/objects/a/b%20%C3%BC.css", "", "").expect(200);
    for node in &cluster.nodes {
        let (index, style) = (
            node.fetch_https(SHOP_HOST, "/?a"),
            node.fetch_http(SHOP_HOST, "/a/b%20ü.css"),
        );
        assert_eq!(
            (index.status, &*index.text, index.header("Content-Type")),
            (200, PAGE_BODY, "text/html")
        );
        assert_eq!(index.header("Content-Disposition"), "");
        assert_eq!(
            (style.status, style.header("Content-Type")),
            (200, "text/css; charset=utf-8")
        );
        let download = node
            .get("/v1/connectors/files/objects/index.html")
            .expect(200);
        assert_eq!(
            (&*download.text, download.header("Content-Disposition")),
            (PAGE_BODY, "attachment")
        );
    }
    let listed = node.get("/v1/connectors/files/objects").json();
    assert_eq!(
        listed["/index.html"],
        json!({"content_type": "text/html", "size": PAGE_BODY.len()})
    );
    let post = Response::fetch(node.http_request("POST", SHOP_HOST, "/").body("x")).expect(405);
    assert_eq!(post.header("Allow"), "GET, HEAD");
    for path in ["/absent", "/%ff", &"/long".repeat(200)] {
        node.fetch_http(SHOP_HOST, path).expect(404);
    }
    node.call_api(
        "DELETE",
        "/v1/connectors/files/objects/index.html",
        Value::Null,
    )
    .expect(204);
    node.get("/v1/connectors/files/objects/index.html")
        .expect(404);
    cluster.nodes[2].fetch_http(SHOP_HOST, "/").expect(404);
}

#[test]
fn objects_require_a_storage_connector_and_are_deleted_with_it() {
    let fixture = ApplicationFixture::start(json!(false));
    let node = fixture.node();
    put_object(node, "absent/objects/a", "", "x").expect(404);
    assert!(
        put_object(node, "origin/objects/a", "", "x")
            .expect(409)
            .text
            .contains("origin")
    );
    put_resource(node, "connectors/files", json!({"type": "storage"}));
    for (path, content_type, location) in [
        (&*"a".repeat(190), "", "path"),
        ("a%2f..%2fb", "", "path"),
        ("a", "html", "header"),
    ] {
        let rejection =
            put_object(node, &format!("files/objects/{path}"), content_type, "x").expect(422);
        assert_eq!(rejection.json()["detail"][0]["loc"][0], location);
    }
    put_object(node, "files/objects/a", "", "x").expect(200);
    let rejection = node
        .call_api(
            "PUT",
            "/v1/connectors/files",
            build_connector(&[fixture.port]),
        )
        .expect(409);
    assert!(rejection.text.contains("files/a"), "{rejection:?}");
    node.call_api("DELETE", "/v1/connectors/files", Value::Null)
        .expect(204);
    put_resource(node, "connectors/files", json!({"type": "storage"}));
    assert_eq!(node.get("/v1/connectors/files/objects").json(), json!({}));
}

#[test]
fn objects_are_limited_to_1_mib_each_and_64_mib_in_total() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    put_resource(node, "connectors/files", json!({"type": "storage"}));
    node.set_site("shop", "connector:files").expect(200);
    let store_object = |name: usize, bytes| {
        put_object(
            node,
            &format!("files/objects/{name}"),
            "",
            vec![b'x'; bytes],
        )
    };
    assert!(
        store_object(0, (1 << 20) + 1)
            .expect(413)
            .text
            .contains("1 MiB")
    );
    for name in 0..64 {
        store_object(name, 1 << 20).expect(200);
    }
    assert!(store_object(64, 1).expect(422).text.contains("64 MiB"));
    store_object(0, (1 << 20) - 1).expect(200);
    store_object(64, 1).expect(200);
    assert_eq!(node.fetch_http(SHOP_HOST, "/63").text.len(), 1 << 20);
}
