//! Reading and atomically replacing files.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use waypost_platform::files::{ReplaceOptions, replace_file};

use crate::exit::ExitStatus;

pub struct File {
    pub path: PathBuf,
    pub contents: String,
    pub mode: u32,
}

impl File {
    pub fn public(path: PathBuf, contents: impl Into<String>) -> Self {
        Self {
            path,
            contents: contents.into(),
            mode: 0o644,
        }
    }

    pub fn private(path: PathBuf, contents: impl Into<String>) -> Self {
        Self {
            mode: 0o600,
            ..Self::public(path, contents)
        }
    }

    /// Returns `None` if `path` does not exist.
    fn read(path: &Path) -> Result<Option<Self>> {
        let read = fs::read_to_string(path).and_then(|contents| {
            Ok(Self {
                path: path.into(),
                contents,
                mode: path.metadata()?.permissions().mode() & 0o777,
            })
        });
        match read {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .map(Some)
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn write(&self) -> Result<()> {
        write_atomically(&self.path, self.contents.as_bytes(), self.mode)
    }
}

pub fn write_atomically(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let dir = path.parent().context("it has no parent directory")?;
        fs::create_dir_all(dir)?;
        Ok(replace_file(
            &path,
            contents,
            ReplaceOptions::with_mode(mode),
        )?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Like [`write_atomically`], but for a user-supplied `path`, where `-` is standard output.
pub fn write_output(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let reject = |cause| {
        Err(ExitStatus::BadInput.with_message(format!("cannot write {}: {cause}", path.display())))
    };
    if path == "-" {
        return crate::output::write_stdout(|out| out.write_all(contents));
    }
    // Renaming onto `/dev/stdout` would replace the device.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) || path.starts_with("/dev/stdout")
    {
        return reject("it is not a regular file; name one, or give - for standard output");
    }
    // Creating the directory would hide a typo, or a volume that is not mounted.
    if !std::path::absolute(path)?
        .parent()
        .is_some_and(Path::is_dir)
    {
        return reject("its directory does not exist");
    }
    write_atomically(&path.canonicalize().unwrap_or(path.into()), contents, mode)
}

/// Reads a user-supplied `path`, where `-` is standard input.
pub fn read_input(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = if path == "-" {
        std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        fs::read(path)
    };
    read.map_err(|error| {
        ExitStatus::BadInput.with_message(format!("cannot read {}: {error}", path.display()))
    })
}

/// Whether anyone other than its owner has access to the file at `path`.
pub fn is_accessible_to_others(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.permissions().mode() & 0o077 != 0)
}

/// The previous contents of some paths, so that writes to them can be undone.
pub struct Backup(Vec<(PathBuf, Option<File>)>);

impl Backup {
    pub fn capture(files: &[File]) -> Result<Self> {
        let read_previous = |file: &File| Ok((file.path.clone(), File::read(&file.path)?));
        files
            .iter()
            .map(read_previous)
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Continues after an error, and returns the first one.
    pub fn restore(&self) -> Result<()> {
        let mut result = Ok(());
        for (path, old) in &self.0 {
            result = result.and(match old {
                // Skips unchanged files, since rewriting them could fail on a full disk.
                Some(old)
                    if fs::read(path).is_ok_and(|current| current == old.contents.as_bytes()) =>
                {
                    Ok(())
                }
                Some(old) => old.write(),
                None if path.exists() => fs::remove_file(path)
                    .with_context(|| format!("cannot remove {}", path.display())),
                None => Ok(()),
            });
        }
        result
    }
}
