//! A relay with a mock router, and client and origin sockets.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::{LocalSet, spawn_local};
use waypost_tls_passthrough::{
    Attempts, ClientAddresses, Destination, Router, Timeouts, serve_with_timeouts,
};

pub const PROXY_LINE: &[u8] = b"PROXY TCP4 192.0.2.1 198.51.100.2 4660 443\r\n";
pub const PROXY_HEADER: &[u8] =
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc6\x33\x64\x02\x12\x34\x01\xbb";

/// The timeout is shorter than the relay's defaults, so that no test can pass by a relay timeout.
pub async fn run_with_timeout(test: impl Future<Output = ()>) {
    let test = tokio::time::timeout(Duration::from_secs(12), test);
    LocalSet::new()
        .run_until(test)
        .await
        .expect("the test timed out after 12 s");
}

#[derive(Clone)]
struct MockRouter {
    destinations: std::vec::IntoIter<Destination>,
    events: Rc<RefCell<Vec<String>>>,
}

impl MockRouter {
    fn record_event(&self, event: String) {
        self.events.borrow_mut().push(event);
    }
}

impl Router for MockRouter {
    type Attempts = Self;

    fn route(&self, server_name: &str, addresses: &ClientAddresses) -> Option<Self> {
        self.record_event(format!("{server_name} from {}", addresses.source));
        Some(self.clone())
    }
}

impl Attempts for MockRouter {
    fn next(&mut self) -> Option<(Destination, Duration)> {
        Some((self.destinations.next()?, Duration::from_millis(700)))
    }

    fn on_connected(&mut self) {
        self.record_event("connected".into());
    }

    fn on_failed(&mut self, error: &io::Error) {
        self.record_event(format!("failed {:?}", error.kind()));
    }

    fn on_finished(&mut self, from_client: u64, to_client: u64) {
        self.record_event(format!("finished {from_client} {to_client}"));
    }
}

pub struct Relay {
    socket: PathBuf,
    events: Rc<RefCell<Vec<String>>>,
    _directory: TempDir,
}

impl Relay {
    pub fn start(destinations: &[Destination]) -> Self {
        Self::with_timeouts(destinations, Timeouts::default())
    }

    pub fn with_timeouts(destinations: &[Destination], timeouts: Timeouts) -> Self {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("relay.sock");
        let router = MockRouter {
            destinations: Vec::from(destinations).into_iter(),
            events: Rc::default(),
        };
        let events = router.events.clone();
        spawn_local(serve_with_timeouts(
            UnixListener::bind(&socket).unwrap(),
            router,
            timeouts,
        ));
        Self {
            socket,
            events,
            _directory: directory,
        }
    }

    pub async fn send(&self, bytes: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(&self.socket).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream
    }

    pub async fn send_hello(&self, hello: &[u8]) -> UnixStream {
        self.send(&[PROXY_LINE, hello].concat()).await
    }

    pub fn events(&self) -> Vec<String> {
        self.events.borrow().clone()
    }

    pub async fn wait_for_event(&self, event: &str) {
        while !self
            .events()
            .iter()
            .any(|recorded| recorded.starts_with(event))
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

pub struct Origin(TcpListener);

impl Origin {
    pub async fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn destination(&self, proxy_protocol: bool) -> Destination {
        Destination::Origin {
            address: self.address(),
            proxy_protocol,
        }
    }

    pub async fn accept(&self) -> TcpStream {
        self.0.accept().await.unwrap().0
    }
}

pub async fn assert_receives(stream: &mut (impl AsyncRead + Unpin), expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    stream.read_exact(&mut received).await.unwrap();
    assert!(
        received == expected,
        "the received bytes differ from `expected`"
    );
}

pub async fn assert_closed(stream: &mut (impl AsyncRead + Unpin)) {
    match stream.read(&mut [0]).await {
        Ok(bytes) => assert_eq!(bytes, 0),
        Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
    }
}
