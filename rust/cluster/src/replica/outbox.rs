//! The effects that the host has yet to execute.

use super::peers::LinkId;
use super::writes::WriteResponse;
use crate::applier::{ApplyTask, Job, Task};
use crate::machine::WriteKey;
use crate::wire::Frame;

#[expect(
    clippy::large_enum_variant,
    reason = "most effects are `Send`, which a box would allocate"
)]
pub enum Effect {
    Send(LinkId, Frame),
    Task(Task),
    Job(Job),
    Respond(WriteKey, WriteResponse),
}

#[derive(Default)]
pub struct Outbox {
    effects: Vec<Effect>,
    /// A follower's acknowledgements of a commit, delayed to share a send with its `Published` frame.
    deferred: Vec<Effect>,
}

impl Outbox {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn push_task(&mut self, task: ApplyTask) {
        self.push(Effect::Task(Task(task)));
    }

    pub fn effect_count(&self) -> usize {
        self.effects.len()
    }

    /// Withholds the effects from `start_index` on until [`Self::release_deferred`].
    pub fn defer_from(&mut self, start_index: usize) {
        self.deferred.extend(self.effects.drain(start_index..));
    }

    pub fn release_deferred(&mut self) {
        self.effects.append(&mut self.deferred);
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
