//! Sends one GET request to one IP address of a connector, for a probe or an error page.

use std::io;
use std::net::SocketAddr;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use waypost_model::resource::{Address, Object};
use waypost_node::Setup;

use super::tls::TlsConnector;

pub struct Client {
    verifying: TlsConnector,
    non_verifying: TlsConnector,
}

pub struct GetRequest<'a> {
    pub address: &'a Address,
    pub socket_address: SocketAddr,
    pub uses_tls: bool,
    pub verifies_certificate: bool,
    /// The `Host` header. If `None`, the connector's address is used.
    pub host: Option<&'a str>,
    pub uri: &'a str,
    /// If `None`, the body is not read.
    pub body_bytes_max: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("cannot connect: {0}")]
    Connect(#[from] io::Error),
    #[error("the TLS handshake failed: {0}")]
    Handshake(io::Error),
    #[error("invalid response: {0}")]
    Response(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Client {
    pub fn new(setup: &Setup) -> Self {
        Self {
            verifying: TlsConnector::new_verifying(setup),
            non_verifying: TlsConnector::new_non_verifying(setup),
        }
    }

    pub async fn get(&self, options: &GetRequest<'_>) -> Result<(u16, Object), FetchError> {
        let configured_host = &options.address.address;
        let host = options.host.map_or_else(
            || {
                if configured_host.contains(':') {
                    format!("[{configured_host}]")
                } else {
                    configured_host.clone()
                }
            },
            str::to_owned,
        );
        let stream = TcpStream::connect(options.socket_address).await?;
        if !options.uses_tls {
            return Ok(send_request(stream, &host, options).await?);
        }
        let authority: hyper::http::uri::Authority = host.parse().map_err(io::Error::other)?;
        let name = ServerName::try_from(authority.host().trim_matches(['[', ']']).to_owned())
            .map_err(io::Error::other)?;
        let tls = if options.verifies_certificate {
            &self.verifying
        } else {
            &self.non_verifying
        };
        // Boxed, so that ten thousand idle probe tasks do not each reserve the size of this future.
        Box::pin(async {
            // Without a fixed host, the name is the origin's address, which no client request sends.
            let stream = tls.connect(name, options.host.is_none(), stream).await;
            Ok(send_request(stream.map_err(FetchError::Handshake)?, &host, options).await?)
        })
        .await
    }
}

async fn send_request(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    host: &str,
    options: &GetRequest<'_>,
) -> Result<(u16, Object), Box<dyn std::error::Error + Send + Sync>> {
    let request = hyper::Request::get(options.uri)
        .header(HOST, host)
        .header(USER_AGENT, "Waypost")
        .header(CONNECTION, "close");
    let request = request.body(Empty::<Bytes>::new())?;
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let read = async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        let body = match options.body_bytes_max {
            Some(limit) => Limited::new(body, limit).collect().await?.to_bytes(),
            None => Bytes::new(),
        };
        Ok((
            head.status.as_u16(),
            Object {
                content_type: content_type.unwrap_or("text/html").into(),
                body,
            },
        ))
    };
    // A connection error is also reported to `read`.
    let drive = async {
        connection.await.ok();
        std::future::pending().await
    };
    tokio::select! {
        result = read => result,
        result = drive => result,
    }
}
