//! Relays TLS connections by server name, without terminating TLS or modifying the stream.
//!
//! nginx forwards each connection to a unix socket, prefixed with a PROXY v1 line. The relay reads
//! the server name from the ClientHello, gets destinations from a [`Router`], and copies in both
//! directions.

#![forbid(unsafe_code)]

mod connection;
mod copy;
pub mod hello;
mod loop_detection;
mod preamble;

use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use tokio::net::UnixListener;

use connection::Relay;

const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The endpoints of the client's connection to nginx.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientAddresses {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// The upstream that a connection is relayed to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// A TCP server, which first gets a PROXY v2 header if `proxy_protocol` is set.
    Origin {
        address: SocketAddr,
        proxy_protocol: bool,
    },
    /// An nginx unix listener that terminates TLS. It always receives a PROXY v2 header.
    Local(Arc<Path>),
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Origin { address, .. } => write!(formatter, "{address}"),
            Self::Local(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}

/// Selects destinations for connections. It runs on the relay's thread and must not block.
pub trait Router: 'static {
    type Attempts: Attempts;

    /// `server_name` is non-empty, but is neither validated nor lowercased. If the result is
    /// `None`, the relay calls this method again after a short interval.
    fn route(&self, server_name: &str, addresses: &ClientAddresses) -> Option<Self::Attempts>;
}

/// The destinations to try for one connection. It is dropped when that connection ends.
pub trait Attempts: 'static {
    /// Returns a destination and its connect timeout, or `None` to close the client connection.
    fn next(&mut self) -> Option<(Destination, Duration)>;

    /// Called when the latest destination accepts the connection. `next` is not called again.
    fn on_connected(&mut self) {}

    /// Called when the connected destination sends its first byte.
    fn on_response(&mut self) {}

    /// Called periodically until then.
    fn on_waiting(&mut self) {}

    /// Called when connecting to the latest destination fails. The relay has logged the error.
    fn on_failed(&mut self, _error: &io::Error) {}

    /// Called after `on_connected` when the connection ends, with or without an error. The byte
    /// counts exclude PROXY headers.
    fn on_finished(&mut self, _bytes_from_client: u64, _bytes_to_client: u64) {}
}

/// The timeouts of a relayed connection.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The total time allowed for reading the PROXY line and the ClientHello.
    pub hello: Duration,
    /// The time allowed without a transfer in either direction.
    pub idle: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            hello: Duration::from_secs(15),
            idle: Duration::from_secs(3600),
        }
    }
}

/// Relays connections until dropped. Must run inside a [`tokio::task::LocalSet`], which owns the
/// open connections.
pub async fn serve(listener: UnixListener, router: impl Router) {
    serve_with_timeouts(listener, router, Timeouts::default()).await;
}

/// Like [`serve`], with custom `timeouts`.
pub async fn serve_with_timeouts(listener: UnixListener, router: impl Router, timeouts: Timeouts) {
    let relay = Rc::new(Relay::new(router, timeouts));
    let mut level = log::Level::Error;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                level = log::Level::Error;
                tokio::task::spawn_local(relay.clone().handle(stream));
            }
            // On descriptor exhaustion the listener stays readable, so an immediate retry would
            // busy-loop.
            Err(error) => {
                log::log!(level, "the TLS relay cannot accept a connection: {error}");
                level = log::Level::Debug;
                tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await;
            }
        }
    }
}
