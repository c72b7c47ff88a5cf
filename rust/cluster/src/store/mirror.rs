//! Mirrors: a second copy of a state file, from which a corrupt or missing one is restored.
//!
//! A mirror is synced before anything relies on its primary file, so either may replace the other.

use std::io;

use bytes::Bytes;

use super::{TEMPORARY_PREFIX, envelope};
use crate::disk::Disk;
use crate::error::ReplicaError;

/// Feature level 0 does not update mirrors, and deletes every `draft.*` file when it starts. With
/// this prefix, a downgrade leaves no stale mirror for a later upgrade to trust.
const MIRROR_PREFIX: &str = "draft.mirror.";

/// The name of the mirror of the file `primary_name`.
pub fn get_mirror_name(primary_name: &str) -> String {
    format!("{MIRROR_PREFIX}{primary_name}")
}

pub fn is_mirror(name: &str) -> bool {
    name.starts_with(MIRROR_PREFIX)
}

/// The name of the file that `name` mirrors, or else `name`.
pub fn get_primary_name(name: &str) -> &str {
    name.strip_prefix(MIRROR_PREFIX).unwrap_or(name)
}

/// A pending copy of a valid file over the other file of its pair.
pub struct Repair {
    source_name: String,
    target_name: String,
    /// The target's error, unless a crash explains the difference.
    cause: Option<ReplicaError>,
}

impl Repair {
    pub fn update_mirror(primary_name: &str) -> Self {
        Self {
            source_name: primary_name.to_owned(),
            target_name: get_mirror_name(primary_name),
            cause: None,
        }
    }

    pub fn restore_primary(
        primary_name: &str,
        source_name: String,
        cause: Option<ReplicaError>,
    ) -> Self {
        Self {
            source_name,
            target_name: primary_name.to_owned(),
            cause,
        }
    }

    pub fn apply(&self, disk: &dyn Disk) -> Result<(), ReplicaError> {
        let temporary_name = format!("{TEMPORARY_PREFIX}repair");
        let bytes = disk.open(&self.source_name)?.read_all()?;
        envelope::write_synced(disk, &temporary_name, &bytes)?;
        disk.rename(&temporary_name, &self.target_name)?;
        disk.sync()?;
        if let Some(cause) = &self.cause {
            let (source, target) = (&self.source_name, &self.target_name);
            log::error!("{cause}; restored {target} from {source}");
        }
        Ok(())
    }
}

/// `None` if the file does not exist.
pub fn read_if_present(disk: &dyn Disk, name: &str) -> Result<Option<Vec<u8>>, ReplicaError> {
    match disk.open(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => Ok(Some(file?.read_all()?)),
    }
}

pub fn read_required(disk: &dyn Disk, name: &str) -> Result<Vec<u8>, ReplicaError> {
    read_if_present(disk, name)?.ok_or_else(|| ReplicaError::corruption(name, "it is missing"))
}

/// Decodes the file `name`, or else its mirror, and adds to `repairs` what makes the two equal.
/// `None` if neither exists.
pub fn read_mirrored<T>(
    disk: &dyn Disk,
    name: &str,
    repairs: &mut Vec<Repair>,
    decode: impl Fn(Bytes) -> Result<T, ReplicaError>,
) -> Result<Option<T>, ReplicaError> {
    let mirror_name = get_mirror_name(name);
    let mirror = read_if_present(disk, &mirror_name).ok().flatten();
    let primary = read_if_present(disk, name);
    let error = match primary {
        Ok(None) if mirror.is_none() => return Ok(None),
        Ok(None) => ReplicaError::corruption(name, "it is missing"),
        Ok(Some(bytes)) => {
            let is_mirror_current = mirror.as_ref() == Some(&bytes);
            match decode(bytes.into()) {
                Ok(value) => {
                    repairs.extend((!is_mirror_current).then(|| Repair::update_mirror(name)));
                    return Ok(Some(value));
                }
                Err(newer @ ReplicaError::NewerVersion(_)) => return Err(newer),
                Err(error) => error,
            }
        }
        Err(error) => error,
    };
    match mirror.map(|bytes| decode(bytes.into())) {
        Some(Ok(value)) => {
            repairs.push(Repair::restore_primary(name, mirror_name, Some(error)));
            Ok(Some(value))
        }
        Some(Err(newer @ ReplicaError::NewerVersion(_))) => Err(newer),
        _ => Err(error),
    }
}

fn get_temporary_mirror_name(temporary_name: &str) -> String {
    format!("{temporary_name}.mirror")
}

/// Writes and syncs a file and its mirror under temporary names, or neither.
pub fn write_temporary_pair(disk: &dyn Disk, name: &str, bytes: &[u8]) -> Result<(), ReplicaError> {
    envelope::write_synced(disk, name, bytes)?;
    envelope::write_synced(disk, &get_temporary_mirror_name(name), bytes)
        .inspect_err(|_| drop(disk.remove(name)))
}

/// A crash leaves each file of the pair in its old or its new version, and both versions are valid
/// until this returns.
pub fn rename_temporary_pair(disk: &dyn Disk, from: &str, to: &str) -> Result<(), ReplicaError> {
    disk.rename(from, to)?;
    disk.rename(&get_temporary_mirror_name(from), &get_mirror_name(to))?;
    Ok(disk.sync()?)
}

pub fn remove_temporary_pair(disk: &dyn Disk, name: &str) -> Result<(), ReplicaError> {
    disk.remove(name)?;
    Ok(disk.remove(&get_temporary_mirror_name(name))?)
}
