//! A minimal replica host, which generates valid files and frames and receives fuzzed ones.

use std::sync::Arc;

use prost::Message;
use waypost_cluster::{
    Applier, Effect, Frame, Output, Replica, ReplicaError, Settings, StoredState, TICK_MS,
};
use waypost_config::Peer;
use waypost_model::feature::SUPPORTED_FEATURE_LEVEL;
use waypost_sim::{MockPublisher, SimDisk};

pub const LINK: u64 = 1;

pub struct Host {
    pub replica: Replica,
    pub disk: SimDisk,
    applier: Applier,
    publisher: MockPublisher,
    now_ms: u64,
}

impl Host {
    /// Starts node `node_index` of `node_count` on an empty disk, deterministically.
    pub fn start(node_index: u64, node_count: u64) -> Self {
        let peer = |index| Peer {
            node_id: format!("n{index}"),
            address: format!("n{index}"),
        };
        let settings = Settings {
            node_id: peer(node_index).node_id,
            peers: (0..node_count).map(peer).collect(),
            feature_level: SUPPORTED_FEATURE_LEVEL,
        };
        let disk = SimDisk::new(node_index, None);
        let replica = Replica::start(
            settings,
            Arc::new(disk.clone()),
            StoredState::default(),
            node_index,
            0,
        );
        Self {
            replica: replica.expect("an empty disk is valid"),
            applier: Applier::new(Arc::new(disk.clone())),
            publisher: MockPublisher::default(),
            now_ms: 0,
            disk,
        }
    }

    /// Advances one tick, runs all pending work, and returns the frames to send.
    pub fn run_tick(&mut self) -> Result<Vec<Vec<u8>>, ReplicaError> {
        self.now_ms += TICK_MS;
        self.replica.set_time(self.now_ms);
        self.replica.tick()?;
        let mut sent = Vec::new();
        loop {
            let has_work = self.replica.prepare_round();
            if has_work {
                self.replica.persist_round()?;
            }
            let effects = self.replica.take_effects();
            if effects.is_empty() && !has_work {
                return Ok(sent);
            }
            for effect in effects {
                sent.extend(
                    self.execute_effect(effect)?
                        .as_ref()
                        .map(Frame::encode_to_vec),
                );
            }
        }
    }

    fn execute_effect(&mut self, effect: Effect) -> Result<Option<Frame>, ReplicaError> {
        let output = match effect {
            Effect::Send(_, frame) => return Ok(Some(frame)),
            Effect::Respond(..) => return Ok(None),
            Effect::Task(task) => self.applier.run_task(task, &mut self.publisher),
            Effect::Job(job) => Output::Job(job),
        };
        self.replica.handle_event(match output {
            Output::Event(event) => event,
            Output::Job(job) => job.run(),
        })?;
        Ok(None)
    }
}
