//! The three balancing methods.

use std::net::IpAddr;

use reqwest::blocking::Client;
use serde_json::{Value, json};
use waypost_e2e::{Origin, Response, format_site_host, wait_until};

use crate::support::*;

/// Each client has a different source address.
fn build_clients(edge: &EdgeFixture, count: u8) -> Vec<Client> {
    let build_client = |number| {
        let ip = IpAddr::from([127, 0, 1, number]);
        edge.0.client_builder().local_address(ip).build().unwrap()
    };
    (1..=count).map(build_client).collect()
}

fn get_origin_for_client(edge: &EdgeFixture, client: &Client, name: &str) -> String {
    let url = format!("http://{}:{}/", format_site_host(name), edge.http_port);
    Response::fetch(client.get(url)).expect(200).origin().into()
}

fn build_weighted(origin: &Origin, weight: u16) -> Value {
    merge_json(build_primary(origin.address), json!({ "weight": weight }))
}

#[test]
fn a_dead_address_fails_no_request_of_100_parallel_clients_with_any_method() {
    let edge = EdgeFixture::start();
    let (live, clients) = (Origin::start("live"), build_clients(&edge, 100));
    for method in ["round_robin", "least_conn", "ip_hash"] {
        let addresses = [
            build_primary(edge.allocate_address()),
            build_primary(live.address),
        ];
        edge.route_to_connector("shop", addresses, json!({ "method": method }));
        let counts = count_by_origin(100, 500, |n| {
            get_origin_for_client(&edge, &clients[n], "shop")
        });
        assert_eq!(counts["live"], 500, "{method}");
        assert_eq!(edge.get_states("shop"), ["down", "up"], "{method}");
        edge.wait_for_open_requests("shop", &[0, 0]);
    }
}

#[test]
fn weights_hold_within_two_percent_across_workers() {
    let edge = EdgeFixture::start();
    let shares = [("one", 1), ("three", 3), ("six", 6)];
    let origins = shares.map(|(name, weight)| (Origin::start(name), weight));
    let addresses = origins
        .each_ref()
        .map(|(origin, w)| build_weighted(origin, *w));
    edge.route_to_connector("shop", addresses, json!({}));
    let counts = count_by_origin(16, 1500, |_| edge.get_serving_origin("shop"));
    for (name, weight) in shares {
        let expected = 150 * usize::from(weight);
        assert!(
            counts[name].abs_diff(expected) <= expected / 50,
            "{counts:?}"
        );
    }
}

#[test]
fn weighted_round_robin_interleaves_addresses() {
    let edge = EdgeFixture::with_one_worker();
    let [a, b, c] = ["a", "b", "c"].map(Origin::start);
    let addresses = [
        build_weighted(&a, 5),
        build_weighted(&b, 1),
        build_weighted(&c, 1),
    ];
    edge.route_to_connector("shop", addresses, json!({}));
    let order: String = (0..14).map(|_| edge.get_serving_origin("shop")).collect();
    assert_eq!(order, "aabacaaaabacaa");
}

#[test]
fn ip_hash_remaps_only_the_clients_of_a_down_address_and_restores_them() {
    let edge = EdgeFixture::start();
    let [a, b, c] = ["a", "b", "c"].map(|name| edge.start_origin(name));
    let addresses = [&a, &b, &c].map(|origin| build_primary(origin.address));
    let settings = json!({ "method": "ip_hash" });
    edge.route_to_connector("shop", addresses.clone(), settings.clone());
    let clients = build_clients(&edge, 60);
    let map_clients_to_origins = || -> Vec<_> {
        let get_origin = |client| get_origin_for_client(&edge, client, "shop");
        clients.iter().map(get_origin).collect()
    };
    let before = map_clients_to_origins();
    for name in ["a", "b", "c"] {
        assert!(before.contains(&name.to_owned()), "{before:?}");
    }
    assert_eq!(map_clients_to_origins(), before);

    let address = b.address;
    drop(b);
    let after = map_clients_to_origins();
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(before == after, before != "b");
    }
    let _b = Origin::start_at("b", address);
    wait_until("the clients to return", || {
        map_clients_to_origins() == before
    });

    let [a, _, c] = addresses;
    edge.route_to_connector("shop", [c, a], settings);
    assert_eq!(map_clients_to_origins(), after);
}

#[test]
fn a_drained_address_finishes_its_requests_and_gets_no_new_ones() {
    let edge = EdgeFixture::start();
    let (origin, standby) = (start_flaky_origin("primary"), Origin::start("standby"));
    edge.route_to_connector("shop", build_failover_pair(&origin, &standby), json!({}));
    let mut client = edge.open_request("shop", "/", "Content-Length: 1\r\n");
    edge.wait_for_open_requests("shop", &[1, 0]);

    let drained = merge_json(build_primary(origin.address), json!({ "active": false }));
    let addresses = [drained.clone(), build_backup(standby.address)];
    edge.route_to_connector("shop", addresses, json!({}));
    assert_eq!(
        count_by_origin(4, 20, |_| edge.get_serving_origin("shop"))["standby"],
        20
    );
    assert_eq!(edge.get_states("shop"), ["drained", "up"]);
    edge.wait_for_open_requests("shop", &[1, 0]);
    std::io::Write::write_all(&mut client, b"x").unwrap();
    assert_eq!(read_bytes(&mut client, 12), b"HTTP/1.1 200");

    edge.route_to_connector("shop", [drained], json!({}));
    edge.fetch_site("shop", "/").expect(503);
    assert_eq!(origin.requests().len(), 1);
}
