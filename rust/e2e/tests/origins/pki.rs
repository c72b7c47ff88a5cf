//! Certificates for origins.

use std::fs;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use waypost_e2e::Origin;

use crate::support::{EdgeFixture, respond_by_path};

/// A root, and two intermediates below it.
pub struct CertificateAuthority([CertifiedIssuer<'static, KeyPair>; 3]);

impl CertificateAuthority {
    pub fn new() -> Self {
        let build_ca_params = || {
            let mut params = CertificateParams::default();
            let name = format!("Authority {}", fastrand::u64(..));
            params.distinguished_name.push(DnType::CommonName, name);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let generate_key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(build_ca_params(), generate_key()).unwrap();
        let upper = CertifiedIssuer::signed_by(build_ca_params(), generate_key(), &root).unwrap();
        let lower = CertifiedIssuer::signed_by(build_ca_params(), generate_key(), &upper).unwrap();
        Self([root, upper, lower])
    }

    pub fn new_trusted_by(edge: &EdgeFixture) -> Self {
        let authority = Self::new();
        authority.install(edge);
        authority
    }

    pub fn install(&self, edge: &EdgeFixture) {
        let known = fs::read_to_string(&edge.0.ca_file).unwrap();
        fs::write(&edge.0.ca_file, known + &self.0[0].pem()).unwrap();
        edge.reload();
    }

    /// The chain and its key, as PEM.
    pub fn issue_chain(&self, params: &CertificateParams) -> String {
        let ([_, upper, lower], key) = (&self.0, KeyPair::generate().unwrap());
        let leaf = params.signed_by(&key, lower).unwrap();
        [leaf.pem(), lower.pem(), upper.pem(), key.serialize_pem()].concat()
    }

    pub fn start_origin(&self, name: &str, hosts: &[&str]) -> Origin {
        start_tls_origin(name, &self.issue_chain(&build_params(hosts)))
    }
}

pub fn build_params(hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
    CertificateParams::new(hosts).unwrap()
}

pub fn start_tls_origin(name: &str, pem: &str) -> Origin {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::unwrap);
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain.collect(), key);
    let config = Some(Arc::new(config.unwrap()));
    Origin::serve(name, "127.0.0.1:0", config, respond_by_path)
}
