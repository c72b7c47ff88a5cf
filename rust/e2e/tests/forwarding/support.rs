//! A node with a route of each kind to an echo origin, reachable on each listener.

use std::net::IpAddr;
use std::sync::Arc;

use reqwest::blocking::{Client, RequestBuilder};
use rustls::ServerConfig;
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Origin, Response, format_site_host};

pub use crate::traffic::{DOMAIN, IPV4, SHOP_HOST, TestStream, connect, wait_for_access_log_line};

pub const CACHED_DOMAIN: &str = "cached.customer.test";
pub const TRUST_LOOPBACK: &str =
    r#"waypost.trusted_proxies = ["127.0.0.1", "10.0.0.0/8", "2001:db8:1::/48"]"#;
pub const UNTRUSTED_IP: [u8; 4] = [127, 0, 0, 9];

/// The sites whose connectors select each named location that proxies to an origin, as a name,
/// whether the origin uses TLS, a path prefix, and `retry_on_5xx`.
const LOCATION_SITES: [(&str, bool, &str, bool); 5] = [
    ("tls", true, "", false),
    ("filtered", false, "/base", false),
    ("filtered-5xx", false, "", true),
    ("verified", true, "/base", false),
    ("verified-5xx", true, "", true),
];

/// Starts an origin that echoes each request's headers, and responds with the `|`-separated headers
/// in `X-Reply`.
pub fn start_echo_origin(name: &str, tls: Option<Arc<ServerConfig>>) -> Origin {
    Origin::serve(name, (IPV4, 0), tls, |request, connection| {
        let lines = request.header("x-reply").split('|');
        let headers: Vec<_> = lines.filter_map(|line| line.split_once(": ")).collect();
        connection.respond(request, 200, &headers, &json!(request.headers).to_string())
    })
}

pub struct Fixture {
    pub cluster: Cluster,
    pub origin: Origin,
    _tls_origin: Origin,
    /// For both domains.
    pub certificate: rcgen::Certificate,
}

impl Fixture {
    pub fn start(overlay: &str) -> Self {
        Self::start_on(Cluster::with_overlay(1, 1, overlay))
    }

    pub fn start_on(cluster: Cluster) -> Self {
        let origin = start_echo_origin("origin", None);
        let tls_origin = start_echo_origin("tls", Some(cluster.build_zone_server_config()));
        let issued =
            rcgen::generate_simple_self_signed([DOMAIN, CACHED_DOMAIN].map(String::from)).unwrap();
        let pair = json!({"fullchain_pem": issued.cert.pem(), "private_key_pem": issued.signing_key.serialize_pem()});
        let address = json!({"address": "127.0.0.1", "http_port": origin.address.port(), "https_port": tls_origin.address.port()});
        let connector = json!({"addresses": [address], "transport_policy": "force_http"});
        let application =
            json!({"rules": [{"path_prefix": "/", "connector": "origin", "cache": true}]});
        let sites = json!({"shop": origin.address, "pool": "connector:origin", "cached": "application:cached"});
        for (path, body) in [
            ("connectors/origin", connector),
            ("applications/cached", application),
            (&format!("certificates/{DOMAIN}"), pair.clone()),
            (&format!("certificates/{CACHED_DOMAIN}"), pair),
            ("sites", sites),
            (
                "domains",
                json!({DOMAIN: "connector:origin", CACHED_DOMAIN: "application:cached"}),
            ),
        ] {
            cluster.nodes[0]
                .call_api("PUT", &format!("/v1/{path}"), body)
                .expect(200);
        }
        for (name, uses_tls, path_prefix, retry_on_5xx) in LOCATION_SITES {
            let connector = json!({
                "addresses": [address],
                "transport_policy": if uses_tls { "force_https" } else { "force_http" },
                "path_prefix": path_prefix,
                "retry_on_5xx": retry_on_5xx,
            });
            let node = &cluster.nodes[0];
            node.call_api("PUT", &format!("/v1/connectors/{name}"), connector)
                .expect(200);
            node.set_site(name, format!("connector:{name}")).expect(200);
        }
        Self {
            cluster,
            origin,
            _tls_origin: tls_origin,
            certificate: issued.cert,
        }
    }

    pub fn node(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    /// A client that connects from `source`, and uses HTTP/2 over TLS if `uses_http2`.
    pub fn build_client(&self, source: impl Into<IpAddr>, uses_http2: bool) -> Client {
        let root = reqwest::Certificate::from_der(self.certificate.der()).unwrap();
        let builder = self
            .cluster
            .client_builder()
            .tls_certs_merge([root])
            .local_address(source.into());
        let builder = if uses_http2 {
            builder
        } else {
            builder.http1_only()
        };
        builder.build().unwrap()
    }

    pub fn format_url(&self, scheme: &str, host: &str) -> String {
        let port = if scheme == "https" {
            self.node().https_port
        } else {
            self.node().http_port
        };
        format!("{scheme}://{host}:{port}")
    }

    /// Each kind of route on each listener, with no path.
    pub fn list_urls(&self) -> Vec<String> {
        let sites = ["shop", "pool", "cached"].into_iter();
        let sites = sites.chain(LOCATION_SITES.map(|(name, ..)| name));
        let domains = [DOMAIN, CACHED_DOMAIN].map(String::from);
        let hosts: Vec<_> = sites.map(format_site_host).chain(domains).collect();
        let format_urls = |scheme| hosts.iter().map(move |host| self.format_url(scheme, host));
        ["http", "https"]
            .into_iter()
            .flat_map(format_urls)
            .collect()
    }
}

/// Sends `request` with `headers`, and returns the headers that the origin received.
#[track_caller]
pub fn fetch_origin_headers(request: RequestBuilder, headers: &[(&str, &str)]) -> Value {
    let request = (headers.iter()).fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    Response::fetch(request).expect(200).json()
}
