//! Keeps private keys from other processes of the workers' user, such as PHP.
//!
//! Files that hold keys are under `private`, a directory that only root can enter. nginx's master
//! opens the directories in it, and workers reach those through the descriptors that they inherit.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

const ROOT_ONLY_NAME: &str = "private";
/// The subdirectory for the state, or for shared memory and the owner's sockets.
pub const FILES: &str = "files";
/// The subdirectory for API request bodies that nginx spools to disk.
pub const BODIES: &str = "bodies";

/// An open subdirectory of `private`.
pub struct PrivateDirectory {
    _descriptor: File,
    path: PathBuf,
}

fn format_descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Follows no symbolic link, since the workers' user owns the parent.
fn open_or_create(path: &Path) -> io::Result<File> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
    File::options()
        .read(true)
        .custom_flags(flags.bits())
        .open(path)
}

/// The path by which root reaches the subdirectory `name`.
pub fn get_path(parent: &Path, name: &str) -> PathBuf {
    parent.join(ROOT_ONLY_NAME).join(name)
}

pub fn is_subdirectory(path: &Path) -> bool {
    path.ends_with(get_path("".as_ref(), FILES))
}

impl PrivateDirectory {
    /// For root: opens `parent/private/name`, creating it if necessary.
    pub fn open(parent: &Path, name: &str) -> Result<Self> {
        let root_only_path = parent.join(ROOT_ONLY_NAME);
        let open = || {
            let root_only = open_or_create(&root_only_path)?;
            let metadata = root_only.metadata()?;
            // Not repaired, since whoever replaced it may still hold a descriptor inside it.
            ensure!(
                metadata.uid() == 0 && metadata.mode() & 0o077 == 0,
                "it holds private keys, so it must belong to root and have mode 0700"
            );
            let descriptor = open_or_create(&format_descriptor_path(&root_only).join(name))?;
            // The parent restricts access, so this mode works for any worker user.
            descriptor.set_permissions(fs::Permissions::from_mode(0o777))?;
            root_only.sync_all()?;
            File::open(parent)?.sync_all()?;
            Ok(descriptor)
        };
        let descriptor =
            open().with_context(|| format!("cannot use {}", root_only_path.display()))?;
        Ok(Self {
            path: format_descriptor_path(&descriptor),
            _descriptor: descriptor,
        })
    }

    /// Valid in this process and in those that it forks.
    pub fn path(&self) -> &Path {
        &self.path
    }
}
