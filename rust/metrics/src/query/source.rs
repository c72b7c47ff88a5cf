//! Handles a query on this node.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::task::spawn_blocking;
use url::form_urlencoded;
use waypost_api_types::peer_query::{PeerQuery, PeerResponse};
use waypost_node::setup::Setup;
use waypost_shm::ControlBlock;
use waypost_shm::origins::Origins;

use super::health::HealthReader;
use super::traffic;
use crate::cluster_state::ClusterState;

/// The local data from which queries and scrapes are served.
#[derive(Clone)]
pub struct MetricsSource {
    pub setup: Arc<Setup>,
    pub control_block: Arc<ControlBlock>,
    pub origins: Arc<Origins>,
    pub cluster: Arc<dyn ClusterState>,
}

impl MetricsSource {
    /// Returns the response body for a request to [`super::PATH`] with `query_string`.
    pub async fn handle_query(self, query_string: &str) -> Result<String> {
        let (_, query) = form_urlencoded::parse(query_string.as_bytes())
            .next()
            .context("the query string is empty")?;
        self.execute_query(serde_json::from_str(&query)?).await
    }

    pub(super) async fn execute_query(self, query: PeerQuery) -> Result<String> {
        let execute = move || {
            let state = || {
                self.cluster
                    .get_published_state()
                    .context("there are no routes yet")
            };
            match query {
                PeerQuery::Traffic(window) => {
                    self.encode_response(traffic::count_window(&window, &self.origins.metrics))
                }
                PeerQuery::Unhealthy { prefix } => self.encode_response(
                    self.create_health_reader()
                        .list_unhealthy_connectors(&state()?.state, &prefix),
                ),
                PeerQuery::Generation => {
                    let published = state().ok().filter(|published| !published.state.is_empty());
                    self.encode_response(published.map(|published| published.state.generation()))
                }
                PeerQuery::Health { connectors } => self.encode_response(
                    self.create_health_reader()
                        .read_connectors(&state()?.state, connectors),
                ),
            }
        };
        spawn_blocking(execute).await?
    }

    pub(crate) fn create_health_reader(&self) -> HealthReader<'_> {
        HealthReader::new(&self.origins, self.control_block.clone())
    }

    fn encode_response(&self, response: impl Serialize) -> Result<String> {
        let node_id = self.setup.config.node_id.clone();
        Ok(serde_json::to_string(&PeerResponse {
            node_id,
            body: response,
        })?)
    }
}
