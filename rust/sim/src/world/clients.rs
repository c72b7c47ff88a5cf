//! Simulated clients and the workers that forward their writes. Each write adds a unique site, so a
//! state shows which writes it contains, and its generation must equal its site count.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;
use prost::Message;
use waypost_cluster::{WriteId, WriteOutcome, WriteResponse, compute_size_allowance_ms};
use waypost_model::command::{Command, Operation};
use waypost_model::feature::FeatureLevel;
use waypost_model::name::{MapKind, Name};
use waypost_model::routes::{PackedRoutes, RoutePacker};
use waypost_model::target::Target;

use crate::world::host::Input;
use crate::{Bug, NODE_COUNT, World};

const WRITE_TIMEOUT_MS: u64 = 4000;
const LARGE_BYTES: usize = 700_000;

/// Makes a snapshot of more than one chunk.
static LARGE_MAP: LazyLock<PackedRoutes> = LazyLock::new(|| {
    let label = "d".repeat(60);
    pack_routes(
        MapKind::Domains,
        (0..3000).map(|number| format!("n{number}.{label}.{label}.{label}.example")),
    )
});

#[derive(Clone, Copy)]
pub struct Load {
    /// The mean time between writes, or `None` for no writes.
    pub interval_ms: Option<u64>,
    /// The fraction of writes that are split into several parts.
    pub large_fraction: f32,
    /// A node that is sent no writes.
    pub excluded_node: Option<usize>,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            interval_ms: Some(40),
            large_fraction: 0.0,
            excluded_node: None,
        }
    }
}

#[derive(Default)]
pub struct Clients {
    pub writes: Vec<Write>,
    pending: BTreeMap<usize, (WriteId, Bytes)>,
}

pub struct Write {
    pub node: usize,
    pub site: String,
    pub started_ms: u64,
    pub deadline_ms: u64,
    /// The cluster id, and the last generation that it had acknowledged when this write began.
    pub preceding_version: (u64, u64),
    /// Whether `node` was ready when the write began.
    pub was_node_ready: bool,
    pub acknowledged_ms: Option<u64>,
    pub feature_level: FeatureLevel,
    /// The error message, if it was rejected for its feature level.
    pub unsupported_message: Option<String>,
}

pub fn set_site(site: &str) -> Operation {
    let name = Name::parse(MapKind::Sites, site).expect("a valid name");
    Operation::set_route(MapKind::Sites, &name, Some(&Target::Unavailable))
}

pub fn pack_routes(kind: MapKind, names: impl Iterator<Item = String>) -> PackedRoutes {
    let mut packer = RoutePacker::default();
    for name in names {
        packer.push(
            &Name::parse(kind, &name).expect("a valid name"),
            &Target::Unavailable,
        );
    }
    packer.finish().expect("the names differ")
}

impl World {
    pub(crate) fn generate_load(&mut self) {
        let Load {
            interval_ms,
            large_fraction,
            excluded_node,
        } = self.load;
        let eligible_nodes: Vec<_> = (0..NODE_COUNT)
            .filter(|&node| self.nodes[node].is_powered_on && Some(node) != excluded_node)
            .collect();
        if interval_ms.is_some() && !eligible_nodes.is_empty() {
            let node = self.choose_random(&eligible_nodes);
            match self.draw_bool(large_fraction) {
                true if self.draw_bool(0.2) => self.write_large_map(node),
                true => self.begin_write(node, LARGE_BYTES),
                false => self.begin_write(node, 0),
            };
        }
        let delay_ms = self.rng.u64(..=2 * interval_ms.unwrap_or(10));
        self.schedule_after(delay_ms, Self::generate_load);
    }

    /// Begins a write whose `padding` fills the log but not the state. Returns its site.
    pub fn begin_write(&mut self, node: usize, padding: usize) -> String {
        self.begin_command(
            node,
            Command {
                subject: "s".repeat(padding),
                ..Command::default()
            },
        )
    }

    pub fn write_large_map(&mut self, node: usize) -> String {
        let operations = vec![Operation::replace_routes(
            MapKind::Domains,
            &LARGE_MAP,
            Vec::new(),
        )];
        self.begin_command(
            node,
            Command {
                operations,
                ..Command::default()
            },
        )
    }

    pub(crate) fn begin_command(&mut self, node: usize, mut command: Command) -> String {
        let write = self.clients.writes.len();
        let site = format!("write{write}x");
        command.operations.insert(0, set_site(&site));
        let feature_level = match self.bug {
            Some(Bug::UncheckedFeature) => 0,
            _ => command.required_feature_level(),
        };
        let command = Bytes::from(command.encode_to_vec());
        let id = WriteId {
            session: node as u64,
            sequence: write as u64,
            sequence_floor: self
                .list_pending_writes(node)
                .first()
                .map_or(write, |&oldest| oldest) as u64,
            created_after_index: self.nodes[node].applied_index,
        };
        let timeout_ms = WRITE_TIMEOUT_MS + compute_size_allowance_ms(command.len());
        self.clients.pending.insert(write, (id, command));
        let preceding_version = self.get_last_acknowledged(node);
        self.clients.writes.push(Write {
            node,
            site: site.clone(),
            started_ms: self.now_ms,
            deadline_ms: self.now_ms + timeout_ms,
            preceding_version,
            was_node_ready: self.nodes[node].observation.is_ready(),
            acknowledged_ms: None,
            feature_level,
            unsupported_message: None,
        });
        self.post_input(0, node, Input::Write(write));
        // The owner's own timeout response is due a tick or two after the deadline.
        self.schedule_after(timeout_ms + 30, move |world| {
            world.complete_write(write, WriteResponse::TimedOut)
        });
        site
    }

    fn list_pending_writes(&self, node: usize) -> Vec<usize> {
        let pending = self.clients.pending.keys().copied();
        pending
            .filter(|&write| self.clients.writes[write].node == node)
            .collect()
    }

    pub(crate) fn submit_write(&mut self, node: usize, write: usize) {
        let timeout_ms = self.clients.writes[write]
            .deadline_ms
            .saturating_sub(self.now_ms);
        let Some((id, command)) = self.clients.pending.get(&write).cloned() else {
            return;
        };
        if let Some(owner) = &mut self.nodes[node].owner {
            let level = self.clients.writes[write].feature_level;
            owner.replica.submit_write(id, command, level, timeout_ms);
        }
        if self.bug == Some(Bug::EarlyAcknowledgement) && self.clients.writes[write].was_node_ready
        {
            let generation = self.get_last_acknowledged(node).1 + 1;
            self.complete_write(
                write,
                WriteResponse::Completed(WriteOutcome {
                    generation,
                    error: None,
                }),
            );
        }
    }

    /// Resends the node's pending writes to its new owner.
    pub(crate) fn resend_writes(&mut self, node: usize) {
        for write in self.list_pending_writes(node) {
            if self.bug == Some(Bug::NewIdOnResend) {
                self.clients
                    .pending
                    .entry(write)
                    .and_modify(|(id, _)| id.session = self.rng.u64(..));
            }
            if self.bug != Some(Bug::NoResend) {
                self.post_input(0, node, Input::Write(write));
            }
        }
    }

    /// Drops the node's pending writes, as when its workers exit. They may still be applied.
    pub(crate) fn abandon_writes(&mut self, node: usize) {
        self.clients
            .pending
            .retain(|&write, _| self.clients.writes[write].node != node);
    }

    pub(crate) fn complete_write(&mut self, write: usize, response: WriteResponse) {
        if self.clients.pending.remove(&write).is_none() {
            return;
        }
        match response {
            WriteResponse::Completed(WriteOutcome {
                generation,
                error: None,
            }) => {
                self.clients.writes[write].acknowledged_ms = Some(self.now_ms);
                self.check_acknowledgement(write, generation);
            }
            WriteResponse::Unsupported(message) => {
                self.clients.writes[write].unsupported_message = Some(message);
            }
            failure => self.check_failure(write, &format!("{failure:?}")),
        }
    }

    /// Runs until every pending write has succeeded or failed.
    pub fn wait_for_pending_writes(&mut self) {
        while !self.clients.pending.is_empty() {
            self.run(10);
        }
    }

    pub fn is_acknowledged(&self, site: &str) -> bool {
        let mut writes = self.clients.writes.iter().rev();
        writes.any(|write| write.site == site && write.acknowledged_ms.is_some())
    }

    /// How long each write begun on `node` in `period_ms` took, or `None` if it has not succeeded.
    pub fn get_latencies_ms(
        &self,
        node: usize,
        period_ms: std::ops::Range<u64>,
    ) -> Vec<Option<u64>> {
        let writes = self
            .clients
            .writes
            .iter()
            .filter(|write| write.node == node && period_ms.contains(&write.started_ms));
        writes
            .map(|write| Some(write.acknowledged_ms? - write.started_ms))
            .collect()
    }
}
