//! Probes accept the certificates, keys and ciphers that client requests accept, and no others.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use serde_json::{Value, json};
use tempfile::TempDir;
use waypost_e2e::{Origin, process, wait_for, wait_until};

use crate::pki::{CertificateAuthority, build_params, start_tls_origin};
use crate::support::*;

const HOST: &str = "app.test";

/// Shell functions that write `NAME.key`, and the chain without its root to `NAME.pem`.
const SHELL_FUNCTIONS: &str = r#"
    EC='ec -pkeyopt ec_paramgen_curve:P-256'
    CA='basicConstraints=critical,CA:TRUE'
    SAN='subjectAltName=DNS:app.test'
    # NAME COMMON_NAME
    self_sign() { openssl req -x509 -nodes -newkey ${KEY:-$EC} -subj "/CN=$2" -keyout $1.key -out $1.pem; }
    trust() { cat $1.pem >> "$CA_FILE"; }
    # NAME ISSUER COMMON_NAME EXTENSION...
    issue() {
        name=$1 issuer=$2 subject=/CN=$3; shift 3
        printf '%s\n' "$@" > extensions
        openssl req -new -nodes -newkey ${KEY:-$EC} -subj "$subject" -keyout $name.key -out request
        openssl x509 -req -in request -CA $issuer.pem -CAkey $issuer.key -extfile extensions $DIGEST -out $name.pem
        [ $issuer = root ] || cat $issuer.pem >> $name.pem
    }
    # INTERMEDIATE_COUNT
    issue_deep_chain() {
        parent=root
        for n in $(seq $1); do issue ca$n $parent ca$n $CA; parent=ca$n; done
        issue leaf $parent leaf $SAN
    }
    # From OpenSSL 3.2, version 1 needs an option that earlier releases lack.
    issue_version_1() {
        openssl req -new -nodes -newkey $EC -subj /CN=app.test -keyout leaf.key -out request
        openssl req -x509v1 -config /dev/null -in request -CA root.pem -CAkey root.key -out leaf.pem ||
            openssl x509 -req -in request -CA root.pem -CAkey root.key -out leaf.pem
        openssl x509 -in leaf.pem -text | grep -q 'Version: 1'
    }
"#;

/// A node, and a directory with a root that the node trusts after its next reload.
struct TlsFixture {
    edge: EdgeFixture,
    directory: TempDir,
}

/// `openssl s_server`, which supports keys and ciphers that rustls does not.
struct OpenSslOrigin {
    address: SocketAddr,
    child: Child,
}

impl Drop for OpenSslOrigin {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl TlsFixture {
    fn start() -> Self {
        let fixture = Self {
            edge: EdgeFixture::with_one_worker(),
            directory: TempDir::new().unwrap(),
        };
        fixture.run_script("self_sign root root; trust root");
        fixture
    }

    fn run_script(&self, script: &str) {
        process::assert_succeeds(
            Command::new("bash")
                .args(["-ec", &format!("{SHELL_FUNCTIONS}{script}")])
                .env("CA_FILE", &self.edge.0.ca_file)
                .current_dir(&self.directory),
        );
    }

    /// Serves `leaf.pem` and `leaf.key`.
    fn start_origin(&self, options: &str) -> OpenSslOrigin {
        // The origin sends any chain, so that only its clients can reject one.
        let arguments = "s_server -www -accept 127.0.0.1:0 -cipher DEFAULT:@SECLEVEL=0 \
                         -key leaf.key -cert leaf.pem -cert_chain intermediates.pem";
        self.run_script("sed '1,/END CERT/d' leaf.pem | cat - root.pem > intermediates.pem");
        let mut child = process::build_supervised_command("openssl")
            .args(arguments.split(' ').chain(options.split(' ')))
            .current_dir(&self.directory)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let address = (BufReader::new(child.stdout.as_mut().unwrap()).lines())
            .find_map(|line| line.unwrap().strip_prefix("ACCEPT ")?.parse().ok())
            .expect("openssl s_server exited");
        OpenSslOrigin { address, child }
    }

    /// Each case is a description, a script that writes the leaf, and whether it must be accepted.
    fn assert_acceptance(&self, cases: &[(&str, &str, bool)]) {
        let start_origins = |(_, script, _): &(_, &str, _)| {
            self.run_script(script);
            ["-tls1_2", "-tls1_3"].map(|version| (version, self.start_origin(version)))
        };
        let origins: Vec<_> = cases.iter().map(start_origins).collect();
        self.edge.reload();
        thread::scope(|scope| {
            for ((description, _, expected), origins) in cases.iter().zip(&origins) {
                for (version, origin) in origins {
                    scope.spawn(move || {
                        let acceptance = get_acceptance(&self.edge, origin.address, json!({}));
                        assert_eq!(acceptance, [*expected; 2], "{description}, {version}");
                    });
                }
            }
        });
    }
}

/// Returns whether a probe, and then a client request, gets a response from `origin`.
fn get_acceptance(edge: &EdgeFixture, origin: SocketAddr, overrides: Value) -> [bool; 2] {
    // An address starts as up. The check rejects status 200, so that a success is observable too.
    let check = json!({ "statuses": [204], "interval": 0.05, "timeout": 30, "fall": 1 });
    let settings =
        json!({ "transport_policy": "force_https", "host": HOST, "health_check": check });
    let name = format!("c{}", fastrand::u64(..));
    edge.route_to_connector(
        &name,
        [build_primary(origin)],
        merge_json(settings, overrides),
    );
    let reason = wait_for("a probe's result", || {
        (edge.get_health_field(&name, "reason").pop()).filter(Value::is_string)
    });
    let status = edge.fetch_site(&name, "/").status;
    assert!(matches!(status, 200 | 502), "status {status}");
    let drained = merge_json(build_primary(origin), json!({ "active": false }));
    edge.route_to_connector(&name, [drained], json!({}));
    [reason == "it returned 200", status == 200]
}

#[test]
fn probes_and_requests_agree_on_issuers() {
    TlsFixture::start().assert_acceptance(&[
        (
            "a trusted default `openssl req -x509`",
            "KEY=rsa:2048 self_sign leaf app.test; trust leaf",
            true,
        ),
        ("the same, untrusted", "self_sign leaf app.test", false),
        ("a version 1 leaf", "issue_version_1", true),
        ("a leaf that is a CA", "issue leaf root leaf $SAN $CA", true),
        (
            "an untrusted root",
            "self_sign other other; issue leaf other leaf $SAN",
            false,
        ),
        (
            "an untrusted root with a trusted root's name",
            "self_sign other root; issue leaf other leaf $SAN",
            false,
        ),
        (
            "a trusted intermediate of an untrusted root",
            "self_sign other other; issue ca other ca $CA; openssl x509 -in ca.pem -out only.pem
             trust only; issue leaf ca leaf $SAN",
            false,
        ),
        (
            "an issuer that is not a CA",
            "issue ca root not-ca basicConstraints=CA:FALSE; issue leaf ca leaf $SAN",
            false,
        ),
        (
            "an issuer that is constrained to other names",
            "issue ca root constrained $CA 'nameConstraints=permitted;DNS:other.test'
             issue leaf ca leaf $SAN",
            false,
        ),
        ("five intermediates", "issue_deep_chain 5", true),
        ("six intermediates", "issue_deep_chain 6", false),
    ]);
}

#[test]
fn probes_and_requests_agree_on_names_and_extensions() {
    TlsFixture::start().assert_acceptance(&[
        (
            "the name only in CN",
            "issue leaf root app.test basicConstraints=CA:FALSE",
            true,
        ),
        (
            "another name in CN",
            "issue leaf root other.test basicConstraints=CA:FALSE",
            false,
        ),
        (
            "the name in CN, and another in SAN",
            "issue leaf root app.test subjectAltName=DNS:other.test",
            false,
        ),
        (
            "the name in CN, and an IP address in SAN",
            "issue leaf root app.test subjectAltName=IP:127.0.0.1",
            true,
        ),
        (
            "a certificate for clients",
            "issue leaf root leaf $SAN extendedKeyUsage=clientAuth",
            false,
        ),
        (
            "a key that may only sign CRLs",
            "issue leaf root leaf $SAN keyUsage=cRLSign",
            false,
        ),
        (
            "an unknown critical extension",
            "issue leaf root leaf $SAN 1.2.3.4=critical,ASN1:NULL",
            false,
        ),
    ]);
}

#[test]
fn probes_and_requests_agree_on_algorithms() {
    TlsFixture::start().assert_acceptance(&[
        ("RSA-PSS", "KEY=rsa-pss issue leaf root leaf $SAN", true),
        (
            "P-521",
            "KEY='ec -pkeyopt ec_paramgen_curve:P-521' issue leaf root leaf $SAN",
            true,
        ),
        ("RSA-768", "KEY=rsa:768 issue leaf root leaf $SAN", false),
        ("SHA-1", "DIGEST=-sha1 issue leaf root leaf $SAN", false),
    ]);
}

#[test]
fn probes_and_requests_agree_on_ciphers_and_versions() {
    let fixture = TlsFixture::start();
    fixture.run_script("KEY=rsa:2048 issue leaf root leaf $SAN");
    fixture.edge.reload();
    for (options, expected) in [
        ("-tls1_2 -cipher ECDHE-RSA-AES256-SHA384", true),
        ("-tls1_2 -cipher AES128-GCM-SHA256", true),
        ("-tls1_2 -cipher aNULL:@SECLEVEL=0", false),
        ("-tls1_1", false),
    ] {
        for is_verified in [true, false] {
            let origin = fixture.start_origin(options);
            let overrides = json!({ "tls_verify": is_verified });
            let acceptance = get_acceptance(&fixture.edge, origin.address, overrides);
            assert_eq!(acceptance, [expected; 2], "{options}, {is_verified}");
        }
    }
}

#[test]
fn probes_and_requests_reject_a_certificate_outside_its_validity_period_if_they_verify() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    for (years, is_valid) in [
        ([2000, 3000], true),
        ([2000, 2020], false),
        ([2900, 3000], false),
    ] {
        let mut params = build_params(&[HOST]);
        [params.not_before, params.not_after] = years.map(|year| rcgen::date_time_ymd(year, 1, 1));
        let origin = start_tls_origin("o", &authority.issue_chain(&params));
        for (is_verified, expected) in [(false, true), (true, is_valid)] {
            let acceptance =
                get_acceptance(&edge, origin.address, json!({ "tls_verify": is_verified }));
            assert_eq!(acceptance, [expected; 2], "{years:?}, {is_verified}");
        }
    }
}

#[test]
fn probes_and_requests_reject_an_origin_that_lacks_its_certificates_key() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    let [own_pem, other_pem] = [(); 2].map(|()| authority.issue_chain(&build_params(&[HOST])));
    for version in [&TLS12, &TLS13] {
        for (key_pem, expected) in [(&own_pem, true), (&other_pem, false)] {
            let provider = default_provider();
            let chain = CertificateDer::pem_slice_iter(own_pem.as_bytes()).map(Result::unwrap);
            let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).unwrap();
            let key = provider.key_provider.load_private_key(key).unwrap();
            let identity = SingleCertAndKey::from(CertifiedKey::new(chain.collect(), key));
            let config = ServerConfig::builder_with_provider(provider.into())
                .with_protocol_versions(&[version])
                .unwrap()
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(identity));
            let origin = Origin::serve("o", "127.0.0.1:0", Some(config.into()), respond_by_path);
            let acceptance = get_acceptance(&edge, origin.address, json!({}));
            assert_eq!(acceptance, [expected; 2], "{version:?}");
        }
    }
}

#[test]
fn probes_and_requests_agree_on_ip_address_entries() {
    let edge = EdgeFixture::start();
    let authority = CertificateAuthority::new_trusted_by(&edge);
    let origin = authority.start_origin("o", &["127.0.0.1", "*.waypost.localhost"]);
    let get_acceptance = |host| get_acceptance(&edge, origin.address, json!({ "host": host }));
    // The request's result depends on the version of nginx.
    let [probe_accepts, request_accepts] = get_acceptance("127.0.0.1");
    assert_eq!(probe_accepts, request_accepts);
    assert_eq!(get_acceptance("127.0.0.2"), [false; 2]);
    assert_eq!(get_acceptance("${host}"), [true; 2]);
}

#[test]
fn a_large_page_is_fetched_from_a_trusted_self_signed_origin() {
    let fixture = TlsFixture::start();
    fixture.run_script("self_sign leaf app.test; trust leaf; seq 100000 > page.html");
    // In this mode a body ends only when the connection closes.
    let (edge, origin) = (&fixture.edge, fixture.start_origin("-WWW"));
    edge.reload();
    let settings = json!({ "transport_policy": "force_https", "host": HOST });
    edge.route_to_connector("pages", [build_primary(origin.address)], settings);
    edge.route_to_connector("shop", [build_primary(edge.allocate_address())], json!({}));
    let page = json!({ "code": 502, "connector": "pages", "uri": "/page.html" });
    edge.put_resource("page-sets/down", json!({ "pages": [page] }));
    let rule = json!({ "path_prefix": "/", "connector": "shop" });
    edge.put_resource(
        "applications/shop",
        json!({ "rules": [rule], "page_set": "down" }),
    );
    edge.set_site("shop", "application:shop").expect(200);
    let expected = fs::read_to_string(fixture.directory.path().join("page.html")).unwrap();
    wait_until("the page", || edge.fetch_site("shop", "/").text == expected);
}
