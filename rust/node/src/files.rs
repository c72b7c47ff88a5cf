//! File system helpers for a node's directories.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use waypost_platform::files::{ReplaceOptions, replace_file};

/// Maps [`io::ErrorKind::NotFound`] to `Ok(None)`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Atomically writes a file that belongs to its directory's owner, even if root calls this.
pub fn write_state_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let options = ReplaceOptions {
        mode,
        inherit_owner: true,
        // The cluster's storage recognizes temporary files by this prefix.
        temporary_name: Some("draft.import"),
    };
    replace_file(path, contents, options)
}

/// Creates the directory `path` with mode 0700, and any missing parents with mode 0755.
pub fn create_owner_only_directory(path: &Path) -> io::Result<()> {
    // A daemonized master has no umask, so the parents need an explicit mode too.
    let create = |path, mode| DirBuilder::new().mode(mode).recursive(true).create(path);
    create(path.parent().unwrap_or(path), 0o755).and_then(|()| create(path, 0o700))
}
