//! Importing the old daemon's routes.

use std::fs;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, format_site_host, wait_until};

pub const STATE: &str = "cluster-state.json";
pub const MARKER: &str = "cluster-state.json.imported";

pub fn wipe_state(node: &Node) {
    node.stop();
    fs::remove_dir_all(&node.state_dir).unwrap();
}

/// Returns stopped nodes without state.
pub fn create_empty_nodes(count: usize) -> Cluster {
    let cluster = Cluster::start(count);
    cluster.nodes.iter().for_each(wipe_state);
    cluster
}

pub fn start_with_file(node: &Node, file: &str, contents: impl ToString) {
    fs::write(node.resolve_path(file), contents.to_string()).unwrap();
    node.start();
}

/// Returns the generation, the sites and the domains.
pub fn get_routes(node: &Node) -> (u64, Value, Value) {
    node.wait_until_ready();
    let sites = node.get("/v1/sites");
    (
        sites.generation(),
        sites.json(),
        node.get("/v1/domains").json(),
    )
}

pub fn build_ranked_state(mutation_term: u64, generation: u64, sites: Value) -> Value {
    json!({ "mutation_term": mutation_term, "generation": generation, "state": { "sites": sites } })
}

/// Starts a mock old daemon on the port of the stopped `node`. It serves only the status path.
fn start_old_daemon(node: &Node, status: Value) -> Origin {
    let chain =
        CertificateDer::from_pem_file(node.resolve_path("include/tls/fullchain.pem")).unwrap();
    let key =
        PrivateKeyDer::from_pem_file(node.resolve_path("include/tls/private-key.pem")).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let tls = rustls::ServerConfig::builder_with_provider(provider.into());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let tls = Arc::new(tls.with_single_cert(vec![chain], key).unwrap());
    let password = node.password.clone();
    Origin::serve(
        "old",
        ("127.0.0.1", node.https_port),
        Some(tls),
        move |request, connection| {
            let (code, body) = match request.target.as_str() {
                "/internal/cluster/status"
                    if request.header("x-atlas-cluster-password") == password =>
                {
                    (200, status.to_string())
                }
                "/internal/cluster/status" => (401, String::new()),
                _ => (404, String::new()),
            };
            connection.respond(request, code, &[], &body)
        },
    )
}

#[test]
fn each_state_layout_is_imported_and_its_file_is_unchanged() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let (sites, domains) = (
        json!({ "a": "fdaa::1", "off": "-" }),
        json!({ "a.org": "fdaa::2" }),
    );
    let (maps, none) = (json!({ "sites": sites, "domains": domains }), json!({}));
    let nested = json!({ "term": 9, "mutation_term": 8, "generation": 7, "state": maps });
    let layouts = [
        ("map.json", &sites, (0, &sites, &none)),
        ("domains-http-map.json", &domains, (0, &sites, &domains)),
        // From here on the state file exists, so the flat maps are ignored.
        (STATE, &nested, (7, &sites, &domains)),
        (STATE, &maps, (0, &sites, &domains)),
        (
            STATE,
            &json!({ "generation": 3, "domains": domains }),
            (3, &none, &domains),
        ),
        (STATE, &none, (0, &none, &none)),
    ];
    for (file, contents, expected) in layouts {
        wipe_state(node);
        fs::remove_file(node.resolve_path(MARKER)).ok();
        start_with_file(node, file, contents);
        let (generation, sites, domains) = get_routes(node);
        assert_eq!((generation, &sites, &domains), expected, "{contents}");
        assert_eq!(node.set_site("new", "fdaa::3").generation(), generation + 1);
        assert_eq!(
            fs::read_to_string(node.resolve_path(file)).unwrap(),
            contents.to_string()
        );
    }
}

#[test]
fn entries_are_normalized_or_else_listed_in_the_log_and_the_marker() {
    let cluster = create_empty_nodes(1);
    let node = &cluster.nodes[0];
    let mut state = json!({
        "sites": {
            " Shop ": " FDAA:0::1 ", "twin": "fdaa::2", "TWIN": "fdaa::3", "": "fdaa::4",
            "blank": "", "host": "db.internal", "null": null, "*": "fdaa::5",
            "proxy": "fdaa::6", "linked": "connector:none",
        },
        "domains": {
            "Bücher.Example.": "10.0.0.1", "*.example.org": "fdaa::7", "off.example.org": "-",
            "a.waypost.localhost": "fdaa::8",
        },
    });
    let named =
        "TWIN  blank host null * proxy linked *.example.org off.example.org a.waypost.localhost";
    let mut skipped: Vec<String> = named.split(' ').map(Into::into).collect();
    // More lines than the log buffer holds.
    for name in (0..4200).map(|number| format!("junk-{number}")) {
        state["sites"][&name] = 0.into();
        skipped.push(name);
    }
    fs::write(node.resolve_path(STATE), state.to_string()).unwrap();
    // Until it has started, nginx logs to its standard error.
    let log = String::from_utf8(node.start_command().output().unwrap().stderr).unwrap();

    let (_, sites, domains) = get_routes(node);
    assert_eq!(sites, json!({ "shop": "fdaa::1", "twin": "fdaa::2" }));
    assert_eq!(domains, json!({ "xn--bcher-kva.example": "10.0.0.1" }));
    for text in [log, fs::read_to_string(node.resolve_path(MARKER)).unwrap()] {
        assert!(text.contains(&format!("leaving out {} entries", skipped.len())));
        for name in &skipped {
            assert!(
                text.contains(&format!("{name:?} = ")),
                "{name:?} is not listed"
            );
        }
    }
}

#[test]
fn a_corrupt_file_stops_the_start_until_it_is_repaired() {
    let cluster = create_empty_nodes(1);
    cluster.expect_errors(&["cannot import"]);
    let node = &cluster.nodes[0];
    let corrupt = [
        ("map.json", r#"{"a": "#),
        (STATE, ""),
        (STATE, "[]"),
        (STATE, r#"{"sites": {"a": "fdaa::1""#),
        (STATE, r#"{"sites": ["a"]}"#),
        (STATE, r#"{"state": "gone"}"#),
        (STATE, r#"{"generation": -1}"#),
    ];
    for (file, contents) in corrupt {
        fs::write(node.resolve_path(file), contents).unwrap();
        let output = node.start_command().output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && stderr.contains(file),
            "{contents}: {stderr}"
        );
        assert!(!node.resolve_path(MARKER).exists());
    }
    start_with_file(
        node,
        STATE,
        build_ranked_state(1, 5, json!({ "a": "fdaa::1" })),
    );
    assert_eq!(get_routes(node).0, 5);
}

#[test]
fn a_file_is_never_imported_twice() {
    let cluster = create_empty_nodes(1);
    let node = &cluster.nodes[0];
    start_with_file(
        node,
        STATE,
        build_ranked_state(1, 5, json!({ "old": "fdaa::1" })),
    );
    node.wait_until_ready();
    node.call_api("DELETE", "/v1/sites/old", Value::Null)
        .expect(204);
    node.reload();
    node.stop();
    node.start();
    assert_eq!(get_routes(node), (6, json!({}), json!({})));
    wipe_state(node);
    node.start();
    assert_eq!(get_routes(node), (0, json!({}), json!({})));
}

#[test]
fn nothing_is_imported_into_an_existing_cluster() {
    let cluster = Cluster::start(3);
    cluster
        .wait_for_leader()
        .set_site("kept", "fdaa::1")
        .expect(200);
    let (member, new_node) = (&cluster.nodes[0], &cluster.nodes[1]);
    let stale = build_ranked_state(99, 99, json!({ "stale": "fdaa::2" }));
    member.stop();
    start_with_file(member, STATE, &stale);
    cluster.wait_until_converged();
    wipe_state(new_node);
    start_with_file(new_node, STATE, &stale);
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(
            get_routes(node),
            (1, json!({ "kept": "fdaa::1" }), json!({}))
        );
    }
    new_node.wait_for_log("imported routes are dropped: the cluster holds data");
}

#[test]
fn an_import_into_an_empty_cluster_is_served_throughout() {
    let (cluster, origin) = (Cluster::start(3), Origin::start("shop"));
    let (new_node, sites) = (
        &cluster.nodes[1],
        json!({ "shop": origin.address.to_string() }),
    );
    new_node.destroy();
    start_with_file(new_node, STATE, build_ranked_state(3, 50, sites.clone()));
    wait_until("the cluster to apply the import", || {
        assert_eq!(
            new_node.fetch_http(&format_site_host("shop"), "/").origin(),
            "shop"
        );
        !new_node.state_dir.join("seed").exists()
    });
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(get_routes(node), (50, sites.clone(), json!({})));
    }
    assert_eq!(new_node.set_site("late", "fdaa::1").generation(), 51);
}

#[test]
fn nodes_swapped_one_by_one_serve_immediately_and_converge_on_the_highest_rank() {
    let (cluster, origin) = (create_empty_nodes(3), Origin::start("shop"));
    let [first, second, last] = &cluster.nodes[..] else {
        unreachable!()
    };
    let build_sites =
        |unique_name: &str| json!({ "shop": origin.address.to_string(), unique_name: "-" });
    let status = json!({
        "node_id": last.node_id, "role": "leader", "leader_id": last.node_id, "term": 4,
        "generation": 11, "members": 3, "ready": true,
    });

    // Neither an unreachable peer nor an unrelated server counts as the old daemon.
    let unrelated_server = start_old_daemon(last, json!({ "ready": true }));
    start_with_file(
        first,
        STATE,
        build_ranked_state(3, 50, build_sites("first")),
    );
    assert_eq!(
        first.fetch_http(&format_site_host("shop"), "/").origin(),
        "shop"
    );
    wait_until("the unrelated server to be probed", || {
        first.get("/readyz").text.contains("returned 404")
    });
    drop(unrelated_server);

    let daemon = start_old_daemon(last, status);
    first.wait_until_ready();
    start_with_file(
        second,
        STATE,
        build_ranked_state(4, 12, build_sites("second")),
    );
    assert_eq!(get_routes(second).0, 12);
    first.set_site("early", "fdaa::1").expect(503);
    assert_eq!(
        first.fetch_http(&format_site_host("shop"), "/").origin(),
        "shop"
    );

    drop(daemon);
    start_with_file(last, STATE, build_ranked_state(4, 11, build_sites("last")));
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(get_routes(node), (12, build_sites("second"), json!({})));
    }
    assert_eq!(first.set_site("late", "fdaa::1").generation(), 13);
}

#[test]
fn an_empty_cluster_takes_the_highest_ranked_import_whichever_node_is_migrated_first() {
    let (cluster, origin) = (create_empty_nodes(3), Origin::start("shop"));
    let [empty, older, newer] = &cluster.nodes[..] else {
        unreachable!()
    };
    empty.set_peers(&[empty]);
    empty.start();
    empty.wait_until_ready();
    empty.set_peers(&[empty, older, newer]);
    empty.reload();
    let status = json!({
        "node_id": newer.node_id, "role": "leader", "leader_id": newer.node_id, "term": 4,
        "generation": 12, "members": 2, "ready": true,
    });
    let daemon = start_old_daemon(newer, status);

    let older_sites = json!({ "shop": origin.address.to_string() });
    start_with_file(older, STATE, build_ranked_state(3, 50, older_sites));
    older.wait_for_problem("waiting for proxy-003, which may have a newer import");
    older.wait_until_ready();
    assert_eq!(
        older.fetch_http(&format_site_host("shop"), "/").origin(),
        "shop"
    );
    let rejected = empty.set_site("early", "-").expect(503);
    assert!(
        rejected.text.contains("import or backup of proxy-002"),
        "{rejected:?}"
    );

    drop(daemon);
    let newer_sites = json!({ "newer": "-" });
    start_with_file(newer, STATE, build_ranked_state(4, 12, newer_sites.clone()));
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(get_routes(node), (12, newer_sites.clone(), json!({})));
    }
    assert_eq!(empty.set_site("late", "-").generation(), 13);
}
