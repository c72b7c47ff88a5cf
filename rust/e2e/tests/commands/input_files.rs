//! Non-canonical and invalid input files for `diff` and `apply`.

use serde_json::json;
use waypost_e2e::Cluster;

use crate::support::*;

#[test]
fn non_canonical_files_give_the_canonical_result() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let pair = issue_certificate_with(WWW_HOST, |_| ());
    put_resource(node, &format!("certificates/{WWW_HOST}"), pair.clone());
    put_resource(node, "sites", json!({"erp": "[fdaa::5]:81"}));
    put_resource(
        node,
        "domains",
        json!({WWW_HOST: "127.0.0.1", "xn--bcher-kva.test": "127.0.0.1"}),
    );
    let chain = &pair["fullchain_pem"];
    for text in [
        format!(
            "\u{feff}[Sites]\r\n' ERP. ' = ' [FDAA:0::5]:81 '\r\n[DOMAINS]\r\nWWW.customer . test = '127.0.0.1'\r\n'Bücher.test' = '127.0.0.1'\r\n[certificates.{WWW_HOST}]\r\nfullchain_pem = {chain}"
        ),
        format!(
            "sites.erp = '[fdaa::5]:81'\ndomains.{WWW_HOST} = '127.0.0.1'\ndomains.'bücher'.test = '127.0.0.1'\ncertificates.{WWW_HOST}.fullchain_pem = {chain}"
        ),
        format!(
            r#" {{"sites": {{"erp": "[fdaa::5]:81", "ERP": "[fdaa:0::5]:81"}}, "Domains ": {{"{WWW_HOST}.": "127.0.0.1"}},
            "domains": {{"b\u00fccher.test": "127.0.0.1"}}, "page-sets": {{}}, "certificates": {{"{WWW_HOST}": {pair}}}}}"#
        ),
    ] {
        write_file(node, "file", &text);
        run_cli(node, "diff file --prune").assert_exit_code(0);
    }
}

#[test]
fn an_error_is_reported_with_its_line_and_changes_nothing() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let pool =
        "[sites]\na = '-'\n[connectors.p]\n[[connectors.p.addresses]]\naddress = '127.0.0.1'";
    for (text, code, message) in [
        (
            "\n[stes]\na = '-'",
            2,
            "2: there is no section \"stes\"; did you mean sites?",
        ),
        (
            "erp = '127.0.0.1'",
            2,
            "1: there is no section \"erp\"; put each entry under",
        ),
        (
            "[sites]\na = '-'\na = '-'",
            2,
            "3: this is not valid TOML: duplicate key",
        ),
        (
            "[sites]\na = '-'\nA = '127.0.0.1'",
            2,
            "3: the site \"a\" is also on line 2",
        ),
        ("[sites]\na = 127.0.0.1", 2, "2: this is not valid TOML"),
        ("[sites]\n\na = '127.0.0.256'", 2, "3: site \"a\":"),
        (
            "[sites]\na.b = '-'",
            2,
            "2: site \"a.b\": this name is a single label",
        ),
        (
            "[domains]\na.test = '::1'\na.test.uk = '::1'",
            2,
            "3: this is not valid TOML",
        ),
        (
            "[domains.'a.test']\naddress = '::1'",
            2,
            "1: domain \"a.test\": the target must be a string",
        ),
        (
            "[objects.'p/a']\npath = '/v1/sites'",
            2,
            "2: object \"p/a\": unknown field \"path\"",
        ),
        (
            "{\"sites\": {\n\"a\": \"-\",\n\"a\": \"::1\"}}",
            2,
            "3: the site \"a\" is also on line 2",
        ),
        (
            "{\"sites\": {\n\"a\": \"-\",\n}}",
            2,
            "3: this is not valid JSON: trailing comma",
        ),
        (
            "{\"sites\": {\n\"a\": null}}",
            2,
            "2: site \"a\": the target must be a string",
        ),
        (
            "{\"connectors\": {\"p\": {\"host\": \"a\",\n\"host\": \"b\"}}}",
            2,
            "2: connector \"p\": \"host\" is given twice",
        ),
        // Only the API detects these errors.
        (
            &format!("{pool}\nweight = 0"),
            2,
            "6: connector \"p\": addresses.0.weight",
        ),
        (
            &format!("{pool}\n\nwieght = 1"),
            2,
            "7: connector \"p\": unknown field `wieght`",
        ),
        (
            "[sites]\na = '-'\nproxy = '-'",
            5,
            "3: the site \"proxy\" is reserved",
        ),
        (
            "[sites]\nz = '-'\nb = 'connector:gone'",
            5,
            "3: site \"b\" names connector:gone",
        ),
        (
            "{\"connectors\": {\"p\": {\"addresses\": [\n{\"address\": \"::1\"},\n{\"address\": \"a b\"}]}}}",
            2,
            "3: connector \"p\": addresses.1.address",
        ),
    ] {
        write_file(node, "file", text);
        run_cli(node, "apply file")
            .assert_exit_code(code)
            .assert_output(&format!("file:{message}"));
    }
    write_file(node, "file", b"\xff\xfe[\0s\0");
    run_cli(node, "apply file")
        .assert_exit_code(2)
        .assert_output("save the file as UTF-8");
    run_cli(node, "apply absent")
        .assert_exit_code(2)
        .assert_output("cannot read absent");
    assert_eq!(get_generation(node), 0);
}
