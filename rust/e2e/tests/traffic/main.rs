//! Client traffic through a real nginx node. Every requested route has a loopback target.

mod headers;
#[path = "../../../tls-passthrough/tests/relay/hellos.rs"]
mod hellos;
mod host_routing;
mod logs;
mod origin_errors;
mod pages;
mod passthrough;
mod port_80;
mod streaming;
mod support;
mod tls;
