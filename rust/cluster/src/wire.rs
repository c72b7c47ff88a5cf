//! The peer protocol's frames.

use bytes::Bytes;

use crate::members::{EpochHistory, Membership};
use crate::store::ImportRank;

pub const FRAME_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Frame {
    /// The sender's latest epoch, or 0 outside a cluster.
    #[prost(fixed64, tag = "1")]
    pub(crate) epoch: u64,
    /// `None` for a variant that only a newer version can decode.
    #[prost(oneof = "Body", tags = "2, 3, 4, 5, 6, 7, 8")]
    pub(crate) body: Option<Body>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Body {
    #[prost(message, tag = "2")]
    Report(Report),
    #[prost(message, tag = "3")]
    Raft(raft::eraftpb::Message),
    #[prost(message, tag = "4")]
    Published(Published),
    /// From the leader: every in-sync node has published the log up to this index.
    #[prost(uint64, tag = "5")]
    LiveIndex(u64),
    #[prost(message, tag = "6")]
    ChunkRequest(ChunkRequest),
    #[prost(message, tag = "7")]
    Chunk(Chunk),
    #[prost(message, tag = "8")]
    LostEntries(LostEntries),
}

/// A node's state. It is the first frame on each link, and is repeated as a heartbeat.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Report {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub node_id: String,
    /// The node ids in its config file, sorted.
    #[prost(string, repeated, tag = "3")]
    pub listed: Vec<String>,
    #[prost(string, tag = "4")]
    pub address: String,
    /// The node's owner is shutting down, and a new one will probably start immediately.
    #[prost(bool, tag = "5")]
    pub shutting_down: bool,
    /// Set while the node is in a cluster.
    #[prost(message, optional, tag = "6")]
    pub member_state: Option<MemberState>,
    /// According to its identity file, the node has never been in a cluster.
    #[prost(bool, tag = "7")]
    pub may_bootstrap: bool,
    /// The rank of an import or backup that no cluster has accepted or rejected yet.
    #[prost(message, optional, tag = "8")]
    pub import: Option<ImportRank>,
    /// The epoch of a cluster that it left because that cluster yielded.
    #[prost(fixed64, tag = "9")]
    pub yielded_epoch: u64,
    #[prost(uint64, tag = "10")]
    pub generation: u64,
    /// The highest feature level that it applies. A version that omits this has level 0.
    #[prost(uint32, tag = "11")]
    pub feature_level: u32,
    #[prost(message, optional, tag = "12")]
    pub detached_log: Option<LogSummary>,
}

/// What a forced recovery would find in the log of a node that has left its cluster.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct LogSummary {
    #[prost(fixed64, tag = "1")]
    pub epoch: u64,
    #[prost(uint64, tag = "2")]
    pub last_term: u64,
    #[prost(uint64, tag = "3")]
    pub last_index: u64,
    #[prost(uint64, tag = "4")]
    pub lost_count: u64,
    /// The first of the unreadable entries.
    #[prost(uint64, repeated, tag = "5")]
    pub lost_indexes: Vec<u64>,
}

/// The sender's committed copies of entries that a [`LogSummary`] lists as lost.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct LostEntries {
    #[prost(fixed64, tag = "1")]
    pub epoch: u64,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<raft::eraftpb::Entry>,
}

/// A node's Raft state and its view of its cluster.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct MemberState {
    #[prost(message, required, tag = "1")]
    pub epoch_history: EpochHistory,
    #[prost(message, required, tag = "2")]
    pub membership: Membership,
    #[prost(uint64, tag = "3")]
    pub term: u64,
    #[prost(fixed64, tag = "4")]
    pub leader: u64,
    #[prost(bool, tag = "5")]
    pub campaigning: bool,
    #[prost(uint64, tag = "6")]
    pub last_term: u64,
    #[prost(uint64, tag = "7")]
    pub last_index: u64,
    #[prost(uint64, tag = "8")]
    pub published_index: u64,
    /// The cluster is known to hold no write and no import.
    #[prost(bool, tag = "10")]
    pub is_empty: bool,
    /// From a leader: the members that writes wait for, and the index that they have all published.
    #[prost(fixed64, repeated, tag = "11")]
    pub in_sync: Vec<u64>,
    #[prost(uint64, tag = "12")]
    pub live_index: u64,
    /// The voters with which the node is ready to continue without a quorum.
    #[prost(fixed64, repeated, tag = "13")]
    pub survivors: Vec<u64>,
    /// The node has persisted a fence for `survivors`, and its log will not change again.
    #[prost(bool, tag = "14")]
    pub fenced: bool,
    #[prost(uint64, tag = "15")]
    pub commit_index: u64,
    #[prost(uint64, tag = "16")]
    pub commit_term: u64,
}

/// To the leader: the sender has published the log up to `index`.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Published {
    #[prost(uint64, tag = "1")]
    pub index: u64,
    /// A client of the sender is waiting for `index` to become live.
    #[prost(bool, tag = "2")]
    pub awaited: bool,
}

/// Requests a chunk of the peer's snapshot file.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ChunkRequest {
    /// Chosen by the requester. The peer serves all chunks of one transfer from the same file.
    #[prost(fixed64, tag = "1")]
    pub transfer_id: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// The last file that the requester downloaded was unusable.
    #[prost(bool, tag = "3")]
    pub previous_unusable: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Chunk {
    #[prost(message, required, tag = "1")]
    pub request: ChunkRequest,
    #[prost(bytes = "bytes", tag = "2")]
    pub bytes: Bytes,
    #[prost(bool, tag = "3")]
    pub last: bool,
}
