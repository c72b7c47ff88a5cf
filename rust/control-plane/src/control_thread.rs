//! The thread on which a worker waits for the ownership lock, and then runs the owner's services.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use waypost_auth::{Authenticator, KeySetSettings};
use waypost_config::Socket;
use waypost_shm::ControlBlock;

use crate::handle::ClusterHandle;
use crate::node_health::{self, Heartbeat, NodeHealth};
use crate::owner::Owner;
use crate::socket::{LINGER_TIMEOUT, bind_listener};
use crate::{api_server, bootstrap, origin_monitor, peer_server, supervisor};
use waypost_api::Api;
use waypost_node::OwnershipLock;
use waypost_node::setup::{PASSWORD_CACHE_FILE, Setup};
use waypost_outbound as outbound;
use waypost_platform::threads;
use waypost_shm::origins::Origins;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an owner that is shutting down lets workers finish reading its responses.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after a reload an old worker may still route a request: its `client_header_timeout`.
const OLD_WORKER_ROUTING_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a former owner waits for jobs that still hold the state, before it frees the rest.
const JOB_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const RAFT_THREAD_NAME: &str = "waypost-raft";

/// The thread that waits for ownership, and runs the control plane if this worker gets it.
pub struct ControlThread {
    context: Arc<ControlContext>,
    /// Locked while this worker is the owner.
    ownership: Arc<Mutex<()>>,
}

/// Functions of the worker's process, which any thread may call.
#[derive(Clone, Copy)]
pub struct ProcessHooks {
    pub is_exiting: fn() -> bool,
    /// Returns free heap pages to the system.
    pub release_free_memory: fn(),
}

/// The worker's resources that the control plane uses.
#[derive(Clone)]
pub(crate) struct ControlContext {
    pub setup: Arc<Setup>,
    pub control_block: Arc<ControlBlock>,
    pub origins: Arc<Origins>,
    pub health: Arc<NodeHealth>,
    pub shutdown: CancellationToken,
    pub hooks: ProcessHooks,
}

impl ControlThread {
    pub fn start(
        setup: Arc<Setup>,
        control_block: Arc<ControlBlock>,
        origins: Arc<Origins>,
        hooks: ProcessHooks,
    ) -> io::Result<Self> {
        let context = Arc::new(ControlContext {
            setup,
            control_block,
            origins,
            health: Arc::default(),
            shutdown: CancellationToken::new(),
            hooks,
        });
        let thread = Self {
            context: context.clone(),
            ownership: Arc::default(),
        };
        let ownership = thread.ownership.clone();
        threads::spawn("waypost-owner", move || {
            let mut logged_message = None;
            while !context.shutdown.is_cancelled() {
                if let Err(error) = acquire_ownership_and_serve(&context, &ownership) {
                    let message = format!("this worker cannot be the owner: {error:#}");
                    if logged_message.replace(message.clone()).as_ref() != Some(&message) {
                        log::error!("{message}");
                    }
                    std::thread::sleep(RETRY_INTERVAL);
                }
            }
        })?;
        Ok(thread)
    }

    /// Starts to check the node's directories and its owner. `listener_paths` are the paths of
    /// nginx's unix listeners.
    pub fn start_monitor(&self, listener_paths: &[PathBuf]) -> io::Result<Arc<NodeHealth>> {
        node_health::start_monitor_thread(self.context.clone(), listener_paths)?;
        Ok(self.context.health.clone())
    }

    pub fn request_shutdown(&self) {
        self.context.shutdown.cancel();
    }

    pub fn shut_down_and_wait(&self) {
        self.request_shutdown();
        drop(self.ownership.try_lock_for(2 * DRAIN_TIMEOUT));
    }
}

fn acquire_ownership_and_serve(context: &Arc<ControlContext>, ownership: &Mutex<()>) -> Result<()> {
    let lock = OwnershipLock::acquire(&context.setup.config.local.run_dir)?;
    let ownership = ownership.lock();
    if context.shutdown.is_cancelled() {
        return Ok(());
    }
    context
        .control_block
        .owner_pid()
        .store(0, Ordering::Release);
    let heartbeat = Heartbeat::start(context.clone())?;
    let owner_context = ControlContext {
        setup: context.setup.open_state().into(),
        ..ControlContext::clone(context)
    };
    // One thread runs every task, so a write needs no cross-thread wake-ups. `block_in_place` moves
    // that thread's other tasks to a new one.
    let (raft_runtime, streams) = (
        build_runtime(RAFT_THREAD_NAME)?,
        build_runtime("waypost-streams")?,
    );
    heartbeat.watch_raft_runtime(&raft_runtime);
    let result = raft_runtime.block_on(run_services(
        owner_context,
        (heartbeat, lock),
        streams.handle().clone(),
    ));
    drop(ownership);
    // The tasks hold the state, and this worker may serve its old connections for hours.
    streams.shutdown_timeout(JOB_TIMEOUT);
    raft_runtime.shutdown_timeout(JOB_TIMEOUT);
    if context.shutdown.is_cancelled() {
        (context.hooks.release_free_memory)();
    }
    result
}

fn build_runtime(name: &str) -> io::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder
        .worker_threads(1)
        .thread_name(name)
        .enable_io()
        .enable_time()
        .build()
}

async fn run_services(
    ControlContext {
        setup,
        control_block,
        origins,
        health,
        shutdown,
        hooks,
    }: ControlContext,
    // The heartbeat is dropped first, so that it never overwrites the next owner's.
    lock: (Heartbeat, OwnershipLock),
    streams: Handle,
) -> Result<()> {
    tokio::spawn(shut_down_on_exit(hooks.is_exiting, shutdown.clone()));
    tokio::spawn(remove_exposed_shared_memory(setup.clone()));
    let client = outbound::build_client(setup.tls.clone())?;
    let api_listener = bind_listener(&setup.get_owner_socket_path(Socket::ApiRequests))?;
    let peer_listener = bind_listener(&setup.get_owner_socket_path(Socket::PeerConnections))?;
    let (cluster, inputs) = ClusterHandle::new(origins.clone(), health);
    let api = Api {
        setup: setup.clone(),
        control_block: control_block.clone(),
        origins: origins.clone(),
        authenticator: Authenticator::start(build_auth_settings(&setup, &client)),
        cluster: Arc::new(cluster.clone()),
    };
    let owner = Arc::new(Owner {
        setup,
        control_block: control_block.clone(),
        origins,
        client,
        cluster,
        shutdown,
    });

    let (stopped, connections) = (CancellationToken::new(), TaskTracker::new());
    let monitor_thread = origin_monitor::start_thread(owner.clone(), stopped.clone())?;
    let (loaded, first_load) = oneshot::channel();
    let replication = tokio::spawn(supervisor::supervise_replication(
        owner.clone(),
        inputs,
        loaded,
    ));
    tokio::spawn(node_health::track_leader_contact(owner.clone()));
    first_load.await.ok();
    let bootstrap_task = tokio::spawn(bootstrap::apply_staged_state(owner.clone()));
    let peer_server_task = tokio::spawn(peer_server::serve_peers(owner, peer_listener));
    tokio::spawn(api_server::serve_workers(
        api.into(),
        api_listener,
        stopped.clone(),
        connections.clone(),
        streams,
    ));
    control_block
        .owner_pid()
        .store(std::process::id().into(), Ordering::Release);
    control_block.loaded_master_pid().store(
        std::os::unix::process::parent_id().into(),
        Ordering::Release,
    );

    let result = replication.await;
    control_block.owner_pid().store(0, Ordering::Release);
    peer_server_task.abort();
    bootstrap_task.abort();
    stopped.cancel();
    monitor_thread.join().ok();
    drop(lock);
    sleep(LINGER_TIMEOUT).await;
    connections.close();
    timeout(DRAIN_TIMEOUT, connections.wait()).await.ok();
    Ok(result?)
}

/// A Lua timer reports the exit sooner, but ngx_lua drops that timer when the user's timers reach
/// `lua_max_running_timers`.
async fn shut_down_on_exit(is_exiting: fn() -> bool, shutdown: CancellationToken) {
    while !is_exiting() {
        sleep(EXIT_POLL_INTERVAL).await;
    }
    shutdown.cancel();
}

async fn remove_exposed_shared_memory(setup: Arc<Setup>) {
    sleep(OLD_WORKER_ROUTING_TIMEOUT).await;
    setup.remove_exposed_shared_memory();
}

fn build_auth_settings(setup: &Setup, client: &reqwest::Client) -> waypost_auth::Settings {
    let config = &setup.config;
    let auth = config.auth.clone();
    let passwords = config
        .cluster
        .iter()
        .flat_map(|cluster| [&cluster.password, &cluster.previous_password]);
    waypost_auth::Settings {
        password_hash: auth.password_hash,
        previous_password_hash: auth.previous_password_hash,
        previous_password_valid_until: auth.previous_password_valid_until,
        candidate_passwords: passwords
            .filter(|password| !password.is_empty())
            .cloned()
            .collect(),
        password_cache_file: setup.private_run_dir().join(PASSWORD_CACHE_FILE),
        key_set: (!auth.jwks_url.is_empty()).then(|| KeySetSettings {
            url: auth.jwks_url,
            audience: auth.jwks_audience_id,
            issuers: auth.jwks_issuers,
            cache_file: config.local.state_dir.join("jwks.json"),
            client: client.clone(),
        }),
    }
}
