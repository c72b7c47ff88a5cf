//! `waypost explain`, compared with the responses that clients get.

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, format_site_host};

use crate::support::*;

#[track_caller]
fn run_explain(node: &Node, url: &str) -> Value {
    run_cli(node, &format!("explain {url} --json"))
        .assert_exit_code(0)
        .json()
}

#[test]
fn an_explanation_matches_the_actual_response() {
    let cluster = Cluster::start(1);
    let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
    let _origin = Origin::start_at("main", ("127.0.0.1", port));
    seed_resources(node, port);
    node.set_site("bare", format!("127.0.0.1:{port}"))
        .expect(200);
    let [shop, direct, off, absent] = ["shop", "bare", "off", "absent"].map(format_site_host);
    for (host, path, handling, rules) in [
        (&*shop, "/", "proxy", json!([0, null])),
        (&shop, "/st%61tic/a.css?v=1", "proxy", json!([0, 1])),
        (&shop, "/static/live/a", "proxy", json!([0, 2])),
        (
            &shop,
            "/img/a%20b%25%3F%C3%BC.png",
            "storage",
            json!([3, null]),
        ),
        (&shop, "/img/absent", "storage", json!([3, null])),
        ("WWW.Customer.test.", "/static/b", "proxy", json!([0, 1])),
        (&direct, "/", "proxy", json!([null, null])),
        (&off, "/", "refusal", json!([null, null])),
        (&absent, "/", "refusal", json!([null, null])),
        ("absent.test", "/", "refusal", json!([null, null])),
    ] {
        let (explanation, response) = (
            run_explain(node, &format!("http://{host}{path}")),
            node.fetch_http(host, path),
        );
        assert_eq!(explanation["handling"], handling, "{explanation}");
        assert_eq!(
            json!([explanation["connector_rule"], explanation["cache_rule"]]),
            rules,
            "{explanation}"
        );
        assert_eq!(
            explanation["status"].as_u64().unwrap_or(200),
            u64::from(response.status),
            "{explanation}"
        );
        assert_eq!(
            explanation["cache"].is_object(),
            response.header("X-Cache-Status") == "MISS",
            "{explanation}"
        );
        assert_eq!(
            explanation["origins"] == json!([format!("127.0.0.1:{port}")]),
            response.origin() == "main",
            "{explanation}"
        );
    }
    assert_eq!(
        run_explain(node, "shop/a"),
        run_explain(node, &format!("https://{shop}/a"))
    );
    run_cli(node, &format!("explain {WWW_HOST}/static/a.css"))
        .assert_output("TLS ends here")
        .assert_output("rule 1, for /static/")
        .assert_output("cache 30 s, stale 300 s")
        .assert_output("page set down");
    node.call_api(
        "DELETE",
        &format!("/v1/certificates/{WWW_HOST}"),
        Value::Null,
    )
    .expect(204);
    let passed = run_explain(node, &format!("{WWW_HOST}/img/a"));
    assert_eq!(
        (&passed["handling"], &passed["origins"]),
        (&json!("passthrough"), &json!(["127.0.0.1:443"]))
    );
    for local_url in [
        format_site_host(&node.node_id),
        format!("http://{shop}/.well-known/acme-challenge/a"),
    ] {
        assert_eq!(run_explain(node, &local_url)["handling"], "own");
    }
    for bad in ["ftp://a.test", "/path", "http://"] {
        run_cli(node, &format!("explain {bad}"))
            .assert_exit_code(2)
            .assert_output("such as https://");
    }
}

#[test]
fn an_explanation_follows_health_and_drains_and_contacts_no_origin() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["upstream", "is down"]);
    let (node, ports) = (&cluster.nodes[0], [(); 2].map(|()| cluster.allocate_port()));
    let spare = Origin::start_at("spare", ("127.0.0.1", ports[1]));
    put_resource(node, "connectors/shop", build_connector(&ports));
    node.set_site("shop", "connector:shop").expect(200);
    let (host, [first, second]) = (
        format_site_host("shop"),
        ports.map(|port| format!("127.0.0.1:{port}")),
    );
    assert_eq!(run_explain(node, &host)["origins"], json!([first, second]));
    assert_eq!(node.fetch_http(&host, "/").origin(), "spare");
    assert_eq!(run_explain(node, &host)["origins"], json!([second, first]));
    run_cli(node, &format!("explain {host}")).assert_output("is down (connecting failed)");
    assert_eq!(spare.requests().len(), 1);
    for address in [first, second] {
        run_cli(node, &format!("connectors drain shop {address} --force")).assert_exit_code(0);
    }
    assert_eq!(
        run_explain(node, &host)["status"],
        node.fetch_http(&host, "/").expect(503).status
    );
}

#[test]
fn a_connector_with_only_an_http_port_is_reported_as_sending_https_to_port_443() {
    const WARNING: &str = "HTTPS clients go to port 443 of 127.0.0.1, not to its http_port 8080";
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    // No request is routed, so nothing connects to these ports.
    for (settings, address_settings, has_warning) in [
        ("", "", true),
        ("transport_policy = 'force_http'", "", false),
        ("", ", https_port = 8443", false),
    ] {
        let address = format!("{{ address = '127.0.0.1', http_port = 8080{address_settings} }}");
        let file = format!(
            "sites.shop = 'connector:shop'\n[connectors.shop]\naddresses = [{address}]\n{settings}"
        );
        write_file(node, "routes.toml", file);
        let explain = format!("explain https://{}/", format_site_host("shop"));
        for line in [
            "diff routes.toml",
            "apply routes.toml",
            "connectors list",
            &explain,
        ] {
            let output = run_cli(node, line);
            let text = output.stdout + &output.stderr;
            assert_eq!(text.contains(WARNING), has_warning, "{line}: {text}");
        }
    }
}
