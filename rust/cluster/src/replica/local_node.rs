//! This node's configuration and persistent identity.

use std::io::ErrorKind;

use waypost_config::Peer;
use waypost_model::feature::FeatureLevel;

use crate::disk::Disk;
use crate::error::ReplicaError;
use crate::members::Member;
use crate::store::{BootstrapState, Fence, Identity, ImportRank};

#[derive(Clone)]
pub struct Settings {
    pub node_id: String,
    /// Includes this node.
    pub peers: Vec<Peer>,
    /// The highest level that this node applies.
    pub feature_level: FeatureLevel,
}

pub struct LocalNode {
    settings: Settings,
    identity: Identity,
    /// The rank of the import or backup that the host proposes once this node is in a cluster.
    staged_rank: Option<ImportRank>,
    /// The host is about to stop this replica.
    shutting_down: bool,
}

impl LocalNode {
    pub fn new(settings: Settings, identity: Identity, disk: &dyn Disk) -> Self {
        Self {
            settings,
            identity,
            staged_rank: BootstrapState::read_rank(disk),
            shutting_down: false,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The Raft id.
    pub fn id(&self) -> u64 {
        self.identity.id
    }

    pub fn staged_rank(&self) -> Option<ImportRank> {
        self.staged_rank
    }

    /// The host removes the staged state once a cluster has accepted or rejected it.
    pub fn refresh_staged_rank(&mut self, disk: &dyn Disk) {
        self.staged_rank.take_if(|_| {
            (disk.open(BootstrapState::FILE_NAME))
                .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        });
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down
    }

    pub fn begin_shutdown(&mut self) {
        self.shutting_down = true;
    }

    /// Whether the config file's `peers` include `node_id`.
    pub fn is_listed(&self, node_id: &str) -> bool {
        self.settings
            .peers
            .iter()
            .any(|peer| peer.node_id == node_id)
    }

    pub fn to_voter(&self) -> Member {
        let node_id = self.settings.node_id.clone();
        let listed = self
            .settings
            .peers
            .iter()
            .find(|peer| peer.node_id == node_id);
        let address = listed.map(|peer| peer.address.clone()).unwrap_or_default();
        Member {
            id: self.identity.id,
            node_id,
            address,
            is_voter: true,
        }
    }

    /// The fence, if it applies to `epoch`.
    pub fn get_fence(&self, epoch: u64) -> Option<&Fence> {
        self.identity
            .fence
            .as_ref()
            .filter(|fence| fence.epoch == epoch)
    }

    pub fn persist_fence(&mut self, fence: Fence, disk: &dyn Disk) -> Result<(), ReplicaError> {
        self.identity.fence = Some(fence);
        self.identity.write(disk)
    }

    pub fn persist_first_id(&mut self, id: u64, disk: &dyn Disk) -> Result<(), ReplicaError> {
        self.identity.id = id;
        self.identity.write(disk)
    }

    pub fn persist_joined(&mut self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        if self.identity.joined {
            return Ok(());
        }
        self.identity.joined = true;
        self.identity.write(disk)
    }

    /// The next [`Self::replace_identity`] persists `epoch`.
    pub fn set_yielded_epoch(&mut self, epoch: u64) {
        self.identity.yielded_epoch = epoch;
    }

    pub fn replace_identity(
        &mut self,
        id: u64,
        reason: String,
        disk: &dyn Disk,
    ) -> Result<(), ReplicaError> {
        self.identity = Identity {
            id,
            reset_reason: Some(reason),
            yielded_epoch: self.identity.yielded_epoch,
            joined: false,
            fence: None,
        };
        self.identity.write(disk)
    }
}
