//! Certificates for the proxies and origins that terminate TLS.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::TlsConnector;
use waypost_e2e::Node;

use crate::connection;

pub struct Identity {
    pub chain: String,
    pub key: String,
}

impl Identity {
    /// Reads the zone's wildcard certificate, so that peers present the same one as Waypost.
    pub fn read_zone_identity(node: &Node) -> Self {
        let servers = fs::read_to_string(node.resolve_path("include/servers.conf")).unwrap();
        let read = |directive| {
            let (_, rest) = servers.split_once(directive).unwrap();
            fs::read_to_string(rest.split('"').nth(1).unwrap()).unwrap()
        };
        Self {
            chain: read("ssl_certificate "),
            key: read("ssl_certificate_key "),
        }
    }

    pub fn to_pem(&self) -> String {
        format!("{}{}", self.chain, self.key)
    }
}

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let name = &mut params.distinguished_name;
        name.push(DnType::CommonName, "waypost-bench");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        Identity {
            chain: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn build_connector(&self) -> TlsConnector {
        connection::build_tls_connector(self.0.pem().as_bytes())
    }
}
