//! Connects a replica to real time, links and tasks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{MissedTickBehavior, interval};
use waypost_cluster::{
    Effect, Event, Frame, LinkId, Output, Replica, Status, TICK_MS, Task, WriteKey, WriteResponse,
};
use waypost_metrics::ClusterState;

use crate::dialer::Dialers;
use crate::handle::Input;
use crate::link::{self, InboundFrame};
use crate::owner::Owner;

/// Bounds what one fsync has to write, so that heartbeats are not delayed.
const BATCH_BYTES_MAX: usize = 2 << 20;
const BATCH_INPUTS_MAX: usize = 512;
const INBOUND_FRAMES_MAX: usize = 64;
/// A link with this many queued frames is closed, since its peer is not reading.
const UNSENT_FRAMES_MAX: usize = 4096;
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(400);
/// A node with no peers bootstraps its cluster immediately, and its first requests wait this long
/// for that.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Driver {
    owner: Arc<Owner>,
    replica: Replica,
    started: Instant,
    tasks: mpsc::UnboundedSender<Task>,
    outputs: mpsc::UnboundedReceiver<Output>,
    jobs: JoinSet<Event>,
    pending_writes: HashMap<WriteKey, oneshot::Sender<WriteResponse>>,
    dialers: Dialers,
    links: HashMap<LinkId, mpsc::Sender<Frame>>,
    next_link: LinkId,
    inbound_frames: (mpsc::Sender<InboundFrame>, mpsc::Receiver<InboundFrame>),
}

impl Driver {
    pub fn new(
        owner: Arc<Owner>,
        replica: Replica,
        tasks: mpsc::UnboundedSender<Task>,
        outputs: mpsc::UnboundedReceiver<Output>,
    ) -> Self {
        Self {
            dialers: Dialers::new(owner.clone()),
            owner,
            replica,
            started: Instant::now(),
            tasks,
            outputs,
            jobs: JoinSet::new(),
            pending_writes: HashMap::new(),
            links: HashMap::new(),
            next_link: 0,
            inbound_frames: mpsc::channel(INBOUND_FRAMES_MAX),
        }
    }

    /// Runs until shutdown, or until replication fails.
    pub async fn run(
        mut self,
        inputs: &mut mpsc::Receiver<Input>,
        mut loaded: Option<oneshot::Sender<()>>,
    ) -> Result<()> {
        let mut ticks = interval(Duration::from_millis(TICK_MS));
        // A burst of missed ticks would start an election before the queued heartbeats are read.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (shutdown, mut shutdown_started) = (self.owner.shutdown.clone(), None::<Instant>);
        let shutdown_requested = shutdown.cancelled();
        tokio::pin!(shutdown_requested);
        let is_single_node = self.replica.list_peer_addresses().is_empty();
        loop {
            self.flush().await?;
            loaded.take_if(|_| {
                !is_single_node
                    || self.owner.cluster.get_published_state().is_some()
                    || self.started.elapsed() > BOOTSTRAP_TIMEOUT
            });
            if shutdown_started
                .is_some_and(|since| self.replica.may_stop() || since.elapsed() > HANDOVER_TIMEOUT)
            {
                // Closed first, so that callers treat this as a handover and not as a failure.
                inputs.close();
                return Ok(());
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    self.update_clock().tick()?;
                    self.dialers.set_addresses(self.replica.list_peer_addresses());
                }
                () = &mut shutdown_requested, if shutdown_started.is_none() => {
                    shutdown_started = Some(Instant::now());
                    self.update_clock().begin_shutdown();
                }
                output = self.outputs.recv() => self.handle_output(output.context("the applier stopped")?)?,
                Some(event) = self.jobs.join_next() => self.update_clock().handle_event(event?)?,
                Some(inbound_frame) = self.inbound_frames.1.recv() => drop(self.handle_frame(inbound_frame)?),
                Some(input) = inputs.recv() => drop(self.handle_input(input)),
            }
            self.drain_queues(inputs)?;
        }
    }

    fn update_clock(&mut self) -> &mut Replica {
        self.replica
            .set_time(self.started.elapsed().as_millis() as u64);
        &mut self.replica
    }

    /// Handles the frames and inputs that are already queued, so that one fsync covers them all.
    fn drain_queues(&mut self, inputs: &mut mpsc::Receiver<Input>) -> Result<()> {
        let mut bytes = 0;
        for _ in 0..BATCH_INPUTS_MAX {
            let (inbound_frame, input) = (
                self.inbound_frames.1.try_recv().ok(),
                inputs.try_recv().ok(),
            );
            let is_idle = inbound_frame.is_none() && input.is_none();
            bytes +=
                inbound_frame.map_or(Ok(0), |inbound_frame| self.handle_frame(inbound_frame))?;
            bytes += input.map_or(0, |input| self.handle_input(input));
            if is_idle || bytes > BATCH_BYTES_MAX {
                break;
            }
        }
        Ok(())
    }

    fn handle_output(&mut self, output: Output) -> Result<()> {
        match output {
            Output::Event(event) => self.update_clock().handle_event(event)?,
            Output::Job(job) => drop(self.jobs.spawn_blocking(|| job.run())),
        }
        Ok(())
    }

    /// Returns the frame's size in bytes.
    fn handle_frame(&mut self, InboundFrame { link, frame, bytes }: InboundFrame) -> Result<usize> {
        match frame {
            Some(frame) => self.update_clock().receive_frame(link, frame)?,
            None => self.close_link(link),
        }
        Ok(bytes)
    }

    /// Returns the size in bytes of a write's command, and 0 for any other input.
    fn handle_input(&mut self, input: Input) -> usize {
        match input {
            Input::Write {
                id,
                command,
                feature_level,
                deadline,
                response,
            } => {
                let (bytes, timeout) = (
                    command.len(),
                    deadline.saturating_duration_since(Instant::now()),
                );
                self.pending_writes.insert(id.key(), response);
                self.update_clock().submit_write(
                    id,
                    command,
                    feature_level,
                    timeout.as_millis() as u64,
                );
                return bytes;
            }
            Input::CheckFeatureLevel(level, response) => {
                drop(response.send(self.update_clock().check_feature_level(level)));
            }
            Input::Status(response) => drop(response.send(self.get_status())),
            Input::Recover {
                is_confirmed,
                response,
            } => {
                let risks = self.update_clock().describe_recovery_risks();
                response
                    .send(risks.and_then(|risks| {
                        if is_confirmed {
                            self.replica.recover_cluster().map(|()| risks)
                        } else {
                            Ok(risks)
                        }
                    }))
                    .ok();
            }
            Input::Link { stream, open } => {
                let (link, (sender, unsent)) = (self.next_link, mpsc::channel(UNSENT_FRAMES_MAX));
                self.next_link += 1;
                self.links.insert(link, sender);
                tokio::spawn(link::transfer_frames(
                    link,
                    stream,
                    unsent,
                    self.inbound_frames.0.clone(),
                    open,
                ));
                self.update_clock().handle_link_up(link);
            }
        }
        0
    }

    fn get_status(&mut self) -> Status {
        let mut status = self.update_clock().get_status();
        // Atlas's controller waits for this node to be ready before it migrates the next one.
        status.ready |= status.imported && self.dialers.has_atlas_daemon_peer();
        if let (Some(problem), Some(dial_errors)) =
            (&mut status.problem, self.dialers.format_errors())
        {
            *problem = format!("{problem} ({dial_errors})");
        }
        status
    }

    fn close_link(&mut self, link: LinkId) {
        if self.links.remove(&link).is_some() {
            self.update_clock().handle_link_down(link);
        }
    }

    async fn flush(&mut self) -> Result<()> {
        while self.replica.prepare_round() {
            // The fsync blocks this thread, so the links send their frames first.
            if self.execute_effects() && self.replica.must_sync() {
                yield_now().await;
            }
            self.replica.persist_round()?;
        }
        self.execute_effects();
        Ok(())
    }

    /// Returns whether there were any effects.
    fn execute_effects(&mut self) -> bool {
        let effects = self.replica.take_effects();
        let has_effects = !effects.is_empty();
        for effect in effects {
            match effect {
                Effect::Send(link, frame) => {
                    if self
                        .links
                        .get(&link)
                        .is_some_and(|sender| sender.try_send(frame).is_err())
                    {
                        self.close_link(link);
                    }
                }
                Effect::Task(task) => drop(self.tasks.send(task)),
                Effect::Job(job) => drop(self.jobs.spawn_blocking(|| job.run())),
                Effect::Respond(key, response) => drop(
                    self.pending_writes
                        .remove(&key)
                        .map(|sender| sender.send(response)),
                ),
            }
        }
        has_effects
    }
}
