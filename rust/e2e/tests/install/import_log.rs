//! Importing the log of writes that Atlas keeps beside its checkpoint.

use std::fs;

use serde_json::{Value, json};
use waypost_e2e::{Node, Origin, build_waypost_command, format_site_host};

use crate::import::{
    MARKER, STATE, build_ranked_state, create_empty_nodes, get_routes, start_with_file, wipe_state,
};

/// Returns a line of the log. A `null` value makes it a deletion.
fn format_record(generation: u64, kind: &str, key: &str, value: impl Into<Value>) -> String {
    let mut record = json!({
        "generation": generation, "mutation_term": 4, "operation_id": format!("op-{generation}"),
        "kind": kind, "key": key, "value": value.into(),
    });
    let fields = record.as_object_mut().unwrap();
    fields.retain(|_, value| !value.is_null());
    format!("{record}\n")
}

fn write_log(node: &Node, checkpoint_id: &str, contents: impl AsRef<[u8]>) {
    fs::write(
        node.resolve_path(&format!("{STATE}.{checkpoint_id}.log")),
        contents,
    )
    .unwrap();
}

fn read_marker(node: &Node) -> String {
    fs::read_to_string(node.resolve_path(MARKER)).unwrap()
}

#[test]
fn every_acknowledged_write_in_a_full_log_is_imported() {
    let (cluster, origin) = (create_empty_nodes(1), Origin::start("new"));
    let (node, address) = (&cluster.nodes[0], origin.address.to_string());
    let checkpoint = json!({
        "term": 3, "voted_for": null, "generation": 10, "mutation_term": 3, "operation_id": "a1",
        "state": {
            "sites": { "deleted": address, "moved": "fdaa::1", "kept": "-", "Twin": "fdaa::1" },
            "domains": { "old.example.org": "fdaa::2" },
            "blocks": { "203.0.113.7": "bot_scan" },
        },
    });
    let mut lines = vec![
        format_record(11, "sites", "new", &*address),
        "{\"term\": 4, \"voted_for\": \"proxy-002\"}\n".into(),
        format_record(12, "sites", "deleted", Value::Null),
        format_record(13, "domains", "old.example.org", Value::Null),
        format_record(14, "domains", "New.Example.org", "fdaa::3").replace('\n', "\r\n"),
        format_record(15, "blocks", "203.0.113.7", Value::Null),
        // Atlas's keys are case-sensitive, so this leaves "Twin".
        format_record(16, "sites", "twin", Value::Null),
        "{\"term\": 5, \"voted_for\": null}\n".into(),
    ];
    lines.extend((17..=10_010).map(|generation| {
        format_record(
            generation,
            "sites",
            "moved",
            format!("fdaa::{generation:x}"),
        )
    }));
    write_log(node, "10-a1", lines.concat());
    start_with_file(node, STATE, checkpoint);

    let sites = json!({ "new": address, "moved": "fdaa::271a", "kept": "-", "twin": "fdaa::1" });
    let domains = json!({ "new.example.org": "fdaa::3" });
    assert_eq!(get_routes(node), (10_010, sites, domains));
    assert_eq!(
        node.fetch_http(&format_site_host("new"), "/").origin(),
        "new"
    );
    node.fetch_http(&format_site_host("deleted"), "/")
        .expect(404);
    assert!(read_marker(node).contains("at generation 10010, leaving out 0 entries"));
    let log = fs::read_to_string(node.resolve_path(&format!("{STATE}.10-a1.log")));
    assert_eq!(log.unwrap(), lines.concat());
}

#[test]
fn a_log_is_found_without_an_operation_id_or_a_checkpoint() {
    let cluster = create_empty_nodes(1);
    let node = &cluster.nodes[0];
    write_log(node, "0-none", format_record(1, "sites", "first", "-"));
    node.start();
    assert_eq!(get_routes(node), (1, json!({ "first": "-" }), json!({})));

    wipe_state(node);
    fs::remove_file(node.resolve_path(MARKER)).unwrap();
    write_log(node, "7-none", format_record(8, "sites", "later", "-"));
    start_with_file(node, STATE, json!({ "generation": 7, "operation_id": "" }));
    assert_eq!(get_routes(node), (8, json!({ "later": "-" }), json!({})));
}

#[test]
fn skipped_entries_are_listed_by_check_configure_the_log_and_the_marker() {
    let cluster = create_empty_nodes(1);
    let node = &cluster.nodes[0];
    let checkpoint = json!({
        "generation": 5, "operation_id": "b2", "color": "red", "sites": { "shadowed": "-" },
        "state": {
            "sites": { "docs": "https://example.org/docs", "shop": "fdaa::1" },
            "blocks": { "203.0.113.7": "bot_scan" },
            "quotas": { "shop": 3 },
        },
    });
    let lines = [
        format_record(5, "sites", "repeated", "-").into_bytes(),
        format_record(6, "sites", "shop", "http://example.org/").into(),
        format_record(7, "blocks", "2001:db8:0:1::/64", "4xx").into(),
        format_record(8, "limits", "shop", 9).into(),
        b"{\"generation\": 9, \"kind\xff\n".into(),
        format_record(10, "sites", "after-gap", "-").into(),
        format_record(11, "sites", "extra", "-")
            .replace('}', ",\"ttl\":1}")
            .into(),
        format_record(12, "sites", "torn", "-").trim_end().into(),
    ];
    fs::write(node.resolve_path(STATE), checkpoint.to_string()).unwrap();
    write_log(node, "5-b2", lines.concat());
    write_log(node, "2-old", format_record(99, "sites", "stale", "-"));
    let expected_entries = [
        r#""color" = "red": unknown key"#,
        r#""state.quotas" = {"shop":3}: unknown key"#,
        r#""sites" = {"shadowed":"-"}"#,
        r#"site "docs" = "https://example.org/docs": redirect"#,
        r#"site "shop" = "http://example.org/": redirect"#,
        r#"block "203.0.113.7" = "bot_scan""#,
        r#"block "2001:db8:0:1::/64" = "4xx""#,
        "its generation is not above 5",
        r#"unknown kind "limits""#,
        "cluster-state.json.5-b2.log line 5: ",
        "generations 9 to 9 are missing",
        r#"unknown key "ttl""#,
        "never acknowledged",
        "cluster-state.json.2-old.log: stale log",
    ];

    node.set_config_value(
        "waypost",
        "own_nginx_conf",
        json!(node.resolve_path("nginx.conf")),
    );
    let run_command = |arguments: [&str; 2]| {
        let mut command = build_waypost_command();
        command.args(arguments).arg("--config").arg(&node.config);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let findings: Vec<Value> = serde_json::from_str(&run_command(["check", "--json"])).unwrap();
    let messages = findings.iter().map(|it| it["message"].as_str().unwrap());
    let reports = [
        messages.collect(),
        run_command(["configure", "--no-reload"]),
        String::from_utf8(node.start_command().output().unwrap().stderr).unwrap(),
        read_marker(node),
    ];
    let sites = json!({ "after-gap": "-", "extra": "-" });
    assert_eq!(get_routes(node), (11, sites, json!({})));
    let summary = format!("generation 11, leaving out {} ", expected_entries.len());
    for report in reports {
        for entry in expected_entries.into_iter().chain([&*summary]) {
            assert!(report.contains(entry), "{entry} is not in {report}");
        }
    }
}

#[test]
fn nodes_are_ranked_by_their_logs_and_a_complete_log_wins() {
    let cluster = create_empty_nodes(3);
    let [corrupt, lagging, complete] = &cluster.nodes[..] else {
        unreachable!()
    };
    let lines = [(6, "a"), (7, "b"), (8, "c")]
        .map(|(generation, name)| format_record(generation, "sites", name, "-"));
    write_log(
        corrupt,
        "5-none",
        [&*lines[0], "\0\0\n", &lines[2]].concat(),
    );
    write_log(complete, "5-none", lines.concat());
    start_with_file(corrupt, STATE, build_ranked_state(3, 5, json!({})));
    // Its checkpoint is the newest, but the others' logs reach a later term.
    start_with_file(
        lagging,
        STATE,
        build_ranked_state(3, 50, json!({ "lost": "-" })),
    );
    start_with_file(complete, STATE, build_ranked_state(3, 5, json!({})));
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        let sites = json!({ "a": "-", "b": "-", "c": "-" });
        assert_eq!(get_routes(node), (8, sites, json!({})));
    }
}
