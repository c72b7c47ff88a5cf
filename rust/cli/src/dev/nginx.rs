//! One nginx that `waypost dev` runs. It is a daemon that is identified by its pid file, so it is
//! stopped even if it was restarted manually.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::runtime::{self, Runtime};

const PID_FILE: &str = "nginx.pid";
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Nginx {
    program: PathBuf,
    pub dir: PathBuf,
}

impl Nginx {
    pub fn new(runtime: &Runtime, dir: PathBuf) -> Result<Self> {
        ["logs", "temp"]
            .iter()
            .try_for_each(|name| fs::create_dir_all(dir.join(name)))?;
        Ok(Self {
            program: runtime.nginx.clone(),
            dir,
        })
    }

    pub fn conf_file(&self) -> PathBuf {
        self.dir.join("nginx.conf")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.dir.join(PID_FILE)
    }

    pub fn error_log(&self) -> PathBuf {
        self.dir.join("logs/error.log")
    }

    pub fn command_line(&self) -> [String; 5] {
        let text = |path: &Path| path.display().to_string();
        [
            text(&self.program),
            "-p".into(),
            text(&self.dir),
            "-c".into(),
            text(&self.conf_file()),
        ]
    }

    pub fn start(&self) -> Result<()> {
        let [program, arguments @ ..] = self.command_line();
        let output = runtime::build_command(program).args(arguments).output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let cause = stderr.lines().next().unwrap_or_default();
        let hint = if stderr.contains("bind()") {
            "; choose other ports with --base-port"
        } else {
            ""
        };
        ensure!(
            output.status.success(),
            "nginx did not start in {}: {cause}{hint}",
            self.dir.display()
        );
        Ok(())
    }
}

fn read_master_pid(dir: &Path) -> Option<Pid> {
    let text = fs::read_to_string(dir.join(PID_FILE)).ok()?;
    text.trim().parse().ok().map(Pid::from_raw)
}

/// Checks the process title, since a stale pid file may name a pid that has been reused.
fn is_running(dir: &Path, master: Pid) -> bool {
    let title = fs::read(format!("/proc/{master}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&title).contains(&*dir.to_string_lossy())
}

/// Stops the nginx in each of `dirs`.
pub fn stop_all(dirs: &[PathBuf]) {
    let masters: Vec<_> = dirs
        .iter()
        .filter_map(|dir| Some((dir, read_master_pid(dir)?)))
        .collect();
    let running = || {
        masters
            .iter()
            .filter(|(dir, master)| is_running(dir, *master))
    };
    for (_, master) in running() {
        kill(*master, Signal::SIGTERM).ok();
    }
    let deadline = Instant::now() + STOP_TIMEOUT;
    while running().next().is_some() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    // Stopped processes, and the workers of a killed master, are still in its process group.
    for &(dir, master) in &masters {
        if is_running(dir, master) || kill(master, None).is_err() {
            killpg(master, Signal::SIGKILL).ok();
        }
        fs::remove_file(dir.join(PID_FILE)).ok();
    }
}
