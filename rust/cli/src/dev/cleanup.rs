//! A second process that cleans up after `waypost dev`, however that exits. nginx is a daemon, and
//! would outlive a SIGKILL or a panic.

use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};

use super::nginx;

/// The processes and directories that a run creates.
#[derive(clap::Args, Clone)]
pub struct CleanupTargets {
    /// The directories of the servers to stop
    #[arg(long = "cleanup-server-dir", hide = true)]
    pub server_dirs: Vec<PathBuf>,
    /// The directories to remove
    #[arg(long = "cleanup-temporary-dir", hide = true)]
    pub temporary_dirs: Vec<PathBuf>,
}

impl CleanupTargets {
    pub fn clean_up(&self) {
        nginx::stop_all(&self.server_dirs);
        for directory in &self.temporary_dirs {
            fs::remove_dir_all(directory).ok();
        }
    }
}

pub fn wait_for_end_of_input() {
    io::copy(&mut io::stdin(), &mut io::sink()).ok();
}

/// Waits for the cleanup process of an earlier run in `dir`, which would stop the new servers too.
pub fn acquire_lock(dir: &Path) -> Result<File> {
    let lock = File::create(dir.join("cleanup.lock"))?;
    lock.lock()?;
    Ok(lock)
}

/// Cleans up when its standard input closes, which the kernel does when this process exits.
pub struct CleanupProcess {
    targets: CleanupTargets,
    process: Child,
    _input: PipeWriter,
}

impl CleanupProcess {
    pub fn start(targets: CleanupTargets, lock: File) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("dev");
        for server_dir in &targets.server_dirs {
            command.arg("--cleanup-server-dir").arg(server_dir);
        }
        for directory in &targets.temporary_dirs {
            command.arg("--cleanup-temporary-dir").arg(directory);
        }
        let (reader, _input) = io::pipe()?;
        // A separate process group, so that it survives a signal to the whole job.
        command.stdin(reader).stdout(lock).process_group(0);
        Ok(Self {
            process: command
                .spawn()
                .context("cannot start the cleanup process")?,
            targets,
            _input,
        })
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        self.targets.clean_up();
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
