//! Restarts replication after a failure, such as a full disk, a file in a newer format or a panic.
//! Meanwhile clients are still served from shared memory.

use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::{Instant, sleep};
use waypost_cluster::{
    Applier, Disk, Output, Replica, Settings, StateDirectory, StoredState, Task, probe_free_space,
};
use waypost_config::{Config, Peer};
use waypost_model::feature::SUPPORTED_FEATURE_LEVEL;

use crate::backoff::Backoff;
use crate::driver::Driver;
use crate::handle::Input;
use crate::node_health::TrackedDisk;
use crate::owner::Owner;
use crate::publisher::TablePublisher;
use waypost_api::ControlPlane;
use waypost_platform::generate_random_u64;

const RESTART_DELAY_MIN: Duration = Duration::from_secs(1);
const RESTART_DELAY_MAX: Duration = Duration::from_secs(8);
const STATE_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs until shutdown. `loaded` is dropped once the stored routes have been published, or found to
/// be absent.
pub async fn supervise_replication(
    owner: Arc<Owner>,
    mut inputs: mpsc::Receiver<Input>,
    loaded: oneshot::Sender<()>,
) {
    let (mut loaded, mut backoff) = (
        Some(loaded),
        Backoff::new(RESTART_DELAY_MIN, RESTART_DELAY_MAX),
    );
    loop {
        let started = Instant::now();
        let result = catch_panic(run_replication(&owner, &mut inputs, loaded.take())).await;
        let Err(error) = result else { return };
        let message = format!("replication has stopped: {error:#}");
        if owner
            .cluster
            .last_error
            .lock()
            .replace(message.clone())
            .as_ref()
            != Some(&message)
        {
            log::error!("{message}");
        }
        if started.elapsed() > RESTART_DELAY_MAX {
            backoff.reset();
        }
        tokio::select! {
            () = sleep(backoff.next_delay()) => {}
            () = owner.shutdown.cancelled() => return,
            _ = async { while inputs.recv().await.is_some() {} } => return,
        }
    }
}

async fn catch_panic<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(future)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(anyhow!("a panic: {}", text.unwrap_or("see the error log")))
        })
}

fn build_replica_settings(config: &Config) -> Settings {
    let single_node = || {
        vec![Peer {
            node_id: config.node_id.clone(),
            address: String::new(),
        }]
    };
    let peers = config
        .cluster
        .as_ref()
        .map_or_else(single_node, |cluster| cluster.peers.clone());
    Settings {
        node_id: config.node_id.clone(),
        peers,
        feature_level: SUPPORTED_FEATURE_LEVEL,
    }
}

/// Locks `directory`, so that two nodes that share it by mistake do not both write to it.
fn lock_state_directory(directory: &Path) -> Result<File> {
    let (lock, deadline) = (File::open(directory)?, Instant::now() + STATE_LOCK_TIMEOUT);
    // A killed owner's two locks are not released atomically.
    while let Err(error) = lock.try_lock() {
        if Instant::now() > deadline {
            return Err(error).context("another nginx is using it");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(lock)
}

async fn run_replication(
    owner: &Arc<Owner>,
    inputs: &mut mpsc::Receiver<Input>,
    loaded: Option<oneshot::Sender<()>>,
) -> Result<()> {
    let config = &owner.setup.config;
    let directory = &config.local.state_dir;
    let disk: Arc<dyn Disk> = Arc::new(TrackedDisk(StateDirectory(directory.clone())));
    let (mut applier, mut table) = (Applier::new(disk.clone()), TablePublisher::new(owner));

    let load = || -> Result<_> {
        let lock = lock_state_directory(directory)?;
        let mut stored = StoredState::read(&*disk)?;
        if stored.is_empty() {
            table.unpublish()?;
        } else if stored.is_corrupt() {
            table.provide_fallback_state(&mut stored);
        }
        let first_output = stored
            .take_load_task()
            .map(|task| table.apply(&mut applier, task));
        if owner.cluster.get_fatal_error().is_some() {
            probe_free_space(&*disk)?;
        }
        Ok((
            lock,
            first_output,
            Replica::start(
                build_replica_settings(config),
                disk,
                stored,
                generate_random_u64(),
                0,
            )?,
        ))
    };
    let (_lock, first_output, replica) =
        block_in_place(load).with_context(|| directory.display().to_string())?;
    if owner.cluster.last_error.lock().take().is_some() {
        log::warn!("replication has resumed");
    }

    let (tasks, queue) = mpsc::unbounded_channel();
    let (outputs, output_receiver) = mpsc::unbounded_channel();
    first_output
        .into_iter()
        .for_each(|output| drop(outputs.send(output)));
    let applier_task = spawn_applier(applier, table, queue, outputs);
    let driver = Driver::new(owner.clone(), replica, tasks, output_receiver);
    let result = catch_panic(driver.run(inputs, loaded)).await;
    // The applier must finish first, so that the next writer of shared memory finds it consistent.
    applier_task.await?.and(result)
}

fn spawn_applier(
    mut applier: Applier,
    mut table: TablePublisher,
    mut queue: mpsc::UnboundedReceiver<Task>,
    outputs: mpsc::UnboundedSender<Output>,
) -> JoinHandle<Result<()>> {
    tokio::spawn(catch_panic(async move {
        while let Some(task) = queue.recv().await {
            let is_quick = applier.is_fast_task(&task);
            let apply = || table.apply(&mut applier, task);
            outputs
                .send(if is_quick {
                    apply()
                } else {
                    block_in_place(apply)
                })
                .ok();
        }
        Ok(())
    }))
}
