//! The proxies that Waypost is compared with, and their origins.
//!
//! Each has one thread, pools its connections if it can, sends origins the headers that Waypost
//! sends, and logs a JSON line like Waypost's. None listens or connects beyond loopback.

pub mod caddy;
pub mod defaults;
pub mod haproxy;
pub mod nginx;
pub mod traefik;

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use waypost_e2e::{Ports, wait_until};

use crate::comparison::Listener;

/// The primary and standby origins of a failover benchmark.
pub struct OriginPair {
    pub primary: SocketAddr,
    pub standby: SocketAddr,
}

/// Every subject's timeout for an origin of an [`OriginPair`].
pub const TIMEOUT_MS: u64 = 1000;

/// A child process with a temporary directory and reserved ports. It is killed when dropped.
pub struct Server {
    /// The first of 100 reserved ports.
    pub port: u16,
    child: Option<Child>,
    dir: tempfile::TempDir,
    _ports: Ports,
}

impl Server {
    fn new() -> Self {
        let ports = Ports::claim();
        Self {
            port: ports.base,
            child: None,
            dir: tempfile::tempdir().unwrap(),
            _ports: ports,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// Spawns `command` with stdout redirected to the access log, and waits until it listens.
    fn start(mut self, command: &mut Command) -> Self {
        let append = |name| {
            File::options()
                .create(true)
                .append(true)
                .open(name)
                .unwrap()
        };
        let errors = self.path("error.log");
        command
            .current_dir(self.dir.path())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", self.dir.path())
            // Limit Go programs to one core, and let them use more memory to reduce GC time.
            .envs([("GOMAXPROCS", "1"), ("GOGC", "400")])
            .stdin(Stdio::null())
            .stdout(append(self.path("access.log")))
            .stderr(append(errors.clone()));
        let child = command
            .spawn()
            .expect("cannot spawn the peer; `make bench` installs it");
        let child = self.child.insert(child);
        wait_until("a peer to listen", || {
            let has_exited = child.try_wait().unwrap().is_some();
            assert!(!has_exited, "{}", fs::read_to_string(&errors).unwrap());
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
        self
    }

    pub fn pid(&self) -> i32 {
        self.child.as_ref().unwrap().id() as i32
    }

    pub fn listener(&self) -> Listener {
        Listener {
            port: self.port,
            pid: self.pid(),
            access_log: self.path("access.log"),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().ok();
            child.wait().ok();
        }
    }
}
