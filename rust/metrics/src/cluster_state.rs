//! What metrics need from replication.

use futures_util::future::BoxFuture;
use waypost_cluster::Status;
use waypost_model::state::State;

/// The state that is published in shared memory, which this node's clients see.
#[derive(Clone)]
pub struct PublishedState {
    pub cluster_id: u64,
    pub state: State,
}

/// Read access to replication, whether or not it is running.
pub trait ClusterState: Send + Sync {
    fn get_published_state(&self) -> Option<PublishedState>;

    fn get_status(&self) -> BoxFuture<'_, Status>;
}
