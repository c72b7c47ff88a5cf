//! The data model: names, targets, resources, commands and the state machine. It does no I/O.
#![forbid(unsafe_code)]

pub mod auto_proxy;
pub mod command;
pub mod feature;
pub mod json;
pub mod message;
pub mod name;
pub mod resource;
pub mod routes;
mod snapshot;
pub mod state;
pub mod target;
pub mod version;
pub mod zone;
