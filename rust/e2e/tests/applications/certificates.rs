//! Custom domains whose TLS the proxy terminates.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair};
use rustls::HandshakeKind::Resumed;
use rustls::client::{ClientSessionMemoryCache, Resumption};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Response};

use crate::support::*;
use crate::traffic::{connect_tls, format_get_request};

const WWW_HOST: &str = "www.customer.test";
const API_HOST: &str = "api.customer.test";

fn issue_certificate(names: &[&str], years: [i32; 2]) -> Value {
    let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
    let (mut params, key) = (
        CertificateParams::new(names).unwrap(),
        KeyPair::generate().unwrap(),
    );
    [params.not_before, params.not_after] = years.map(|year| rcgen::date_time_ymd(year, 1, 1));
    json!({"fullchain_pem": params.self_signed(&key).unwrap().pem(), "private_key_pem": key.serialize_pem()})
}

pub fn issue_valid_certificate(name: &str) -> Value {
    issue_certificate(&[name], [2020, 2100])
}

/// Returns a certificate for [`WWW_HOST`], whose key the `openssl` command `make_key` prints.
fn issue_with_openssl(cluster: &Cluster, make_key: &str) -> Value {
    let script = format!(
        "openssl {make_key} > key && openssl req -x509 -key key -subj /CN=test \
         -addext subjectAltName=DNS:{WWW_HOST} -addext basicConstraints=CA:false > chain"
    );
    let output = Command::new("sh")
        .args(["-c", &script])
        .current_dir(cluster.dir())
        .output();
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    let read_file = |name| fs::read_to_string(cluster.dir().join(name)).unwrap();
    json!({"fullchain_pem": read_file("chain"), "private_key_pem": read_file("key")})
}

fn build_client_config(
    pair: &Value,
    version: &'static rustls::SupportedProtocolVersion,
) -> Arc<ClientConfig> {
    let (pem, mut roots) = (
        pair["fullchain_pem"].as_str().unwrap(),
        RootCertStore::empty(),
    );
    roots
        .add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap())
        .unwrap();
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_protocol_versions(&[version]).unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Returns the response status (0 if the handshake fails) and whether the session was resumed.
fn send_tls_request(
    node: &Node,
    config: &Arc<ClientConfig>,
    name: &str,
    host: &str,
) -> (u16, bool) {
    let mut client = connect_tls(node, config.clone(), name);
    if client.conn.complete_io(&mut client.sock).is_err() {
        return (0, false);
    }
    client.send(format_get_request(host, "/"));
    let response = String::from_utf8(client.read_remaining()).unwrap();
    (
        response[9..12].parse().unwrap(),
        client.conn.handshake_kind() == Some(Resumed),
    )
}

#[test]
fn cache_and_pages_apply_under_a_customers_certificate_without_the_zones_headers() {
    let mut fixture =
        ApplicationFixture::start_with_handler(3, build_override_settings(60), respond_as_scripted);
    fixture.install_page_set(&[(502, 503)], false);
    let pair = issue_valid_certificate("*.customer.test");
    put_resource(
        fixture.node(),
        &format!("certificates/{WWW_HOST}"),
        pair.clone(),
    );
    fixture
        .node()
        .set_domain(WWW_HOST, "application:shop")
        .expect(200);
    let root = reqwest::Certificate::from_pem(pair["fullchain_pem"].as_str().unwrap().as_bytes());
    let client = fixture
        .cluster
        .client_builder()
        .tls_certs_only([root.unwrap()]);
    let client = client
        .local_address(std::net::IpAddr::from([127, 0, 0, 9]))
        .build()
        .unwrap();
    let send_request = |node: &Node, path| {
        Response::fetch(client.get(format!("https://{WWW_HOST}:{}{path}", node.https_port)))
    };
    let mut responses = Vec::new();
    for node in &fixture.cluster.nodes {
        responses.push(send_request(node, "/a").expect(200));
        let line = wait_for_access_log_line(node, "GET /a HTTP/2.0");
        assert_eq!(line["remote_addr"], "127.0.0.9");
    }
    let received = fixture.requests().pop().unwrap();
    assert_eq!(
        ["host", "x-real-ip", "x-forwarded-proto"].map(|name| received.header(name)),
        [
            &format!("{WWW_HOST}:{}", fixture.cluster.nodes[2].https_port),
            "127.0.0.9",
            "https"
        ]
    );
    fixture.stop_origin();
    let (hit, page) = (
        send_request(fixture.node(), "/a"),
        send_request(fixture.node(), "/b"),
    );
    assert_eq!(hit.header(CACHE_STATUS_HEADER), "HIT");
    assert_is_page(&page, 503);
    for response in responses.iter().chain([&hit, &page]) {
        for name in [
            "Strict-Transport-Security",
            "X-Frame-Options",
            "X-Content-Type-Options",
            "Referrer-Policy",
        ] {
            assert_eq!(response.header(name), "");
        }
    }
}

#[test]
fn each_key_type_replaces_the_previous_one_without_a_reload() {
    let fixture = ApplicationFixture::start(json!(false));
    let (node, mut last) = (fixture.node(), None);
    node.set_domain(WWW_HOST, "connector:origin").expect(200);
    let workers = node.list_worker_pids();
    for make_key in [
        "genrsa 2048",
        "ecparam -genkey -name prime256v1",
        "genrsa -traditional 2048",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384",
        "genpkey -algorithm ED25519",
    ] {
        let pair = issue_with_openssl(&fixture.cluster, make_key);
        put_resource(node, &format!("certificates/{WWW_HOST}"), pair.clone());
        for version in [&TLS12, &TLS13].repeat(4) {
            assert_eq!(
                send_tls_request(
                    node,
                    &build_client_config(&pair, version),
                    WWW_HOST,
                    WWW_HOST
                )
                .0,
                200,
                "{make_key} {version:?}"
            );
        }
        if let Some(last) = last.replace(pair) {
            assert_eq!(
                send_tls_request(
                    node,
                    &build_client_config(&last, &TLS13),
                    WWW_HOST,
                    WWW_HOST
                )
                .0,
                0
            );
        }
    }
    assert!(
        workers
            .iter()
            .all(|pid| node.list_worker_pids().contains(pid))
    );
}

#[test]
fn host_must_match_sni_in_resumed_sessions_too() {
    let fixture = ApplicationFixture::start(json!(false));
    let (node, pair) = (
        fixture.node(),
        issue_certificate(&[WWW_HOST, API_HOST], [2020, 2100]),
    );
    for name in [WWW_HOST, API_HOST] {
        put_resource(node, &format!("certificates/{name}"), pair.clone());
        node.set_domain(name, "application:shop").expect(200);
    }
    for version in [&TLS12, &TLS13] {
        let mut config = (*build_client_config(&pair, version)).clone();
        config.resumption = Resumption::store(Arc::new(ClientSessionMemoryCache::new(64)));
        let config = Arc::new(config);
        assert_eq!(
            send_tls_request(node, &config, WWW_HOST, "WWW.customer.test.:443"),
            (200, false)
        );
        assert_eq!(
            send_tls_request(node, &config, WWW_HOST, WWW_HOST),
            (200, true)
        );
        for host in [
            API_HOST,
            SHOP_HOST,
            "proxy.waypost.localhost",
            "absent.test",
        ] {
            assert_eq!(
                send_tls_request(node, &config, WWW_HOST, host),
                (421, true),
                "{host}"
            );
        }
    }
    assert_eq!(fixture.requests().len(), 4);
}

#[test]
fn a_session_resumed_under_another_name_cannot_reach_another_domain() {
    let fixture = ApplicationFixture::start(json!(false));
    let node = fixture.node();
    put_resource(
        node,
        &format!("certificates/{WWW_HOST}"),
        issue_valid_certificate(WWW_HOST),
    );
    node.set_domain(WWW_HOST, "application:shop").expect(200);
    let session = fixture.cluster.dir().join("session");
    for version in ["-tls1_2", "-tls1_3"] {
        let send_request = |option: &str, name: &str, host: &str| {
            let script = format!(
                "printf %s \"$1\" | openssl s_client -ign_eof {version} -connect 127.0.0.1:{} -servername {name} {option} \"$0\"",
                node.https_port
            );
            let output = Command::new("sh")
                .args(["-c", &script])
                .arg(&session)
                .arg(format_get_request(host, "/"))
                .output();
            String::from_utf8_lossy(&output.unwrap().stdout).into_owned()
        };
        assert!(send_request("-sess_out", WWW_HOST, WWW_HOST).contains("HTTP/1.1 200"));
        assert!(send_request("-sess_in", WWW_HOST, WWW_HOST).contains("Reused, "));
        for (name, host) in [
            (API_HOST, API_HOST),
            (API_HOST, SHOP_HOST),
            (SHOP_HOST, WWW_HOST),
        ] {
            let output = send_request("-sess_in", name, host);
            assert!(
                output.contains("HTTP/1.1 404") || output.contains("HTTP/1.1 421"),
                "{output}"
            );
        }
        assert!(send_request("-sess_in", SHOP_HOST, SHOP_HOST).contains("New, "));
    }
}

#[test]
fn an_invalid_certificate_is_rejected_and_no_key_is_exposed() {
    let cluster = Cluster::start(1);
    let (node, path, pair) = (
        &cluster.nodes[0],
        format!("/v1/certificates/{WWW_HOST}"),
        issue_valid_certificate(WWW_HOST),
    );
    let [chain, key] =
        ["fullchain_pem", "private_key_pem"].map(|field| pair[field].as_str().unwrap());
    let build_body =
        |chain: &str, key: &str| json!({"fullchain_pem": chain, "private_key_pem": key});
    let mut outputs = Vec::new();
    for (body, field, cause) in [
        (
            issue_valid_certificate(API_HOST),
            "fullchain_pem",
            "not for www",
        ),
        (
            issue_valid_certificate("*.www.customer.test"),
            "fullchain_pem",
            "not for www",
        ),
        (
            issue_certificate(&[WWW_HOST], [2020, 2021]),
            "fullchain_pem",
            "expired",
        ),
        (
            issue_certificate(&[WWW_HOST], [2099, 2100]),
            "fullchain_pem",
            "not valid until",
        ),
        (build_body(key, chain), "fullchain_pem", "expected PEM"),
        (build_body(&chain[..200], key), "fullchain_pem", "cut short"),
        (
            build_body(chain, chain),
            "private_key_pem",
            "expected a PEM private key",
        ),
        (
            build_body(
                issue_valid_certificate(WWW_HOST)["fullchain_pem"]
                    .as_str()
                    .unwrap(),
                key,
            ),
            "private_key_pem",
            "does not match",
        ),
        (
            issue_with_openssl(&cluster, "genrsa 1024"),
            "private_key_pem",
            "2048",
        ),
        (
            json!({"fullchain_pem": chain}),
            "private_key_pem",
            "needs its key",
        ),
    ] {
        let response = node.call_api("PUT", &path, body).expect(422);
        assert_eq!(
            response.json()["detail"][0]["loc"],
            json!(["body", field]),
            "{cause}"
        );
        assert!(response.text.contains(cause), "{response:?}");
        outputs.push(response.text);
    }
    outputs.push(
        node.call_api("PUT", &path, json!(pair.to_string()))
            .expect(422)
            .text,
    );
    node.get(&path).expect(404);
    node.call_api(
        "PUT",
        &format!("/v1/certificates/{SHOP_HOST}"),
        issue_valid_certificate(SHOP_HOST),
    )
    .expect(409);

    let bundle = format!("{key}{chain}").replace('\n', "\r\n");
    let stored = node
        .call_api("PUT", &path, build_body(&bundle, &bundle))
        .expect(200)
        .json();
    assert_eq!(
        (&stored["names"], &stored["expires_at"]),
        (&json!([WWW_HOST]), &json!("2100-01-01T00:00:00Z"))
    );
    assert!(stored["issuer"].as_str().unwrap().starts_with("CN="));
    assert_eq!(
        node.call_api("PUT", &path, stored.clone())
            .expect(200)
            .json(),
        stored
    );
    outputs.extend([
        stored.to_string(),
        node.get(&path).text,
        node.get("/v1/certificates").text,
    ]);
    outputs.extend([
        node.read_error_log(),
        json!(read_access_log(node)).to_string(),
    ]);
    let outputs = outputs.concat();
    assert!(
        !outputs.contains("PRIVATE KEY") && !outputs.contains(key.lines().nth(1).unwrap()),
        "{outputs}"
    );
}
