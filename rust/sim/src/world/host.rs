//! One simulated host, and its owner process, which drives the replica as the cluster crate's
//! documentation specifies.

use std::collections::VecDeque;
use std::sync::Arc;

use waypost_cluster::{
    Applier, Effect, Event, Frame, Job, LinkId, MembershipVersion, Output, Replica, ReplicaError,
    Settings, StoredState, TICK_MS, Task, probe_free_space,
};
use waypost_config::Peer;
use waypost_model::feature::{FeatureLevel, SUPPORTED_FEATURE_LEVEL};

use crate::disk::SimDisk;
use crate::failure::require;
use crate::publisher::MockPublisher;
use crate::world::invariants::NodeObservation;
use crate::{Bug, Crash, NODE_COUNT, World};

const DIAL_TICKS: u64 = 5;
const HANDOVER_MS: u64 = 3;
const SHUTDOWN_TIMEOUT_MS: u64 = 500;
const RESTART_DELAY_MS: u64 = 2000;

pub struct Node {
    pub disk: SimDisk,
    pub publisher: MockPublisher,
    /// The peers in its config file.
    pub peer_list: Vec<usize>,
    /// Whether nginx is meant to be running.
    pub is_powered_on: bool,
    pub owner: Option<Owner>,
    /// Incremented when an owner stops, so that inputs addressed to it are dropped.
    pub incarnation: u64,
    /// The longest that a task or a job takes.
    pub max_task_delay_ms: u64,
    pub applied_index: u64,
    pub observation: NodeObservation,
    /// The feature level of the installed version, which the next owner runs.
    pub feature_level: FeatureLevel,
    /// It was given an old version after the cluster had used a newer feature.
    pub is_outdated: bool,
}

pub struct Owner {
    pub replica: Replica,
    pub outbound_links: [Option<LinkId>; NODE_COUNT],
    /// `Some` while the process is suspended.
    pub backlog: Option<Vec<Input>>,
    pub shutdown_deadline_ms: Option<u64>,
    applier: Applier,
    feature_level: FeatureLevel,
    tasks: VecDeque<Task>,
    membership_version: MembershipVersion,
    round_due: bool,
}

pub enum Input {
    Tick(u64),
    LinkUp(LinkId),
    LinkDown(LinkId),
    Frame(LinkId, Box<Frame>),
    Write(usize),
    Shutdown,
    Round,
    RunTask,
    RunJob(Job),
    Event(Box<Event>),
}

/// A node's name is also its address.
pub fn format_node_name(node: usize) -> String {
    format!("n{node}")
}

pub fn parse_node_index(node_name: &str) -> usize {
    node_name[1..].parse().expect("a node's name")
}

impl Node {
    pub fn new(node: usize, seed: u64, bug: Option<Bug>) -> Self {
        let mut publisher = MockPublisher::default();
        publisher.bug = bug.filter(|bug| {
            node == 0 || !matches!(bug, Bug::LatePublishOnIdleNode | Bug::DroppedChange)
        });
        Self {
            disk: SimDisk::new(seed, bug),
            publisher,
            peer_list: Vec::new(),
            is_powered_on: false,
            owner: None,
            incarnation: 0,
            max_task_delay_ms: 0,
            applied_index: 0,
            observation: NodeObservation::default(),
            feature_level: SUPPORTED_FEATURE_LEVEL,
            is_outdated: false,
        }
    }
}

impl World {
    pub fn get_replica(&self, node: usize) -> Option<&Replica> {
        self.nodes[node].owner.as_ref().map(|owner| &owner.replica)
    }

    /// Starts an owner, if the node should have one and has none.
    pub(crate) fn ensure_owner(&mut self, node: usize) {
        if self.nodes[node].is_powered_on && self.nodes[node].owner.is_none() {
            let outcome = self.start_owner(node);
            self.handle_outcome(node, outcome);
        }
    }

    fn start_owner(&mut self, node: usize) -> Result<(), ReplicaError> {
        let disk = Arc::new(self.nodes[node].disk.clone());
        let mut stored = StoredState::read(&*disk)?;
        let mut applier = Applier::new(disk.clone());
        let publisher = &mut self.nodes[node].publisher;
        if stored.is_empty() {
            publisher.clear();
        }
        let loaded = stored
            .take_load_task()
            .map(|task| applier.run_task(task, publisher));
        self.check_view(node);
        let feature_level = self.nodes[node].feature_level;
        self.check_version(node, feature_level, applier.get_used_feature_level())?;
        if self.nodes[node].disk.state().has_returned_error {
            probe_free_space(&*disk)?;
        }
        let mut peer_list = self.nodes[node].peer_list.clone();
        if self.bug == Some(Bug::MisreadList) && self.nodes[node].incarnation > 0 {
            peer_list.retain(|&peer| peer != 0 || node == 0);
        }
        self.membership_checker
            .record_peer_list(node, &self.nodes[node].peer_list, self.now_ms);
        let peers = peer_list.into_iter().map(|peer| Peer {
            node_id: format_node_name(peer),
            address: format_node_name(peer),
        });
        let settings = Settings {
            node_id: format_node_name(node),
            peers: peers.collect(),
            feature_level,
        };
        let replica = Replica::start(settings, disk, stored, self.rng.u64(..), self.now_ms)?;
        self.nodes[node].disk.state().has_returned_error = false;
        self.nodes[node].owner = Some(Owner {
            replica,
            outbound_links: [None; NODE_COUNT],
            backlog: None,
            shutdown_deadline_ms: None,
            applier,
            feature_level,
            tasks: VecDeque::new(),
            membership_version: MembershipVersion::default(),
            round_due: false,
        });
        self.post_input(0, node, Input::Tick(0));
        loaded
            .into_iter()
            .for_each(|output| self.dispatch_output(node, output));
        self.resend_writes(node);
        Ok(())
    }

    /// Ends the node's owner, and starts the next after `downtime_ms`.
    pub(crate) fn stop_owner(&mut self, node: usize, silently: bool, downtime_ms: u64) {
        self.list_links(node)
            .into_iter()
            .for_each(|link| self.close_link(link, silently));
        let host = &mut self.nodes[node];
        host.owner = None;
        host.incarnation += 1;
        host.observation.reset_readiness();
        let incarnation = host.incarnation;
        self.schedule_after(downtime_ms, move |world| {
            if world.nodes[node].incarnation == incarnation {
                world.ensure_owner(node);
            }
        });
    }

    /// Handles a crash or an error in the last step. Returns true if there was neither.
    fn handle_outcome(&mut self, node: usize, outcome: Result<(), ReplicaError>) -> bool {
        let triggered_crash = self.nodes[node].disk.state().triggered_crash.take();
        if let Some(crash) = triggered_crash {
            let downtime_ms = if crash == Crash::Kill {
                HANDOVER_MS
            } else {
                self.rng.u64(..500)
            };
            self.crash_node(node, crash, downtime_ms);
        } else if let Err(error) = &outcome {
            log::info!("n{node} stops replicating: {error}");
            require!(
                Contained,
                self.nodes[node].disk.state().has_returned_error
                    || (self.nodes[node].is_outdated
                        && matches!(error, ReplicaError::NewerVersion(_))),
                "n{node} stopped on a healthy disk: {error}"
            );
            self.end_steady_state();
            self.stop_owner(node, false, RESTART_DELAY_MS);
            if self.bug == Some(Bug::UnpublishOnError) {
                self.nodes[node].publisher.clear();
            }
            self.check_view(node);
        }
        triggered_crash.is_none() && outcome.is_ok()
    }

    pub(crate) fn deliver_input(&mut self, node: usize, input: Input) {
        let Some(owner) = &mut self.nodes[node].owner else {
            return;
        };
        if let Some(backlog) = &mut owner.backlog {
            return backlog.push(input);
        }
        owner.replica.set_time(self.now_ms);
        let is_round = matches!(input, Input::Round);
        let outcome = self.handle_input(node, input);
        if !self.handle_outcome(node, outcome) {
            return;
        }
        // Inputs that arrive during the previous sync are batched into one round.
        let delay_ms = self.rng.u64(..4) / 3;
        if let Some(owner) = &mut self.nodes[node].owner
            && !is_round
            && !std::mem::replace(&mut owner.round_due, true)
        {
            self.post_input(delay_ms, node, Input::Round);
        }
    }

    fn get_owner_mut(&mut self, node: usize) -> &mut Owner {
        self.nodes[node]
            .owner
            .as_mut()
            .expect("inputs go to a running owner")
    }

    fn handle_input(&mut self, node: usize, input: Input) -> Result<(), ReplicaError> {
        let host = &mut self.nodes[node];
        let owner = host.owner.as_mut().expect("inputs go to a running owner");
        match input {
            Input::Tick(count) => {
                owner.replica.tick()?;
                self.post_input(TICK_MS, node, Input::Tick(count + 1));
                if count % DIAL_TICKS == 0 {
                    self.dial_peers(node);
                }
            }
            Input::LinkUp(link) => owner.replica.handle_link_up(link),
            Input::LinkDown(link) => {
                owner.replica.handle_link_down(link);
                for slot in owner
                    .outbound_links
                    .iter_mut()
                    .filter(|_| self.bug != Some(Bug::NoRedial))
                {
                    slot.take_if(|outbound_link| *outbound_link == link);
                }
            }
            Input::Frame(link, frame) => owner.replica.receive_frame(link, *frame)?,
            Input::Write(write) => self.submit_write(node, write),
            Input::Shutdown => {
                owner.replica.begin_shutdown();
                owner
                    .shutdown_deadline_ms
                    .get_or_insert(self.now_ms + SHUTDOWN_TIMEOUT_MS);
            }
            Input::Round => self.run_round(node)?,
            Input::RunTask => {
                let task = owner
                    .tasks
                    .pop_front()
                    .expect("each RunTask input has a queued task");
                let output = owner.applier.run_task(task, &mut host.publisher);
                host.applied_index = owner.applier.applied_index();
                let levels = (owner.feature_level, owner.applier.get_used_feature_level());
                self.check_view(node);
                self.check_version(node, levels.0, levels.1)?;
                self.dispatch_output(node, output);
            }
            Input::RunJob(job) => {
                let (event, delay_ms) = (job.run(), self.draw_task_delay_ms(node));
                self.post_input(delay_ms, node, Input::Event(Box::new(event)));
            }
            Input::Event(event) => owner.replica.handle_event(*event)?,
        }
        Ok(())
    }

    fn run_round(&mut self, node: usize) -> Result<(), ReplicaError> {
        self.get_owner_mut(node).round_due = false;
        loop {
            let has_work = self.get_owner_mut(node).replica.prepare_round();
            self.execute_effects(node);
            if !has_work {
                break;
            }
            self.get_owner_mut(node).replica.persist_round()?;
            self.execute_effects(node);
        }
        let (now_ms, owner) = (self.now_ms, self.get_owner_mut(node));
        if owner
            .shutdown_deadline_ms
            .is_some_and(|deadline_ms| now_ms >= deadline_ms || owner.replica.may_stop())
        {
            self.stop_owner(node, false, HANDOVER_MS);
        }
        Ok(())
    }

    fn execute_effects(&mut self, node: usize) {
        let owner = self.get_owner_mut(node);
        let membership_version = owner.replica.get_membership_version();
        if std::mem::replace(&mut owner.membership_version, membership_version)
            != membership_version
        {
            self.check_membership_version(node, membership_version);
        }
        for effect in self.get_owner_mut(node).replica.take_effects() {
            match effect {
                Effect::Send(link, frame) => self.send_frame(node, link, frame),
                Effect::Task(task) => {
                    self.get_owner_mut(node).tasks.push_back(task);
                    let delay_ms = self.draw_task_delay_ms(node);
                    self.post_input(delay_ms, node, Input::RunTask);
                }
                Effect::Job(job) => self.dispatch_output(node, Output::Job(job)),
                Effect::Respond((_, write), response) => {
                    self.complete_write(write as usize, response)
                }
            }
        }
    }

    fn dispatch_output(&mut self, node: usize, output: Output) {
        match output {
            Output::Event(event) => self.post_input(0, node, Input::Event(Box::new(event))),
            Output::Job(_)
                if self.bug == Some(Bug::LostCheckpoint)
                    && self.get_served_version(node).is_some() => {}
            Output::Job(job) => {
                let delay_ms = 1 + self.draw_task_delay_ms(node);
                self.post_input(delay_ms, node, Input::RunJob(job));
            }
        }
    }

    fn draw_task_delay_ms(&mut self, node: usize) -> u64 {
        self.rng.u64(..=self.nodes[node].max_task_delay_ms)
    }
}
