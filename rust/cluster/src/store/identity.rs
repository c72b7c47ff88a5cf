//! The identity file: a node's Raft id and the state that must outlive its log.

use super::envelope::{self, FileKind};
use super::mirror::{self, Repair};
use crate::disk::Disk;
use crate::error::ReplicaError;

pub const FILE: &str = "identity";

#[derive(Clone, PartialEq, prost::Message)]
pub struct Identity {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// This id has been a member of a cluster, so it must not be used without its snapshot and log.
    #[prost(bool, tag = "2")]
    pub joined: bool,
    /// Why this node's previous id was discarded. If set, the node never bootstraps a cluster.
    #[prost(string, optional, tag = "3")]
    pub reset_reason: Option<String>,
    #[prost(fixed64, tag = "4")]
    pub yielded_epoch: u64,
    #[prost(message, optional, tag = "5")]
    pub fence: Option<Fence>,
}

/// A durable commitment to stop participating in `epoch`, and to continue only with `survivors`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Fence {
    #[prost(fixed64, tag = "1")]
    pub epoch: u64,
    #[prost(fixed64, repeated, tag = "2")]
    pub survivors: Vec<u64>,
}

impl Identity {
    pub fn read(disk: &dyn Disk, repairs: &mut Vec<Repair>) -> Result<Option<Self>, ReplicaError> {
        let decode = |bytes| envelope::decode_file(FileKind::Identity, FILE, bytes);
        mirror::read_mirrored(disk, FILE, repairs, decode)
    }

    pub fn write(&self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        let temporary_name = format!("{}{FILE}", super::TEMPORARY_PREFIX);
        mirror::write_temporary_pair(
            disk,
            &temporary_name,
            &envelope::encode_file(FileKind::Identity, 0, self),
        )?;
        mirror::rename_temporary_pair(disk, &temporary_name, FILE)
    }
}
