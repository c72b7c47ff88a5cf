//! Where a node's state is: in `waypost.state_dir` itself, or in its private directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use waypost_cluster::{IDENTITY_FILE, encode_relocation_marker};
use waypost_platform::generate_random_u64;

use crate::files::write_state_file;
use crate::private_directory::{self, FILES, PrivateDirectory};

/// How the names of state files start. An operator's own files in `state_dir` are left alone.
const STATE_FILE_PREFIXES: [&str; 8] = [
    IDENTITY_FILE,
    "snapshot",
    "log.",
    "seed",
    "draft.",
    "damaged.",
    "jwks.json",
    "restore-refused",
];
/// The subdirectory in which the copies are completed before they replace anything.
const STAGING_DIRECTORY: &str = "staging";

fn list_state_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        let has_prefix = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if entry.file_type()?.is_file() && STATE_FILE_PREFIXES.iter().any(has_prefix) {
            names.push(name.into());
        }
    }
    Ok(names)
}

fn has_marker(state_dir: &Path) -> bool {
    fs::read(state_dir.join(IDENTITY_FILE)).is_ok_and(|bytes| bytes == encode_relocation_marker())
}

/// Whether `state_dir` itself holds state that has yet to move into `private_dir`.
fn needs_migration(state_dir: &Path, private_dir: &Path) -> io::Result<bool> {
    let names = list_state_files(state_dir)?;
    if names.is_empty() || has_marker(state_dir) {
        return Ok(false);
    }
    // An identity file with no other may be a corrupt marker, which must not replace the state.
    Ok(names != [Path::new(IDENTITY_FILE)] || list_state_files(private_dir)?.is_empty())
}

/// Whether `private_dir` is the one to use. Once it holds state that never changes, so the workers'
/// user cannot redirect later keys to `state_dir` by planting files there.
pub fn is_state_private(state_dir: &Path, private_dir: &Path) -> bool {
    // The marker also gives a user who is not root an error, instead of the marker's contents.
    has_marker(state_dir)
        || private_dir.join(IDENTITY_FILE).exists()
        || (private_dir.is_dir()
            && needs_migration(state_dir, private_dir).is_ok_and(|is_needed| !is_needed))
}

/// The directory in which root finds the state of the node that has `state_dir`.
pub fn locate_state(state_dir: &Path) -> PathBuf {
    let private_dir = private_directory::get_path(state_dir, FILES);
    if is_state_private(state_dir, &private_dir) {
        private_dir
    } else {
        state_dir.into()
    }
}

/// As [`locate_state`], for a command that is about to store keys, perhaps before nginx's first start.
pub fn locate_state_for_writing(state_dir: &Path) -> anyhow::Result<PathBuf> {
    if geteuid().is_root()
        && state_dir
            .metadata()
            .is_ok_and(|metadata| metadata.uid() != 0)
    {
        PrivateDirectory::open(state_dir, FILES)?;
    }
    Ok(locate_state(state_dir))
}

/// For a new owner: moves any state in `state_dir` into `private_dir`. Until the marker replaces
/// the identity, `state_dir` stays authoritative, so an interrupted move starts again.
pub fn migrate_state(state_dir: &Path, private_dir: &Path) -> io::Result<()> {
    if needs_migration(state_dir, private_dir)? {
        let lock = File::open(state_dir)?;
        lock.try_lock()?;
        let (names, staging) = (
            list_state_files(state_dir)?,
            private_dir.join(STAGING_DIRECTORY),
        );
        fs::remove_dir_all(&staging).ok();
        fs::create_dir(&staging)?;
        copy_files(&names, state_dir, &staging)
            .inspect_err(|_| drop(fs::remove_dir_all(&staging)))?;
        archive_outdated_files(private_dir)?;
        move_files(&names, &staging, private_dir)?;
        fs::remove_dir(&staging)?;
        log::info!(
            "moved the state in {} to its private directory",
            state_dir.display()
        );
    }
    if !has_marker(state_dir) {
        write_state_file(
            &state_dir.join(IDENTITY_FILE),
            &encode_relocation_marker(),
            0o600,
        )?;
    }
    for name in list_state_files(state_dir)? {
        let (original, copy) = (state_dir.join(&name), private_dir.join(&name));
        if name == *IDENTITY_FILE {
            continue;
        } else if fs::read(&original)
            .is_ok_and(|bytes| fs::read(copy).is_ok_and(|copied| copied == bytes))
        {
            fs::remove_file(original)?;
        } else {
            log::warn!(
                "{} is not used, since the state is in the private directory",
                original.display()
            );
        }
    }
    Ok(())
}

/// The identity moves last, so a directory that has it is complete.
fn move_files(names: &[PathBuf], source: &Path, destination: &Path) -> io::Result<()> {
    let (identity, others): (Vec<_>, Vec<_>) =
        names.iter().partition(|name| *name == IDENTITY_FILE);
    for name in others.into_iter().chain(identity) {
        fs::rename(source.join(name), destination.join(name))?;
    }
    File::open(destination)?.sync_all()
}

/// A rename would leave each file readable to a process that already has it open.
fn copy_files(names: &[PathBuf], source: &Path, destination: &Path) -> io::Result<()> {
    for name in names {
        let mut options = File::options();
        let mut copy = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(destination.join(name))?;
        io::copy(&mut File::open(source.join(name))?, &mut copy)?;
        copy.sync_all()?;
    }
    File::open(destination)?.sync_all()
}

/// Moves outdated files, from an interrupted migration or from before a downgrade, to a
/// subdirectory.
fn archive_outdated_files(directory: &Path) -> io::Result<()> {
    let names = list_state_files(directory)?;
    if names.is_empty() {
        return Ok(());
    }
    let subdirectory = format!("superseded.{:016x}", generate_random_u64());
    log::warn!("keeping the private directory's earlier files in {subdirectory}");
    let destination = directory.join(subdirectory);
    fs::create_dir(&destination)?;
    move_files(&names, directory, &destination)
}
