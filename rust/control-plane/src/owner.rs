//! The state that the owner's services share.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use waypost_node::setup::Setup;
use waypost_shm::ControlBlock;
use waypost_shm::origins::Origins;

use crate::handle::ClusterHandle;

pub struct Owner {
    pub setup: Arc<Setup>,
    pub control_block: Arc<ControlBlock>,
    pub origins: Arc<Origins>,
    pub client: reqwest::Client,
    pub cluster: ClusterHandle,
    pub shutdown: CancellationToken,
}
