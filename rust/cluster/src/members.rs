//! A cluster's identity and membership.

use prost::Message;
use raft::eraftpb::{ConfChange, ConfChangeType, ConfState, Entry, EntryType};

use crate::error::ReplicaError;

/// Raft runs only among nodes with equal epoch histories.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct EpochHistory {
    #[prost(fixed64, tag = "1")]
    pub cluster_id: u64,
    /// One random number for the bootstrap, and one more each time the cluster continued without a
    /// quorum. If two partitions both did so, neither is an ancestor of the other.
    #[prost(fixed64, repeated, tag = "2")]
    pub epochs: Vec<u64>,
    /// The generation with which this cluster id began.
    #[prost(uint64, tag = "3")]
    pub first_generation: u64,
}

impl EpochHistory {
    pub fn descends_from(&self, ancestor: &Self) -> bool {
        self.epochs.len() > ancestor.epochs.len() && self.epochs.starts_with(&ancestor.epochs)
    }
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Member {
    /// The Raft id. It is stored on disk, so a wiped node is a new member with its old `node_id`.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub node_id: String,
    #[prost(string, tag = "3")]
    pub address: String,
    #[prost(bool, tag = "4")]
    pub is_voter: bool,
}

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Membership {
    #[prost(message, repeated, tag = "1")]
    pub members: Vec<Member>,
    /// The log index of the last change.
    #[prost(uint64, tag = "2")]
    pub index: u64,
}

/// A change to one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MembershipChange {
    /// Adds, promotes or renames.
    Set(Member),
    Remove(u64),
}

impl MembershipChange {
    pub fn to_conf_change(&self) -> ConfChange {
        let (kind, node_id, context) = match self {
            Self::Set(member) if member.is_voter => {
                (ConfChangeType::AddNode, member.id, member.encode_to_vec())
            }
            Self::Set(member) => (
                ConfChangeType::AddLearnerNode,
                member.id,
                member.encode_to_vec(),
            ),
            Self::Remove(id) => (ConfChangeType::RemoveNode, *id, Vec::new()),
        };
        ConfChange {
            change_type: kind.into(),
            node_id,
            context,
            id: 0,
        }
    }

    pub fn is_change_entry(entry: &Entry) -> bool {
        entry.entry_type != i32::from(EntryType::EntryNormal)
    }

    /// Decodes the change in `entry`. Returns `None` for a normal entry.
    pub fn from_entry(entry: &Entry) -> Result<Option<Self>, ReplicaError> {
        if !Self::is_change_entry(entry) {
            return Ok(None);
        }
        let unreadable = |_| ReplicaError::NewerVersion(format!("log entry {}", entry.index));
        let change = ConfChange::decode(&entry.data[..]).map_err(unreadable)?;
        if change.change_type() == ConfChangeType::RemoveNode {
            return Ok(Some(Self::Remove(change.node_id)));
        }
        Ok(Some(Self::Set(
            Member::decode(&change.context[..]).map_err(unreadable)?,
        )))
    }
}

impl Membership {
    pub fn get(&self, id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| member.is_voter)
    }

    /// Whether more than half of the voters satisfy `predicate`.
    pub fn has_majority(&self, predicate: impl Fn(&Member) -> bool) -> bool {
        self.voters().filter(|voter| predicate(voter)).count() * 2 > self.voters().count()
    }

    pub fn apply_change(&mut self, change: MembershipChange, index: u64) {
        self.index = index;
        match change {
            MembershipChange::Remove(id) => self.members.retain(|member| member.id != id),
            MembershipChange::Set(member) => {
                self.members.retain(|other| other.id != member.id);
                self.members.push(member);
            }
        }
    }

    pub fn to_conf_state(&self) -> ConfState {
        let ids = |is_voter| {
            self.members
                .iter()
                .filter(move |m| m.is_voter == is_voter)
                .map(|m| m.id)
        };
        ConfState::from((ids(true), ids(false)))
    }
}
