//! Read-only access to the parts of a replica, with the queries that span several of them.

use super::leadership::Leadership;
use super::live::LiveIndexTracker;
use super::local_node::LocalNode;
use super::peers::{Peer, Peers};
use super::progress::ApplyProgress;
use super::raft_slot::RaftSlot;
use crate::members::EpochHistory;
use crate::store::Fence;
use crate::wire::MemberState;

pub struct ClusterView<'a> {
    pub now_ms: u64,
    pub local: &'a LocalNode,
    pub raft: &'a RaftSlot,
    pub progress: &'a ApplyProgress,
    pub leadership: &'a Leadership,
    pub live: Option<&'a LiveIndexTracker>,
    pub peers: &'a Peers,
}

impl ClusterView<'_> {
    pub fn get_fence(&self) -> Option<&Fence> {
        self.local.get_fence(self.raft.epoch())
    }

    pub fn is_fenced(&self) -> bool {
        self.get_fence().is_some()
    }

    pub fn may_bootstrap(&self) -> bool {
        self.raft.consensus().is_none() && self.local.identity().reset_reason.is_none()
    }

    /// On a leader, whether the member `id` publishes writes within their deadlines.
    pub fn is_in_sync(&self, id: u64) -> bool {
        id == self.local.id()
            || (self.peers.get_reachable(id, self.now_ms).is_some()
                && self
                    .live
                    .iter()
                    .flat_map(|live| live.list_in_sync())
                    .any(|other| other == id))
    }

    pub fn list_peer_states(&self) -> impl Iterator<Item = (&Peer, &MemberState)> {
        self.peers
            .list_reachable(self.now_ms)
            .filter_map(|peer| Some((peer, peer.report.member_state.as_ref()?)))
    }

    /// Peers in this node's own epoch.
    pub fn list_cluster_peers(&self) -> impl Iterator<Item = (&Peer, &MemberState)> {
        self.list_peer_states().filter(|(_, member_state)| {
            Some(&member_state.epoch_history) == self.raft.epoch_history()
        })
    }

    /// Listed peers whose epoch history neither equals this node's nor is an ancestor of it.
    pub fn list_foreign_peers(&self) -> impl Iterator<Item = (&Peer, &MemberState)> {
        let unrelated = |remote: &EpochHistory| {
            self.raft.epoch_history().is_some_and(|local_history| {
                local_history != remote && !local_history.descends_from(remote)
            })
        };
        self.list_peer_states().filter(move |(peer, member_state)| {
            self.local.is_listed(&peer.report.node_id) && unrelated(&member_state.epoch_history)
        })
    }

    /// A listed peer whose cluster descends from this node's and excludes this node.
    pub fn find_successor_cluster(&self) -> Option<(&Peer, &MemberState)> {
        let local_history = self.raft.epoch_history()?;
        self.list_foreign_peers().find(|(_, member_state)| {
            member_state.epoch_history.descends_from(local_history)
                && member_state.membership.get(self.local.id()).is_none()
        })
    }

    /// Whether the peer `id` last reported a level below the one that this node's state uses.
    pub fn is_outdated(&self, id: u64) -> bool {
        (self.peers.get(id))
            .is_some_and(|peer| peer.report.feature_level < self.progress.used_feature_level())
    }
}
