//! A mock of the Atlas controller's operations on a node.

use std::sync::LazyLock;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use serde_json::json;
use waypost_e2e::{Origin, Response, wait_until};

use crate::clients::build_api_request;
use crate::machine::{self, CommandOutput, run_checked, run_script, write_file};

pub const CONFIG: &str = "/etc/atlas/proxy-control.toml";
pub const PASSWORD: &str = "correct horse";
pub const SHOP_HOST: &str = "shop.blr.example.net";
pub const WILDCARD: &str = "*.blr.example.net";

pub static CERTIFICATE: LazyLock<Certificate> = LazyLock::new(|| Certificate::new(WILDCARD));

/// Prevents errors from failed key set fetches in the error log.
static KEY_SERVER: LazyLock<Origin> = LazyLock::new(|| {
    let key = json!({ "kty": "OKP", "crv": "Ed25519", "kid": "central:1", "x": "A".repeat(43) });
    Origin::serve("keys", "127.0.0.1:0", None, move |request, connection| {
        connection.respond(request, 200, &[], &json!({ "keys": [key] }).to_string())
    })
});

#[derive(Clone)]
pub struct Certificate {
    pub pem: String,
    pub key: String,
}

impl Certificate {
    pub fn new(name: &str) -> Self {
        Self::with_validity(name, 2020, 2999)
    }

    pub fn with_validity(name: &str, first_year: i32, last_year: i32) -> Self {
        let (mut params, key) = (
            CertificateParams::new([name.into()]).unwrap(),
            KeyPair::generate().unwrap(),
        );
        params.not_before = date_time_ymd(first_year, 1, 1);
        params.not_after = date_time_ymd(last_year, 12, 31);
        Self {
            pem: params.self_signed(&key).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

/// Renders a config with exactly the keys that Atlas writes.
pub fn render_config(Certificate { pem, key }: &Certificate) -> String {
    format!(
        r#"[control]
domain = "proxy.blr.example.net"
node_domain = "proxy-001.blr.example.net"

[auto_proxy]
address_prefix = "fdaa:2a"
host_prefixes = ["site-", "*-vm-"]

[auth]
password_hash = "{hash}"
previous_password_hash = ""
previous_password_valid_until = 0
jwks_url = "{jwks_url}"
jwks_audience_id = "atlas-proxy:42"
jwks_issuers = ["central", "atlas:42"]

[cluster]
node_id = "proxy-001"
password = "{PASSWORD}"
previous_password = ""
previous_password_valid_until = 0
peers = [{{ node_id = "proxy-001", address = "https://proxy-001.blr.example.net" }}]

[tls]
wildcard_domain = "{WILDCARD}"
fullchain_pem = '''{pem}'''
private_key_pem = '''{key}'''
"#,
        jwks_url = format_args!("http://{}/api/atlas/jwks.json", KEY_SERVER.address),
        hash = bcrypt::hash(PASSWORD, 4).unwrap()
    )
}

pub fn write_config(text: &str) {
    write_file(CONFIG, text);
    run_checked(&format!("chmod 600 {CONFIG}"));
}

/// Stops at the first step that fails. The umask is the most restrictive that a controller might
/// have.
pub fn push_config(text: &str) -> CommandOutput {
    write_config(text);
    run_script(
        "umask 077
         echo '127.0.0.1 proxy-001.blr.example.net' >>/etc/hosts
         /opt/atlas/proxy-control/bin/proxy-control
         systemctl enable --now atlas-proxy-control.socket
         systemctl enable atlas-proxy-control.service
         systemctl restart atlas-proxy-control.service",
    )
}

#[track_caller]
pub fn wait_until_ready() {
    wait_until("/readyz", || {
        Response::fetch(build_api_request("GET", "/readyz")).status == 204
    });
}

pub fn route_shop(password: &str, origin: &Origin) -> Response {
    let body = json!({ "address": origin.address.to_string() });
    Response::fetch(
        build_api_request("PATCH", "/v1/sites/shop")
            .bearer_auth(password)
            .json(&body),
    )
}

/// Installs and configures a node, and routes [`SHOP_HOST`] to `origin`.
pub fn provision_node(origin: &Origin) {
    machine::run_setup().expect(0);
    push_config(&render_config(&CERTIFICATE)).expect(0);
    wait_until_ready();
    route_shop(PASSWORD, origin).expect(200);
}
