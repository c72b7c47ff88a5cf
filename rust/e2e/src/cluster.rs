//! A separate `waypost dev` cluster for each test.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};

use reqwest::blocking::{Client, ClientBuilder};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use serde_json::Value;

use crate::process::{self, Signal};
use crate::{Node, TIMEOUT, build_waypost_command, wait_for, wait_until};

pub const ZONE: &str = "waypost.localhost";

/// Returns the host name of the site `name`.
pub fn format_site_host(name: &str) -> String {
    format!("{name}.{ZONE}")
}

/// A locked range of 100 ports that starts at `base`, below the kernel's ephemeral range.
pub struct Ports {
    pub base: u16,
    _lock: File,
}

impl Ports {
    pub fn claim() -> Self {
        wait_for("free ports", || {
            let base = fastrand::u16(100..320) * 100;
            let lock =
                File::create(std::env::temp_dir().join(format!(".waypost-ports-{base}"))).ok()?;
            lock.try_lock().ok()?;
            let free = (base..base + 100)
                .all(|port| std::net::TcpStream::connect(("127.0.0.1", port)).is_err());
            free.then_some(Self { base, _lock: lock })
        })
    }
}

#[derive(Deserialize)]
struct Manifest {
    password: String,
    ca_file: PathBuf,
    nodes: Vec<Node>,
}

/// On drop, an error log line at level `error` or above fails the test, unless
/// [`Cluster::expect_errors`] allows it.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub ca_file: PathBuf,
    pub ports: Ports,
    dev: Child,
    dir: tempfile::TempDir,
    expected_errors: Mutex<Vec<String>>,
    unallocated_ports: Mutex<std::ops::Range<u16>>,
}

struct LoopbackResolver;

impl Resolve for LoopbackResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses: Addrs = Box::new([SocketAddr::from((Ipv4Addr::LOCALHOST, 0))].into_iter());
        Box::pin(std::future::ready(Ok(addresses)))
    }
}

impl Cluster {
    pub fn start(nodes: usize) -> Self {
        Self::with_workers(nodes, 2)
    }

    pub fn with_workers(nodes: usize, workers: usize) -> Self {
        Self::with_overlay(nodes, workers, "")
    }

    /// `overlay` is TOML that is merged into each node's config.
    pub fn with_overlay(nodes: usize, workers: usize, overlay: &str) -> Self {
        let (dir, ports) = (tempfile::tempdir().unwrap(), Ports::claim());
        let numbers = [
            ("--nodes", nodes),
            ("--workers", workers),
            ("--base-port", ports.base.into()),
        ];
        let mut command = build_waypost_command();
        // The pipe closes when this process exits, even on a SIGKILL that runs no destructor.
        command
            .args(["dev", "--until-stdin-ends"])
            .stdin(Stdio::piped())
            .arg("--dir")
            .arg(dir.path())
            .stdout(Stdio::null());
        if !overlay.is_empty() {
            let path = dir.path().join("overlay.toml");
            fs::write(&path, overlay).unwrap();
            command.arg("--overlay").arg(path);
        }
        let dev = command
            .args(numbers.map(|(flag, number)| format!("{flag}={number}")))
            .spawn();
        let mut cluster = Self {
            nodes: Vec::new(),
            ca_file: PathBuf::new(),
            unallocated_ports: Mutex::new(ports.base + 70..ports.base + 100),
            ports,
            dev: dev.expect("run `make build` first"),
            dir,
            expected_errors: Mutex::default(),
        };
        let manifest: Manifest = wait_for("cluster.json", || {
            assert!(
                cluster.dev.try_wait().unwrap().is_none(),
                "waypost dev exited"
            );
            serde_json::from_slice(&fs::read(cluster.dir.path().join("cluster.json")).ok()?).ok()
        });
        (cluster.nodes, cluster.ca_file) = (manifest.nodes, manifest.ca_file);
        let client = cluster.client_builder().build().unwrap();
        for node in &mut cluster.nodes {
            (node.password, node.client) = (manifest.password.clone(), Some(client.clone()));
        }
        cluster
    }

    /// Returns a builder that trusts the cluster's CA and resolves every name to 127.0.0.1.
    pub fn client_builder(&self) -> ClientBuilder {
        let ca_certificate =
            reqwest::Certificate::from_pem(&fs::read(&self.ca_file).unwrap()).unwrap();
        let builder = Client::builder()
            .tls_certs_only([ca_certificate])
            .dns_resolver(Arc::new(LoopbackResolver))
            .no_proxy();
        // Pooling is off, because a reload may close an idle connection just as it is reused.
        builder
            .pool_max_idle_per_host(0)
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TIMEOUT)
    }

    /// Returns a config that presents the zone's wildcard certificate, which the nodes trust.
    pub fn build_zone_server_config(&self) -> Arc<ServerConfig> {
        let secrets = fs::read(self.dir().join("secrets.json")).unwrap();
        let secrets: Value = serde_json::from_slice(&secrets).unwrap();
        let get_pem = |name: &str| secrets["certificate"][name].as_str().unwrap().as_bytes();
        let chain = CertificateDer::pem_slice_iter(get_pem("fullchain_pem")).flatten();
        let key = PrivateKeyDer::from_pem_slice(get_pem("private_key_pem")).unwrap();
        let builder = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        Arc::new(builder.with_single_cert(chain.collect(), key).unwrap())
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Returns a port that is reserved for this test, so that a server can restart on it.
    pub fn allocate_port(&self) -> u16 {
        let mut ports = self.unallocated_ports.lock().unwrap();
        ports
            .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
            .expect("a test can allocate at most 30 ports")
    }

    pub fn expect_errors(&self, texts: &[&str]) {
        self.expected_errors
            .lock()
            .unwrap()
            .extend(texts.iter().map(|text| text.to_string()));
    }

    /// Waits until a reachable node reports that it is the leader.
    pub fn wait_for_leader(&self) -> &Node {
        wait_for("a leader", || {
            self.nodes
                .iter()
                .find(|node| node.get_status()["role"] == "leader")
        })
    }

    pub fn list_other_nodes<'a>(&'a self, node: &'a Node) -> Vec<&'a Node> {
        self.nodes
            .iter()
            .filter(|other| other.node_id != node.node_id)
            .collect()
    }

    /// Waits until every node is ready and reports the same leader, generation and digest.
    #[track_caller]
    pub fn wait_until_converged(&self) {
        wait_until("the nodes to converge", || {
            let statuses: Vec<_> = self.nodes.iter().map(Node::get_status).collect();
            let is_equal_on_all_nodes = |key: &str| {
                statuses
                    .iter()
                    .all(|status| status[key] == statuses[0][key])
            };
            statuses[0]["ready"] == true
                && ["ready", "cluster_id", "generation", "digest", "leader_id"]
                    .into_iter()
                    .all(is_equal_on_all_nodes)
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let logs: Vec<_> = self
            .nodes
            .iter()
            .map(|node| (&node.node_id, node.read_error_log()))
            .collect();
        if self.dev.try_wait().is_ok_and(|status| status.is_none()) {
            process::send_signal(self.dev.id() as i32, Signal::SIGTERM);
            self.dev.wait().ok();
        }
        let iter_log_lines = || {
            logs.iter()
                .flat_map(|(node_id, log)| log.lines().map(move |line| (node_id, line)))
        };
        if std::thread::panicking() {
            let relevant_lines: Vec<_> = iter_log_lines()
                .filter(|(_, line)| !line.contains("[notice]") || line.contains("waypost"))
                .collect();
            relevant_lines
                .iter()
                .rev()
                .take(60)
                .rev()
                .for_each(|(node_id, line)| eprintln!("{node_id} {line}"));
            return;
        }
        let expected = self.expected_errors.lock().unwrap();
        let is_error = |line: &str| {
            ["[error]", "[crit]", "[alert]", "[emerg]"]
                .iter()
                .any(|level| line.contains(level))
        };
        let unexpected_line = iter_log_lines()
            .find(|(_, line)| is_error(line) && !expected.iter().any(|text| line.contains(text)));
        assert_eq!(unexpected_line, None, "an unexpected line in an error log");
    }
}
