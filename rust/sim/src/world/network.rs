//! Links between owners. Unlike with TCP, any frame may be lost, duplicated or reordered.

use std::collections::BTreeMap;

use prost::Message;
use waypost_cluster::{FRAME_BYTES_MAX, Frame, LinkId};

use crate::failure::require;
use crate::world::host::{Input, parse_node_index};
use crate::{NODE_COUNT, World};

const BYTES_PER_MS: usize = 100_000;
/// How long an endpoint takes to detect that its peer is gone without closing the link.
const DEAD_LINK_TIMEOUT_MS: u64 = 2000;

#[derive(Default)]
pub struct Network {
    links: BTreeMap<LinkId, Link>,
    last_link: LinkId,
    /// By sender, then receiver.
    pub blocked: [[bool; NODE_COUNT]; NODE_COUNT],
    pub link_faults: LinkFaults,
}

#[derive(Clone, Copy, Default)]
pub struct LinkFaults {
    pub loss: f32,
    pub duplication: f32,
    pub reordering: f32,
    pub delay_ms: u64,
    /// How much later than its last frame an end sees a link close.
    pub close_delay_ms: u64,
}

struct Link {
    ends: [usize; 2],
    /// When the last frame to each end arrives.
    busy_until_ms: [u64; 2],
}

impl World {
    /// Keeps a link to each address that the replica names, and to no other.
    pub(crate) fn dial_peers(&mut self, node: usize) {
        let Some(owner) = &self.nodes[node].owner else {
            return;
        };
        let peer_indexes: Vec<_> = owner
            .replica
            .list_peer_addresses()
            .iter()
            .map(|address| parse_node_index(address))
            .collect();
        let outbound_links = owner.outbound_links;
        for (peer, link) in outbound_links.into_iter().enumerate() {
            match (link, peer_indexes.contains(&peer)) {
                (Some(link), false) => self.close_link(link, false),
                (None, true) if self.can_connect(node, peer) => {
                    self.network.last_link += 1;
                    let link = self.network.last_link;
                    let busy_until_ms = [self.now_ms + 2; 2];
                    self.network.links.insert(
                        link,
                        Link {
                            ends: [node, peer],
                            busy_until_ms,
                        },
                    );
                    self.nodes[node]
                        .owner
                        .iter_mut()
                        .for_each(|owner| owner.outbound_links[peer] = Some(link));
                    self.post_input(2, node, Input::LinkUp(link));
                    self.post_input(2, peer, Input::LinkUp(link));
                }
                _ => {}
            }
        }
    }

    fn can_connect(&self, node: usize, peer: usize) -> bool {
        let is_responsive = self.nodes[peer]
            .owner
            .as_ref()
            .is_some_and(|owner| owner.backlog.is_none());
        is_responsive && !self.network.blocked[node][peer] && !self.network.blocked[peer][node]
    }

    pub(crate) fn send_frame(&mut self, from: usize, id: LinkId, frame: Frame) {
        let (bytes, link_faults) = (frame.encoded_len(), self.network.link_faults);
        require!(
            Bounded,
            bytes <= FRAME_BYTES_MAX,
            "n{from} sent a frame of {bytes} bytes"
        );
        self.update_fingerprint(bytes as u64 ^ id << 24);
        let Some(link) = self.network.links.get_mut(&id) else {
            return;
        };
        let end = usize::from(link.ends[0] == from);
        let to = link.ends[end];
        let earliest_ms = self.now_ms + self.rng.u64(..=1 + link_faults.delay_ms);
        link.busy_until_ms[end] =
            link.busy_until_ms[end].max(earliest_ms) + (bytes / BYTES_PER_MS) as u64;
        let mut delay_ms = link.busy_until_ms[end] - self.now_ms;
        if self.network.blocked[from][to] || self.draw_bool(link_faults.loss) {
            return;
        }
        if self.draw_bool(link_faults.duplication) {
            let later_ms = delay_ms + self.rng.u64(..800);
            let copy = Frame::decode(&frame.encode_to_vec()[..]).expect("a frame decodes");
            self.post_input(later_ms, to, Input::Frame(id, Box::new(copy)));
        }
        if self.draw_bool(link_faults.reordering) {
            delay_ms += self.rng.u64(..300);
        }
        self.post_input(delay_ms, to, Input::Frame(id, Box::new(frame)));
    }

    pub(crate) fn close_link(&mut self, id: LinkId, silently: bool) {
        let Some(Link {
            ends,
            busy_until_ms,
        }) = self.network.links.remove(&id)
        else {
            return;
        };
        for end in 0..2 {
            let is_undetected = silently || self.network.blocked[ends[1 - end]][ends[end]];
            let delay_ms = busy_until_ms[end].saturating_sub(self.now_ms)
                + if is_undetected {
                    DEAD_LINK_TIMEOUT_MS
                } else {
                    1 + self.network.link_faults.close_delay_ms
                };
            self.post_input(delay_ms, ends[end], Input::LinkDown(id));
        }
    }

    pub(crate) fn list_links(&self, node: usize) -> Vec<LinkId> {
        let links = self.network.links.iter();
        links
            .filter(|(_, link)| link.ends.contains(&node))
            .map(|(&id, _)| id)
            .collect()
    }
}
