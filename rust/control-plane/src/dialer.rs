//! Keeps a link open to each peer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use itertools::Itertools;
use parking_lot::Mutex;
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::backoff::Backoff;
use crate::link::{self, PROTOCOL, Stream};
use crate::owner::Owner;
use waypost_outbound::{self as outbound, HANDSHAKE_TIMEOUT};

const RETRY_DELAY_MIN: Duration = Duration::from_millis(20);
/// A restarted peer connects to this node immediately, so a long delay here is harmless.
const RETRY_DELAY_MAX: Duration = Duration::from_millis(1000);
/// Link failures are logged only after this long, which is more than a peer's reload takes.
const LOG_GRACE_PERIOD: Duration = Duration::from_secs(2);

pub struct Dialers {
    owner: Arc<Owner>,
    dialers: BTreeMap<String, (Arc<Mutex<DialStatus>>, AbortOnDropHandle<()>)>,
}

/// The result of the last connection attempt.
#[derive(Default)]
struct DialStatus {
    last_error: Option<String>,
    is_atlas_daemon: bool,
}

impl Dialers {
    pub fn new(owner: Arc<Owner>) -> Self {
        Self {
            owner,
            dialers: BTreeMap::new(),
        }
    }

    pub fn set_addresses(&mut self, addresses: Vec<String>) {
        self.dialers
            .retain(|address, _| addresses.contains(address));
        for address in addresses {
            self.dialers.entry(address).or_insert_with_key(|address| {
                let dial_status = Arc::<Mutex<DialStatus>>::default();
                let task = tokio::spawn(maintain_link(
                    self.owner.clone(),
                    address.clone(),
                    dial_status.clone(),
                ));
                (dial_status, AbortOnDropHandle::new(task))
            });
        }
    }

    pub fn has_atlas_daemon_peer(&self) -> bool {
        self.dialers
            .values()
            .any(|(dial_status, _)| dial_status.lock().is_atlas_daemon)
    }

    pub fn format_errors(&self) -> Option<String> {
        let errors = self
            .dialers
            .values()
            .filter_map(|(dial_status, _)| dial_status.lock().last_error.clone())
            .join("; ");
        (!errors.is_empty()).then_some(errors)
    }
}

async fn maintain_link(owner: Arc<Owner>, address: String, dial_status: Arc<Mutex<DialStatus>>) {
    let mut backoff = Backoff::new(RETRY_DELAY_MIN, RETRY_DELAY_MAX);
    let (mut last_connected, mut logged_error) = (Instant::now(), None);
    loop {
        match open_link(&owner, &address).await {
            Ok(stream) => {
                *dial_status.lock() = DialStatus::default();
                let opened = Instant::now();
                owner.cluster.run_link(stream).await;
                (last_connected, logged_error) = (Instant::now(), None);
                if opened.elapsed() > RETRY_DELAY_MAX {
                    backoff.reset();
                }
            }
            Err(error) => {
                let is_atlas_daemon =
                    error.is::<UpgradeRejected>() && detect_atlas_daemon(&owner, &address).await;
                let cause = if is_atlas_daemon {
                    "it still runs the old daemon".into()
                } else {
                    error.root_cause().to_string()
                };
                let last_error = Some(format!("{address}: {cause}"));
                if last_connected.elapsed() > LOG_GRACE_PERIOD && logged_error != last_error {
                    log::warn!("no link to {address}: {cause}");
                    logged_error.clone_from(&last_error);
                }
                *dial_status.lock() = DialStatus {
                    last_error,
                    is_atlas_daemon,
                };
            }
        }
        sleep(backoff.next_delay()).await;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it returned {0}")]
struct UpgradeRejected(StatusCode);

async fn send_get(owner: &Owner, url: String, is_upgrade: bool) -> Result<Response> {
    let request = || match owner.client.get(&url) {
        request if is_upgrade => request
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PROTOCOL),
        request => request,
    };
    outbound::send_peer_request(&owner.setup.config, request).await
}

async fn open_link(owner: &Owner, address: &str) -> Result<Stream> {
    let response = send_get(owner, format!("{address}{}", link::PATH), true).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        bail!(UpgradeRejected(response.status()));
    }
    Ok(Box::pin(response.upgrade().await?))
}

async fn detect_atlas_daemon(owner: &Owner, address: &str) -> bool {
    const KEYS: [&str; 7] = [
        "node_id",
        "role",
        "leader_id",
        "term",
        "generation",
        "members",
        "ready",
    ];
    let status = async {
        let response = send_get(owner, format!("{address}/internal/cluster/status"), false)
            .await
            .ok()?;
        timeout(
            HANDSHAKE_TIMEOUT,
            response
                .error_for_status()
                .ok()?
                .json::<serde_json::Value>(),
        )
        .await
        .ok()?
        .ok()
    };
    status
        .await
        .is_some_and(|status| KEYS.iter().all(|key| status.get(key).is_some()))
}
