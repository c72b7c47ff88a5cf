//! A minimal HTTP/1.1 client connection to loopback.

use std::io;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

pub struct Connection {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    bytes: Vec<u8>,
}

pub struct HttpResponse<'a> {
    pub status: u16,
    pub body: &'a [u8],
    pub keep_alive: bool,
}

/// Disables resumption, and uses X25519 because a slower group would dominate the measurement.
pub fn build_tls_connector(authority_pem: &[u8]) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    let authority = CertificateDer::from_pem_slice(authority_pem).unwrap();
    roots.add(authority).unwrap();
    let provider = CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config).into()
}

impl Connection {
    pub async fn open(port: u16, tls: Option<(&TlsConnector, &str)>) -> io::Result<Self> {
        let tcp = TcpStream::connect(("127.0.0.1", port)).await?;
        tcp.set_nodelay(true)?;
        let stream = match tls {
            None => Either::Left(tcp),
            Some((tls, name)) => {
                let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
                Either::Right(Box::new(tls.connect(name, tcp).await?))
            }
        };
        let bytes = Vec::with_capacity(4096);
        Ok(Self { stream, bytes })
    }

    pub async fn send_request(&mut self, request: &str) -> io::Result<HttpResponse<'_>> {
        self.stream.write_all(request.as_bytes()).await?;
        self.stream.flush().await?;
        self.bytes.clear();
        let (status, header_length, length, keep_alive) = loop {
            self.read_more().await?;
            let mut headers = [httparse::EMPTY_HEADER; 24];
            let mut response = httparse::Response::new(&mut headers);
            let parsed = response.parse(&self.bytes).map_err(io::Error::other)?;
            let httparse::Status::Complete(header_length) = parsed else {
                continue;
            };
            let header = |name| {
                let mut all = response.headers.iter();
                str::from_utf8(all.find(|h| h.name.eq_ignore_ascii_case(name))?.value).ok()
            };
            let length = header("Content-Length").and_then(|text| text.parse::<usize>().ok());
            let length = length
                .ok_or_else(|| io::Error::other("the response has no valid Content-Length"))?;
            let keep_alive = header("Connection") != Some("close");
            break (response.code.unwrap(), header_length, length, keep_alive);
        };
        while self.bytes.len() < header_length + length {
            self.read_more().await?;
        }
        Ok(HttpResponse {
            status,
            body: &self.bytes[header_length..],
            keep_alive,
        })
    }

    async fn read_more(&mut self) -> io::Result<()> {
        match self.stream.read_buf(&mut self.bytes).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    /// Waits for the server to close, so that a connection's whole cost is counted in its round.
    pub async fn close(mut self) {
        self.stream.shutdown().await.ok();
        while self.read_more().await.is_ok() {}
    }
}
