//! Maps links to peers. A peer identifies itself in its reports, because the dialled address may
//! since have been assigned to another node.

use std::collections::BTreeMap;

use crate::members::{EpochHistory, Member};
use crate::wire::{MemberState, Report};

pub type LinkId = u64;

/// Reports are sent every 100 ms, so a link is stale after two consecutive ones are missed.
pub const FRESH_MS: u64 = 280;
pub const REACHABLE_MS: u64 = 1000;
const PEER_EXPIRY_MS: u64 = 60_000;

pub struct Peers {
    started_ms: u64,
    links: BTreeMap<LinkId, Link>,
    peers: BTreeMap<u64, Peer>,
}

#[derive(Default)]
struct Link {
    peer: Option<u64>,
    last_seen_ms: u64,
}

pub struct Peer {
    pub report: Report,
    pub last_seen_ms: u64,
    /// Unchanged for as long as it works, so that frames arrive in order.
    link: Option<LinkId>,
}

impl Peer {
    pub fn is_linked(&self) -> bool {
        self.link.is_some()
    }

    pub fn is_reachable(&self, now_ms: u64) -> bool {
        self.is_linked() && now_ms < self.last_seen_ms + REACHABLE_MS
    }

    /// Whether a write should wait for this peer. One that is changing owner gets `FRESH_MS` to
    /// return.
    pub fn is_expected(&self, now_ms: u64) -> bool {
        self.is_reachable(now_ms)
            || (self.report.shutting_down && now_ms < self.last_seen_ms + FRESH_MS)
    }

    pub fn get_state_in(&self, epoch_history: &EpochHistory) -> Option<&MemberState> {
        self.report
            .member_state
            .as_ref()
            .filter(|member_state| member_state.epoch_history == *epoch_history)
    }

    pub fn to_member(&self, is_voter: bool) -> Member {
        let Report {
            id,
            node_id,
            address,
            ..
        } = &self.report;
        Member {
            id: *id,
            node_id: node_id.clone(),
            address: address.clone(),
            is_voter,
        }
    }
}

impl Peers {
    pub fn new(started_ms: u64) -> Self {
        Self {
            started_ms,
            links: BTreeMap::new(),
            peers: BTreeMap::new(),
        }
    }

    /// When the last frame from `id` arrived, or else when this replica started.
    pub fn get_last_seen_ms(&self, id: u64) -> u64 {
        self.get(id)
            .map_or(self.started_ms, |peer| peer.last_seen_ms)
    }

    pub fn add_link(&mut self, link: LinkId) {
        self.links.insert(link, Link::default());
    }

    /// Returns the id of the link's peer.
    pub fn remove_link(&mut self, link: LinkId) -> Option<u64> {
        let id = self.links.remove(&link)?.peer?;
        self.select_link(id);
        Some(id)
    }

    fn select_link(&mut self, id: u64) {
        let peer_links = self.links.iter().filter(|(_, link)| link.peer == Some(id));
        let freshest = peer_links
            .max_by_key(|(_, link)| link.last_seen_ms)
            .map(|(&link, _)| link);
        if let Some(peer) = self.peers.get_mut(&id) {
            let current = peer.link.and_then(|link| self.links.get(&link));
            if !current.is_some_and(|link| {
                link.peer == Some(id) && peer.last_seen_ms < link.last_seen_ms + FRESH_MS
            }) {
                peer.link = freshest;
            }
        }
    }

    /// Returns whether the link used to reach the peer has changed.
    pub fn record_report(&mut self, link_id: LinkId, report: Report, now_ms: u64) -> bool {
        let Some(link) = self.links.get_mut(&link_id) else {
            return false;
        };
        let id = report.id;
        link.last_seen_ms = now_ms;
        if let Some(previous_id) = link
            .peer
            .replace(id)
            .filter(|&previous_id| previous_id != id)
        {
            self.select_link(previous_id);
        }
        let link = self.get_link(id);
        self.peers.insert(
            id,
            Peer {
                report,
                last_seen_ms: now_ms,
                link,
            },
        );
        self.select_link(id);
        self.peers
            .retain(|_, peer| peer.is_linked() || now_ms < peer.last_seen_ms + PEER_EXPIRY_MS);
        self.get_link(id) != link
    }

    /// Records that a frame arrived on `link`, and returns the sender's id.
    pub fn record_frame(&mut self, link: LinkId, now_ms: u64) -> Option<u64> {
        let link = self.links.get_mut(&link)?;
        link.last_seen_ms = now_ms;
        self.peers.get_mut(&link.peer?)?.last_seen_ms = now_ms;
        link.peer
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.links.keys().copied()
    }

    pub fn get_link(&self, id: u64) -> Option<LinkId> {
        self.peers.get(&id)?.link
    }

    pub fn get(&self, id: u64) -> Option<&Peer> {
        self.peers.get(&id)
    }

    pub fn get_reachable(&self, id: u64, now_ms: u64) -> Option<&Peer> {
        self.get(id).filter(|peer| peer.is_reachable(now_ms))
    }

    pub fn list_reachable(&self, now_ms: u64) -> impl Iterator<Item = &Peer> {
        self.peers
            .values()
            .filter(move |peer| peer.is_reachable(now_ms))
    }

    pub fn list_seen_since(&self, since_ms: u64) -> impl Iterator<Item = &Peer> {
        self.peers
            .values()
            .filter(move |peer| peer.last_seen_ms >= since_ms)
    }

    pub fn find_by_node_id(&self, node_id: &str, now_ms: u64) -> Option<&Peer> {
        self.list_reachable(now_ms)
            .find(|peer| peer.report.node_id == node_id)
    }

    /// Whether `member` is unreachable and another identity reports its `node_id`. That identity must
    /// have been seen at least `FRESH_MS` later, because a dead predecessor's link can stay open
    /// during a short outage of `member`.
    pub fn is_replaced(&self, member: &Member, now_ms: u64) -> bool {
        let stale_after_ms = self
            .get(member.id)
            .map_or(0, |peer| peer.last_seen_ms + FRESH_MS);
        self.get_reachable(member.id, now_ms).is_none()
            && self.list_reachable(now_ms).any(|peer| {
                peer.report.node_id == member.node_id && peer.last_seen_ms >= stale_after_ms
            })
    }
}
