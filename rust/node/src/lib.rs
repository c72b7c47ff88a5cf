//! A node's local files: what nginx's master prepares, and where the state is.
#![forbid(unsafe_code)]

pub mod bootstrap;
pub mod files;
mod ownership_lock;
mod private_directory;
pub mod setup;
mod state_location;

pub use ownership_lock::OwnershipLock;
pub use setup::Setup;
pub use state_location::{locate_state, locate_state_for_writing};
