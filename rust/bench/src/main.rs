//! Benchmarks. Waypost is compared with peers measured in the same run, in interleaved rounds.

mod chart;
mod comparison;
mod connection;
mod control;
mod counting;
mod etcd;
mod failover;
mod failure_modes;
mod faulty_origin;
mod fixture;
mod isolation;
mod leader_loss;
mod load;
mod lookup;
mod passthrough;
mod peers;
mod pki;
mod probes;
mod proxy;
mod report;
mod routes;

use clap::{Parser, ValueEnum};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Http,
    Origins,
    Https,
    Passthrough,
    Routes,
    Certificates,
    Lookup,
    Counting,
    Failover,
    Modes,
    Isolation,
    Probes,
    LeaderLoss,
    Writes,
    Changes,
    Maps,
    Operations,
}

/// Benchmarks Waypost against other proxies and etcd, on loopback.
#[derive(Parser)]
struct Arguments {
    /// What to measure [default: everything]
    sections: Vec<Section>,
    /// How many rounds each median is taken over
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Write the tables into docs/performance.md, and its chart beside it
    #[arg(long)]
    publish: bool,
}

fn main() {
    let Arguments {
        sections,
        rounds,
        publish,
    } = Arguments::parse();
    let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files).unwrap();
    let docs = waypost_e2e::get_repository_root().join("docs");
    for section in Section::value_variants() {
        match section {
            _ if !sections.is_empty() && !sections.contains(section) => continue,
            Section::Http => proxy::run_http(rounds, 1),
            Section::Origins => proxy::run_http(rounds, 1000),
            Section::Https => proxy::run_https(rounds),
            Section::Passthrough => passthrough::run(rounds),
            Section::Routes => routes::run_route_kinds(rounds),
            Section::Certificates => routes::run_certificates(rounds),
            Section::Lookup => lookup::run(rounds),
            Section::Counting => counting::run(rounds),
            Section::Failover => failover::run(rounds),
            Section::Modes => failure_modes::run(),
            Section::Isolation => isolation::run(rounds),
            Section::Probes => probes::run(rounds),
            Section::LeaderLoss => leader_loss::run(rounds),
            Section::Writes => control::writes::run(rounds),
            Section::Changes => control::changes::run(rounds),
            Section::Maps => control::maps::run(rounds),
            Section::Operations => control::operations::run(rounds),
        }
        if publish {
            report::publish_tables(&docs.join("performance.md"));
        }
    }
    if publish {
        chart::write_svg(&docs.join("performance.svg"));
    }
}
