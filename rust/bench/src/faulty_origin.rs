//! A mock origin on loopback that responds normally until its failure mode is activated.

use std::io;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(2);
const BODY_BYTES: usize = 512;
/// Lets the proxy read the first half of a body, which a reset would otherwise discard.
const RESET_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub enum FailureMode {
    Refused,
    Frozen,
    ResetInBody,
    NotHttp,
    EarlyHints,
    /// A request that arrives after [`KEEP_ALIVE_TIMEOUT`] crosses the origin's FIN. Loopback has no
    /// delay in which that could happen, so the origin closes when such a request arrives.
    IdleClose,
}

/// The body of a normal response. It starts with `role`.
pub fn build_body(role: &str) -> String {
    format!("{role:BODY_BYTES$}")
}

#[derive(Clone)]
pub struct FaultyOrigin {
    pub role: &'static str,
    pub mode: Option<FailureMode>,
    /// Cancelling it activates `mode`.
    pub activation: CancellationToken,
}

/// Reads a request whose body, if any, has a `Content-Length`.
async fn read_request(stream: &mut BufReader<TcpStream>) -> io::Result<()> {
    let (mut line, mut body_length) = (String::new(), 0);
    while line != "\r\n" {
        line.clear();
        if stream.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            body_length = value.trim().parse().map_err(io::Error::other)?;
        }
    }
    stream.read_exact(&mut vec![0; body_length]).await.map(drop)
}

impl FaultyOrigin {
    pub async fn serve(self, listener: TcpListener) {
        // Returning closes the listener and every connection.
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    connections.spawn(self.clone().serve_connection(accepted.unwrap().0));
                }
                () = self.activation.cancelled(), if self.mode == Some(FailureMode::Refused) => return,
            }
        }
    }

    async fn serve_connection(self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let keep_alive = match self.mode {
            Some(FailureMode::IdleClose) => {
                format!("Keep-Alive: timeout={}\r\n", KEEP_ALIVE_TIMEOUT.as_secs())
            }
            _ => String::new(),
        };
        let body = build_body(self.role);
        let response =
            format!("HTTP/1.1 200 OK\r\n{keep_alive}Content-Length: {BODY_BYTES}\r\n\r\n{body}");
        let (mut stream, response) = (BufReader::new(stream), response.as_bytes());
        loop {
            let idle_since = Instant::now();
            read_request(&mut stream).await?;
            match self.mode.filter(|_| self.activation.is_cancelled()) {
                Some(FailureMode::Frozen) => std::future::pending().await,
                Some(FailureMode::ResetInBody) => {
                    let length = response.len() - BODY_BYTES / 2;
                    stream.write_all(&response[..length]).await?;
                    sleep(RESET_DELAY).await;
                    return stream.get_ref().set_zero_linger();
                }
                Some(FailureMode::NotHttp) => {
                    return stream.write_all(b"HTTP/1.1 OK\r\n\r\n").await;
                }
                Some(FailureMode::EarlyHints) => {
                    let hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n";
                    stream.write_all(hints).await?;
                }
                Some(FailureMode::IdleClose) if idle_since.elapsed() >= KEEP_ALIVE_TIMEOUT => {
                    return Ok(());
                }
                _ => {}
            }
            stream.write_all(response).await?;
        }
    }
}
