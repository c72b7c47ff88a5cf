//! Checks the run directory and the cache directory.
//!
//! A worker cannot repair the run directory: only the master can replace nginx's listeners, and an
//! unprivileged worker can neither signal it nor create the directory. A reload does both.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use waypost_config::Socket;
use waypost_node::Setup;
use waypost_node::files::{create_owner_only_directory, ignore_not_found};
use waypost_shm::{ControlBlock, TableId};

use crate::control_thread::ControlContext;

/// A file must be missing in this many consecutive checks, since the master removes its sockets
/// shortly before a worker learns that it must exit.
const FAILED_CHECKS_MIN: u32 = 4;
const RELOAD_HINT: &str = "run `waypost configure`, or reload nginx, to recreate it";

pub struct DirectoryMonitor {
    setup: Arc<Setup>,
    control_block: Arc<ControlBlock>,
    /// The files that must not be replaced, each with its inode when the worker started.
    required_files: Vec<(PathBuf, Option<u64>)>,
    failed_check_count: u32,
    /// This worker's value for `ControlBlock::run_dir_report`: a reload's tag, and then a pid.
    report: u64,
    has_cache: bool,
    is_cache_problem_logged: bool,
}

/// `Ok(None)` if `path` does not exist.
fn read_inode(path: &Path) -> io::Result<Option<u64>> {
    ignore_not_found(path.metadata().map(|metadata| metadata.ino()))
}

impl DirectoryMonitor {
    pub fn new(context: &ControlContext, listener_paths: &[PathBuf]) -> Self {
        let (local, pid) = (&context.setup.config.local, std::process::id());
        let find_listener =
            |socket| Some(local.get_socket_path(socket)).filter(|it| listener_paths.contains(it));
        // nginx passes connections to its other listeners without using their files.
        let paths = [
            find_listener(Socket::CacheFill),
            find_listener(Socket::Domains),
            Some(local.get_socket_path(Socket::Relay(&pid.to_string()))),
            Some(context.control_block.get_path()),
        ];
        let add_inode = |path: PathBuf| {
            let inode = read_inode(&path).ok().flatten();
            (path, inode)
        };
        let reload_id = u64::from_str_radix(&context.setup.reload_id, 16).unwrap_or_default();
        Self {
            setup: context.setup.clone(),
            control_block: context.control_block.clone(),
            required_files: paths.into_iter().flatten().map(add_inode).collect(),
            failed_check_count: 0,
            report: reload_id << 32 | u64::from(pid),
            has_cache: find_listener(Socket::CacheFill).is_some(),
            is_cache_problem_logged: false,
        }
    }

    /// Repairs what it can, and returns a remaining problem with its fix.
    pub fn check(&mut self) -> Option<String> {
        let cache_problem = self.check_cache_dir();
        self.check_run_dir().or(cache_problem)
    }

    fn get_owner_pid(&self) -> u64 {
        self.control_block.owner_pid().load(Ordering::Acquire)
    }

    fn find_deleted_file(&self) -> Option<PathBuf> {
        let replaced = self.required_files.iter().find(|(path, expected)| {
            read_inode(path).is_ok_and(|inode| inode.is_none() || inode != *expected)
        });
        if let Some((path, _)) = replaced {
            return Some(path.clone());
        }
        // Each owner creates these itself.
        if self.get_owner_pid() == 0 {
            return None;
        }
        [Socket::ApiRequests, Socket::PeerConnections]
            .map(|socket| self.setup.get_owner_socket_path(socket))
            .into_iter()
            .find(|path| matches!(read_inode(path), Ok(None)))
            .or_else(|| self.control_block.find_deleted_segment(TableId::Routes))
    }

    /// One worker's finding is shared with the others of its reload, and logged once.
    fn check_run_dir(&mut self) -> Option<String> {
        let format_problem = |setup: &Setup| {
            format!(
                "the run directory {}, or a file in it, was deleted: {RELOAD_HINT}",
                setup.config.local.run_dir.display()
            )
        };
        let (shared, report) = (self.control_block.run_dir_report(), self.report);
        let is_from_this_reload = |other: u64| other != 0 && other >> 32 == report >> 32;
        if let Some(path) = self.find_deleted_file() {
            self.failed_check_count = self.failed_check_count.saturating_add(1);
            let claim = |other| (!is_from_this_reload(other)).then_some(report);
            if self.failed_check_count >= FAILED_CHECKS_MIN
                && (shared.try_update(Ordering::AcqRel, Ordering::Acquire, claim)).is_ok()
            {
                let name = path.file_name().unwrap_or_default().display();
                log::error!("{} ({name} is missing)", format_problem(&self.setup));
            }
        } else if std::mem::take(&mut self.failed_check_count) > 0 {
            (shared.compare_exchange(report, 0, Ordering::AcqRel, Ordering::Acquire)).ok();
        }
        is_from_this_reload(shared.load(Ordering::Acquire)).then(|| format_problem(&self.setup))
    }

    /// nginx recreates the subdirectories itself, and treats a deleted entry as a miss.
    fn check_cache_dir(&mut self) -> Option<String> {
        if !self.has_cache {
            return None;
        }
        let directory = &self.setup.config.local.cache_dir;
        let name = directory.display();
        let problem = match access(directory, AccessFlags::W_OK | AccessFlags::X_OK) {
            Ok(()) => None,
            Err(Errno::ENOENT) if create_owner_only_directory(directory).is_ok() => {
                log::warn!("the cache directory {name} was deleted, and has been recreated");
                None
            }
            Err(Errno::ENOENT) => Some(format!(
                "the cache directory {name} was deleted, so nothing is cached: {RELOAD_HINT}"
            )),
            Err(Errno::EACCES) => Some(format!(
                "the cache directory {name} is not writable by nginx's workers, so nothing is \
                 cached: run `waypost configure`, or reload nginx, to give it to their user"
            )),
            Err(error) => Some(format!(
                "the cache directory {name} cannot be used ({}), so nothing is cached: repair it, \
                 or set another waypost.cache_dir",
                error.desc()
            )),
        };
        // Every worker finds this problem, so only the owner logs it.
        let is_owner = self.get_owner_pid() == u64::from(std::process::id());
        let loggable = problem.as_ref().filter(|_| is_owner);
        if !std::mem::replace(&mut self.is_cache_problem_logged, loggable.is_some())
            && let Some(problem) = loggable
        {
            log::error!("{problem}");
        }
        problem
    }
}
