//! The `Host` header that origins get, and hosts that arrive on another name's connection.

use std::process::Command;

use waypost_e2e::{Response, format_site_host};

use crate::support::*;

#[test]
fn host_keeps_the_nodes_own_port_and_no_other() {
    let fixture = Fixture::start("");
    let client = fixture.build_client(IPV4, false);
    for url in fixture.list_urls() {
        let authority = url.split_once("://").unwrap().1;
        let host = authority.split_once(':').unwrap().0;
        let other_listener = if url.starts_with("https") {
            fixture.node().http_port
        } else {
            fixture.node().https_port
        };
        // Cached responses show that the port is part of the cache key.
        for (sent, expected) in [
            (authority, authority),
            (&authority.to_uppercase(), authority),
            (host, host),
            (&format!("{host}:1337"), host),
            (&format!("{host}:80"), host),
            (&format!("{host}:{other_listener}"), host),
            (authority, authority),
        ] {
            let headers = [("Host", sent), ("X-Reply", "Cache-Control: max-age=60")];
            assert_eq!(
                fetch_origin_headers(client.get(&url), &headers)["host"],
                expected,
                "{url} {sent}"
            );
        }
        let over_http2 = fixture.build_client(IPV4, true).get(format!("{url}/http2"));
        assert_eq!(fetch_origin_headers(over_http2, &[])["host"], authority);
    }
}

#[test]
fn a_name_that_is_served_on_another_connection_gets_421() {
    let fixture = Fixture::start(&format!(
        "waypost.own_tls_names = [{:?}, \"*.own.test\"]",
        format_site_host("own")
    ));
    fixture
        .node()
        .set_domain("passed.test", "127.0.0.1:1")
        .expect(200);
    let client = fixture.build_client(IPV4, false);
    for (host, status) in [
        (DOMAIN, 421),
        ("Customer.Test.", 421),
        ("passed.test", 421),
        (&format_site_host("own"), 421),
        ("www.own.test", 421),
        ("unrouted.test", 404),
        (&format_site_host("unrouted"), 404),
    ] {
        let request = client
            .get(fixture.format_url("https", SHOP_HOST))
            .header("Host", host);
        assert_eq!(Response::fetch(request).status, status, "{host}");
    }
    assert_eq!(fixture.origin.requests().len(), 0);
}

/// HTTP/2 clients reuse a connection for other names, and open a new one after a 421.
#[test]
fn a_domains_http2_authority_on_a_zone_connection_gets_421() {
    let fixture = Fixture::start("");
    let resolve = format!("{SHOP_HOST}:{}:127.0.0.1", fixture.node().https_port);
    for (host, expected) in [
        (DOMAIN, "2 421"),
        ("unrouted.test", "2 404"),
        (&format_site_host("pool"), "2 200"),
    ] {
        // Unlike reqwest, curl sends the `Host` header as `:authority`.
        let output = Command::new("curl")
            .args([
                "--silent",
                "--http2",
                "--noproxy",
                "*",
                "--resolve",
                &resolve,
            ])
            .args([
                "--output",
                "/dev/null",
                "--write-out",
                "%{http_version} %{http_code}",
            ])
            .args(["--header", &format!("Host: {host}"), "--cacert"])
            .arg(&fixture.cluster.ca_file)
            .arg(fixture.format_url("https", SHOP_HOST))
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{host}");
    }
}
