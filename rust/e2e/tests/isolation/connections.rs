//! A tenant whose origin accepts connections and never responds, with more requests than the worker
//! has connections for.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};
use waypost_e2e::{format_site_host, wait_until};

use crate::fixture::Tenants;
use crate::hellos::build_client_hello;
use crate::support::*;

const BATCH_SIZE: usize = 200;

fn is_at_end(client: &TcpStream) -> bool {
    client.set_nonblocking(true).unwrap();
    let result = client.peek(&mut [0]);
    client.set_nonblocking(false).unwrap();
    matches!(result, Ok(0))
}

/// Each request would take two connections. The good tenant is served between the batches.
fn open_excess_requests(
    tenants: &Tenants,
    open_request: impl Fn(usize) -> TcpStream,
) -> Vec<TcpStream> {
    let mut clients = Vec::new();
    for first in (0..tenants.read_worker_connections() * 6 / 10).step_by(BATCH_SIZE) {
        // As a real client does, each closes its side once the proxy has.
        clients.retain(|client| !is_at_end(client));
        clients.extend((first..first + BATCH_SIZE).map(&open_request));
        tenants.assert_good_tenant_is_served();
    }
    // nginx would have closed idle connections, whichever tenant's they were.
    assert!(
        !tenants
            .edge
            .read_error_log()
            .contains("worker_connections are not enough")
    );
    assert!(
        tenants
            .edge
            .sum_metric("rejected_requests_total", &["connections"])
            > 0.0
    );
    tenants
        .edge
        .wait_for_log("rejects requests to the routes that hold the most, such as \"bad");
    clients
}

#[track_caller]
fn assert_clients_free_their_connections(tenants: &Tenants, clients: Vec<TcpStream>) {
    // One route may use a large part of the worker, which is only limited when it runs short.
    assert!(tenants.silent.count_open() > tenants.read_worker_connections() / 8);
    drop(clients);
    wait_until("the origin's connections to close", || {
        tenants.silent.count_open() == 0
    });
}

/// The timeout is longer than any test, so that only a client's leaving frees a connection.
fn route_to_silent_connector(tenants: &Tenants) {
    let addresses = [build_primary(tenants.silent.address)];
    tenants
        .edge
        .route_to_connector("bad", addresses, json!({ "read_write_timeout": 3600 }));
}

#[test]
fn an_address_that_never_responds_gets_503_for_its_excess() {
    let tenants = Tenants::start();
    tenants
        .edge
        .set_site("bad", tenants.silent.address)
        .expect(200);
    let mut clients = open_excess_requests(&tenants, |_| tenants.edge.open_request("bad", "/", ""));
    let (last, mut response) = (clients.last_mut().unwrap(), String::new());
    last.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 503") && response.contains("Connection: close"));
    assert_clients_free_their_connections(&tenants, clients);
    let _admitted = tenants.edge.open_request("bad", "/", "");
    wait_until("a request to be admitted again", || {
        tenants.silent.count_open() == 1
    });
}

#[test]
fn thousands_of_hosts_on_one_connector_share_its_limit() {
    let tenants = Tenants::start();
    route_to_silent_connector(&tenants);
    let mut sites: Value = tenants.edge.get("/v1/sites").json();
    for index in 0..5000 {
        sites[format!("bad-{index}")] = "connector:bad".into();
    }
    tenants.edge.call_api("PUT", "/v1/sites", sites).expect(200);
    let open_request = |index| {
        tenants
            .edge
            .open_request(&format!("bad-{}", index % 5000), "/", "")
    };
    let mut clients = open_excess_requests(&tenants, open_request);
    assert_eq!(read_status(clients.last_mut().unwrap()), 503);
    assert_clients_free_their_connections(&tenants, clients);
}

#[test]
fn a_host_over_its_limit_leaves_room_for_another_on_its_connector() {
    let tenants = Tenants::start();
    let (edge, fast) = (&tenants.edge, start_flaky_origin("fast"));
    // The silent origin is the standby, which gets only what the primary has no room for.
    let addresses = [
        merge_json(
            build_primary(fast.address),
            json!({ "max_open_requests": 1 }),
        ),
        build_backup(tenants.silent.address),
    ];
    edge.route_to_connector(
        "bad",
        addresses,
        json!({ "health_check": { "interval": 3600, "fall": 100 } }),
    );
    edge.set_site("neighbour", "connector:bad").expect(200);
    let blocker = edge.open_request("neighbour", "/stall", "");
    edge.wait_for_open_requests("bad", &[1, 0]);
    let _clients = open_excess_requests(&tenants, |_| edge.open_request("bad", "/", ""));
    drop(blocker);
    wait_until("the primary to have room", || {
        edge.get_health_field("bad", "open_requests")[0] == 0
    });
    assert_eq!(edge.get_serving_origin("neighbour"), "fast");
}

#[test]
fn a_cached_site_gets_stale_entries_for_its_excess_and_frees_its_fills() {
    let tenants = Tenants::start();
    let (edge, (origin, is_frozen)) = (&tenants.edge, start_freezable_origin("old"));
    route_to_silent_connector(&tenants);
    edge.route_to_connector("old", [build_primary(origin.address)], json!({}));
    let cache = json!({ "behavior": "override", "max_age": 1 });
    let rules = json!([
        { "path_prefix": "/", "connector": "bad", "cache": cache },
        { "path_prefix": "/old", "connector": "old" },
    ]);
    edge.put_resource("applications/bad", json!({ "rules": rules }));
    edge.set_site("bad", "application:bad").expect(200);
    edge.fetch_site("bad", "/old").expect(200);
    is_frozen.store(true, SeqCst);

    let clients = open_excess_requests(&tenants, |index| {
        edge.open_request("bad", &format!("/{index}"), "")
    });
    assert_eq!(edge.fetch_site("bad", "/new").status, 503);
    wait_until("a stale entry", || {
        edge.fetch_site("bad", "/old")
            .expect(200)
            .header("x-cache-status")
            == "STALE"
    });
    assert_eq!(count_requests(&origin, "/old"), 1);
    assert_clients_free_their_connections(&tenants, clients);
}

#[test]
fn an_http2_client_that_cancels_frees_its_cache_fill() {
    let tenants = Tenants::start();
    route_to_silent_connector(&tenants);
    tenants.edge.route_to_cache("bad", "bad", json!(true));
    let client = tenants
        .edge
        .0
        .client_builder()
        .http2_prior_knowledge()
        .build()
        .unwrap();
    let url = format!(
        "https://{}:{}/",
        format_site_host("bad"),
        tenants.edge.https_port
    );
    let request = client.get(url).timeout(std::time::Duration::from_secs(1));
    assert!(request.send().unwrap_err().is_timeout());
    wait_until("the request to end", || {
        tenants.edge.sum_metric("requests_total", &["499"]) == 1.0
    });
    tenants.edge.wait_for_open_requests("bad", &[0]);
    assert_eq!(
        tenants
            .edge
            .sum_metric("origin_attempts_total", &["\"bad\""]),
        1.0
    );
}

#[test]
fn a_passthrough_origin_that_never_responds_has_its_excess_closed() {
    let tenants = Tenants::start();
    tenants
        .edge
        .set_domain("bad.test", tenants.silent.address)
        .expect(200);
    let hello = build_client_hello("bad.test");
    let mut clients = open_excess_requests(&tenants, |index| {
        let (mut client, mut hello) = (connect_to_port(tenants.edge.https_port), hello.clone());
        // The relay takes a repeated random for a routing loop.
        hello[11..19].copy_from_slice(&(index as u64).to_be_bytes());
        client.write_all(&hello).unwrap();
        client
    });
    assert_eq!(clients.last_mut().unwrap().read(&mut [0]).unwrap(), 0);
    assert_clients_free_their_connections(&tenants, clients);
    let worker = tenants.edge.list_worker_pids()[0];
    wait_until("the worker's descriptors to close", || {
        waypost_e2e::process::count_descriptors(worker) < 200
    });
}
