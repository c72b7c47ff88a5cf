//! `/healthz`, `/readyz` and `/v1/cluster/status`.

use std::time::Duration;

use futures_util::FutureExt;
use waypost_api_types::status::{ClusterMember, ClusterStatus};
use waypost_cluster::{MemberStatus, Role};
use waypost_model::feature::SUPPORTED_FEATURE_LEVEL;
use waypost_model::name::MapKind;
use waypost_node::bootstrap;

use super::tags;
use crate::context::{Api, RequestContext};
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::Operation;
use crate::permission::Permission;
use crate::response::Response;

const READINESS_TIMEOUT: Duration = Duration::from_secs(1);

pub fn declare_endpoints() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            "GET",
            "/healthz",
            Handler::Liveness,
            Operation::new(tags::HEALTH, "healthz", "Check health")
                .with_description("Succeeds once the node has routes, with or without a leader."),
        ),
        Endpoint::new(
            "GET",
            "/readyz",
            Handler::Public(|api| check_readiness(api).boxed()),
            Operation::new(tags::HEALTH, "readyz", "Check readiness").with_description(
                "Succeeds when the node is a member, caught up, and knows a leader.",
            ),
        )
        .with_timeout(READINESS_TIMEOUT),
        Endpoint::new(
            "GET",
            "/v1/cluster/status",
            Handler::from_async(Permission::WildcardScope, |context| {
                get_status(context).boxed()
            }),
            Operation::new(tags::HEALTH, "cluster_status", "Get cluster status")
                .with_description(
                    "This node responds, with or without a leader. Needs the scope `*`.",
                )
                .with_response::<ClusterStatus>(),
        ),
    ]
}

async fn check_readiness(api: &Api) -> Result<Response, ApiError> {
    let status = api.cluster.get_status().await;
    if status.ready {
        return Ok(Response::no_content());
    }
    let problem = status.problem.unwrap_or_default();
    // A node proposes its staged state as soon as it knows a leader.
    if status.leader.is_some() && bootstrap::get_path(&api.setup.config).exists() {
        Err(ApiError::Bootstrapping(problem))
    } else {
        Err(ApiError::Unavailable(problem))
    }
}

async fn get_status(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let api = context.api;
    let (status, published) = (
        api.cluster.get_status().await,
        api.cluster.get_published_state(),
    );
    let format_hex = |value: Option<u64>| {
        value
            .map(|value| format!("{value:016x}"))
            .unwrap_or_default()
    };
    let count_routes = |kind| {
        published
            .as_ref()
            .map_or(0, |published| published.state.routes(kind).count())
    };
    let convert_member = |MemberStatus {
                              node_id,
                              address,
                              is_voter: votes,
                              is_reachable: in_contact,
                              generation,
                              feature_level,
                          }| ClusterMember {
        node_id,
        address,
        votes,
        in_contact,
        generation,
        feature_level,
    };
    Ok(Response::from_json(&ClusterStatus {
        node_id: api.setup.config.node_id.clone(),
        role: match status.role {
            Role::Leader => "leader",
            Role::Follower => "follower",
            Role::Candidate => "candidate",
            Role::Learner => "learner",
        }
        .into(),
        leader_id: status.leader.unwrap_or_default(),
        term: status.term,
        generation: published
            .as_ref()
            .map_or(0, |published| published.state.generation()),
        members: status
            .members
            .iter()
            .filter(|member| member.is_voter)
            .count(),
        ready: status.ready,
        cluster_id: format_hex(
            published
                .as_ref()
                .map(|published| published.cluster_id)
                .filter(|&id| id != 0),
        ),
        digest: format_hex(published.as_ref().map(|published| published.state.digest())),
        sites: count_routes(MapKind::Sites),
        domains: count_routes(MapKind::Domains),
        feature_level: SUPPORTED_FEATURE_LEVEL,
        used_feature_level: status.used_feature_level,
        owner_pid: std::process::id(),
        problem: status.problem.unwrap_or_default(),
        nodes: status.members.into_iter().map(convert_member).collect(),
    }))
}
