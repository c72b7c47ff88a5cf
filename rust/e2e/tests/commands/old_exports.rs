//! Applying a file that predates a drain or a certificate's renewal.

use std::thread;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, format_site_host};

use crate::support::*;

/// Issues a certificate for [`WWW_HOST`] that is valid from `first_year` to `last_year`.
fn issue_certificate(key: &KeyPair, first_year: i32, last_year: i32) -> Value {
    let mut params = CertificateParams::new([WWW_HOST.into()]).unwrap();
    params.not_before = date_time_ymd(first_year, 1, 1);
    params.not_after = date_time_ymd(last_year, 1, 1);
    json!({"fullchain_pem": params.self_signed(key).unwrap().pem(), "private_key_pem": key.serialize_pem()})
}

fn get_chain(node: &Node) -> Value {
    node.get(&format!("/v1/certificates/{WWW_HOST}")).json()["fullchain_pem"].take()
}

fn get_first_address(node: &Node) -> Value {
    node.get("/v1/connectors/shop").json()["addresses"][0].take()
}

#[test]
fn an_old_export_keeps_a_renewed_certificate() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let [old_key, new_key] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let path = format!("certificates/{WWW_HOST}");
    put_resource(node, &path, issue_certificate(&old_key, 2020, 2090));
    node.set_site("erp", "-").expect(200);
    run_cli(node, "export -o old.toml").assert_exit_code(0);
    // The last two have a shorter lifetime, and the same dates.
    for renewed in [
        issue_certificate(&old_key, 2021, 2091),
        issue_certificate(&new_key, 2021, 2091),
        issue_certificate(&old_key, 2020, 2091),
        issue_certificate(&old_key, 2022, 2080),
        issue_certificate(&new_key, 2020, 2090),
    ] {
        put_resource(node, &path, renewed.clone());
        for flags in ["", "--prune"] {
            let preserved = format!("= {path} left unchanged");
            run_cli(node, &format!("diff old.toml {flags}"))
                .assert_exit_code(0)
                .assert_output(&preserved);
            node.set_site("erp", "127.0.0.1").expect(200);
            let diff = run_cli(node, &format!("diff old.toml {flags} --json"))
                .assert_exit_code(3)
                .json();
            let applied = run_cli(node, &format!("apply old.toml {flags} --json"))
                .assert_exit_code(0)
                .json();
            assert_eq!(
                applied["changes"],
                json!([{"resource": "/v1/sites/erp", "before": "127.0.0.1", "after": "-"}])
            );
            assert_eq!(applied["preserved"][0]["resource"], format!("/v1/{path}"));
            for key in ["changes", "preserved"] {
                assert_eq!(diff[key], applied[key]);
            }
            assert_eq!(get_chain(node), renewed["fullchain_pem"]);
        }
    }
}

#[test]
fn a_newer_certificate_and_one_with_its_key_are_applied() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let [key, other_key] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let apply_entry = |entry: &Value| {
        write_file(
            node,
            "file.json",
            json!({"certificates": {WWW_HOST: entry}}).to_string(),
        );
        run_cli(node, "apply file.json")
    };
    let remove_key = |pair: &Value| json!({"fullchain_pem": pair["fullchain_pem"]});
    let [old, new] = [2020, 2021].map(|year| issue_certificate(&key, year, 2090));
    apply_entry(&remove_key(&old))
        .assert_exit_code(2)
        .assert_output("needs its key");
    for entry in [&old, &remove_key(&new), &old] {
        apply_entry(entry)
            .assert_exit_code(0)
            .assert_output("Made 1 change");
        assert_eq!(get_chain(node), entry["fullchain_pem"]);
    }
    apply_entry(&remove_key(&issue_certificate(&other_key, 2022, 2090)))
        .assert_exit_code(2)
        .assert_output("the key does not match");
    let mut misspelled = remove_key(&issue_certificate(&key, 2019, 2090));
    misspelled["private_key"] = key.serialize_pem().into();
    apply_entry(&misspelled)
        .assert_exit_code(2)
        .assert_output("unknown field");
}

#[test]
fn a_file_without_active_keeps_a_drain_and_an_export_has_none() {
    let cluster = Cluster::start(1);
    let (node, origins) = (&cluster.nodes[0], ["main", "spare"].map(Origin::start));
    let ports = origins.each_ref().map(|origin| origin.address.port());
    put_resource(node, "connectors/shop", build_connector(&ports));
    node.set_site("shop", "connector:shop").expect(200);
    let get_origin = || {
        node.fetch_http(&format_site_host("shop"), "/")
            .origin()
            .to_owned()
    };
    let before_drain = run_cli(node, "export").assert_exit_code(0).stdout;
    let address = format!("127.0.0.1:{}", ports[0]);
    run_cli(node, &format!("connectors drain shop {address}")).assert_exit_code(0);
    let during_drain = run_cli(node, "export")
        .assert_output("\"shop\" has a drained address")
        .stdout;
    assert_eq!(during_drain, before_drain);
    assert!(!(during_drain + &run_cli(node, "export --json").stdout).contains("active"));

    let preserved = format!("= connectors/shop {address} stays drained");
    write_file(node, "old.toml", &before_drain);
    for line in ["diff old.toml", "apply old.toml", "apply old.toml --prune"] {
        run_cli(node, line)
            .assert_exit_code(0)
            .assert_output(&preserved)
            .assert_output("Nothing differs");
    }
    // The same addresses, reordered, in non-canonical form and with a changed weight.
    let mut edited = json!({"addresses": [
        {"address": "127.0.0.1", "http_port": ports[1], "server_role": "backup"},
        {"address": " 127.0.0.1 ", "http_port": ports[0], "weight": 3},
    ]});
    let apply_connector = |connector: &Value| {
        write_file(
            node,
            "new.json",
            json!({"connectors": {"shop": connector}}).to_string(),
        );
        run_cli(node, "apply new.json")
            .assert_exit_code(0)
            .assert_output("Made 1 change")
    };
    apply_connector(&edited).assert_output(&preserved);
    assert_eq!(get_origin(), "spare");
    for (active, expected) in [(true, "main"), (false, "spare")] {
        edited["addresses"][1]["active"] = active.into();
        apply_connector(&edited);
        assert_eq!(get_origin(), expected);
    }

    // A cluster that lacks the address gets it as active.
    run_cli(node, "rollback 0").assert_exit_code(0);
    assert_eq!(node.get("/v1/connectors").json(), json!({}));
    run_cli(node, "apply old.toml").assert_exit_code(0);
    assert_eq!(get_origin(), "main");
}

#[test]
fn a_drain_during_an_apply_is_kept_while_a_controller_writes() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let mut connector = build_connector(&[cluster.allocate_port()]);
    let mut drained = connector.clone();
    drained["addresses"][0]["active"] = false.into();
    let original = connector.clone();
    connector["addresses"][0]["weight"] = 2.into();
    write_file(
        node,
        "file.json",
        json!({"connectors": {"shop": connector}}).to_string(),
    );
    // Each round drains after one more of the controller's writes, until the apply is done first.
    for drain_after in 0.. {
        put_resource(node, "connectors/shop", original.clone());
        let has_drained = thread::scope(|scope| {
            let applying = scope.spawn(|| run_cli(node, "apply file.json"));
            let mut write_count = 0;
            while !applying.is_finished() {
                if write_count == drain_after {
                    put_resource(node, "connectors/shop", drained.clone());
                }
                node.set_site("busy", "-").expect(200);
                write_count += 1;
            }
            applying.join().unwrap().assert_exit_code(0);
            write_count > drain_after
        });
        assert_eq!(get_first_address(node)["active"], !has_drained);
        if !has_drained && drain_after > 0 {
            break;
        }
    }
}
