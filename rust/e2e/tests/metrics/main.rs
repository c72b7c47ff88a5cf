//! Traffic counters, health and `/metrics`, through real nginx nodes and a real Prometheus.

mod cluster;
mod names;
mod prometheus;
mod requests;
mod scrape;
mod support;

#[allow(dead_code, unused_imports)]
#[path = "../applications/support.rs"]
mod applications;
#[allow(dead_code)]
#[path = "../credentials/support.rs"]
mod credentials;
#[allow(dead_code)]
#[path = "../../../tls-passthrough/tests/relay/hellos.rs"]
mod hellos;
#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
#[allow(dead_code)]
#[path = "../traffic/support.rs"]
mod traffic;
