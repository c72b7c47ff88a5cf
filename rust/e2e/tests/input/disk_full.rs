//! Full disks for shared memory, the cache and request bodies. The `cluster` suite tests a full
//! state disk.

use serde_json::json;
use waypost_e2e::{Origin, Response, SmallDisk, format_site_host, wait_until};

use crate::support::*;

#[test]
fn full_shared_memory_keeps_the_old_routes_through_a_reload_and_reports_the_cause() {
    let (cluster, _origin) = start_node_with_site();
    cluster.expect_errors(&["No space left on device"]);
    let node = &cluster.nodes[0];
    let disk = SmallDisk::install_at(node, &node.read_run_dir(), 64);
    disk.fill();
    // The worker touches some shared memory pages for the first time.
    assert_serves(node);

    let rejection = send_api_request(node, "PUT /v1/domains", build_domains(30_000))
        .expect(502)
        .text;
    assert!(
        rejection.contains("shared memory: No space left"),
        "{rejection}"
    );
    node.wait_for_problem("shared memory");
    assert_serves(node);
    node.reload();
    assert_serves(node);
    node.get("/healthz").expect(204);

    disk.free_space();
    wait_until("the stored write to go live", || {
        node.get("/v1/domains/1.test").status == 200
    });
    node.set_site("other", "-").expect(200);
    assert_serves(node);
}

#[test]
fn a_full_cache_disk_fails_no_request() {
    let (cluster, _shop) = start_node_with_site();
    let node = &cluster.nodes[0];
    let origin = Origin::serve("files", "127.0.0.1:0", None, |request, connection| {
        let bytes = request.target[1..].parse().unwrap();
        connection.respond(request, 200, &[], &"x".repeat(bytes))
    });
    let pool = json!({"addresses": [{"address": "127.0.0.1", "http_port": origin.address.port()}]});
    node.call_api("PUT", "/v1/connectors/files", pool)
        .expect(200);
    let rules = json!({"rules": [{"path_prefix": "/", "connector": "files", "cache": {"behavior": "override"}}]});
    node.call_api("PUT", "/v1/applications/files", rules)
        .expect(200);
    node.set_site("files", "application:files").expect(200);
    let fetch_cache_status = |bytes: usize| {
        let response = node.fetch_http(&format_site_host("files"), &format!("/{bytes}"));
        assert_eq!((response.status, response.text.len()), (200, bytes));
        response.header("X-Cache-Status").to_owned()
    };

    let disk = SmallDisk::install_at(node, &node.resolve_path("cache"), 40);
    disk.fill();
    for bytes in [10, 100_000, 3_000_000] {
        fetch_cache_status(bytes);
    }
    node.wait_for_log("responses are not cached");
    disk.free_space();
    wait_until("responses to be cached again", || {
        fetch_cache_status(11) == "HIT"
    });
    assert_eq!([(); 2].map(|()| fetch_cache_status(50 * MIB)), ["MISS"; 2]);
}

#[test]
fn a_full_disk_for_bodies_rejects_only_large_writes() {
    let (cluster, _origin) = start_node_with_site();
    cluster.expect_errors(&["No space left on device"]);
    let node = &cluster.nodes[0];
    let disk = SmallDisk::install_at(node, &node.resolve_path("temp/body"), 4);
    let replace_domains = || send_api_request(node, "PUT /v1/domains", build_domains(10_000));
    disk.fill();
    assert_rejected(node, 502, "disk for bodies is full", replace_domains);
    node.set_site("other", "-").expect(200);
    let upload = node.http_request("POST", &format_site_host("shop"), "/");
    Response::fetch(upload.body(vec![b'x'; MIB])).expect(200);
    disk.free_space();
    replace_domains().expect(200);
}
