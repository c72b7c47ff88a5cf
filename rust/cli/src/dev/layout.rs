//! The files of a development cluster.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv6Addr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use waypost_config::Config;

use super::Options;
use super::nginx::Nginx;
use super::overlay::Overlay;
use crate::files::File;
use crate::includes::{self, Standalone};
use crate::pki;
use crate::runtime::Runtime;

pub const ZONE: &str = "waypost.localhost";
/// The password is 128 random bits, so a slow hash would protect nothing.
const BCRYPT_COST: u32 = 4;
const PORTS_PER_NODE: u16 = 10;

/// Generated on the first run in a directory, and reused by later runs.
#[derive(Serialize, Deserialize)]
struct Secrets {
    password: String,
    certificate: pki::Wildcard,
}

pub struct Layout {
    pub dir: PathBuf,
    /// On a tmpfs, and short enough for the paths of sockets.
    pub run_dir: PathBuf,
    pub nodes: Vec<Node>,
    secrets: Secrets,
}

pub struct Node {
    pub node_id: String,
    pub nginx: Nginx,
    pub http_port: u16,
    pub https_port: u16,
    pub control_port: u16,
}

impl Node {
    pub fn address(&self) -> String {
        format!("https://{}.{ZONE}:{}", self.node_id, self.https_port)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.nginx.dir.join(name)
    }
}

fn load_or_create_secrets(path: PathBuf) -> Result<Secrets> {
    if let Ok(text) = fs::read_to_string(&path) {
        return serde_json::from_str(&text)
            .with_context(|| format!("cannot read {}", path.display()));
    }
    let secrets = Secrets {
        password: pki::generate_password()?,
        certificate: pki::generate_wildcard(ZONE)?,
    };
    File::private(path, serde_json::to_string(&secrets)?).write()?;
    Ok(secrets)
}

fn create_run_dir(dir: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    dir.hash(&mut hasher);
    let path = PathBuf::from(format!(
        "/dev/shm/waypost-{}-{:016x}",
        geteuid(),
        hasher.finish()
    ));
    DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(&path)?;
    ensure!(
        path.symlink_metadata()?.uid() == geteuid().as_raw(),
        "{} belongs to another user",
        path.display()
    );
    Ok(path)
}

impl Layout {
    pub fn new(dir: PathBuf, options: &Options, runtime: &Runtime) -> Result<Self> {
        let node = |index: u16| {
            let (node_id, port) = (
                format!("proxy-{:03}", index + 1),
                options.base_port + index * PORTS_PER_NODE,
            );
            let nginx = Nginx::new(runtime, dir.join(&node_id))?;
            Ok(Node {
                node_id,
                nginx,
                control_port: port,
                http_port: port + 1,
                https_port: port + 2,
            })
        };
        let nodes = (0..options.nodes).map(node).collect::<Result<_>>()?;
        Ok(Self {
            nodes,
            secrets: load_or_create_secrets(dir.join("secrets.json"))?,
            run_dir: create_run_dir(&dir)?,
            dir,
        })
    }

    pub fn password(&self) -> &str {
        &self.secrets.password
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.join("ca.pem")
    }

    pub fn write(&self, options: &Options, runtime: &Runtime) -> Result<()> {
        File::public(self.ca_file(), &self.secrets.certificate.ca_pem).write()?;
        let overlay = options.overlay.as_deref().map(Overlay::read).transpose()?;
        for (index, node) in self.nodes.iter().enumerate() {
            let mut text = self.render_config(node)?;
            if let Some(overlay) = &overlay {
                text = overlay.merge_into(&text)?;
                if index == 0 {
                    overlay.check(&text)?;
                }
            }
            let config_file = File::private(node.path("proxy-control.toml"), text);
            let config =
                Config::parse(&config_file.contents).context("this directory cannot be used")?;
            let standalone = Standalone {
                config_file: &config_file.path,
                pid_file: &node.nginx.pid_file(),
                error_log: &node.nginx.error_log(),
                temp_dir: &node.path("temp"),
                workers: &options.workers.to_string(),
                // nginx's default user could not access a directory that root owns.
                user: geteuid().is_root().then_some("root"),
            };
            File::public(node.nginx.conf_file(), standalone.render(&config, runtime)?).write()?;
            includes::render_files(&config)?
                .iter()
                .try_for_each(File::write)?;
            config_file.write()?;
        }
        Ok(())
    }

    fn render_config(&self, node: &Node) -> Result<String> {
        let to_toml_path =
            |path: PathBuf| toml::Value::from(path.display().to_string()).to_string();
        let peer = |peer: &Node| {
            format!(
                "{{ node_id = \"{}\", address = \"{}\" }}",
                peer.node_id,
                peer.address()
            )
        };
        let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, node.control_port)).is_ok();
        let Secrets {
            password,
            certificate:
                pki::Wildcard {
                    fullchain_pem,
                    private_key_pem,
                    ..
                },
        } = &self.secrets;
        let Node {
            node_id,
            http_port,
            https_port,
            control_port,
            ..
        } = node;
        Ok(format!(
            r#"[control]
domain = "proxy.{ZONE}"
node_domain = "{node_id}.{ZONE}"

[auth]
password_hash = "{password_hash}"

[cluster]
node_id = "{node_id}"
password = "{password}"
peers = [{peers}]
state_path = {state_path}

[tls]
wildcard_domain = "*.{ZONE}"
fullchain_pem = '''{fullchain_pem}'''
private_key_pem = '''{private_key_pem}'''

[waypost]
listen = ["127.0.0.1"{ipv6}]
http_port = {http_port}
https_port = {https_port}
control_port = {control_port}
state_dir = {state_dir}
run_dir = {run_dir}
include_dir = {include_dir}
cache_dir = {cache_dir}
acme_dir = {acme_dir}
access_log = {access_log}
extra_ca_file = {ca_file}
"#,
            password_hash = bcrypt::hash(password, BCRYPT_COST)?,
            peers = self.nodes.iter().map(peer).collect::<Vec<_>>().join(", "),
            ipv6 = if has_ipv6 { ", \"::1\"" } else { "" },
            state_path = to_toml_path(node.path("cluster-state.json")),
            state_dir = to_toml_path(node.path("state")),
            run_dir = to_toml_path(self.run_dir.join(node_id)),
            include_dir = to_toml_path(node.path("include")),
            cache_dir = to_toml_path(node.path("cache")),
            acme_dir = to_toml_path(node.path("acme")),
            access_log = to_toml_path(node.path("logs/access.log")),
            ca_file = to_toml_path(self.ca_file()),
        ))
    }

    /// The contents of `cluster.json`.
    pub fn build_manifest(&self) -> Value {
        let node = |node: &Node| {
            json!({
                "node_id": node.node_id,
                "config": node.path("proxy-control.toml"),
                "state_dir": node.path("state"),
                "pid_file": node.nginx.pid_file(),
                "error_log": node.nginx.error_log(),
                "access_log": node.path("logs/access.log"),
                "start": node.nginx.command_line(),
                "control_port": node.control_port,
                "http_port": node.http_port,
                "https_port": node.https_port,
            })
        };
        let nodes: Vec<_> = self.nodes.iter().map(node).collect();
        json!({ "zone": ZONE, "password": self.password(), "ca_file": self.ca_file(), "nodes": nodes })
    }
}
