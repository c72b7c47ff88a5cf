//! Prometheus families, and queries for the whole cluster's traffic and origin health.
#![forbid(unsafe_code)]

mod cluster_state;
pub mod query;
pub mod scrape;

pub use cluster_state::{ClusterState, PublishedState};
