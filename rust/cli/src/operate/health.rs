//! Summaries of origin health, as the nodes report it.

use std::collections::BTreeMap;

use itertools::Itertools;
use waypost_api_types::health::{ClusterHealth, OriginHealth, OriginState};
use waypost_model::resource::Address;

use crate::output;

/// One connector's origins, by the id of the node that reports them.
type OriginsByNode = BTreeMap<String, Vec<OriginHealth>>;

/// An address and port that some nodes cannot use.
pub struct UnhealthyOrigin<'a> {
    pub address: &'a str,
    pub port: u16,
    /// The state, the nodes that report it, and the reason.
    pub description: String,
}

fn matches_address(origin: &OriginHealth, address: &Address) -> bool {
    origin.address == address.address
        && [address.http_port, address.https_port].contains(&origin.port)
}

pub fn warn_of_missing_nodes(health: &ClusterHealth) {
    for node_id in &health.missing_nodes {
        output::print_diagnostic(&format!(
            "warning: {node_id} did not report the health of its origins"
        ));
    }
}

/// With a `filter`, it lists only the origins of that address.
pub fn list_unhealthy_origins<'a>(
    nodes: &'a OriginsByNode,
    filter: Option<&Address>,
) -> Vec<UnhealthyOrigin<'a>> {
    let mut reporters = BTreeMap::<_, Vec<_>>::new();
    for (node_id, origins) in nodes {
        for origin in origins {
            let state = match origin.state {
                OriginState::Down => "down",
                OriginState::Unresolved => "unresolved",
                OriginState::Up | OriginState::Drained => continue,
            };
            if filter.is_none_or(|address| matches_address(origin, address)) {
                let key = (&origin.address, origin.port, state, &origin.reason);
                reporters.entry(key).or_default().push(node_id);
            }
        }
    }
    reporters
        .into_iter()
        .map(|((address, port, state, reason), node_ids)| {
            let reason = reason.iter().map(|reason| format!(": {reason}")).join("");
            let description = format!("{state} on {}{reason}", node_ids.iter().dedup().join(", "));
            UnhealthyOrigin {
                address,
                port,
                description,
            }
        })
        .collect()
}

/// The sum over all nodes.
pub fn count_open_requests(nodes: &OriginsByNode, address: &Address) -> u64 {
    let origins = nodes.values().flatten();
    origins
        .filter(|origin| matches_address(origin, address))
        .map(|origin| u64::from(origin.open_requests))
        .sum()
}
