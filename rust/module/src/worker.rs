//! The state of one nginx worker, which only its event loop uses.

use std::cell::RefCell;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use waypost_config::Socket;
use waypost_shm::ControlBlock;

use waypost_api::client::ApiClient;
use waypost_control_plane::{ControlThread, NodeHealth, ProcessHooks};
use waypost_node::setup::{Setup, is_socket_open, remove_stale_socket};
use waypost_proxy::request::TrustedProxies;
use waypost_proxy::{ConnectionPool, Proxy, Router, passthrough};
use waypost_shm::origins::Origins;

use crate::ffi::{heap, unix_listeners};

const FIRST_LOAD_TIMEOUT: Duration = Duration::from_secs(10);

thread_local! {
    /// Set on a worker's main thread by `init_worker`.
    pub static WORKER: RefCell<Option<Worker>> = const { RefCell::new(None) };
}

/// `None` before `init_worker`, and after a panic, which must not unwind into nginx.
#[inline(always)]
pub fn with_worker<T>(work: impl FnOnce(&mut Worker) -> T) -> Option<T> {
    let run = || WORKER.with_borrow_mut(|worker| worker.as_mut().map(work));
    catch_unwind(AssertUnwindSafe(run)).ok()?
}

pub struct Worker {
    pub router: Router,
    pub proxy: Proxy,
    pub api_client: ApiClient,
    pub health: Arc<NodeHealth>,
    pub trusted_proxies: TrustedProxies,
    pub setup: Arc<Setup>,
    pub shutdown_handle: Arc<ShutdownHandle>,
}

/// What a worker must shut down before its process exits.
pub struct ShutdownHandle {
    setup: Arc<Setup>,
    control_thread: ControlThread,
    pid: u32,
}

impl Worker {
    /// `is_exiting` may be called from any thread.
    pub fn start(
        setup: Arc<Setup>,
        connections: ConnectionPool,
        is_exiting: fn() -> bool,
    ) -> Result<Self> {
        let run_dir = &setup.config.local.run_dir;
        let (_, listener_paths): (Vec<_>, Vec<_>) =
            unix_listeners::list_listeners()?.into_iter().unzip();
        let control_block = ControlBlock::open(setup.private_run_dir()).with_context(|| {
            let (dir, user) = (run_dir.display(), nix::unistd::geteuid());
            format!("cannot use {dir}, which like the state directory must belong to the workers' user ({user}); if it was deleted, reload nginx")
        })?;
        let control_block = Arc::new(control_block);
        for entry in fs::read_dir(run_dir)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with("relay.") {
                remove_stale_socket(&entry.path());
            }
        }
        let origins = Arc::new(
            Origins::open(&control_block)
                .context("cannot create shared memory for health and counters")?,
        );
        let config = Arc::new(setup.config.clone());
        passthrough::start(&config, &control_block, &origins, connections)
            .context("cannot start the TLS relay")?;
        let control_thread = ControlThread::start(
            setup.clone(),
            control_block.clone(),
            origins.clone(),
            ProcessHooks {
                is_exiting,
                release_free_memory: heap::release_free_memory,
            },
        )?;
        wait_for_first_load(
            &control_block,
            &setup.get_owner_socket_path(Socket::ApiRequests),
        );
        Ok(Self {
            router: Router::new(&setup.config, control_block.clone()),
            proxy: Proxy::new(
                config,
                setup.pages.clone(),
                control_block.clone(),
                origins,
                connections,
            ),
            api_client: ApiClient::new(setup.clone(), control_block),
            health: control_thread.start_monitor(&listener_paths)?,
            trusted_proxies: TrustedProxies::new(&setup.config.local),
            setup: setup.clone(),
            shutdown_handle: Arc::new(ShutdownHandle {
                setup,
                control_thread,
                pid: std::process::id(),
            }),
        })
    }

    /// For a timer. It also unmaps segments that have been replaced.
    pub fn run_maintenance(&mut self) {
        self.router.view();
        self.proxy.run_maintenance();
    }

    /// Releases ownership, or stops waiting for it. An old worker may keep serving for hours, with no
    /// timer to tell it when the segment that it maps has been replaced.
    pub fn begin_shutdown(&mut self) {
        self.shutdown_handle.control_thread.request_shutdown();
        self.router.release();
    }
}

/// At nginx's start, clients wait in the listen queue for the routes instead of getting errors.
/// After a reload or a worker's death the routes are there already.
fn wait_for_first_load(control_block: &ControlBlock, owner_socket: &Path) {
    let (master, deadline) = (
        u64::from(std::os::unix::process::parent_id()),
        Instant::now() + FIRST_LOAD_TIMEOUT,
    );
    let is_owner_running =
        || control_block.owner_pid().load(Ordering::Acquire) != 0 && is_socket_open(owner_socket);
    while control_block.loaded_master_pid().load(Ordering::Acquire) != master
        && !is_owner_running()
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl ShutdownHandle {
    /// Blocks until ownership has been released.
    pub fn shut_down(&self) {
        // A child that the worker forked exits through the same handlers, but has none of its threads.
        if std::process::id() != self.pid {
            return;
        }
        self.control_thread.shut_down_and_wait();
        fs::remove_file(
            self.setup
                .config
                .local
                .get_socket_path(Socket::Relay(&std::process::id().to_string())),
        )
        .ok();
    }
}
