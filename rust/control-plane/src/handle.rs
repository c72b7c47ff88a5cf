//! The interface of the owner's other services to replication, whether or not it is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use itertools::{Itertools, chain};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::sleep;
use waypost_api::ControlPlane;
use waypost_cluster::{FeatureSupport, Status, TICK_MS, WriteId, WriteResponse};
use waypost_metrics::{ClusterState, PublishedState};
use waypost_model::feature::FeatureLevel;

use crate::link::Stream;
use crate::node_health::NodeHealth;
use waypost_shm::origins::Origins;

const INPUTS_MAX: usize = 1024;

pub enum Input {
    Write {
        id: WriteId,
        command: Bytes,
        feature_level: FeatureLevel,
        deadline: Instant,
        response: oneshot::Sender<WriteResponse>,
    },
    CheckFeatureLevel(FeatureLevel, oneshot::Sender<FeatureSupport>),
    Status(oneshot::Sender<Status>),
    /// Reports what a recovery may lose, and performs it if `is_confirmed`.
    Recover {
        is_confirmed: bool,
        response: oneshot::Sender<Result<String, String>>,
    },
    /// A connection to a peer. It lasts until either side drops its half of `open`.
    Link {
        stream: Stream,
        open: oneshot::Sender<()>,
    },
}

#[derive(Clone)]
pub struct ClusterHandle {
    inputs: mpsc::Sender<Input>,
    origins: Arc<Origins>,
    health: Arc<NodeHealth>,
    published: watch::Sender<Option<PublishedState>>,
    pub(super) resources_changed: Arc<Notify>,
    pub(super) last_error: Arc<Mutex<Option<String>>>,
}

impl ClusterHandle {
    pub(super) fn new(
        origins: Arc<Origins>,
        health: Arc<NodeHealth>,
    ) -> (Self, mpsc::Receiver<Input>) {
        let (inputs, receiver) = mpsc::channel(INPUTS_MAX);
        (
            Self {
                inputs,
                origins,
                health,
                published: watch::Sender::new(None),
                resources_changed: Arc::default(),
                last_error: Arc::default(),
            },
            receiver,
        )
    }

    pub(super) fn set_published_state(&self, published: Option<PublishedState>) {
        let resources = |published: &Option<PublishedState>| {
            published
                .as_ref()
                .map(|published| published.state.resources().digest())
        };
        let digest = resources(&published);
        let previous = self.published.send_replace(published);
        if resources(&previous) != digest {
            self.resources_changed.notify_one();
        }
    }

    /// Returns `None` if replication has failed. During shutdown it never returns, and the caller
    /// is cancelled.
    async fn send_input<T>(&self, input: impl FnOnce(oneshot::Sender<T>) -> Input) -> Option<T> {
        let (sender, receiver) = oneshot::channel();
        self.inputs.send(input(sender)).await.ok();
        match receiver.await {
            Err(_) if self.inputs.is_closed() => std::future::pending().await,
            response => response.ok(),
        }
    }

    /// Returns when the link has closed. Dropping the future closes it.
    pub(super) async fn run_link(&self, stream: Stream) {
        self.send_input(|open| Input::Link { stream, open }).await;
    }
}

impl ClusterState for ClusterHandle {
    fn get_published_state(&self) -> Option<PublishedState> {
        self.published.borrow().clone()
    }

    fn get_status(&self) -> BoxFuture<'_, Status> {
        Box::pin(async {
            let mut status = self
                .send_input(Input::Status)
                .await
                .unwrap_or_else(|| Status {
                    problem: self.get_fatal_error(),
                    ..Status::default()
                });
            if let Some(problem) = self.health.get_problem() {
                status.ready = false;
                status.problem = Some(chain([problem], status.problem).join("; "));
            }
            status
        })
    }
}

impl ControlPlane for ClusterHandle {
    fn subscribe(&self) -> watch::Receiver<Option<PublishedState>> {
        self.published.subscribe()
    }

    fn get_fatal_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    fn write(
        &self,
        id: WriteId,
        command: Bytes,
        feature_level: FeatureLevel,
        deadline: Instant,
    ) -> BoxFuture<'_, WriteResponse> {
        Box::pin(async move {
            let started = Instant::now();
            let write = |response| Input::Write {
                id,
                command,
                feature_level,
                deadline,
                response,
            };
            let response = self.send_input(write).await;
            self.origins
                .metrics
                .record_write_duration(started.elapsed());
            response.unwrap_or(WriteResponse::TimedOut)
        })
    }

    /// Returns [`FeatureSupport::Unknown`] only at `deadline`, or if replication has failed.
    fn check_feature_level(
        &self,
        level: FeatureLevel,
        deadline: Instant,
    ) -> BoxFuture<'_, FeatureSupport> {
        Box::pin(async move {
            loop {
                let check = |response| Input::CheckFeatureLevel(level, response);
                match self.send_input(check).await {
                    Some(FeatureSupport::Unknown) if Instant::now() < deadline => {
                        sleep(Duration::from_millis(TICK_MS)).await;
                    }
                    support => return support.unwrap_or(FeatureSupport::Unknown),
                }
            }
        })
    }

    fn recover(&self, is_confirmed: bool) -> BoxFuture<'_, Result<String, String>> {
        Box::pin(async move {
            let response = self
                .send_input(|response| Input::Recover {
                    is_confirmed,
                    response,
                })
                .await;
            response.unwrap_or_else(|| Err(self.get_fatal_error().unwrap_or_default()))
        })
    }
}
