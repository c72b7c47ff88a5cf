//! A key server, and authenticators that trust it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use waypost_auth::{AuthError, Authenticator, Clock, KeySetSettings, Permissions, Settings};

pub use crate::signer::*;

pub async fn authenticate(
    authenticator: &Authenticator,
    value: &str,
) -> Result<Arc<Permissions>, AuthError> {
    authenticator
        .authenticate(format!("Bearer {value}").as_bytes())
        .await
}

pub async fn get_auth_error(authenticator: &Authenticator, value: &str) -> Option<AuthError> {
    authenticate(authenticator, value).await.err()
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), wait)
        .await
        .expect(description);
}

/// What outlives an authenticator: its settings, its files and the clock.
pub struct Node {
    pub settings: Settings,
    pub clock: Clock,
    pub directory: TempDir,
}

impl Node {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let settings = Settings {
            password_hash: String::new(),
            previous_password_hash: String::new(),
            previous_password_valid_until: 0,
            candidate_passwords: Vec::new(),
            password_cache_file: directory.path().join("passwords"),
            key_set: None,
        };
        Self {
            settings,
            clock: Clock::default(),
            directory,
        }
    }

    pub fn with_key_server(server: &KeyServer) -> Self {
        let mut node = Self::new();
        node.settings.key_set = Some(KeySetSettings {
            url: server.url.clone(),
            audience: AUDIENCE.to_owned(),
            issuers: vec!["central".to_owned(), "atlas:42".to_owned()],
            cache_file: node.directory.path().join("keys"),
            client: reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .unwrap(),
        });
        node
    }

    pub fn start(&self) -> Authenticator {
        Authenticator::start_with_clock(self.settings.clone(), self.clock.clone())
    }

    pub fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }

    /// Waits for the file `name`, asserts that its mode is 0600, and returns its contents.
    pub async fn read_private_file(&self, name: &str) -> Vec<u8> {
        use std::os::unix::fs::MetadataExt;
        let path = self.directory.path().join(name);
        wait_until("the file is written", async || path.exists()).await;
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        std::fs::read(path).unwrap()
    }
}

#[derive(Clone)]
pub enum Reply {
    Response(u16, String),
    Disconnect,
    Stall,
}

pub struct KeyServer {
    url: String,
    reply_and_fetch_count: Arc<Mutex<(Reply, usize)>>,
}

impl KeyServer {
    pub async fn start(signers: &[&Signer]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new((Reply::Disconnect, 0)));
        let server = Self {
            url: format!("http://{}/jwks.json", listener.local_addr().unwrap()),
            reply_and_fetch_count: state.clone(),
        };
        server.publish(signers);
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (reply, fetch_count) = &mut *state.lock();
                *fetch_count += 1;
                tokio::spawn(send_reply(stream, reply.clone()));
            }
        });
        server
    }

    pub fn publish(&self, signers: &[&Signer]) {
        let keys: Vec<_> = signers.iter().map(|signer| signer.jwk()).collect();
        self.set_reply(Reply::Response(200, json!({"keys": keys}).to_string()));
    }

    pub fn set_reply(&self, reply: Reply) {
        self.reply_and_fetch_count.lock().0 = reply;
    }

    pub fn fetch_count(&self) -> usize {
        self.reply_and_fetch_count.lock().1
    }
}

async fn send_reply(mut stream: TcpStream, reply: Reply) -> std::io::Result<()> {
    let mut request = BufReader::new(&mut stream).lines();
    while request
        .next_line()
        .await?
        .is_some_and(|line| !line.is_empty())
    {}
    match reply {
        Reply::Response(status, body) => {
            let response = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{body}");
            stream.write_all(response.as_bytes()).await
        }
        Reply::Disconnect => Ok(()),
        Reply::Stall => std::future::pending().await,
    }
}

/// Starts an authenticator that trusts one published key.
pub async fn start_with_published_key() -> (Authenticator, Node, KeyServer, Signer) {
    let signer = Signer::new("central:1");
    let server = KeyServer::start(&[&signer]).await;
    let node = Node::with_key_server(&server);
    let authenticator = node.start();
    assert_eq!(get_auth_error(&authenticator, &signer.token()).await, None);
    (authenticator, node, server, signer)
}
