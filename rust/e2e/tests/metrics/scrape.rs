//! The series of `/metrics`.

use std::net::TcpListener;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Origin, Response, TIMEOUT, format_site_host};

use crate::applications::{build_connector, put_resource, respond_as_scripted};
use crate::hellos::build_client_hello;
use crate::support::*;
use crate::traffic::{DOMAIN, IPV4, SHOP_HOST, TestStream, connect, format_get_request};

/// Formats the series `name` for the origin on `port` of the connector `shop`.
fn format_series(name: &str, port: u16, extra_labels: &str) -> String {
    format!(r#"{name}{{connector="shop",address="127.0.0.1",port="{port}"{extra_labels}}}"#)
}

#[test]
fn retries_count_as_attempts_and_failures_of_their_origins() {
    let cluster = Cluster::start(1);
    cluster.expect_errors(&["upstream"]);
    let node = &cluster.nodes[0];
    let primary = Origin::serve("primary", (IPV4, 0), None, respond_as_scripted);
    let standby = Origin::start("standby");
    let (primary_port, backup_port) = (primary.address.port(), standby.address.port());
    let mut connector = build_failover_connector(primary_port, backup_port);
    connector["retry_on_5xx"] = true.into();
    connector["read_write_timeout"] = 2.into();
    put_resource(node, "connectors/shop", connector);
    node.set_site("shop", "connector:shop").expect(200);
    let send_request = |method, reply| {
        Response::fetch(
            node.http_request(method, SHOP_HOST, "/")
                .header("X-Reply", reply),
        )
    };

    send_request("GET", "200").expect(200);
    send_request("GET", "503").expect(200);
    send_request("GET", "503").expect(200);
    send_request("POST", "500").expect(500);
    send_request("GET", "hang").expect(200);
    drop(primary);
    assert_eq!(send_request("GET", "200").expect(200).origin(), "standby");

    let format_failure_series = |port, reason| {
        format_series(
            "origin_failures_total",
            port,
            &format!(r#",reason="{reason}""#),
        )
    };
    let expected = [
        (format_series("origin_attempts_total", backup_port, ""), 4),
        (format_failure_series(primary_port, "5xx"), 3),
        (format_failure_series(primary_port, "timeout"), 1),
        (format_failure_series(primary_port, "connect"), 1),
        (format_failure_series(backup_port, "5xx"), 0),
        (format_series("failovers_total", primary_port, ""), 4),
        (
            format_series("origin_response_seconds_count", primary_port, ""),
            2,
        ),
        (
            format_series("origin_response_seconds_count", backup_port, ""),
            4,
        ),
        (
            format_series("origin_up", primary_port, r#",role="primary""#),
            0,
        ),
        (
            format_series("origin_up", backup_port, r#",role="backup""#),
            1,
        ),
        (format_series("origin_open_requests", backup_port, ""), 0),
        (r#"requests_total{status="200"}"#.into(), 5),
        (r#"requests_total{status="500"}"#.into(), 1),
        (r#"requests_total{status="503"}"#.into(), 0),
        ("write_seconds_count".into(), 2),
        ("generation".into(), 2),
    ];
    assert_metrics(node, &expected);

    // A removed origin's series are deleted, but the last hour's traffic still lists it.
    put_resource(node, "connectors/shop", build_connector(&[backup_port]));
    let removed_label = format!(r#"port="{primary_port}""#);
    assert!(
        scrape_metrics(node)
            .keys()
            .all(|series| !series.contains(&removed_label))
    );
    assert_eq!(
        get_totals(node, "?host=shop")["origins"][primary_port.to_string()],
        2
    );
}

#[test]
fn passed_through_connections_and_their_bytes_are_counted() {
    let cluster = Cluster::start(1);
    let (node, listener) = (&cluster.nodes[0], TcpListener::bind((IPV4, 0)).unwrap());
    let (address, hello) = (listener.local_addr().unwrap(), build_client_hello(DOMAIN));
    let origin = json!({"address": "127.0.0.1", "https_port": address.port()});
    let connector =
        json!({"addresses": [origin], "transport_policy": "force_https", "proxy_protocol": true});
    put_resource(node, "connectors/shop", connector);
    for target in [address.to_string(), "connector:shop".into()] {
        node.set_domain(DOMAIN, &target).expect(200);
        let mut client = connect(IPV4, node.https_port);
        client.send([&hello[..], b"upload"].concat());
        let (mut origin, _) = listener.accept().unwrap();
        origin.set_read_timeout(Some(TIMEOUT)).unwrap();
        origin.read_through("upload");
        origin.send("output");
        let open =
            scrape_metrics(node).remove(&format_series("origin_open_requests", address.port(), ""));
        assert_eq!(open, (target == "connector:shop").then_some(1.0));
        drop(origin);
        assert_eq!(client.read_remaining(), b"output");
    }
    // The proxy terminates TLS for an unknown name, so this is not a passthrough connection.
    let mut unknown_client = connect(IPV4, node.https_port);
    unknown_client.send(build_client_hello("unknown.test"));
    unknown_client.read_through("\x16");

    let sent = 2 * (hello.len() + "upload".len()) as u64;
    let expected = [
        ("passthrough_connections_total", 2),
        (r#"passthrough_bytes_total{direction="from_visitor"}"#, sent),
        (r#"passthrough_bytes_total{direction="to_visitor"}"#, 12),
        (
            &format_series("origin_attempts_total", address.port(), ""),
            1,
        ),
    ];
    assert_metrics(node, &expected);
    let origins = json!({address.port().to_string(): 1});
    assert_totals(
        node,
        &format!("?host={DOMAIN}"),
        json!({"origins": origins}),
    );
}

#[test]
fn neither_clients_nor_routes_create_series() {
    let cluster = Cluster::start(1);
    let (node, origin) = (&cluster.nodes[0], Origin::start("origin"));
    put_resource(
        node,
        "connectors/shop",
        build_connector(&[origin.address.port()]),
    );
    node.set_site("shop", "connector:shop").expect(200);
    node.fetch_http(SHOP_HOST, "/").expect(200);
    let get_status =
        |host: &str| Response::fetch_raw(node.http_port, format_get_request(host, "/")).status;
    assert_eq!(get_status("a b"), 400);
    assert_metrics(node, &[(r#"requests_total{status="400"}"#, 1)]);
    let list_series = || Vec::from_iter(scrape_metrics(node).into_keys());
    let before = list_series();

    let targets = [origin.address.to_string(), "connector:shop".into()];
    let sites = (0..100).map(|n| (format!("s{n}"), json!(targets[n % 2])));
    put_resource(node, "sites", Value::Object(sites.collect()));
    for n in 0..100 {
        assert_eq!(get_status(&format_site_host(&format!("s{n}"))), 200);
        for host in [
            format!("x{n}.test"),
            format!("\"}}{n}{{a=\"\\"),
            format!("é{n}"),
        ] {
            assert!(matches!(get_status(&host), 400 | 404), "{host}");
        }
    }
    let count_requests = || {
        let all = scrape_metrics(node).into_iter();
        all.filter_map(|(series, count)| series.starts_with("requests_total").then_some(count))
            .sum()
    };
    assert_converges_to(402.0, count_requests);
    assert_eq!(list_series(), before);
}

#[test]
fn certificate_expiry_and_rejected_credentials_are_exported() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new([DOMAIN.to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(2100, 1, 1);
    let chain = params.self_signed(&key).unwrap().pem();
    let pair = json!({"fullchain_pem": chain, "private_key_pem": key.serialize_pem()});
    put_resource(node, &format!("certificates/{DOMAIN}"), pair);
    Response::fetch(node.api_request("GET", "/metrics")).expect(401);

    let format_expiry_series =
        |name| format!(r#"certificate_expiry_timestamp_seconds{{name="{name}"}}"#);
    let expected = [
        (format_expiry_series(DOMAIN), 4_102_444_800),
        (
            r#"refused_credentials_total{reason="unauthorized"}"#.into(),
            1,
        ),
    ];
    assert_metrics(node, &expected);
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!(scrape_metrics(node)[&format_expiry_series("*.waypost.localhost")] > now);
}

#[test]
#[ignore = "slow"]
fn ten_thousand_connectors_are_scraped_and_queried_without_an_election() {
    let cluster = Cluster::start(3);
    let (leader, origin) = (cluster.wait_for_leader(), Origin::start("origin"));
    let body = build_failover_connector(origin.address.port(), 9);
    let operations = (0..10_000).flat_map(|n| {
        let target = json!({"address": format!("connector:c{n}")});
        [
            json!({"method": "PUT", "path": format!("/v1/connectors/c{n}"), "body": body}),
            json!({"method": "PATCH", "path": format!("/v1/sites/c{n}"), "body": target}),
        ]
    });
    let batch = json!({"operations": Vec::from_iter(operations)});
    leader.call_api("POST", "/v1/batch", batch).expect(200);
    for n in 0..10_000 {
        leader
            .fetch_http(&format_site_host(&format!("c{n}")), "/")
            .expect(200);
    }
    cluster.wait_until_converged();
    let term = leader.get_status()["term"].clone();

    let all = scrape_metrics(leader);
    let attempts = all
        .iter()
        .filter(|(series, _)| series.starts_with("origin_attempts"));
    assert_eq!(attempts.map(|(_, count)| count).sum::<f64>(), 10_000.0);
    let health = leader.get("/v1/health?limit=10000").expect(200).json();
    assert_eq!(health["connectors"].as_object().unwrap().len(), 1000);
    assert_eq!(health["total"], 10_000);
    let traffic = leader.get("/v1/traffic").expect(200).json();
    assert_eq!(traffic["origins"].as_array().unwrap().len(), 100);
    assert_eq!(sum_series(&traffic["other_origins"]), 9900);
    assert_eq!(
        get_totals(leader, "?host=c77")["statuses"],
        json!({"200": 1})
    );
    assert_eq!(leader.get_status()["term"], term);
}
