//! The owner's unix sockets.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

/// How long a socket stays open after shutdown, for a worker that has just read `owner_pid`.
pub const LINGER_TIMEOUT: Duration = Duration::from_millis(50);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Listens on `path`, atomically replacing the previous owner's socket.
pub fn bind_listener(path: &Path) -> Result<UnixListener> {
    let temporary_path = path.with_extension("new");
    fs::remove_file(&temporary_path).ok();
    UnixListener::bind(&temporary_path)
        .and_then(|listener| fs::rename(&temporary_path, path).map(|()| listener))
        .with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn accept_connection(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            // With no free descriptor the listener stays readable, so an immediate retry would spin.
            Err(_) => sleep(ACCEPT_RETRY_INTERVAL).await,
        }
    }
}
