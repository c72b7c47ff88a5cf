//! Types that nodes and the `waypost` command exchange.
#![forbid(unsafe_code)]

pub mod batch;
pub mod certificates;
pub mod error;
pub mod explain;
pub mod health;
pub mod history;
pub mod peer_query;
pub mod purge;
pub mod recovery;
pub mod routes;
pub mod status;

pub const GENERATION_HEADER: &str = "X-Atlas-Proxy-Generation";
