//! The simulation's clock, event queue and state.

pub(crate) mod clients;
pub(crate) mod fault_injector;
pub(crate) mod faults;
pub(crate) mod host;
pub(crate) mod invariants;
pub(crate) mod membership_checker;
pub(crate) mod network;
pub(crate) mod operator;
pub(crate) mod versions;

use std::cell::Cell;
use std::collections::VecDeque;

use waypost_cluster::{Role, Status};

use crate::Bug;
use crate::world::clients::{Clients, Load};
use crate::world::fault_injector::FaultProfile;
use crate::world::host::{Input, Node};
use crate::world::invariants::InvariantState;
use crate::world::membership_checker::MembershipChecker;
use crate::world::network::Network;

pub const NODE_COUNT: usize = 6;
const POLL_MS: u64 = 50;

thread_local!(static CLOCK: Cell<(u64, Option<usize>)> = const { Cell::new((0, None)) });

/// The simulated time of this thread's run and the node being executed, for the logger.
pub fn get_clock() -> (u64, Option<usize>) {
    CLOCK.get()
}

enum Event {
    /// An input for one incarnation of one node's owner.
    Input(usize, u64, Input),
    Action(Box<dyn FnOnce(&mut World)>),
}

pub struct World {
    pub now_ms: u64,
    pub rng: fastrand::Rng,
    pub load: Load,
    /// The controller's desired cluster membership.
    pub desired_nodes: Vec<usize>,
    /// Whether faults may exceed what the guarantees cover, so that an operator may intervene.
    pub allows_intervention: bool,
    pub(crate) bug: Option<Bug>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) network: Network,
    pub(crate) clients: Clients,
    pub(crate) fault_profile: FaultProfile,
    pub(crate) invariant_state: InvariantState,
    pub(crate) membership_checker: MembershipChecker,
    pub(crate) fingerprint: u64,
    /// One queue for each millisecond from now on.
    event_queues: VecDeque<VecDeque<Event>>,
}

impl World {
    pub(crate) fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = Self {
            now_ms: 0,
            nodes: (0..NODE_COUNT)
                .map(|node| Node::new(node, rng.u64(..), bug))
                .collect(),
            rng,
            load: Load::default(),
            desired_nodes: Vec::new(),
            allows_intervention: false,
            bug,
            network: Network::default(),
            clients: Clients::default(),
            fault_profile: FaultProfile::default(),
            invariant_state: InvariantState::default(),
            membership_checker: MembershipChecker::default(),
            fingerprint: 0,
            event_queues: VecDeque::new(),
        };
        world.schedule_after(0, Self::poll_nodes);
        world.schedule_after(0, Self::generate_load);
        world.schedule_after(0, Self::inject_random_fault);
        world
    }

    fn schedule_event(&mut self, delay_ms: u64, event: Event) {
        let index = delay_ms as usize;
        if self.event_queues.len() <= index {
            self.event_queues.resize_with(index + 1, VecDeque::new);
        }
        self.event_queues[index].push_back(event);
    }

    pub fn schedule_after(&mut self, delay_ms: u64, action: impl FnOnce(&mut Self) + 'static) {
        self.schedule_event(delay_ms, Event::Action(Box::new(action)));
    }

    /// Delivers `input` to the node's current owner after `delay_ms`, unless it has stopped by
    /// then.
    pub(crate) fn post_input(&mut self, delay_ms: u64, node: usize, input: Input) {
        self.schedule_event(
            delay_ms,
            Event::Input(node, self.nodes[node].incarnation, input),
        );
    }

    pub fn run(&mut self, duration_ms: u64) {
        for _ in 0..duration_ms {
            while let Some(event) = self.event_queues[0].pop_front() {
                match event {
                    Event::Input(node, incarnation, input)
                        if incarnation == self.nodes[node].incarnation =>
                    {
                        CLOCK.set((self.now_ms, Some(node)));
                        self.deliver_input(node, input);
                    }
                    Event::Input(..) => {}
                    Event::Action(action) => {
                        CLOCK.set((self.now_ms, None));
                        action(self);
                    }
                }
            }
            self.event_queues.rotate_left(1);
            self.now_ms += 1;
        }
        CLOCK.set((self.now_ms, None));
    }

    pub fn run_up_to(&mut self, limit_ms: u64) {
        let duration_ms = self.rng.u64(..=limit_ms);
        self.run(duration_ms);
    }

    /// Runs until `condition` holds. Returns false if it does not within `limit_ms`.
    #[must_use]
    pub fn run_until(&mut self, limit_ms: u64, condition: impl Fn(&Self) -> bool) -> bool {
        self.step_until(POLL_MS, limit_ms, condition)
    }

    /// Like `run_until`, but evaluates `condition` every `step_ms`.
    #[must_use]
    pub fn step_until(
        &mut self,
        step_ms: u64,
        limit_ms: u64,
        condition: impl Fn(&Self) -> bool,
    ) -> bool {
        let deadline_ms = self.now_ms + limit_ms;
        while !condition(self) {
            if self.now_ms >= deadline_ms {
                return false;
            }
            self.run(step_ms);
        }
        true
    }

    fn poll_nodes(&mut self) {
        (0..NODE_COUNT).for_each(|node| self.poll_node(node));
        self.schedule_after(POLL_MS, Self::poll_nodes);
    }

    pub(crate) fn update_fingerprint(&mut self, value: u64) {
        self.fingerprint = (self.fingerprint.rotate_left(5) ^ value ^ self.now_ms << 32)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    pub fn draw_bool(&mut self, probability: f32) -> bool {
        probability > 0.0 && self.rng.f32() < probability
    }

    pub fn choose_random<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// The default for a node with no owner.
    pub fn get_status(&self, node: usize) -> Status {
        self.get_replica(node)
            .map(|replica| replica.get_status())
            .unwrap_or_default()
    }

    pub fn get_problem(&self, node: usize) -> String {
        self.get_status(node).problem.unwrap_or_default()
    }

    pub fn find_leader(&self) -> Option<usize> {
        let statuses = (0..NODE_COUNT).map(|node| (self.get_status(node), node));
        let leaders = statuses.filter(|(status, _)| status.role == Role::Leader);
        leaders
            .max_by_key(|(status, _)| status.term)
            .map(|(_, node)| node)
    }

    /// The cluster id and generation that the node serves.
    pub fn get_served_version(&self, node: usize) -> Option<(u64, u64)> {
        let view = self.nodes[node].publisher.view.as_ref()?;
        Some((view.cluster_id, view.generation))
    }

    pub fn serves_site(&self, node: usize, site: &str) -> bool {
        self.nodes[node]
            .publisher
            .view
            .as_ref()
            .is_some_and(|view| view.has_site(site))
    }
}
