//! Queries every node for its traffic and origin health. The local node handles a query exactly as
//! a peer does.

pub mod health;
mod source;
pub mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
pub use waypost_api_types::peer_query::{PATH, PeerQuery, PeerResponse};
use waypost_outbound as outbound;

pub use self::source::MetricsSource;

const QUERY_TIMEOUT: Duration = Duration::from_millis(1500);
/// For a member that is out of contact, so that it does not delay every query during an incident.
const OUT_OF_CONTACT_TIMEOUT: Duration = Duration::from_millis(300);

/// Sends queries to all nodes. A node that fails one query is left out of later ones.
pub struct ClusterQuery {
    source: MetricsSource,
    client: reqwest::Client,
    /// Each node's address and timeout, by node id.
    nodes: BTreeMap<String, (String, Duration)>,
    missing_nodes: Vec<String>,
}

impl ClusterQuery {
    /// Includes the members, and the configured peers that are not members yet.
    pub async fn new(source: MetricsSource) -> Result<Self> {
        let config = &source.setup.config;
        let mut nodes = BTreeMap::new();
        for peer in config.cluster.iter().flat_map(|cluster| &cluster.peers) {
            nodes.insert(peer.node_id.clone(), (peer.address.clone(), QUERY_TIMEOUT));
        }
        for member in source.cluster.get_status().await.members {
            let node = nodes.entry(member.node_id);
            let (_, node_timeout) = node.or_insert((member.address, QUERY_TIMEOUT));
            if !member.is_reachable {
                *node_timeout = OUT_OF_CONTACT_TIMEOUT;
            }
        }
        nodes.entry(config.node_id.clone()).or_default();
        Ok(Self {
            client: outbound::build_client(source.setup.tls.clone())?,
            source,
            nodes,
            missing_nodes: Vec::new(),
        })
    }

    /// Returns each node's response, by node id.
    pub async fn send_to_all<T: DeserializeOwned + Send + 'static>(
        &mut self,
        query: PeerQuery,
    ) -> BTreeMap<String, T> {
        let requests = self
            .nodes
            .keys()
            .map(|node| self.send_to_node(node, &query));
        let results = join_all(requests).await;
        let mut responses = BTreeMap::new();
        for ((node, endpoint), result) in std::mem::take(&mut self.nodes).into_iter().zip(results) {
            match result {
                Ok(response) => {
                    responses.insert(node.clone(), response);
                    self.nodes.insert(node, endpoint);
                }
                Err(error) => {
                    log::debug!("the query to {node} failed: {error:#}");
                    self.missing_nodes.push(node);
                }
            }
        }
        responses
    }

    async fn send_to_node<T: DeserializeOwned + Send + 'static>(
        &self,
        node: &str,
        query: &PeerQuery,
    ) -> Result<T> {
        let (config, (address, node_timeout)) = (&self.source.setup.config, &self.nodes[node]);
        let body = if node == config.node_id {
            self.source
                .clone()
                .execute_query(query.clone())
                .await?
                .into()
        } else {
            let url = query.build_url(address)?;
            let fetch = async {
                let response =
                    outbound::send_peer_request(config, || self.client.get(&url)).await?;
                anyhow::Ok(response.error_for_status()?.bytes().await?)
            };
            timeout(*node_timeout, fetch).await??
        };
        let envelope: PeerResponse<T> =
            spawn_blocking(move || serde_json::from_slice(&body)).await??;
        ensure!(
            envelope.node_id == node,
            "the response is from {}",
            envelope.node_id
        );
        Ok(envelope.body)
    }

    pub fn into_missing_nodes(mut self) -> Vec<String> {
        self.missing_nodes.sort();
        self.missing_nodes
    }
}
