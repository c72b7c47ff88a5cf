//! The end-to-end test harness: starts real nginx nodes with `waypost dev`, and sends them API
//! requests and client traffic.

mod cluster;
mod disk;
mod http;
mod node;
mod origin;
pub mod process;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Ports, ZONE, format_site_host};
pub use disk::SmallDisk;
pub use http::Response;
pub use node::Node;
pub use origin::{Connection, Origin, Request};

/// The timeout of every wait. It is long because only a failing test reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn get_repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .canonicalize()
        .unwrap()
}

/// Returns a command for the `waypost` binary that `make build` produces.
pub fn build_waypost_command() -> std::process::Command {
    std::process::Command::new(get_repository_root().join("target/release/waypost"))
}

#[track_caller]
pub fn wait_for<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            Instant::now() < deadline,
            "timed out waiting for {description}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}
