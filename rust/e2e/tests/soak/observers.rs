//! Read-only clients: watchers and a metrics scraper.

use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::Value;
use waypost_e2e::Node;

use crate::Soak;

/// A watcher disconnects abruptly after this many events, which must free its resources.
const EVENTS_PER_STREAM: usize = 500;

/// Watches `node` across reloads and kills, and asserts that each generation arrives once, in
/// order.
pub fn watch_events(soak: &Soak, node: &Node) {
    let mut last_generation = soak.with_any_node(|node| node.get("/v1/sites/shop").generation());
    soak.repeat(Duration::from_millis(100), |_| {
        let request = node.api_request("GET", &format!("/v1/watch?since={last_generation}"));
        let stream = match request.bearer_auth(&node.password).send() {
            Ok(stream) if stream.status() != 503 => stream,
            _ => return,
        };
        assert_eq!(
            stream.status(),
            200,
            "since {last_generation}: {:?}",
            stream.text()
        );
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let events = lines
            .take_while(|_| !soak.is_finished())
            // A kill may truncate the last line.
            .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        for event in events.take(EVENTS_PER_STREAM) {
            last_generation += 1;
            assert_eq!(
                event["generation"], last_generation,
                "a gap on {}",
                node.node_id
            );
            soak.counters.events.fetch_add(1, Relaxed);
        }
    });
}

pub fn scrape_metrics(soak: &Soak) {
    let paths = [
        "/metrics",
        "/v1/traffic",
        "/v1/health",
        "/v1/history?limit=20",
    ];
    let responses = paths.map(|path| soak.with_any_node(|node| node.get(path)));
    if responses.iter().all(|response| response.status == 200) {
        soak.counters.scrapes.fetch_add(1, Relaxed);
    }
    for response in responses {
        assert!(matches!(response.status, 200 | 503), "{response:?}");
    }
}
