//! How long a pooled connection stays idle.

use std::io::BufRead;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;
use waypost_e2e::{Origin, wait_until};

use crate::support::*;

/// Starts an origin that never closes a connection, and counts those that the proxy has closed.
fn start_counting_origin(keep_alive: &'static str) -> (Origin, Arc<AtomicUsize>) {
    let closed_count = Arc::new(AtomicUsize::new(0));
    let counter = closed_count.clone();
    let origin = Origin::serve("origin", "127.0.0.1:0", None, move |request, connection| {
        connection.respond(request, 200, &[("Keep-Alive", keep_alive)], "")?;
        if connection.reader().fill_buf()?.is_empty() {
            counter.fetch_add(1, SeqCst);
        }
        Ok(())
    });
    (origin, closed_count)
}

fn count_connections(origin: &Origin) -> usize {
    let mut connections: Vec<_> = origin
        .requests()
        .iter()
        .map(|request| request.connection)
        .collect();
    connections.dedup();
    connections.len()
}

// The default timeout is 60 s, which is longer than a test waits.
#[test]
fn the_proxy_closes_a_connection_before_the_origins_keep_alive_timeout() {
    let edge = EdgeFixture::with_one_worker();
    let [(direct, direct_closed), (pooled, pooled_closed)] =
        ["timeout=5", "max=100, Timeout = 5"].map(start_counting_origin);
    edge.set_site("direct", direct.address).expect(200);
    edge.route_to_connector("shop", [build_primary(pooled.address)], json!({}));
    for name in ["direct", "shop"].repeat(4) {
        assert_eq!(
            edge.fetch_site(name, "/").expect(200).header("keep-alive"),
            ""
        );
    }
    for (origin, closed_count) in [(direct, direct_closed), (pooled, pooled_closed)] {
        // The first was opened before the timeout was known, and is not reused.
        assert_eq!(count_connections(&origin), 2);
        wait_until("both connections to close", || {
            closed_count.load(SeqCst) == 2
        });
    }
}

#[test]
fn a_post_after_the_origins_timeout_gets_a_new_connection() {
    let edge = EdgeFixture::with_one_worker();
    let (origin, closed_count) = start_counting_origin("timeout=2");
    edge.route_to_connector("shop", [build_primary(origin.address)], json!({}));
    // The worker's first upstream is then the cache fill, whose callbacks differ.
    edge.route_to_cache("cached", "shop", json!(true));
    edge.fetch_site("cached", "/").expect(200);
    wait_until("the connection to close", || closed_count.load(SeqCst) == 1);
    edge.send("POST", "shop", "/order", "").expect(200);
    assert_eq!(count_connections(&origin), 2);
}

#[test]
fn idle_timeout_closes_a_connectors_own_connections() {
    let edge = EdgeFixture::with_one_worker();
    let (origin, closed_count) = start_counting_origin("max=100");
    for (name, settings) in [
        ("default", json!({})),
        ("short", json!({ "idle_timeout": 2 })),
        ("none", json!({ "idle_timeout": 0 })),
    ] {
        edge.route_to_connector(name, [build_primary(origin.address)], settings);
        for _ in 0..2 {
            edge.fetch_site(name, "/").expect(200);
        }
    }
    assert_eq!(count_connections(&origin), 4);
    wait_until("three connections to close", || {
        closed_count.load(SeqCst) == 3
    });
    edge.fetch_site("default", "/").expect(200);
    let requests = origin.requests();
    assert_eq!(requests.last().unwrap().connection, requests[0].connection);
}
