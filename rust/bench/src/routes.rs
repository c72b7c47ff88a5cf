//! Each kind of route and each worst-case host pattern, compared with a static upstream.

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node};

use crate::comparison::{self, Listener, Subject, Workload};
use crate::fixture::{self, HOST_COUNT, LOOPBACK, Route};
use crate::peers::nginx;
use crate::pki::CertificateAuthority;
use crate::{load, report};

const RULES_MAX: usize = 200;
const CACHED_URLS: usize = 1000;

fn put_resources(node: &Node, origin_port: u16) {
    let address =
        |ip, role| json!({ "address": ip, "http_port": origin_port, "server_role": role });
    let addresses = [
        address("127.0.0.1", "primary"),
        address("127.0.0.2", "backup"),
    ];
    let root = json!({ "path_prefix": "/", "connector": "pool" });
    let application = |rules: usize| {
        let other = |n| json!({ "path_prefix": format!("/static/{n}/"), "cache": true });
        let rules: Value = [root.clone()]
            .into_iter()
            .chain((1..rules).map(other))
            .collect();
        json!({ "rules": rules })
    };
    let cache = json!({ "path_prefix": "/", "cache": { "behavior": "override", "max_age": 3600 } });
    let pool = json!({ "addresses": addresses, "transport_policy": "force_http" });
    for (path, body) in [
        ("connectors/pool", pool),
        ("applications/small", application(4)),
        ("applications/large", application(RULES_MAX)),
        ("applications/cached", json!({ "rules": [root, cache] })),
    ] {
        node.call_api("PUT", &format!("/v1/{path}"), body)
            .expect(200);
    }
}

/// Generates a name of 230 to 240 bytes. Names differ only in their first label.
fn generate_long_name(n: usize) -> String {
    format!(
        "{0}.{1}.{1}.{1}.{2}.test",
        fixture::generate_label(n),
        "a".repeat(63),
        "b".repeat(28)
    )
}

pub fn run_route_kinds(rounds: usize) {
    let (cluster, origin) = (
        Cluster::with_workers(1, 1),
        nginx::start_pinned_origin(&[LOOPBACK], None),
    );
    let node = &cluster.nodes[0];
    put_resources(node, origin.port);
    let routes = |count, name: &dyn Fn(usize) -> String| {
        fixture::generate_routes(count, &[LOOPBACK], origin.port, name)
    };
    let sites = |kind: usize, count| {
        routes(count, &|n| {
            fixture::generate_site_host(kind * HOST_COUNT + n)
        })
    };
    let (direct, unknown, long) = (
        sites(0, HOST_COUNT),
        sites(1, HOST_COUNT),
        routes(HOST_COUNT, &generate_long_name),
    );
    let pooled = [
        ("connector:pool", sites(2, HOST_COUNT)),
        ("application:small", sites(3, HOST_COUNT)),
        ("application:large", sites(4, HOST_COUNT)),
        ("application:cached", sites(5, CACHED_URLS)),
    ];
    // The connector `pool` already counts toward the connector limit.
    let dedicated = sites(6, HOST_COUNT - 1);
    let address = json!({ "address": LOOPBACK, "http_port": origin.port });
    let body = json!({ "addresses": [address] }).to_string();
    let put = |n| {
        load::build_api_request(
            "PUT",
            &format!("/v1/connectors/c{n}"),
            &node.password,
            &body,
        )
    };
    fixture::send_api_requests(node, &(0..dedicated.len()).map(put).collect::<Vec<_>>());
    let dedicated_targets = (dedicated.iter().enumerate())
        .map(|(n, route)| (route.host.as_str(), format!("connector:c{n}")));
    // A domain's plain HTTP uses this port, regardless of the port in its route.
    node.set_config_value("waypost", "origin_http_port", origin.port);
    node.reload();
    let targets = pooled.iter().flat_map(|(target, routes)| {
        routes
            .iter()
            .map(|route| (route.host.as_str(), target.to_string()))
    });
    fixture::put_routes(
        node,
        direct
            .iter()
            .chain(&long)
            .map(Route::to_entry)
            .chain(targets)
            .chain(dedicated_targets),
    );

    // Zipf's law: the nth host is requested 1/n as often as the first.
    let zipf = (0..HOST_COUNT * 5)
        .map(|_| &direct[(HOST_COUNT as f64).powf(fastrand::f64()) as usize - 1]);
    let mut missing = Workload::from_routes(&unknown, "/");
    (
        missing.options.expected_status,
        missing.options.body_prefixes,
    ) = (404, Vec::new());
    let [connector, small, large, cached] = pooled.each_ref().map(|(_, routes)| routes);
    let workloads = [
        ("Address target", Workload::from_routes(&direct, "/")),
        ("Skewed hosts", Workload::from_routes(zipf, "/")),
        ("Names of over 230 bytes", Workload::from_routes(&long, "/")),
        ("Unknown hosts", missing),
        ("One connector", Workload::from_routes(connector, "/")),
        (
            "A connector for each host",
            Workload::from_routes(&dedicated, "/"),
        ),
        (
            "Application, 4 rules",
            Workload::from_routes(small, "/static/app.css"),
        ),
        (
            "Application, 200 rules",
            Workload::from_routes(large, "/static/app.css"),
        ),
        ("Cache hit", Workload::from_routes(cached, "/")),
    ];
    let listener = Listener::from_node(node, node.http_port);
    let static_nginx = nginx::start_static(&direct);
    let mut subjects = vec![Subject::new(
        "Static nginx",
        static_nginx.listener(),
        &workloads[0].1,
    )];
    subjects.extend(
        (workloads.iter()).map(|(name, workload)| Subject::new(name, listener.clone(), workload)),
    );
    let hits = &workloads[workloads.len() - 1].1;
    let plain_cache = nginx::start_caching_proxy(cached[0].origin);
    subjects.push(Subject::new(
        "Cache hit in static nginx",
        plain_cache.listener(),
        hits,
    ));
    for subject in &subjects {
        subject
            .build_load()
            .send_each_once(&subject.workload.options);
    }
    let response = node.fetch_http(&cached[0].host, "/");
    assert_eq!(response.headers["X-Cache-Status"], "HIT");
    comparison::compare_with_first("Kinds of route and host", rounds, &subjects);
}

/// Measures TLS termination with and without a full handshake per request, verifying each name.
pub fn run_certificates(rounds: usize) {
    let (cluster, origin) = (
        Cluster::with_workers(1, 1),
        nginx::start_pinned_origin(&[LOOPBACK], None),
    );
    let (node, authority) = (&cluster.nodes[0], CertificateAuthority::new());
    put_resources(node, origin.port);
    let domains = fixture::generate_routes(
        HOST_COUNT,
        &[LOOPBACK],
        origin.port,
        fixture::generate_domain,
    );
    let sites = fixture::generate_routes(
        HOST_COUNT,
        &[LOOPBACK],
        origin.port,
        fixture::generate_site_host,
    );
    let all = domains.iter().chain(&sites);
    fixture::put_routes(
        node,
        all.map(|route| (route.host.as_str(), "connector:pool".into())),
    );
    let put = |Route { host, .. }: &Route| {
        let identity = authority.issue(host);
        let body = json!({ "fullchain_pem": identity.chain, "private_key_pem": identity.key });
        let path = format!("/v1/certificates/{host}");
        load::build_api_request("PUT", &path, &node.password, &body.to_string())
    };
    fixture::send_api_requests(node, &domains.iter().map(put).collect::<Vec<_>>());

    let handshakes = |routes, tls| {
        let mut workload = Workload::from_routes(routes, "/");
        (workload.options.tls, workload.options.reconnects) = (Some(tls), true);
        workload
    };
    let zone = crate::connection::build_tls_connector(&std::fs::read(&cluster.ca_file).unwrap());
    let (one, all, wildcard) = (
        handshakes(&domains[..1], authority.build_connector()),
        handshakes(&domains[..], authority.build_connector()),
        handshakes(&sites[..], zone),
    );
    let listener = Listener::from_node(node, node.https_port);
    let many = format!(
        "{} domains' certificates",
        report::format_number(HOST_COUNT as f64, 0)
    );
    let subjects = [
        Subject::new("The zone's certificate", listener.clone(), &wildcard),
        Subject::new("One domain's certificate", listener.clone(), &one),
        Subject::new(&many, listener, &all),
    ];
    subjects[2].build_load().send_each_once(&all.options);
    comparison::compare_with_first("A full handshake for each request", rounds, &subjects);

    let [wildcard, one] = [&wildcard, &one].map(|workload| {
        let mut workload = workload.clone();
        workload.options.reconnects = false;
        workload
    });
    let [zone_subject, domain_subject, _] = subjects;
    let subjects =
        [(zone_subject, &wildcard), (domain_subject, &one)].map(|(subject, workload)| Subject {
            workload,
            ..subject
        });
    comparison::compare_with_first("HTTPS on open connections", rounds, &subjects);
}
