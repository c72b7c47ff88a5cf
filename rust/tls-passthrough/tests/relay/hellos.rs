//! ClientHellos for tests: real ones from rustls, and synthetic ones.

use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore, SupportedProtocolVersion};

pub fn build_rustls_hello(
    name: &str,
    version: &'static SupportedProtocolVersion,
    fragment: Option<usize>,
) -> Vec<u8> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    config.max_fragment_size = fragment;
    let mut client =
        ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
    let mut bytes = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

pub fn build_client_hello(name: &str) -> Vec<u8> {
    build_rustls_hello(name, &rustls::version::TLS13, None)
}

fn encode_vector(length_bytes: usize, content: &[u8]) -> Vec<u8> {
    [
        &(content.len() as u64).to_be_bytes()[8 - length_bytes..],
        content,
    ]
    .concat()
}

/// A TLS 1.0 handshake message. With a name, `padding` bytes of another extension come before it.
pub fn build_handshake_message(name: Option<&str>, padding: usize) -> Vec<u8> {
    let mut body = [&[3, 1][..], &[7; 32], &[0], &[0, 2, 0, 0x2f], &[1, 0]].concat();
    if let Some(name) = name {
        let names = encode_vector(2, &[vec![0], encode_vector(2, name.as_bytes())].concat());
        let extensions = [
            vec![0, 21],
            encode_vector(2, &vec![0; padding]),
            vec![0, 0],
            encode_vector(2, &names),
        ];
        body.extend(encode_vector(2, &extensions.concat()));
    }
    [vec![1], encode_vector(3, &body)].concat()
}

pub fn encode_records(message: &[u8], record_bytes: usize) -> Vec<u8> {
    let record = |payload| [vec![22, 3, 1], encode_vector(2, payload)].concat();
    message.chunks(record_bytes).flat_map(record).collect()
}
