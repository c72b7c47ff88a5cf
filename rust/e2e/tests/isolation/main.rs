//! Each kind of bad tenant beside a good one, which must get no error. The node has its shipped limits.

mod background_tasks;
mod connections;
#[allow(dead_code)]
#[path = "../origins/dns_server.rs"]
mod dns_server;
mod fixture;
#[allow(dead_code)]
#[path = "../../../tls-passthrough/tests/relay/hellos.rs"]
mod hellos;
#[allow(dead_code)]
#[path = "../origins/support.rs"]
mod support;
mod timeouts;
