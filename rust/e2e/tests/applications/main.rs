//! Applications, their cache and pages, storage and certificates, through real nginx nodes.

mod api;
mod cache;
mod cache_fill;
mod certificates;
mod chains;
mod cookies;
mod fields;
mod guide;
mod pages;
mod purge;
mod rules;
mod stale;
mod storage;
mod support;
mod uncacheable;

#[allow(dead_code)]
#[path = "../credentials/support.rs"]
mod credentials;
#[allow(dead_code)]
#[path = "../../../auth/tests/authenticator/signer.rs"]
mod signer;
#[allow(dead_code)]
#[path = "../traffic/support.rs"]
mod traffic;
