//! Small JSON files with mode 0600, which outlive an authenticator.
//!
//! They are caches: a failure costs a warning and some repeated work.

use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use waypost_platform::files::{ReplaceOptions, replace_file};

pub async fn load_json<T: DeserializeOwned + Send + 'static>(path: &Path) -> Option<T> {
    let source = path.to_owned();
    let read = move || -> io::Result<T> { Ok(serde_json::from_slice(&std::fs::read(source)?)?) };
    match spawn_blocking(read).await.ok()? {
        Ok(value) => return Some(value),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        // Only the kind: a parser's message may quote the content.
        Err(error) => log::warn!("ignoring {path:?}: {}", error.kind()),
    }
    None
}

pub async fn store_json(path: &Path, value: impl Serialize + Send + 'static) {
    let target = path.to_owned();
    let write = move || {
        replace_file(
            &target,
            &serde_json::to_vec(&value)?,
            ReplaceOptions::with_mode(0o600),
        )
    };
    if let Ok(Err(error)) = spawn_blocking(write).await {
        log::warn!("cannot write {path:?}: {error}");
    }
}
