//! Routing by `Host`.

use serde_json::json;
use waypost_e2e::{Cluster, Origin, Response, ZONE, format_site_host};

use crate::support::*;

const NO_SITE: &str = "404 Site not found";
const NO_DOMAIN: &str = "404 Domain not configured";

/// Returns, for HTTP and HTTPS, the origin's name or else the status and the page title.
fn get_outcomes(cluster: &Cluster, host: &str) -> [String; 2] {
    connect_with_both_schemes(cluster).map(|mut client| {
        client.send(format_get_request(host, "/v1/sites"));
        let response = String::from_utf8(client.read_remaining()).unwrap();
        let extract_between = |start, end| Some(response.split_once(start)?.1.split_once(end)?.0);
        let page = format!(
            "{} {}",
            &response[9..12],
            extract_between("<title>", "<").unwrap_or("API")
        );
        extract_between("X-Origin: ", "\r").map_or(page, str::to_owned)
    })
}

#[test]
fn host_selects_the_route_on_both_ports() {
    let (cluster, _shop) = start_echo_site();
    let node = &cluster.nodes[0];
    let other = Origin::start_at("other", (IPV4, cluster.allocate_port()));
    set_origin_http_port(node, other.address.port());
    node.set_site("portless", IPV4).expect(200);
    node.set_site("off", "-").expect(200);
    // A domain's port applies only to TLS.
    let tls_address = format!("{IPV4}:{}", cluster.allocate_port());
    node.set_domain(DOMAIN, tls_address).expect(200);
    node.set_domain("bücher.test", IPV4).expect(200);

    for (host, expected) in [
        (SHOP_HOST.into(), ["shop"; 2]),
        (format!("{}.:8443", SHOP_HOST.to_uppercase()), ["shop"; 2]),
        (format_site_host("portless"), ["other"; 2]),
        (format_site_host("off"), ["503 Site unavailable"; 2]),
        (format_site_host("absent"), [NO_SITE; 2]),
        (format_site_host("www.shop"), [NO_SITE; 2]),
        (format_site_host("proxy"), [NO_SITE, "401 API"]),
        (format_site_host(&node.node_id), [NO_SITE, "401 API"]),
        (DOMAIN.into(), ["other", "421 Misdirected request"]),
        (
            "Customer.TEST.:80".into(),
            ["other", "421 Misdirected request"],
        ),
        (
            "xn--bcher-kva.test".into(),
            ["other", "421 Misdirected request"],
        ),
        (format!("www.{DOMAIN}"), [NO_DOMAIN; 2]),
        (ZONE.into(), [NO_DOMAIN; 2]),
        ("shop".into(), [NO_DOMAIN; 2]),
        ("[::1]".into(), [NO_DOMAIN; 2]),
    ] {
        assert_eq!(get_outcomes(&cluster, &host), expected, "{host}");
    }
    node.fetch_https(&format_site_host("proxy"), "/internal")
        .expect(404);
    let nameless = Response::fetch_raw(node.http_port, "GET / HTTP/1.0\r\n\r\n").expect(404);
    assert!(nameless.text.contains("Domain not configured"));
}

#[test]
fn an_auto_proxy_label_routes_to_the_address_that_it_encodes() {
    // VM 1 of tenant 0, which under the prefix 0:0 is ::1.
    const TOKEN: &str = "1z141z4";
    let (cluster, mapped) = (Cluster::start(1), Origin::start("mapped"));
    let node = &cluster.nodes[0];
    let vm = Origin::start_at("vm", (IPV6, 0));
    for label in [format!("site-{TOKEN}"), format!("site-0{TOKEN}")] {
        node.set_site(&label, mapped.address).expect(200);
    }
    node.set_config_value("auto_proxy", "address_prefix", json!("0:0"));
    node.set_config_value("auto_proxy", "host_prefixes", json!(["site-", "*-vm-"]));
    set_origin_http_port(node, vm.address.port());

    for (prefix, expected) in [
        ("site-", "vm"),
        ("admin-vm-", "vm"),
        ("site-0", "mapped"),
        ("shop-", NO_SITE),
        ("-vm-", NO_SITE),
        ("site-a-", NO_SITE),
        ("a.b-vm-", NO_SITE),
    ] {
        let host = format_site_host(&format!("{prefix}{TOKEN}"));
        assert_eq!(get_outcomes(&cluster, &host), [expected; 2], "{host}");
    }
}
