//! Connectors through real nginx. Every origin and DNS server is on loopback.

mod background_checks;
mod bad_responses;
mod balancing;
mod dns;
mod dns_search;
mod dns_server;
mod failover;
mod frozen;
#[allow(dead_code)]
#[path = "../../../tls-passthrough/tests/relay/hellos.rs"]
mod hellos;
mod idle_connections;
mod inherited;
mod lookup;
mod open_requests;
mod passthrough;
mod pki;
mod ports;
mod probe_tls;
mod probes;
mod request_limits;
mod requests;
mod retries;
mod settings;
mod support;
mod tls;
mod unreachable;
