//! Raft replication. The inputs are time and frames, the outputs are effects, and all file access
//! goes through [`Disk`], so the same code runs on a network and in a simulator.
//!
//! A host runs one [`Replica`]; one [`Applier`], which runs the replica's tasks in order; and
//! [`Job`]s, on any thread. It passes the results of tasks and jobs back to the replica.
#![forbid(unsafe_code)]

mod applier;
mod disk;
mod error;
mod machine;
mod members;
mod replica;
mod store;
mod wire;

pub use applier::{Applier, Event, Job, Output, Publisher, Task};
pub use disk::{Disk, DiskFile, StateDirectory};
pub use error::ReplicaError;
pub use machine::{WriteId, WriteKey, WriteOutcome};
pub use replica::{
    Effect, FeatureSupport, LinkId, MemberStatus, MembershipVersion, Replica, Role, Settings,
    Status, TICK_MS, WriteResponse, compute_size_allowance_ms,
};
pub use store::relocation::{IDENTITY_FILE, encode_relocation_marker};
pub use store::{
    BootstrapState, ImportRank, StoredState, encode_import_file, get_mirror_name, has_state_files,
    probe_free_space,
};
pub use wire::{FRAME_BYTES_MAX, Frame};
