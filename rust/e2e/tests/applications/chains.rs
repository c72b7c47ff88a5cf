//! Non-canonical and malformed certificate chains, for a domain and for the zone.

use std::fs;
use std::process::{Command, Output};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, RootCertStore};
use serde_json::json;
use waypost_e2e::{Cluster, Node, Response, ZONE, build_waypost_command, wait_until};

use crate::certificates::issue_valid_certificate;
use crate::support::*;
use crate::traffic::connect_tls;

const WWW_HOST: &str = "www.customer.test";
const PATH: &str = "/v1/certificates/www.customer.test";

/// A leaf under two intermediates. The fields are PEM.
struct Pki {
    leaf: String,
    expired_leaf: String,
    lower: String,
    upper: String,
    root: String,
    unrelated: String,
    key: String,
    client_config: Arc<ClientConfig>,
}

fn encode_certificate(der: &[u8]) -> String {
    let base64 = BASE64_STANDARD.encode(der);
    let lines = base64.as_bytes().chunks(64).map(String::from_utf8_lossy);
    let body = lines.collect::<Vec<_>>().join("\n");
    format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
}

fn decode_certificate(pem: &str) -> Vec<u8> {
    let body: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
    BASE64_STANDARD.decode(body).unwrap()
}

impl Pki {
    fn new(name: &str) -> Self {
        let make_params = |common_name: &str| {
            let mut params = CertificateParams::default();
            (params.distinguished_name).push(DnType::CommonName, common_name);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let make_key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(make_params("Root"), make_key()).unwrap();
        let upper = CertifiedIssuer::signed_by(make_params("Upper"), make_key(), &root).unwrap();
        let lower = CertifiedIssuer::signed_by(make_params("Lower"), make_key(), &upper).unwrap();
        let unrelated = CertifiedIssuer::self_signed(make_params("Other"), make_key()).unwrap();
        let (mut params, key) = (CertificateParams::new([name.into()]).unwrap(), make_key());
        let leaf = params.signed_by(&key, &lower).unwrap().pem();
        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        let mut roots = RootCertStore::empty();
        roots.add(root.der().clone()).unwrap();
        let mut client_config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        client_config.resumption = rustls::client::Resumption::disabled();
        Self {
            leaf,
            expired_leaf: params.signed_by(&key, &lower).unwrap().pem(),
            lower: lower.pem(),
            upper: upper.pem(),
            root: root.pem(),
            unrelated: unrelated.pem(),
            key: key.serialize_pem(),
            client_config: Arc::new(client_config),
        }
    }

    fn get_chain(&self) -> String {
        [&*self.leaf, &self.lower, &self.upper].concat()
    }

    /// Returns the served chain, if a client that trusts only the root accepts it.
    fn fetch_chain(&self, node: &Node, name: &str) -> Option<String> {
        let mut stream = connect_tls(node, self.client_config.clone(), name);
        stream.conn.complete_io(&mut stream.sock).ok()?;
        let chain = stream.conn.peer_certificates()?.iter();
        Some(chain.map(|der| encode_certificate(der)).collect())
    }

    /// Returns accepted PEM texts, each with its normalized chain.
    fn list_valid_texts(&self) -> Vec<(String, String)> {
        let (leaf, lower, upper, key) = (&self.leaf, &self.lower, &self.upper, &self.key);
        let (chain, root, unrelated) = (self.get_chain(), &self.root, &self.unrelated);
        let with_trust_settings = [decode_certificate(upper), vec![0x30, 0]].concat();
        let trusted = encode_certificate(&with_trust_settings);
        let equivalent_texts = [
            chain.replace("-----\n-----", "----------"),
            chain.replace("-----\n-----", "-----"),
            format!("{upper}{lower}{leaf}"),
            format!("{lower}{leaf}{upper}"),
            format!("{leaf}{upper}{leaf}{lower}{upper}"),
            format!("\u{feff}{leaf}\u{feff}{lower}\u{feff}{upper}").replace('\n', "\r\n"),
            chain.replace('\n', "\r"),
            chain.replace('\n', "\n\n\t \u{a0}"),
            chain.replace('\n', " "),
            chain.replace('\n', ""),
            format!("Bag Attributes\n{leaf}---\n# ------\nsubject=CN = Lower {lower}{upper}end"),
            format!("{leaf}{}{lower}{upper}", key.trim_end()),
            format!("{leaf}{lower}{}", trusted.replace("CERT", "TRUSTED CERT")),
        ];
        let mut texts = Vec::from(equivalent_texts.map(|text| (text, chain.clone())));
        let expired = &self.expired_leaf;
        texts.extend([
            (format!("{expired}{chain}"), format!("{chain}{expired}")),
            (
                format!("{unrelated}{root}{upper}{leaf}{lower}"),
                format!("{chain}{root}{unrelated}"),
            ),
        ]);
        texts
    }

    /// Returns texts that are rejected, each with a part of the error message.
    fn list_invalid_texts(&self) -> Vec<(String, String)> {
        let (leaf, lower, upper, key) = (&self.leaf, &self.lower, &self.upper, &self.key);
        let lower_der = decode_certificate(lower);
        let mut bad_signature = lower_der.clone();
        *bad_signature.last_mut().unwrap() ^= 1;
        let lower_body = BASE64_STANDARD.encode(&lower_der);
        let key_as_certificate = key.replace("PRIVATE KEY", "CERTIFICATE");
        let replacements = [
            (lower[..200].to_owned(), "the PEM block is cut short"),
            (key[..100].to_owned(), "the PEM block is cut short"),
            (
                key.replacen("KEY-----", "KEY", 1),
                "the PEM block is cut short",
            ),
            (lower[1..].to_owned(), "part of a PEM block"),
            (lower.replace("-----", "—–"), "part of a PEM block"),
            (format!("{lower_body}\n"), "part of a PEM block"),
            (
                lower.replacen("MII", "M*I", 1),
                "the PEM block is not valid base64",
            ),
            (
                encode_certificate(&lower_der[..300]),
                "the PEM block is not one valid",
            ),
            (
                encode_certificate(&lower_der.repeat(2)),
                "the PEM block is not one valid",
            ),
            (key_as_certificate, "the PEM block is not one valid"),
            (lower.replace("CERTIFICATE", "PKCS7"), "PKCS #7"),
            (
                lower.replace("CERTIFICATE", "CERT"),
                "the PEM block has an unknown",
            ),
        ];
        let line_number = leaf.lines().count() + 1;
        let mut texts = Vec::new();
        for (text, cause) in replacements {
            let cause = format!("line {line_number}: {cause}");
            texts.push((format!("{leaf}{text}{upper}"), cause.clone()));
            texts.push((format!("{leaf}{text}"), cause));
        }
        texts.extend([
            (
                format!("{leaf}{}{upper}", encode_certificate(&bad_signature)),
                format!("line {line_number}: the certificate's signature does not match"),
            ),
            (format!("{lower}{upper}"), "does not match any".into()),
        ]);
        texts
    }

    #[track_caller]
    fn assert_key_is_absent(&self, text: &str) {
        let key_line = self.key.lines().nth(1).unwrap();
        assert!(!text.contains(&key_line[..60]), "{text}");
    }

    fn put_chain(&self, node: &Node, text: &str) -> Response {
        let body = json!({ "fullchain_pem": text, "private_key_pem": self.key });
        let response = node.call_api("PUT", PATH, body);
        self.assert_key_is_absent(&response.text);
        response
    }
}

fn start_cluster(node_count: usize) -> Cluster {
    let cluster = Cluster::start(node_count);
    let node = &cluster.nodes[0];
    put_resource(node, "connectors/files", json!({ "type": "storage" }));
    node.set_domain(WWW_HOST, "connector:files").expect(200);
    cluster
}

#[test]
fn a_client_gets_every_certificate_of_a_domain_in_order() {
    let (cluster, pki) = (start_cluster(1), Pki::new(WWW_HOST));
    let node = &cluster.nodes[0];
    for (text, expected) in pki.list_valid_texts() {
        node.call_api("PUT", PATH, issue_valid_certificate(WWW_HOST))
            .expect(200);
        let stored = pki.put_chain(node, &text).expect(200).json();
        assert_eq!(stored["fullchain_pem"], expected, "{text}");
        assert_eq!(pki.fetch_chain(node, WWW_HOST), Some(expected), "{text}");
        let again = node.call_api("PUT", PATH, stored.clone()).expect(200);
        assert_eq!(again.json(), stored);
    }
}

#[test]
fn a_corrupt_chain_is_rejected_with_its_line_and_the_stored_one_stays() {
    let (cluster, pki) = (start_cluster(1), Pki::new(WWW_HOST));
    let node = &cluster.nodes[0];
    pki.put_chain(node, &pki.get_chain()).expect(200);
    let mut texts = pki.list_invalid_texts();
    let others = (0..200).map(|_| {
        issue_valid_certificate(WWW_HOST)["fullchain_pem"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    texts.push((
        pki.get_chain() + &others.collect::<String>(),
        "60 KiB".into(),
    ));
    for (script, cause) in [
        ("-newkey rsa:1024", "fewer than 2048 bits"),
        ("-newkey rsa:2048 -sha1 -CA ca.pem -CAkey ca.key", "SHA-1"),
    ] {
        let script = format!(
            "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=CA -keyout ca.key -out ca.pem &&
             openssl req -x509 -nodes -subj /CN=Weak -keyout weak.key {script}"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]).current_dir(cluster.dir());
        let weak = String::from_utf8(command.output().unwrap().stdout).unwrap();
        texts.push((pki.get_chain() + &weak, cause.into()));
    }
    for (text, cause) in texts {
        let response = pki.put_chain(node, &text).expect(422);
        assert!(response.text.contains(&cause), "{text}: {}", response.text);
    }
    assert_eq!(pki.fetch_chain(node, WWW_HOST), Some(pki.get_chain()));
    pki.assert_key_is_absent(&node.read_error_log());
}

#[test]
fn the_zones_chain_is_read_by_the_same_rules() {
    let (cluster, pki) = (Cluster::start(1), Pki::new(&format!("*.{ZONE}")));
    let node = &cluster.nodes[0];
    node.set_config_value(
        "waypost",
        "own_nginx_conf",
        json!(node.resolve_path("nginx.conf")),
    );
    let config = fs::read_to_string(&node.config).unwrap();
    let (before, rest) = config.split_once("fullchain_pem = ").unwrap();
    let after = &rest[rest.find("[waypost]").unwrap()..];
    let write_chain = |text: &str| {
        let (chain, key) = (json!(text), json!(pki.key));
        let edited = format!("{before}fullchain_pem = {chain}\nprivate_key_pem = {key}\n{after}");
        fs::write(&node.config, edited).unwrap();
    };
    let configure_chain = |text: &str| -> Output {
        write_chain(text);
        let mut command = build_waypost_command();
        command.args(["configure", "--no-reload", "--config"]);
        command.arg(&node.config).output().unwrap()
    };
    for (text, cause) in pki.list_invalid_texts() {
        let output = configure_chain(&text);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(message.contains(&cause), "{text}: {message}");
        pki.assert_key_is_absent(&message);
    }
    let check_node = || {
        let mut command = build_waypost_command();
        command.arg("check").arg("--config").arg(&node.config);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    write_chain(&pki.get_chain());
    assert!(check_node().contains("[tls] has another one"));
    for (text, expected) in pki.list_valid_texts() {
        let output = configure_chain(&text);
        assert!(output.status.success(), "{text}: {output:?}");
        node.reload();
        assert_eq!(pki.fetch_chain(node, SHOP_HOST), Some(expected), "{text}");
    }
    assert!(!check_node().contains("[tls] has another one"));
}

#[test]
fn a_put_without_a_key_never_overwrites_a_concurrent_replacement() {
    let (cluster, old, new) = (start_cluster(3), Pki::new(WWW_HOST), Pki::new(WWW_HOST));
    for round in 0..20 {
        (old.put_chain(&cluster.nodes[0], &old.get_chain())).expect(200);
        let responses = send_concurrently(3, |index| {
            let node = &cluster.nodes[(round + index) % 3];
            let body = json!({ "fullchain_pem": old.get_chain() });
            let operation = json!({ "method": "PUT", "path": PATH, "body": body });
            match index {
                0 => new.put_chain(node, &new.get_chain()).expect(200),
                1 => node.call_api("PUT", PATH, body),
                _ => node.call_api("POST", "/v1/batch", json!({ "operations": [operation] })),
            }
        });
        for response in responses {
            assert!([200, 412, 422].contains(&response.status), "{response:?}");
        }
        cluster.wait_until_converged();
        for node in &cluster.nodes {
            assert_eq!(new.fetch_chain(node, WWW_HOST), Some(new.get_chain()));
        }
    }
}

#[test]
fn a_node_that_missed_a_replacement_serves_it_after_its_restart() {
    let (cluster, old, new) = (start_cluster(3), Pki::new(WWW_HOST), Pki::new(WWW_HOST));
    let leader = cluster.wait_for_leader();
    let stopped = cluster.list_other_nodes(leader)[0];
    old.put_chain(leader, &old.get_chain()).expect(200);
    wait_until("the old chain", || {
        old.fetch_chain(stopped, WWW_HOST).is_some()
    });
    stopped.kill();
    new.put_chain(leader, &new.get_chain()).expect(200);
    stopped.start();
    cluster.wait_until_converged();
    for node in &cluster.nodes {
        assert_eq!(new.fetch_chain(node, WWW_HOST), Some(new.get_chain()));
    }
}
