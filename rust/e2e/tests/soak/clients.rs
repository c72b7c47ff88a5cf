//! The origins, and clients that exercise each request path through a node.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use reqwest::blocking::Client;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;
use waypost_e2e::{Cluster, Origin, Response, format_site_host};

use crate::Soak;

const PASSED_THROUGH: &str = "passed.example.com";
const CACHED_FILES: usize = 50;

pub struct Origins {
    /// `None` while it is down.
    pub primary: Option<Origin>,
    pub primary_port: u16,
    pub standby: Origin,
    _tls: Origin,
    /// Trusts the origin that TLS is passed through to.
    pub client: Client,
}

impl Origins {
    pub fn start(cluster: &Cluster) -> Self {
        let pair = rcgen::generate_simple_self_signed([PASSED_THROUGH.to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(pair.signing_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![pair.cert.der().clone()], key);
        let config = Some(Arc::new(config.unwrap()));
        let tls = Origin::serve("tls", "127.0.0.1:0", config, |request, connection| {
            connection.echo(request)
        });
        let (primary_port, standby) = (cluster.allocate_port(), Origin::start("standby"));
        let primary = Origin::start_at("primary", ("127.0.0.1", primary_port));

        let node = &cluster.nodes[0];
        let connector = json!({
            "transport_policy": "force_http",
            "health_check": { "interval": 0.5 },
            "addresses": [
                { "address": "127.0.0.1", "http_port": primary_port },
                { "address": "127.0.0.1", "http_port": standby.address.port(), "server_role": "backup" },
            ],
        });
        node.call_api("PUT", "/v1/connectors/shop", connector)
            .expect(200);
        let application = json!({ "rules": [{ "path_prefix": "/", "connector": "shop", "cache": { "behavior": "override", "max_age": 2 } }] });
        node.call_api("PUT", "/v1/applications/files", application)
            .expect(200);
        node.set_site("shop", "connector:shop").expect(200);
        node.set_site("files", "application:files").expect(200);
        node.set_site("plain", standby.address).expect(200);
        let passed =
            json!({ "addresses": [{ "address": "127.0.0.1", "https_port": tls.address.port() }] });
        node.call_api("PUT", "/v1/connectors/passed", passed)
            .expect(200);
        node.set_domain(PASSED_THROUGH, "connector:passed")
            .expect(200);
        let root = reqwest::Certificate::from_der(pair.cert.der()).unwrap();
        Self {
            client: cluster
                .client_builder()
                .tls_certs_only([root])
                .build()
                .unwrap(),
            primary: Some(primary),
            primary_port,
            standby,
            _tls: tls,
        }
    }
}

pub fn send_request(soak: &Soak, client: &Client, round: usize) {
    soak.with_any_node(|node| {
        let (response, status) = match round % 8 {
            0 => (node.fetch_https(&format_site_host("shop"), "/"), 200),
            1 => {
                let url = format!("https://{PASSED_THROUGH}:{}/", node.https_port);
                (Response::fetch(client.get(url)), 200)
            }
            2 | 3 => {
                let path = format!("/{}.css", fastrand::usize(..CACHED_FILES));
                (node.fetch_http(&format_site_host("files"), &path), 200)
            }
            4 => (node.fetch_http(&format_site_host("plain"), "/"), 200),
            // Arbitrary host names must not allocate state.
            5 => (
                node.fetch_http(&format_site_host(&format!("x{}", fastrand::u64(..))), "/"),
                404,
            ),
            _ => (node.fetch_http(&format_site_host("shop"), "/"), 200),
        };
        assert_eq!(
            response.status, status,
            "{} failed request {round}: {response:?}",
            node.node_id
        );
    });
    soak.counters.requests.fetch_add(1, Relaxed);
}
