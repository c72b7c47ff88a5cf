//! Name resolution under a search domain that has a wildcard record.

use std::net::UdpSocket;
use std::process::Command;
use std::{env, fs, thread};

use hickory_proto::op::ResponseCode::{NXDomain, Refused, ServFail};
use serde_json::json;
use waypost_e2e::{Cluster, Origin, build_waypost_command, process, wait_until};

use crate::dns_server::{DnsServer, Reply, reply_with_ips};
use crate::support::*;

const NAME: &str = "origin.test";
const WILDCARD_IP: &str = "127.0.0.9";
const NXDOMAIN: Reply = Reply::Code(NXDomain);
const SERVFAIL: Reply = Reply::Code(ServFail);

/// Reruns the calling test in network and mount namespaces, whose only DNS server is the one passed
/// to `test`. Names without a record get NXDOMAIN.
fn run_with_search_domains(resolver_options: &str, test: impl FnOnce(&DnsServer)) {
    const NAMESPACE_VARIABLE: &str = "WAYPOST_TEST_IN_NAMESPACE";
    if env::var_os(NAMESPACE_VARIABLE).is_some() {
        let dns = DnsServer::serve_socket(UdpSocket::bind("127.0.0.1:53").unwrap(), NXDOMAIN);
        dns.fail_with(NXDOMAIN);
        dns.set_name(
            "*.corp.test",
            reply_with_ips(&[WILDCARD_IP]),
            reply_with_ips(&[]),
        );
        return test(&dns);
    }
    let directory = tempfile::tempdir().unwrap();
    let resolv_conf =
        format!("nameserver 127.0.0.1\nsearch first.test corp.test\noptions {resolver_options}\n");
    fs::write(directory.path().join("resolv.conf"), resolv_conf).unwrap();
    let nsswitch = "passwd: files\ngroup: files\nhosts: files dns\n";
    fs::write(directory.path().join("nsswitch.conf"), nsswitch).unwrap();
    let script = r#"PATH=$PATH:/usr/sbin && ip link set lo up &&
        mount --bind "$0/resolv.conf" /etc/resolv.conf &&
        mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf && exec "$@""#;
    let mut command = process::build_supervised_command("unshare");
    if !nix::unistd::geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command
        .args(["--net", "--mount", "sh", "-c", script])
        .arg(directory.path())
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(NAMESPACE_VARIABLE, "1");
    let output = read_output(&mut command);
    assert!(output.contains("ok. 1 passed"), "{output}");
}

fn read_output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

/// Returns a node, a port, and origins on that port that are named by their IP addresses.
fn start_edge() -> (EdgeFixture, u16, [Origin; 3]) {
    let edge = EdgeFixture::from_cluster(Cluster::start(1));
    let port = edge.0.allocate_port();
    let origins = [WILDCARD_IP, "127.0.0.2", "::1"].map(|ip| Origin::start_at(ip, (ip, port)));
    (edge, port, origins)
}

#[test]
fn traffic_probes_and_page_fetches_for_an_ipv6_only_name_never_reach_the_wildcard() {
    // With this option the C library would try the search domains first.
    run_with_search_domains("ndots:5", |dns| {
        let (edge, port, [wildcard, _, ipv6]) = start_edge();
        dns.set_name(NAME, reply_with_ips(&[]), reply_with_ips(&["::1"]));
        let settings = json!({ "health_check": { "path": "/up", "interval": 0.05 } });
        edge.route_to_connector("shop", [build_address(NAME, port)], settings);
        let page = json!({ "code": 502, "connector": "shop", "uri": "/page" });
        edge.put_resource("page-sets/errors", json!({ "pages": [page] }));
        assert_eq!(
            count_by_origin(1, 10, |_| edge.get_serving_origin("shop"))["::1"],
            10
        );
        wait_until("a probe and a page fetch", || {
            count_requests(&ipv6, "/up") > 0 && count_requests(&ipv6, "/page") > 0
        });
        assert_eq!(edge.get_health_field("shop", "ip"), ["::1"]);
        assert!(wildcard.requests().is_empty());
    });
}

#[test]
fn only_nxdomain_leads_to_a_search_domain() {
    run_with_search_domains("ndots:1", |dns| {
        let (edge, port, [wildcard, ..]) = &start_edge();
        let alias = Reply::DanglingAlias("gone.test.");
        let cases = [
            ("servfail", SERVFAIL, SERVFAIL, None),
            ("refused", Reply::Code(Refused), NXDOMAIN, None),
            ("half-failed", NXDOMAIN, SERVFAIL, None),
            ("silent", Reply::NoResponse, Reply::NoResponse, None),
            ("empty", reply_with_ips(&[]), reply_with_ips(&[]), None),
            ("alias", alias.clone(), alias, None),
            ("a-fails", SERVFAIL, reply_with_ips(&["::1"]), Some("::1")),
            ("a-denied", NXDOMAIN, reply_with_ips(&["::1"]), Some("::1")),
            (
                "aaaa-denied",
                reply_with_ips(&["127.0.0.2"]),
                NXDOMAIN,
                Some("127.0.0.2"),
            ),
        ];
        for (label, a, aaaa, expected_ip) in cases {
            let name = format!("{label}.test");
            dns.set_name(&name, a, aaaa);
            edge.route_to_connector(label, [build_address(&name, *port)], json!({}));
            match expected_ip {
                Some(ip) => assert_eq!(edge.get_serving_origin(label), ip),
                None => edge.wait_for_log(&format!("cannot resolve {name}, so its last 0")),
            }
            assert_eq!(
                edge.get_health_field(label, "ip"),
                [json!(expected_ip)],
                "{label}"
            );
        }
        assert!(wildcard.requests().is_empty());

        dns.set_name(
            "db.first.test",
            reply_with_ips(&[]),
            reply_with_ips(&["::1"]),
        );
        // Some DNS servers never respond to AAAA queries.
        dns.set_name("db.prod", NXDOMAIN, Reply::NoResponse);
        dns.set_name(
            "db.prod.first.test",
            reply_with_ips(&["127.0.0.2"]),
            Reply::NoResponse,
        );
        for (name, expected_ip) in [("db", "::1"), ("db.prod", "127.0.0.2"), (NAME, WILDCARD_IP)] {
            edge.route_to_connector("shop", [build_address(name, *port)], json!({}));
            wait_until(name, || {
                edge.get_health_field("shop", "ip") == [expected_ip]
            });
            assert_eq!(edge.get_serving_origin("shop"), expected_ip);
        }
        // The search domain's IPv4 address is not kept beside another name's IPv6 address.
        dns.set_name(NAME, SERVFAIL, reply_with_ips(&["::1"]));
        wait_until("IPv6 alone", || {
            edge.get_health_field("shop", "ip") == ["::1"]
        });
    });
}

#[test]
fn a_failed_lookup_keeps_the_last_addresses_across_a_reload() {
    run_with_search_domains("ndots:1", |dns| {
        let (edge, port, [wildcard, ..]) = &start_edge();
        dns.set_name(NAME, reply_with_ips(&["127.0.0.2"]), reply_with_ips(&[]));
        edge.route_to_connector("shop", [build_address(NAME, *port)], json!({}));
        assert_eq!(edge.get_serving_origin("shop"), "127.0.0.2");
        dns.set_name(NAME, SERVFAIL, SERVFAIL);
        for failure_count in 1..=2 {
            wait_until("a failed lookup", || {
                edge.read_error_log()
                    .matches("its last 1 addresses")
                    .count()
                    >= failure_count
            });
            assert_eq!(
                count_by_origin(1, 6, |_| edge.get_serving_origin("shop"))["127.0.0.2"],
                6
            );
            edge.reload();
        }
        assert!(wildcard.requests().is_empty());
    });
}

#[test]
fn peers_and_the_key_server_are_resolved_by_the_same_rules() {
    run_with_search_domains("ndots:1", |dns| {
        let cluster = Cluster::start(1);
        cluster.expect_errors(&["cannot fetch the key set"]);
        let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
        // Neither listener supports TLS. Each only counts connections.
        let listeners = [WILDCARD_IP, "127.0.0.2"].map(|ip| {
            let listener = std::net::TcpListener::bind((ip, port)).unwrap();
            listener.set_nonblocking(true).unwrap();
            listener
        });
        let [wildcard, peer] = &listeners;
        let wait_for_connections = |count| {
            while peer.accept().is_ok() {}
            (0..count).for_each(|_| wait_until("a connection", || peer.accept().is_ok()));
        };
        dns.set_name(
            "peer.zone.test",
            reply_with_ips(&["127.0.0.2"]),
            reply_with_ips(&[]),
        );
        dns.set_name("keys.test", SERVFAIL, SERVFAIL);
        // Peers are in the zone, and names under `localhost` need no DNS.
        node.set_config_value("tls", "wildcard_domain", json!("*.zone.test"));
        node.set_config_value("control", "domain", json!("proxy.zone.test"));
        node.set_config_value("control", "node_domain", json!("local.zone.test"));
        dns.set_name(
            "local.zone.test",
            reply_with_ips(&["127.0.0.1"]),
            reply_with_ips(&[]),
        );
        let format_peer = |node_id: &str, label: &str, port: u16| {
            format!("{{ node_id = '{node_id}', address = 'https://{label}.zone.test:{port}' }}")
        };
        let peers = format!(
            "[{}, {}]",
            format_peer(&node.node_id, "local", node.https_port),
            format_peer("peer", "peer", port)
        );
        node.set_config_value("cluster", "peers", peers);
        node.set_config_value(
            "auth",
            "jwks_url",
            json!(format!("https://keys.test:{port}/")),
        );
        node.set_config_value("auth", "jwks_audience_id", json!("atlas-proxy:42"));
        node.set_config_value("auth", "jwks_issuers", json!(["central"]));
        node.reload();
        node.wait_for_log("cannot fetch the key set");
        wait_for_connections(1);
        for failure in [SERVFAIL, reply_with_ips(&[]), Reply::NoResponse] {
            dns.set_name("peer.zone.test", failure.clone(), failure);
            wait_for_connections(2);
        }

        dns.set_name("peer.zone.test", SERVFAIL, SERVFAIL);
        let report = read_output(
            build_waypost_command()
                .arg("check")
                .arg("--config")
                .arg(&node.config),
        );
        assert!(report.contains("add the name to DNS"), "{report}");
        assert!(wildcard.accept().is_err());
    });
}
