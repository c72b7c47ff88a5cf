//! Bootstrap state: a backup or an import, staged in the state directory until a cluster has
//! accepted or rejected it.
//!
//! A node with no state bootstraps its cluster from it. A member of an empty cluster proposes it as
//! a write. So it is never lost to an empty cluster, and never replaces existing data.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use waypost_cluster::{
    BootstrapState, ReplicaError, StateDirectory, get_mirror_name, has_state_files,
};
use waypost_config::Config;

use crate::files::{create_owner_only_directory, ignore_not_found, write_state_file};
use crate::private_directory;

/// The node's status while its empty cluster applies the bootstrap state.
pub const IN_PROGRESS_STATUS: &str = "giving this node's backup or import to its empty cluster";
/// World-readable, since nginx may be about to transfer the private directory to the workers' user.
const FILE_MODE: u32 = 0o644;

pub fn get_path(config: &Config) -> PathBuf {
    config.local.state_dir.join(BootstrapState::FILE_NAME)
}

fn get_mirror_path(config: &Config) -> PathBuf {
    config
        .local
        .state_dir
        .join(get_mirror_name(BootstrapState::FILE_NAME))
}

pub fn is_bootstrap_file(name: &str) -> bool {
    name == BootstrapState::FILE_NAME || name == get_mirror_name(BootstrapState::FILE_NAME)
}

/// Removes the mirror first, since a remaining mirror would restore the primary file.
pub fn remove_files(config: &Config) -> io::Result<()> {
    ignore_not_found(fs::remove_file(get_mirror_path(config)))?;
    fs::remove_file(get_path(config))
}

/// The file that holds the reason why the last backup was not restored.
pub fn get_rejection_path(config: &Config) -> PathBuf {
    config.local.state_dir.join("restore-refused")
}

/// Stages `state` for the node, whether or not it is running, replacing any staged state.
pub fn stage_state(config: &Config, state: &BootstrapState) -> Result<()> {
    let directory = &config.local.state_dir;
    let write = || {
        create_owner_only_directory(directory)?;
        if !private_directory::is_subdirectory(directory) {
            fs::set_permissions(directory, Permissions::from_mode(0o700))?;
        }
        ignore_not_found(fs::remove_file(get_rejection_path(config)))?;
        // The node may consume and remove the primary file as soon as it exists, so the mirror is
        // written first.
        let bytes = state.encode().1;
        write_state_file(&get_mirror_path(config), &bytes, FILE_MODE)?;
        write_state_file(&get_path(config), &bytes, FILE_MODE)
            .inspect_err(|_| drop(fs::remove_file(get_mirror_path(config))))
    };
    write().with_context(|| format!("cannot write to {}", directory.display()))
}

fn read_state_file(path: &Path) -> Result<Option<BootstrapState>> {
    match ignore_not_found(fs::read(path))? {
        Some(bytes) => BootstrapState::decode(bytes.into())?
            .context("it is not a backup")
            .map(Some),
        None => Ok(None),
    }
}

pub fn read_staged_state(config: &Config) -> Result<Option<BootstrapState>> {
    let state = read_state_file(&get_path(config)).or_else(|error| {
        let is_newer = matches!(error.downcast_ref(), Some(ReplicaError::NewerVersion(_)));
        match read_state_file(&get_mirror_path(config)) {
            Ok(Some(state)) if !is_newer => Ok(Some(state)),
            _ => Err(error),
        }
    });
    state.with_context(|| format!("cannot use {}", get_path(config).display()))
}

/// For the master: installs the staged state as the snapshot of a node that has no state.
pub fn install_staged_state(config: &Config) -> Result<()> {
    let directory = &config.local.state_dir;
    if !get_path(config).exists()
        && let Ok(Some(state)) = read_state_file(&get_mirror_path(config))
    {
        write_state_file(&get_path(config), &state.encode().1, FILE_MODE)?;
    }
    if has_state_files(&StateDirectory(directory.clone()))? {
        return Ok(());
    }
    read_staged_state(config)?.map_or(Ok(()), |state| write_snapshot(config, &state).map(drop))
}

/// Returns the file's path and bytes.
pub fn write_snapshot(config: &Config, state: &BootstrapState) -> Result<(PathBuf, Vec<u8>)> {
    let (name, bytes) = state.encode();
    let path = config.local.state_dir.join(name);
    write_state_file(&path, &bytes, FILE_MODE)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok((path, bytes))
}
