//! `/v1/health` and `/v1/connectors/{name}/health`.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::FutureExt;
use tokio::task::block_in_place;
use waypost_api_types::health::{ClusterHealth, ConnectorHealth, NodeViews};
use waypost_metrics::query::health::{HealthByConnector, list_connectors};
use waypost_metrics::query::{ClusterQuery, PeerQuery};
use waypost_model::resource::{Collection, Connector};

use super::resources::find_resource;
use super::tags;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::kinds::ApiKind;
use crate::openapi::{Operation, Parameter};
use crate::permission::Permission;
use crate::response::Response;

const DEFAULT_LIMIT: usize = 100;
/// The names are sent in a URL, whose length nginx limits.
const NAMES_PER_QUERY: usize = 250;
const LIMIT_MAX: usize = 1000;

pub fn declare_endpoints() -> Vec<Endpoint> {
    let filters = [
        Parameter::query_string("prefix", "Only connectors whose names start with this.")
            .with_example("app"),
        Parameter::limit("The most connectors to list: 100 by default, and never more than 1,000."),
        Parameter::query_flag(
            "unhealthy",
            "List only connectors that have an origin down or unresolved.",
        ),
    ];
    vec![
        Endpoint::new(
            "GET",
            "/v1/connectors/{name}/health",
            Handler::from_async(Permission::FullAuthority, |context| {
                get_connector_health(context).boxed()
            }),
            Operation::new(
                Connector::DOCS.tag,
                "get_connector_health",
                "Get origins' health",
            )
            .with_description("Which origins are down on each node, since when, and why.")
            .with_parameters([Connector::describe_name_parameter()])
            .with_response::<ConnectorHealth>()
            .with_errors(&[404]),
        ),
        Endpoint::new(
            "GET",
            "/v1/health",
            Handler::from_async(Permission::FullAuthority, |context| {
                get_cluster_health(context).boxed()
            }),
            Operation::new(tags::MONITORING, "get_health", "Get all connectors' health")
                .with_description(
                    "Each node's view of each connector's origins, the unhealthy connectors \
                     first.",
                )
                .with_parameters(filters)
                .with_response::<ClusterHealth>()
                .with_errors(&[422]),
        ),
    ]
}

async fn collect_views(
    cluster_query: &mut ClusterQuery,
    names: &[String],
) -> BTreeMap<String, NodeViews> {
    let mut collected = BTreeMap::<_, NodeViews>::new();
    for names in names.chunks(NAMES_PER_QUERY) {
        let connectors = names.to_vec();
        for (node, views) in cluster_query
            .send_to_all::<HealthByConnector>(PeerQuery::Health { connectors })
            .await
        {
            for (name, origins) in views {
                let nodes = &mut collected.entry(name).or_default().nodes;
                nodes.insert(node.clone(), origins);
            }
        }
    }
    collected
}

async fn get_connector_health(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let state = context.get_state()?;
    let (name, _) = find_resource(context, &state, Collection::Connectors)?;
    let mut cluster_query = context.start_cluster_query().await?;
    let views = collect_views(&mut cluster_query, &[name]).await.pop_first();
    let health = ConnectorHealth {
        nodes: views.unwrap_or_default().1.nodes,
        missing_nodes: cluster_query.into_missing_nodes(),
    };
    Ok(Response::from_json(&health).with_generation(state.generation()))
}

async fn get_cluster_health(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (query, state) = (&context.query, context.get_state()?);
    let prefix = query.get_text("prefix").unwrap_or_default().to_lowercase();
    let only_unhealthy = query.get_flag("unhealthy")?;
    let limit = match query.get_text("limit") {
        None => DEFAULT_LIMIT,
        Some(_) => query.get_limit()?.min(LIMIT_MAX),
    };
    let mut cluster_query = context.start_cluster_query().await?;
    let peer_query = PeerQuery::Unhealthy {
        prefix: prefix.clone(),
    };
    let responses = cluster_query.send_to_all::<Vec<String>>(peer_query).await;
    let (total, unhealthy, names) = block_in_place(|| {
        let unhealthy_names: BTreeSet<_> = responses.into_values().flatten().collect();
        let (unhealthy, mut healthy): (Vec<_>, Vec<_>) = list_connectors(&state, &prefix)
            .map(|(name, _)| name)
            .partition(|&name| unhealthy_names.contains(name));
        let total = unhealthy.len() + healthy.len();
        healthy.retain(|_| !only_unhealthy);
        let names = unhealthy.iter().chain(&healthy).take(limit);
        let names: Vec<_> = names.map(|&name| name.to_owned()).collect();
        (total, unhealthy.len(), names)
    });
    let health = ClusterHealth {
        connectors: collect_views(&mut cluster_query, &names).await,
        total,
        unhealthy,
        missing_nodes: cluster_query.into_missing_nodes(),
    };
    let response = block_in_place(move || Response::from_json(&{ health }));
    Ok(response.with_generation(state.generation()))
}
