//! The client information that origins receive, directly and behind a load balancer or CDN.

mod header_limit;
mod hop_by_hop;
mod hosts;
mod overlay;
mod proxy_protocol;
mod support;
mod trusted_proxies;
mod url_headers;

#[allow(dead_code)]
#[path = "../../../tls-passthrough/tests/relay/hellos.rs"]
mod hellos;
#[allow(dead_code)]
#[path = "../traffic/support.rs"]
mod traffic;
