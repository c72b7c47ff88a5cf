//! TLS passthrough compared with a plain nginx stream proxy, which has one origin and ignores SNI.

use waypost_e2e::Cluster;

use crate::comparison::{self, Listener, Subject, Workload};
use crate::fixture::{self, HOST_COUNT, LOOPBACK, Route};
use crate::peers::nginx;
use crate::pki::CertificateAuthority;
use crate::report;

pub fn run(rounds: usize) {
    let authority = CertificateAuthority::new();
    let identity = authority.issue(&format!("*.{}", fixture::CUSTOMER_DOMAIN));
    let origin = nginx::start_pinned_origin(&[LOOPBACK], Some(&identity));
    let cluster = Cluster::with_workers(1, 1);
    let node = &cluster.nodes[0];
    let routes = fixture::generate_routes(
        HOST_COUNT,
        &[LOOPBACK],
        origin.port,
        fixture::generate_domain,
    );
    fixture::put_routes(node, routes.iter().map(Route::to_entry));
    let plain = nginx::start_stream_proxy(routes[0].origin);

    let row = |(name, path, reconnects): (&str, &str, bool)| {
        let mut workload = Workload::from_routes(&routes, path);
        (workload.options.tls, workload.options.reconnects) =
            (Some(authority.build_connector()), reconnects);
        if path == "/large" {
            workload.options.body_prefixes.fill("xxxx".into());
        }
        let measured = comparison::measure_subjects(
            rounds,
            &[
                Subject::new(
                    "Waypost",
                    Listener::from_node(node, node.https_port),
                    &workload,
                ),
                Subject::new("nginx", plain.listener(), &workload),
            ],
        );
        let ([rate, cpu], [plain_rate, plain_cpu]) = (&measured[0], &measured[1]);
        [
            name.into(),
            cpu.format_median(1),
            plain_cpu.format_median(1),
            cpu.format_ratio(plain_cpu),
            rate.format_ratio(plain_rate),
        ]
    };
    let rows = [
        ("A new connection and one request", "/", true),
        ("A request on an open connection", "/", false),
        ("A download of 1 MiB", "/large", false),
    ];
    report::print_table(
        "TLS passthrough",
        [
            "",
            "Waypost's CPU, µs",
            "nginx's",
            "Ratio",
            "Ratio of rates",
        ],
        rows.map(row).into(),
    );
}
