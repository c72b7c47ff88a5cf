//! HTTP and HTTPS through one worker, compared with the peers.

use std::fs;

use waypost_e2e::{Cluster, Response, wait_until};

use crate::comparison::{self, Listener, Subject, Workload};
use crate::fixture::{self, HOST_COUNT, Route};
use crate::peers::{Server, caddy, haproxy, nginx, traefik};
use crate::pki::Identity;
use crate::{chart, connection};

/// Starts a node with a site for each host, distributed over `count` origins.
fn start_fixture(count: usize) -> (Cluster, Server, Vec<Route>) {
    let ips = fixture::generate_loopback_ips(count);
    let (cluster, origin) = (
        Cluster::with_workers(1, 1),
        nginx::start_pinned_origin(&ips, None),
    );
    let routes =
        fixture::generate_routes(HOST_COUNT, &ips, origin.port, fixture::generate_site_host);
    fixture::put_routes(&cluster.nodes[0], routes.iter().map(Route::to_entry));
    (cluster, origin, routes)
}

/// Asserts that every subject sends the origin the same headers, and logs the request.
fn assert_equivalent_behavior(cluster: &Cluster, scheme: &str, host: &str, subjects: &[Subject]) {
    let client = cluster.client_builder().http1_only().build().unwrap();
    for Subject { name, listener, .. } in subjects {
        let url = format!("{scheme}://{host}:{}/headers", listener.port);
        // Traefik listens before it has loaded its routes.
        let fetch = || Response::fetch(client.get(&url).header("Host", host));
        wait_until(&format!("{name} to route"), || fetch().status == 200);
        let headers = format!("127.0.0.1 127.0.0.1 {scheme} 1");
        assert_eq!(fetch().text, headers, "{name}");
        let log = || fs::read_to_string(&listener.access_log).unwrap();
        wait_until(&format!("{name} to log"), || log().contains(host));
    }
}

pub fn run_http(rounds: usize, origins: usize) {
    let (cluster, _origin, routes) = start_fixture(origins);
    let (node, workload) = (&cluster.nodes[0], Workload::from_routes(&routes, "/"));
    let mut peers = vec![
        ("Static nginx", nginx::start_static(&routes)),
        ("HAProxy", haproxy::start_host_router(&routes, None)),
        ("Atlas's way", nginx::start_shared_dict(&routes, None)),
        ("Caddy", caddy::start_host_router(&routes)),
        ("Traefik", traefik::start_host_router(&routes)),
    ];
    if origins == 1 {
        let catch_all = traefik::start_catch_all(routes[0].origin);
        peers.push(("Traefik, one route", catch_all));
    }
    let mut subjects = vec![Subject::new(
        "Waypost",
        Listener::from_node(node, node.http_port),
        &workload,
    )];
    for (name, peer) in &peers {
        subjects.push(Subject::new(name, peer.listener(), &workload));
    }
    assert_equivalent_behavior(&cluster, "http", &routes[0].host, &subjects);
    let title = match origins {
        1 => "HTTP to one origin".into(),
        _ => format!(
            "HTTP to {} origins",
            crate::report::format_number(origins as f64, 0)
        ),
    };
    chart::add_panel(
        &title,
        comparison::compare_with_peers(&title, rounds, &subjects),
    );
}

pub fn run_https(rounds: usize) {
    let (cluster, _origin, routes) = start_fixture(1);
    let (node, mut workload) = (&cluster.nodes[0], Workload::from_routes(&routes, "/"));
    workload.options.tls = Some(connection::build_tls_connector(
        &fs::read(&cluster.ca_file).unwrap(),
    ));
    let identity = Identity::read_zone_identity(node);
    let haproxy = haproxy::start_host_router(&routes, Some(&identity));
    let atlas = nginx::start_shared_dict(&routes, Some(&identity));
    let static_nginx = nginx::start_static_tls(routes[0].origin, &identity);
    let subjects = [
        Subject::new(
            "Waypost",
            Listener::from_node(node, node.https_port),
            &workload,
        ),
        Subject::new("Static nginx", static_nginx.listener(), &workload),
        Subject::new("HAProxy", haproxy.listener(), &workload),
        Subject::new("Atlas's way", atlas.listener(), &workload),
    ];
    assert_equivalent_behavior(&cluster, "https", &routes[0].host, &subjects);
    let title = "HTTPS on the port shared with passthrough";
    chart::add_panel(
        title,
        comparison::compare_with_peers(title, rounds, &subjects),
    );
}
