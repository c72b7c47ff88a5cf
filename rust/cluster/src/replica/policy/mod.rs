//! Decisions and reports computed from a [`ClusterView`](super::view::ClusterView). Nothing here
//! changes state: the replica executes the results.

pub mod election;
pub mod features;
pub mod import;
pub mod join;
pub mod leave;
pub mod membership;
pub mod recovery;
pub mod report;
pub mod shrink;
pub mod status;
