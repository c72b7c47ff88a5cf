//! The system's hosts file and root certificates.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use waypost_e2e::{Origin, Response};

use crate::atlas::{self, Certificate, PASSWORD, SHOP_HOST};
use crate::clients::{build_api_request, fetch_http, start_origin};
use crate::machine::{self, run_checked, write_file};

/// `openssl x509 -hash` of the subject that every [`Certificate`] has.
const HASHED_NAME: &str = "/etc/ssl/certs/3b291c1d.0";
const BUNDLE: &str = "/etc/pki/tls/certs/ca-bundle.crt";

fn route_shop_to_connector(connector: Value) {
    let target = json!({ "address": "connector:shop" });
    for (method, path, body) in [
        ("PUT", "/v1/connectors/shop", connector),
        ("PATCH", "/v1/sites/shop", target),
    ] {
        Response::fetch(
            build_api_request(method, path)
                .bearer_auth(PASSWORD)
                .json(&body),
        )
        .expect(200);
    }
}

fn start_tls_origin(Certificate { pem, key }: &Certificate) -> Origin {
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()],
            PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
        );
    let config = Some(Arc::new(config.unwrap()));
    Origin::serve("tls", "127.0.0.1:0", config, |request, connection| {
        connection.echo(request)
    })
}

#[test]
fn origins_are_found_in_the_hosts_file_and_checked_against_the_systems_roots() {
    machine::run_test(|| {
        let plain = start_origin();
        atlas::provision_node(&plain);
        write_file(
            "/etc/hosts",
            "127.0.0.1 localhost\n127.0.0.1\tApp.Internal  app # ours\r\n127.0.0.1 app_2\n",
        );
        for name in ["app.internal", "APP.internal.", "app", "app_2"] {
            let address = json!({ "address": name, "http_port": plain.address.port() });
            route_shop_to_connector(json!({ "addresses": [address] }));
            assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop", "{name}");
        }

        let certificate = Certificate::new(SHOP_HOST);
        let secure = start_tls_origin(&certificate);
        let address = json!({ "address": "app", "https_port": secure.address.port() });
        route_shop_to_connector(
            json!({ "addresses": [address], "transport_policy": "force_https" }),
        );
        for path in [HASHED_NAME, BUNDLE] {
            write_file(path, &certificate.pem);
            run_checked("waypost configure");
            assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "tls", "{path}");
            run_checked(&format!("rm {path}; waypost configure"));
            fetch_http(SHOP_HOST, "/").expect(502);
        }
    });
}
