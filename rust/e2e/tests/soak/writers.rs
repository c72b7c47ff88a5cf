//! Route churn. Names are never reused, so state that a node retains for a deleted name shows as
//! growth. Each route is verified before its deletion, or else at the end.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Response, format_site_host, wait_for};

use crate::Soak;

const LIVE_ROUTES: usize = 500;
/// One route in this many has a connector of its own.
const ROUTES_PER_CONNECTOR: u32 = 20;
const PREFIX: &str = "churn-";

struct Route {
    name: String,
    target: String,
    generation: u64,
}

pub struct Writer {
    number: usize,
    origin: SocketAddr,
    created_count: u32,
    /// Oldest first.
    live: VecDeque<Route>,
}

/// Sends a write until it is acknowledged, and returns its generation.
fn write_with_retry(soak: &Soak, method: &str, path: &str, body: Value) -> u64 {
    let response = wait_for("a write to be accepted", || {
        let response = soak.with_any_node(|node| node.call_api(method, path, body.clone()));
        if response.status == 503 {
            soak.counters.write_retries.fetch_add(1, Relaxed);
            return None;
        }
        Some(response)
    });
    assert!(
        matches!(response.status, 200 | 204),
        "{method} {path}: {response:?}"
    );
    soak.counters.writes.fetch_add(1, Relaxed);
    response.generation()
}

impl Writer {
    pub fn new(number: usize, origin: SocketAddr) -> Self {
        Self {
            number,
            origin,
            created_count: 0,
            live: VecDeque::new(),
        }
    }

    pub fn step(&mut self, soak: &Soak) {
        if self.live.len() < LIVE_ROUTES {
            self.create_route(soak);
        } else {
            self.delete_oldest_route(soak);
        }
    }

    fn create_route(&mut self, soak: &Soak) {
        self.created_count += 1;
        let name = format!("{PREFIX}{}-{:07}", self.number, self.created_count);
        let target = if self.created_count.is_multiple_of(ROUTES_PER_CONNECTOR) {
            let address = json!({ "address": self.origin.ip(), "http_port": self.origin.port() });
            let path = format!("/v1/connectors/{name}");
            write_with_retry(soak, "PUT", &path, json!({ "addresses": [address] }));
            format!("connector:{name}")
        } else {
            Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + self.created_count).to_string()
        };
        let path = format!("/v1/sites/{name}");
        let generation = write_with_retry(soak, "PATCH", &path, json!({ "address": target }));
        self.live.push_back(Route {
            name,
            target,
            generation,
        });
    }

    fn delete_oldest_route(&mut self, soak: &Soak) {
        let Route {
            name,
            target,
            generation,
        } = self.live.pop_front().unwrap();
        let path = format!("/v1/sites/{name}");
        let stored = wait_for("a node to respond", || {
            Some(soak.with_any_node(|node| node.get(&path)))
                .filter(|response| response.status != 503)
        });
        assert_eq!(
            stored.json()["address"],
            target,
            "generation {generation} was lost"
        );
        let has_connector = target.starts_with("connector:");
        if has_connector {
            soak.with_any_node(|node| node.fetch_http(&format_site_host(&name), "/"))
                .expect(200);
        }
        write_with_retry(soak, "DELETE", &path, Value::Null);
        if has_connector {
            write_with_retry(
                soak,
                "DELETE",
                &format!("/v1/connectors/{name}"),
                Value::Null,
            );
        }
    }
}

pub fn assert_all_applied(writers: &[Writer], cluster: &Cluster) {
    let iter_routes = || writers.iter().flat_map(|writer| &writer.live);
    let filter_churned = |response: Response| {
        let mut all: BTreeMap<String, Value> = serde_json::from_str(&response.text).unwrap();
        all.retain(|name, _| name.starts_with(PREFIX));
        all
    };
    let sites = iter_routes().map(|route| (route.name.clone(), json!(route.target)));
    let sites: BTreeMap<_, _> = sites.collect();
    let connectors = iter_routes().filter(|route| route.target.starts_with("connector:"));
    let connectors = connectors.count();
    for node in &cluster.nodes {
        let id = &node.node_id;
        assert!(
            filter_churned(node.get("/v1/sites")) == sites,
            "the sites of {id} differ"
        );
        assert_eq!(
            filter_churned(node.get("/v1/connectors")).len(),
            connectors,
            "on {id}"
        );
    }
}
