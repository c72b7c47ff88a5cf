//! Three etcd nodes with their default settings.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use prost::Message;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use waypost_e2e::{Ports, wait_for};

#[derive(Message)]
struct PutRequest {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Encodes a gRPC message: a compression flag, a length and the payload.
fn encode_frame((key, value): (String, String)) -> Bytes {
    let message = PutRequest { key, value }.encode_to_vec();
    let length = (message.len() as u32).to_be_bytes();
    [&[0][..], &length, &message].concat().into()
}

async fn send_grpc_request(
    sender: &SendRequest<Bytes>,
    uri: hyper::Uri,
    frame: Bytes,
) -> Result<(), h2::Error> {
    let request = hyper::Request::post(uri)
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let mut sender = sender.clone().ready().await?;
    let (response, mut stream) = sender.send_request(request.body(()).unwrap(), false)?;
    stream.send_data(frame, true)?;
    let mut body = response.await?.into_body();
    while let Some(bytes) = body.data().await {
        body.flow_control().release_capacity(bytes?.len())?;
    }
    let trailers = body
        .trailers()
        .await?
        .expect("the etcd response has no gRPC trailers");
    assert_eq!(trailers["grpc-status"], "0", "{trailers:?}");
    Ok(())
}

pub struct Etcd {
    nodes: Vec<Child>,
    dir: tempfile::TempDir,
    ports: Ports,
}

impl Etcd {
    pub fn start() -> Self {
        let mut etcd = Self {
            nodes: Vec::new(),
            dir: tempfile::tempdir().unwrap(),
            ports: Ports::claim(),
        };
        etcd.nodes = (0..3).map(|node| etcd.spawn(node)).collect();
        etcd
    }

    pub fn url(&self, node: usize) -> String {
        format!("http://127.0.0.1:{}", self.ports.base + node as u16)
    }

    fn spawn(&self, node: usize) -> Child {
        let peer = |node| self.url(node + 10);
        let members: Vec<_> = (0..3)
            .map(|node| format!("{node}={}", peer(node)))
            .collect();
        let mut command = Command::new("etcd");
        command
            .arg("--data-dir")
            .arg(self.dir.path().join(node.to_string()));
        command.args([
            "--name",
            &node.to_string(),
            "--initial-cluster",
            &members.join(","),
        ]);
        command.args([
            "--listen-client-urls",
            &self.url(node),
            "--advertise-client-urls",
            &self.url(node),
        ]);
        command.args([
            "--listen-peer-urls",
            &peer(node),
            "--initial-advertise-peer-urls",
            &peer(node),
        ]);
        command
            .stderr(Stdio::null())
            .spawn()
            .expect("etcd is not on PATH; `make bench` installs it")
    }

    pub fn pid(&self, node: usize) -> i32 {
        self.nodes[node].id() as i32
    }

    /// Waits for the process of `node` to exit, and respawns it. The caller must have signaled it.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].wait().unwrap();
        self.nodes[node] = self.spawn(node);
    }

    /// Writes random `pairs` to the leader, and returns each latency in ms. The clients share one
    /// gRPC connection, as with etcd's client libraries.
    pub fn measure_puts(
        &self,
        pairs: &[(String, String)],
        clients: usize,
        duration: Duration,
    ) -> Vec<f64> {
        let frames: Arc<[_]> = pairs.iter().cloned().map(encode_frame).collect();
        let url = self.url(self.wait_for_leader()) + "/etcdserverpb.KV/Put";
        let uri: hyper::Uri = url.parse().unwrap();
        crate::load::build_runtime().block_on(async {
            let stream = TcpStream::connect(uri.authority().unwrap().as_str());
            let stream = stream.await.unwrap();
            stream.set_nodelay(true).unwrap();
            let (sender, connection) = h2::client::handshake(stream).await.unwrap();
            tokio::spawn(connection);
            let end = Instant::now() + duration;
            let client = |_| {
                let (sender, uri, frames) = (sender.clone(), uri.clone(), frames.clone());
                async move {
                    let mut times = Vec::new();
                    while let Some(sent) = Some(Instant::now()).filter(|&now| now < end) {
                        let frame = fastrand::choice(&*frames).unwrap().clone();
                        send_grpc_request(&sender, uri.clone(), frame)
                            .await
                            .unwrap();
                        times.push(sent.elapsed().as_secs_f64() * 1e3);
                    }
                    times
                }
            };
            let clients: JoinSet<_> = (0..clients).map(client).collect();
            clients.join_all().await.concat()
        })
    }

    /// Waits until all three nodes report the same leader, and returns its index.
    pub fn wait_for_leader(&self) -> usize {
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(1))
            .build()
            .unwrap();
        let status = |node| {
            client
                .post(self.url(node) + "/v3/maintenance/status")
                .body("{}")
                .send()
                .ok()?
                .json::<Value>()
                .ok()
        };
        wait_for("etcd's leader", || {
            let members: Vec<_> = (0..3).map(status).collect::<Option<_>>()?;
            members.iter().position(|candidate| {
                candidate["leader"].is_string()
                    && members
                        .iter()
                        .all(|other| other["leader"] == candidate["header"]["member_id"])
            })
        })
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for node in &mut self.nodes {
            node.kill().and_then(|()| node.wait()).ok();
        }
    }
}
