//! The errors that stop a node's replication.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error("cannot use the state directory: {0}")]
    Disk(io::Error),
    #[error("{file} is corrupt: {reason}")]
    Corruption { file: String, reason: String },
    #[error("{0} was written by a newer version of Waypost: upgrade this node")]
    NewerVersion(String),
    #[error("Raft failed: {0}")]
    Raft(raft::Error),
}

// `#[from]` would also make each error a source, which a log line would then print twice.
impl From<io::Error> for ReplicaError {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl From<raft::Error> for ReplicaError {
    fn from(error: raft::Error) -> Self {
        Self::Raft(error)
    }
}

impl ReplicaError {
    pub(crate) fn corruption(file: &str, reason: impl ToString) -> Self {
        Self::Corruption {
            file: file.to_owned(),
            reason: reason.to_string(),
        }
    }
}
