//! The control plane. It runs in the owner, the worker that holds the lock on the run directory.
//! Only the owner runs Raft, writes the shared memory tables and handles API requests.

mod api_server;
mod backoff;
mod bootstrap;
mod control_thread;
mod dialer;
mod driver;
mod handle;
mod link;
mod node_health;
mod origin_monitor;
mod owner;
mod peer_server;
mod publisher;
mod socket;
mod state_decoder;
mod supervisor;

pub use control_thread::{ControlThread, ProcessHooks};
pub use node_health::NodeHealth;
