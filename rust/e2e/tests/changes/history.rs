//! History and rollback.

use serde_json::{Map, Value, json};
use waypost_e2e::{Cluster, Origin, format_site_host, wait_until};

use crate::support::*;

#[test]
fn every_node_returns_the_same_history_after_a_restart_without_keys() {
    let cluster = Cluster::start(3);
    let (node, pair) = (&cluster.nodes[0], issue_certificate("a.test"));
    node.set_site("erp", "10.0.0.1").expect(200);
    node.call_api("PUT", "/v1/sites", json!({"erp": "10.0.0.2", "new": "-"}))
        .expect(200);
    node.set_site("new", "-").expect(200);
    let stored = node
        .call_api("PUT", "/v1/certificates/a.test", pair)
        .expect(200)
        .json();
    node.call_api("DELETE", "/v1/certificates/a.test", Value::Null)
        .expect(204);
    cluster.wait_until_converged();
    let response = node.get("/v1/history").expect(200);
    assert!(!response.text.contains("PRIVATE KEY"));
    let history = response.json();
    let collect_field = |name| {
        history["entries"]
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry[name].clone())
            .collect::<Value>()
    };
    assert_eq!(collect_field("generation"), json!([5, 4, 3, 2, 1]));
    assert_eq!(collect_field("subject"), json!(vec!["password"; 5]));
    let times = [4, 0].map(|index| collect_field("time")[index].as_str().unwrap()[..19].to_owned());
    assert!("2025" < &*times[0] && times[0] <= times[1], "{times:?}");
    let expected = json!([
        [build_change("/v1/certificates/a.test", stored.clone(), ())],
        [build_change("/v1/certificates/a.test", (), stored)],
        [],
        [
            build_change("/v1/sites/erp", "10.0.0.1", "10.0.0.2"),
            build_change("/v1/sites/new", (), "-")
        ],
        [build_change("/v1/sites/erp", (), "10.0.0.1")],
    ]);
    assert_eq!(collect_field("changes"), expected);

    let list_generations = |query| {
        let entries =
            node.get(&format!("/v1/history?{query}")).expect(200).json()["entries"].take();
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["generation"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(list_generations("limit=2&before=4"), [3, 2]);
    assert_eq!(list_generations("resource=/v1/sites/ERP"), [2, 1]);
    assert_eq!(list_generations("resource=/v1/sites/er"), [0; 0]);
    assert_eq!(
        list_generations("resource=/v1/certificates/a.test&limit=1"),
        [5]
    );
    node.get("/v1/history?resource=erp").expect(422);

    cluster.nodes.iter().for_each(|node| node.kill());
    cluster.nodes.iter().for_each(|node| node.start());
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(node.get("/v1/history").json(), history);
    }
}

#[test]
fn deleting_100_000_sites_and_its_rollback_can_both_be_rolled_back() {
    let (cluster, origin) = (Cluster::start(3), Origin::start("origin"));
    let (node, target) = (&cluster.nodes[0], origin.address.to_string());
    let sites: Map<_, _> = (0..100_000)
        .map(|n| (format!("s{n}"), json!(target)))
        .collect();
    let valid_generation = node
        .call_api("PUT", "/v1/sites", sites.into())
        .expect(200)
        .generation();
    let digest = node.get_status()["digest"].take();
    let emptied = node
        .call_api("PUT", "/v1/sites", json!({}))
        .expect(200)
        .generation();
    node.set_site("since", "10.0.0.1").expect(200);
    node.fetch_http(&format_site_host("s77777"), "/")
        .expect(404);
    let entry = &node.get("/v1/history?brief=true").json()["entries"][1];
    assert_eq!(
        (&entry["omitted"], &entry["changes"][0]),
        (&json!(99_990), &build_change("/v1/sites/s0", target, ()))
    );

    // This node has the history only from a snapshot.
    let last = &cluster.nodes[2];
    last.destroy();
    last.start();
    last.wait_until_ready();
    assert_eq!(
        roll_back(last, valid_generation).expect(200).json(),
        json!({"generation": 4, "rolled_back_to": valid_generation})
    );
    cluster.wait_until_converged();
    assert_eq!(node.get_status()["digest"], digest);
    for node in &cluster.nodes {
        assert_eq!(
            node.fetch_http(&format_site_host("s77777"), "/")
                .expect(200)
                .origin(),
            "origin"
        );
    }
    let entry = &node.get("/v1/history?limit=1").json()["entries"][0];
    assert_eq!(
        (
            &entry["rolled_back_to"],
            entry["changes"].as_array().unwrap().len()
        ),
        (&json!(valid_generation), 100_001)
    );
    roll_back(node, emptied + 1).expect(200);
    assert_eq!(node.get("/v1/sites").json(), json!({"since": "10.0.0.1"}));
    assert!(
        roll_back(node, 6)
            .expect(422)
            .text
            .contains("the latest generation is 5")
    );
}

#[test]
fn a_generation_evicted_from_the_history_gets_410() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.call_api("PUT", "/v1/connectors/files", json!({"type": "storage"}))
        .expect(200);
    // Each record holds the object before and after.
    for round in 0..34 {
        node.call_api(
            "PUT",
            "/v1/connectors/files/objects/a",
            json!(
                round
                    .to_string()
                    .repeat(1_000_000 / round.to_string().len())
            ),
        )
        .expect(200);
    }
    node.call_api("DELETE", "/v1/connectors/files", Value::Null)
        .expect(204);
    let oldest = node.get("/v1/history?limit=1").json()["oldest_generation"]
        .as_u64()
        .unwrap();
    assert_eq!(oldest, 2);
    assert!(
        roll_back(node, oldest - 1)
            .expect(410)
            .text
            .contains("which starts at 2")
    );
    node.call_api("POST", "/v1/revert", json!({ "generation": oldest }))
        .expect(410);
    node.get("/v1/watch?since=1").expect(410);
    node.get("/v1/watch?since=0000000000000001-30").expect(410);
    roll_back(node, oldest).expect(200);
    assert!(
        node.get("/v1/connectors/files/objects/a")
            .expect(200)
            .text
            .starts_with("\"000")
    );
}

#[test]
fn a_rollback_invalidates_entries_cached_from_the_wrong_origin() {
    let cluster = Cluster::start(1);
    let (node, [right, wrong]) = (&cluster.nodes[0], ["right", "wrong"].map(Origin::start));
    let set_origin = |origin: &Origin| {
        let addresses = json!([{"address": "127.0.0.1", "http_port": origin.address.port()}]);
        node.call_api(
            "PUT",
            "/v1/connectors/pool",
            json!({ "addresses": addresses }),
        )
        .expect(200);
    };
    set_origin(&right);
    let rules = json!([{"path_prefix": "/", "connector": "pool", "cache": {"behavior": "override", "max_age": 600}}]);
    node.call_api("PUT", "/v1/applications/shop", json!({ "rules": rules }))
        .expect(200);
    let valid_generation = node
        .set_site("shop", "application:shop")
        .expect(200)
        .generation();
    set_origin(&wrong);
    let get_page = || node.fetch_http(&format_site_host("shop"), "/").expect(200);
    wait_until("a cache hit", || {
        get_page().header("X-Cache-Status") == "HIT"
    });
    assert_eq!(get_page().origin(), "wrong");
    roll_back(node, valid_generation).expect(200);
    for _ in 0..10 {
        assert_eq!(get_page().origin(), "right");
    }
}
