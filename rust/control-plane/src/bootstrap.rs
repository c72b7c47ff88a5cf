//! Proposes a staged backup or import to the cluster, and removes it once the outcome is known.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use prost::Message;
use tokio::task::block_in_place;
use tokio::time::sleep;
use waypost_cluster::{
    BootstrapState, MemberStatus, WriteId, WriteResponse, compute_size_allowance_ms,
};
use waypost_model::command::{Action, Command};

use crate::node_health::track_disk_operation;
use crate::owner::Owner;
use waypost_api::ControlPlane;
use waypost_metrics::{ClusterState, PublishedState};
use waypost_node::bootstrap;
use waypost_platform::generate_random_u64;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const WRITE_TIMEOUT_MS: u64 = 10_000;

pub async fn apply_staged_state(owner: Arc<Owner>) {
    let (config, mut logged_message) = (&owner.setup.config, None);
    loop {
        if track_disk_operation(|| bootstrap::get_path(config).exists())
            && let Err(error) = try_apply_staged_state(&owner).await
        {
            let message = format!("{error:#}");
            if logged_message.replace(message.clone()).as_ref() != Some(&message) {
                log::error!("{message}");
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns the cluster's state if it has data. Before that, a node may publish its own import.
fn get_non_empty_state(owner: &Owner) -> Option<PublishedState> {
    let published = owner.cluster.get_published_state();
    published.filter(|published| published.cluster_id != 0 && !published.state.is_empty())
}

async fn try_apply_staged_state(owner: &Owner) -> Result<()> {
    let (config, status) = (&owner.setup.config, owner.cluster.get_status().await);
    let is_leader = |member: &&MemberStatus| Some(&member.node_id) == status.leader.as_ref();
    let Some(leader) = status.members.iter().find(is_leader) else {
        return Ok(());
    };
    let staged = match block_in_place(|| bootstrap::read_staged_state(config)) {
        Ok(Some(staged)) => staged,
        Ok(None) => return Ok(()),
        Err(error) => return reject_staged_state(owner, &format!("{error:#}")),
    };
    if !staged.state.is_empty() {
        if get_non_empty_state(owner).is_none()
            && leader.generation == Some(0)
            && let WriteResponse::Unsupported(message) = propose_state(owner, &staged).await
        {
            return reject_staged_state(owner, &message);
        }
        // The state determines the outcome, whichever node proposed it and even if the response was
        // lost.
        let Some(PublishedState { state, .. }) = get_non_empty_state(owner) else {
            return Ok(());
        };
        let reason = format!(
            "the cluster holds data, at generation {}",
            state.generation()
        );
        match (
            state.is_bootstrapped_from(&staged.state),
            staged.is_backup(),
        ) {
            (true, true) => log::warn!("the backup is restored"),
            (true, false) => {}
            (false, true) => return reject_staged_state(owner, &reason),
            (false, false) => log::warn!("this node's imported routes are dropped: {reason}"),
        }
    }
    Ok(bootstrap::remove_files(config)?)
}

async fn propose_state(owner: &Owner, staged: &BootstrapState) -> WriteResponse {
    let (command, level) = block_in_place(|| {
        let operations =
            vec![Action::Bootstrap(staged.state.clone().build_snapshot().into()).into()];
        let command = Command {
            operations,
            ..Command::default()
        };
        (command.encode_to_vec(), command.required_feature_level())
    });
    let id = WriteId {
        session: generate_random_u64(),
        created_after_index: owner.control_block.applied_index().load(Ordering::Acquire),
        ..WriteId::default()
    };
    let timeout =
        Duration::from_millis(WRITE_TIMEOUT_MS + compute_size_allowance_ms(command.len()));
    owner
        .cluster
        .write(id, command.into(), level, Instant::now() + timeout)
        .await
}

fn reject_staged_state(owner: &Owner, reason: &str) -> Result<()> {
    let config = &owner.setup.config;
    log::error!("the backup was not restored: {reason}");
    // The files are removed even on a full disk, so that a later empty cluster does not receive
    // them.
    let write_result = fs::write(bootstrap::get_rejection_path(config), reason);
    bootstrap::remove_files(config)?;
    Ok(write_result?)
}
