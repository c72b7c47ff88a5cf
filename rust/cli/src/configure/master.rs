//! A running nginx master. SIGHUP has no response, so the result of a reload is read from /proc.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const HANGUP_BIT: u64 = 1 << (Signal::SIGHUP as u64 - 1);

#[derive(Clone, Copy)]
pub struct Master(pub i32);

#[derive(Debug, thiserror::Error)]
#[error("nginx rejected the reload, and keeps its old config:\n{0}")]
pub struct ReloadRejected(String);

fn read_process_title(pid: i32) -> String {
    let arguments = Process::new(pid).and_then(|process| process.cmdline());
    arguments.unwrap_or_default().join(" ")
}

/// A worker that is shutting down has a different process title.
fn is_active_worker(pid: i32) -> bool {
    read_process_title(pid).trim_end() == "nginx: worker process"
}

impl Master {
    /// Checks the process title, since a stale pid file may name a pid that has been reused.
    pub fn from_pid_file(pid_file: &Path) -> Option<Self> {
        let pid = fs::read_to_string(pid_file).ok()?.trim().parse().ok()?;
        read_process_title(pid)
            .starts_with("nginx: master process")
            .then_some(Self(pid))
    }

    pub fn uses_conf_file(self, conf_file: &Path) -> bool {
        read_process_title(self.0).contains(&*conf_file.to_string_lossy())
    }

    fn list_children(self) -> Vec<i32> {
        let stats = all_processes().into_iter().flatten().flatten();
        let stats = stats.filter_map(|process| process.stat().ok());
        stats
            .filter(|stat| stat.ppid == self.0)
            .map(|stat| stat.pid)
            .collect()
    }

    /// A master blocks SIGHUP except while it waits for a signal.
    fn is_idle(self) -> Result<bool> {
        let status = Process::new(self.0).and_then(|process| process.status());
        let status = status.ok().filter(|status| !status.state.starts_with('Z'));
        let status = status.context("nginx has exited")?;
        let blocked_or_pending = status.sigblk | status.sigpnd | status.shdpnd;
        Ok(status.state.starts_with('S') && blocked_or_pending & HANGUP_BIT == 0)
    }

    fn wait_for(self, description: &str, condition: impl Fn() -> bool) -> Result<()> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        // Checked twice, since the kernel does not read the state and the signal masks atomically.
        while !(self.is_idle()? && condition() && self.is_idle()?) {
            ensure!(
                Instant::now() < deadline,
                "timed out waiting for nginx (process {}) {description}; see its error log",
                self.0
            );
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Waits until it has a worker. Before that, SIGHUP would terminate it.
    pub fn wait_until_started(self) -> Result<()> {
        self.wait_for("to start its workers", || {
            self.list_children().into_iter().any(is_active_worker)
        })
    }

    /// Returns once only workers with the new config accept connections.
    pub fn reload(self) -> Result<()> {
        let (old_pids, log) = (self.list_children(), self.open_error_log());
        kill(Pid::from_raw(self.0), Signal::SIGHUP)
            .context("cannot signal nginx: run this as the user who started it")?;
        self.wait_for("to read its config", || true)?;
        let has_new_workers = self
            .list_children()
            .iter()
            .any(|pid| !old_pids.contains(pid));
        if !has_new_workers {
            let reason = log
                .and_then(|log| self.read_errors(log))
                .unwrap_or_default();
            let reason = if reason.is_empty() {
                "see its error log"
            } else {
                &reason
            };
            bail!(ReloadRejected(reason.into()));
        }
        self.wait_for("to stop its old workers", || {
            !old_pids.iter().copied().any(is_active_worker)
        })
    }

    /// Opens the error log at its end. nginx redirects its standard error to that log.
    fn open_error_log(self) -> io::Result<File> {
        let path = format!("/proc/{}/fd/2", self.0);
        if !fs::metadata(&path)?.is_file() {
            return Err(io::ErrorKind::NotSeekable.into());
        }
        let mut log = File::open(path)?;
        log.seek(SeekFrom::End(0))?;
        Ok(log)
    }

    fn read_errors(self, mut log: File) -> io::Result<String> {
        let mut bytes = Vec::new();
        log.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let prefixes =
            ["emerg", "alert", "crit", "error"].map(|level| format!("[{level}] {}#", self.0));
        let parse_error_line = |line| {
            prefixes
                .iter()
                .find_map(|prefix| str::split_once(line, prefix)?.1.split_once(": "))
        };
        let mut lines: Vec<_> = text
            .lines()
            .filter_map(parse_error_line)
            .map(|(_, text)| text)
            .collect();
        lines.dedup();
        Ok(lines.join("\n"))
    }
}
