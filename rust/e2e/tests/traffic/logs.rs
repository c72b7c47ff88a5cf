//! The access log, as telemetry parses it.

use std::fs;

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Origin, Response, format_site_host, wait_until};

use crate::support::*;

#[test]
fn a_line_is_a_json_object_of_eleven_strings() {
    let (cluster, origin) =
        start_site(|request, connection| connection.respond(request, 201, &[], "12345"));
    let node = &cluster.nodes[0];
    Response::fetch_raw(node.http_port, format_get_request(SHOP_HOST, r#"/odd?"\ü"#)).expect(201);
    let line = wait_for_access_log_line(node, "/odd");
    let get_field = |name: &str| {
        line[name]
            .as_str()
            .unwrap_or_else(|| panic!("{name} in {line}"))
    };
    let mask_digits = |name| get_field(name).replace(|c: char| c.is_ascii_digit(), "0");

    for (name, value) in [
        ("remote_addr", "127.0.0.1"),
        ("host", SHOP_HOST),
        ("request", r#"GET /odd?"\ü HTTP/1.1"#),
        ("status", "201"),
        ("bytes_sent", "5"),
        ("upstream_addr", &origin.address.to_string()),
        ("upstream_status", "201"),
    ] {
        assert_eq!(get_field(name), value);
    }
    for name in [
        "request_time",
        "upstream_response_time",
        "upstream_header_time",
    ] {
        assert!(mask_digits(name).ends_with("0.000"), "{line}");
    }
    assert_eq!(
        mask_digits("time").replace('+', "-"),
        "0000-00-00T00:00:00-00:00"
    );
    assert_eq!(line.as_object().unwrap().len(), 11);
}

#[test]
fn each_request_logs_one_line_and_peer_links_log_none() {
    let (cluster, origin) = (Cluster::start(3), Origin::start("shop"));
    cluster.expect_errors(&["Connection refused"]);
    let node = &cluster.nodes[0];
    node.set_site("shop", origin.address).expect(200);
    node.set_site("dead", format!("{IPV4}:{}", cluster.allocate_port()))
        .expect(200);
    let mut expected = Vec::new();
    for host in [
        SHOP_HOST.into(),
        format_site_host("dead"),
        format_site_host("absent"),
    ] {
        for path in ["/logged", "/.well-known/acme-challenge/logged"] {
            for response in [node.fetch_http(&host, path), node.fetch_https(&host, path)] {
                expected.push(format!("{host:?} \"{}\"", response.status));
            }
        }
    }
    // A peer link would be logged when it closes.
    cluster.nodes.iter().for_each(replace_workers);

    let lines = read_access_log(node);
    let requests = lines
        .iter()
        .filter(|line| line.to_string().contains("/logged"));
    let mut requests: Vec<_> = requests
        .map(|line| format!("{} {}", line["host"], line["status"]))
        .collect();
    requests.sort();
    expected.sort();
    assert_eq!(requests, expected);
    for line in cluster.nodes.iter().flat_map(read_access_log) {
        assert!(!line.to_string().contains("/internal"), "{line}");
    }
}

#[test]
fn usr1_reopens_both_logs_for_nginx_and_for_waypost() {
    let cluster = Cluster::with_workers(1, 1);
    cluster.expect_errors(&["cannot relay TLS"]);
    let node = &cluster.nodes[0];
    node.set_domain(DOMAIN, format!("{IPV4}:{}", cluster.allocate_port()))
        .expect(200);
    let worker = node.get_owner_pid();
    for log in [&node.access_log, &node.error_log] {
        fs::rename(log, log.with_extension("1")).unwrap();
    }
    process::send_signal(node.get_master_pid(), Signal::SIGUSR1);
    wait_until("the worker to close the old files", || {
        let open = fs::read_dir(format!("/proc/{worker}/fd"))
            .unwrap()
            .flatten();
        let mut paths = open.filter_map(|entry| entry.path().read_link().ok());
        paths.all(|path| path.extension() != Some("1".as_ref()))
    });

    node.fetch_http(SHOP_HOST, "/after").expect(404);
    assert_eq!(wait_for_access_log_line(node, "/after")["status"], "404");
    connect(IPV4, node.https_port).send(crate::hellos::build_client_hello(DOMAIN));
    node.wait_for_log("cannot relay TLS");
}
