//! Atomic file replacement: a reader sees either the old contents or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

/// How [`replace_file`] creates the new file.
#[derive(Clone, Copy, Debug)]
pub struct ReplaceOptions {
    /// Permission bits, to which the umask does not apply.
    pub mode: u32,
    /// Whether the directory's owner becomes the file's owner, if this process may change that.
    pub inherit_owner: bool,
    /// A fixed name for the temporary file, which replaces any that a crash left behind.
    /// `None` selects a random hidden name, which allows concurrent writers.
    pub temporary_name: Option<&'static str>,
}

impl ReplaceOptions {
    pub const fn with_mode(mode: u32) -> Self {
        Self {
            mode,
            inherit_owner: false,
            temporary_name: None,
        }
    }
}

/// Atomically and durably creates or replaces the file at `path`, whose directory must exist.
///
/// A symbolic link at `path` or at the temporary name is replaced, never followed, so root can
/// call this in a directory that another user owns.
pub fn replace_file(path: &Path, contents: &[u8], options: ReplaceOptions) -> io::Result<()> {
    let directory_path = path
        .parent()
        .filter(|parent| !parent.is_empty())
        .unwrap_or(Path::new("."));
    let directory = File::open(directory_path)?;
    let mut builder = tempfile::Builder::new();
    if let Some(name) = options.temporary_name {
        fs::remove_file(directory_path.join(name)).ok();
        builder.prefix(name).rand_bytes(0);
    }
    // Created with `O_EXCL` and mode 0600, and removed if a later step fails.
    let temporary = builder.tempfile_in(directory_path)?;
    let mut file = temporary.as_file();
    file.set_permissions(Permissions::from_mode(options.mode))?;
    if options.inherit_owner {
        fchown(file, Some(directory.metadata()?.uid()), None).ok();
    }
    file.write_all(contents)?;
    file.sync_all()?;
    temporary.persist(path)?;
    directory.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn replaces_symbolic_links_without_following_them() {
        let directory = tempfile::tempdir().unwrap();
        let [path, temporary, target] =
            ["file", "temporary", "target"].map(|name| directory.path().join(name));
        fs::write(&target, "unchanged").unwrap();
        symlink(&target, &path).unwrap();
        symlink(&target, &temporary).unwrap();
        let options = ReplaceOptions {
            temporary_name: Some("temporary"),
            ..ReplaceOptions::with_mode(0o666)
        };

        replace_file(&path, b"new", options).unwrap();

        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(path.symlink_metadata().unwrap().mode() & 0o777, 0o666);
        assert_eq!(fs::read(&target).unwrap(), b"unchanged");
        assert!(temporary.symlink_metadata().is_err());
    }

    #[test]
    fn removes_the_temporary_file_when_the_rename_fails() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("subdirectory");
        fs::create_dir(&path).unwrap();

        replace_file(&path, b"new", ReplaceOptions::with_mode(0o600)).unwrap_err();

        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}
