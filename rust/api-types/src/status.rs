//! `/v1/cluster/status`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// This node's view of its cluster.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ClusterStatus {
    /// The node that answered.
    #[schema(examples("proxy-002"))]
    pub node_id: String,
    /// `leader`, `follower`, `candidate` or `learner`. A node in no cluster yet is a learner.
    #[schema(examples("follower"))]
    pub role: String,
    /// Empty if no leader is known.
    #[schema(examples("proxy-001"))]
    pub leader_id: String,
    /// Raft's term.
    #[schema(examples(3))]
    pub term: u64,
    /// The generation that this node's visitors see.
    #[schema(examples(1041))]
    pub generation: u64,
    /// How many members vote.
    #[schema(examples(3))]
    pub members: usize,
    /// Whether `/readyz` answers 204.
    #[schema(examples(true))]
    pub ready: bool,
    /// Empty until there is a cluster. Recovering changes it.
    #[schema(examples("5f0c2a9d41b7e863"))]
    pub cluster_id: String,
    /// Nodes at the same generation have the same digest. Empty until there are routes.
    #[schema(examples("c41d8cd98f00b204"))]
    pub digest: String,
    /// How many sites there are.
    #[schema(examples(950))]
    pub sites: usize,
    /// How many domains there are.
    #[schema(examples(91))]
    pub domains: usize,
    /// The highest feature level that this node's version applies.
    #[serde(default)] // Older nodes omit it.
    #[schema(required = true, examples(1))]
    pub feature_level: u32,
    /// The highest feature level that the cluster has used. No node can be downgraded below it.
    #[serde(default)] // Older nodes omit it.
    #[schema(required = true, examples(0))]
    pub used_feature_level: u32,
    /// The nginx worker that runs Raft on this node.
    #[schema(examples(4242))]
    pub owner_pid: u32,
    /// What keeps the node from being ready or needs an operator. Empty if nothing does.
    #[schema(examples(""))]
    pub problem: String,
    /// Every member, learners too.
    pub nodes: Vec<ClusterMember>,
}

/// One member, as this node sees it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ClusterMember {
    /// Its name in `cluster.peers`.
    #[schema(examples("proxy-001"))]
    pub node_id: String,
    /// Where peers reach it.
    #[schema(examples("https://proxy-001.example.net"))]
    pub address: String,
    /// False for a learner.
    #[schema(examples(true))]
    pub votes: bool,
    /// Whether it was heard from in the last second.
    #[schema(examples(true))]
    pub in_contact: bool,
    /// Its generation when last heard from.
    #[schema(examples(1041))]
    pub generation: Option<u64>,
    /// The highest feature level that its version applies, when last heard from.
    #[schema(examples(1))]
    pub feature_level: Option<u32>,
}
