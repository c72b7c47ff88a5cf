//! What nginx's master prepares at each start and reload. It starts no thread and changes nothing
//! that running workers use, since the reload may yet fail.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use time::OffsetDateTime;
use waypost_certificate as certificate;
use waypost_config::pages::{self, Page};
use waypost_config::{Config, Socket};
use waypost_outbound as outbound;
use waypost_platform::generate_random_u64;

use crate::files::create_owner_only_directory;
use crate::private_directory::{self, BODIES, FILES, PrivateDirectory};
use crate::state_location::{is_state_private, locate_state, migrate_state};

pub const PASSWORD_CACHE_FILE: &str = "passwords";

#[derive(Clone)]
pub struct Setup {
    pub config: Config,
    pub pages: Arc<[Page]>,
    /// Distinguishes the workers of one reload from those of another.
    pub reload_id: String,
    /// The expiry of the zone's certificate, which nginx has just loaded from the same file.
    pub certificate_expiry: Option<OffsetDateTime>,
    pub tls: rustls::ClientConfig,
    /// For probes and page fetches. `None` outside nginx, which supplies the library.
    pub origin_tls: Option<Arc<dyn outbound::origin_tls::TlsContext>>,
    /// `None` if the workers run as the master's user, from whom nothing can be hidden.
    private: Option<Arc<PrivateDirectories>>,
}

struct PrivateDirectories {
    state: PrivateDirectory,
    bodies: PrivateDirectory,
    run: PrivateDirectory,
}

impl Setup {
    /// Validates every file that `config` refers to, without accessing the node's directories.
    pub fn new(config: Config) -> Result<Self> {
        let chain = fs::read_to_string(config.cert_dir.join("fullchain.pem")).unwrap_or_default();
        Ok(Self {
            certificate_expiry: certificate::summarize_chain(&chain)
                .map(|summary| summary.not_after),
            pages: pages::load_pages(config.local.pages_dir.as_deref())?.into(),
            private: None,
            origin_tls: None,
            tls: outbound::build_tls_config(outbound::load_root_certificates(
                config.local.extra_ca_file.as_deref(),
            )?),
            reload_id: format!("{:016x}", generate_random_u64()),
            config,
        })
    }

    pub fn create_directories(&self) -> Result<()> {
        for directory in [&self.config.local.state_dir, &self.config.local.run_dir] {
            create_owner_only_directory(directory)
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        Ok(())
    }

    /// `are_workers_unprivileged` is true if the master is root and its workers switch to another
    /// user.
    pub fn prepare(&mut self, are_workers_unprivileged: bool) -> Result<()> {
        self.config
            .warnings
            .iter()
            .for_each(|warning| log::warn!("config: {warning}"));
        self.create_directories()?;
        crate::ownership_lock::create_master_file().context("cannot create the ownership lock")?;
        let local = &self.config.local;
        let was_private = private_directory::get_path(&local.state_dir, FILES).exists();
        if are_workers_unprivileged || was_private {
            self.private = Some(Arc::new(PrivateDirectories {
                state: PrivateDirectory::open(&local.state_dir, FILES)?,
                bodies: PrivateDirectory::open(&local.state_dir, BODIES)?,
                run: PrivateDirectory::open(&local.run_dir, FILES)?,
            }));
        }
        // nginx cannot bind over the socket files that it leaves behind when it is killed.
        for socket in [
            Socket::Zone,
            Socket::Domains,
            Socket::CacheFill,
            Socket::ExternalTls,
            Socket::ProxyProtocol,
        ] {
            remove_stale_socket(&local.get_socket_path(socket));
        }
        if !is_socket_open(&local.get_socket_path(Socket::ApiRequests)) {
            self.remove_exposed_shared_memory();
        }
        Ok(())
    }

    /// For root: the config, with `state_dir` set to the directory that holds the state.
    pub fn locate_state(&self) -> Config {
        let mut config = self.config.clone();
        config.local.state_dir = locate_state(&config.local.state_dir);
        config
    }

    pub fn has_private_directories(&self) -> bool {
        self.private.is_some()
    }

    /// The directory for shared memory and the owner's sockets.
    pub fn private_run_dir(&self) -> &Path {
        let private = self.private.as_ref();
        private.map_or(&self.config.local.run_dir, |private| private.run.path())
    }

    /// Where nginx must spool API request bodies, if its own directory is not private enough.
    pub fn private_body_dir(&self) -> Option<&Path> {
        self.private.as_ref().map(|private| private.bodies.path())
    }

    /// The path of one of the owner's sockets, which carry credentials.
    pub fn get_owner_socket_path(&self, socket: Socket<'_>) -> PathBuf {
        self.private_run_dir().join(socket.file_name())
    }

    /// For a new owner: this setup, with `state_dir` set to the path at which the state is.
    pub fn open_state(&self) -> Self {
        let mut setup = self.clone();
        let state_dir = &mut setup.config.local.state_dir;
        if let Some(private) = &self.private {
            let private_dir = private.state.path();
            if let Err(error) = migrate_state(state_dir, private_dir) {
                log::error!(
                    "cannot move the state in {} to its private directory: {error}",
                    state_dir.display()
                );
            }
            if is_state_private(state_dir, private_dir) {
                *state_dir = private_dir.into();
            }
        }
        setup
    }

    /// Removes shared memory that workers without private directories left in `run_dir`.
    pub fn remove_exposed_shared_memory(&self) {
        let entries = fs::read_dir(&self.config.local.run_dir)
            .into_iter()
            .flatten()
            .flatten();
        for entry in entries.filter(|_| self.private.is_some()) {
            let name = entry.file_name();
            if name == PASSWORD_CACHE_FILE || name.as_encoded_bytes().starts_with(b"shm.") {
                fs::remove_file(entry.path()).ok();
            }
        }
    }
}

/// Whether a server listens on `socket`. Connecting a datagram socket to it then fails with a
/// distinct error, and the server sees no connection.
pub fn is_socket_open(socket: &Path) -> bool {
    let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    !probe.is_err_and(|error| {
        matches!(
            error.kind(),
            ErrorKind::ConnectionRefused | ErrorKind::NotFound
        )
    })
}

pub fn remove_stale_socket(socket: &Path) {
    if !is_socket_open(socket) {
        fs::remove_file(socket).ok();
    }
}
