//! TLS for probes and page fetches. It uses nginx's OpenSSL, so that it accepts the certificates, keys
//! and ciphers that client traffic accepts. rustls rejects several of each.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use waypost_node::Setup;
use waypost_outbound::origin_tls::{SessionError, TlsContext, TlsSession};

/// It resumes no session, which would hide a certificate that has expired or been replaced.
pub struct TlsConnector {
    context: Arc<dyn TlsContext>,
    verifies_certificate: bool,
}

pub struct TlsStream {
    session: Box<dyn TlsSession>,
    socket: Arc<TcpStream>,
}

impl TlsConnector {
    pub fn new_verifying(setup: &Setup) -> Self {
        Self {
            context: (setup.origin_tls.clone()).expect("nginx's master sets origin_tls"),
            verifies_certificate: true,
        }
    }

    /// For connectors with `tls_verify` off.
    pub fn new_non_verifying(setup: &Setup) -> Self {
        Self {
            verifies_certificate: false,
            ..Self::new_verifying(setup)
        }
    }

    /// The error for a rejected certificate wraps [`rustls::Error::InvalidCertificate`].
    pub async fn connect(
        &self,
        name: ServerName<'_>,
        accepts_ip_entry: bool,
        socket: TcpStream,
    ) -> io::Result<TlsStream> {
        let socket = Arc::new(socket);
        let mut stream = TlsStream {
            session: (self.context).create_session(socket.clone(), &name.to_str())?,
            socket,
        };
        std::future::poll_fn(|context| stream.poll_session(context, |session| session.handshake()))
            .await?;
        if self.verifies_certificate {
            (stream.session.verify_certificate(accepts_ip_entry))
                .map_err(|error| io::Error::other(rustls::Error::InvalidCertificate(error)))?;
        }
        Ok(stream)
    }
}

impl TlsStream {
    fn poll_session<T>(
        &mut self,
        context: &mut Context<'_>,
        mut operation: impl FnMut(&mut dyn TlsSession) -> Result<T, SessionError>,
    ) -> Poll<io::Result<T>> {
        loop {
            let (readiness, interest) = match operation(&mut *self.session) {
                Ok(value) => return Poll::Ready(Ok(value)),
                Err(SessionError::Failed(error)) => return Poll::Ready(Err(error)),
                Err(SessionError::WantRead) => {
                    (self.socket.poll_read_ready(context), Interest::READABLE)
                }
                Err(SessionError::WantWrite) => {
                    (self.socket.poll_write_ready(context), Interest::WRITABLE)
                }
            };
            ready!(readiness)?;
            // This clears the readiness before the next attempt, so that no later event is lost.
            let clear_readiness = || io::Result::<()>::Err(io::ErrorKind::WouldBlock.into());
            self.socket.try_io(interest, clear_readiness).ok();
        }
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_session(context, |session| {
            session.read(buffer.initialize_unfilled())
        })
        .map_ok(|length| buffer.advance(length))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_session(context, |session| session.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Dropping the stream closes the socket.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
