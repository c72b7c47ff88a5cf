//! What the API needs from replication.

use std::time::Instant;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use waypost_cluster::{FeatureSupport, WriteId, WriteResponse};
use waypost_metrics::{ClusterState, PublishedState};
use waypost_model::feature::FeatureLevel;

pub trait ControlPlane: ClusterState {
    fn subscribe(&self) -> watch::Receiver<Option<PublishedState>>;

    /// Returns the error that stopped replication, if any.
    fn get_fatal_error(&self) -> Option<String>;

    /// `level` is the feature level that `command` requires.
    fn write(
        &self,
        id: WriteId,
        command: Bytes,
        level: FeatureLevel,
        deadline: Instant,
    ) -> BoxFuture<'_, WriteResponse>;

    fn check_feature_level(
        &self,
        level: FeatureLevel,
        deadline: Instant,
    ) -> BoxFuture<'_, FeatureSupport>;

    /// Returns a description of what may be lost, or the reason why this node cannot recover.
    /// It changes nothing unless `is_confirmed`.
    fn recover(&self, is_confirmed: bool) -> BoxFuture<'_, Result<String, String>>;
}
