//! The systemd unit that `nginx/setup.sh` installs to run nginx.

use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use waypost_config::Local;

use super::master::Master;
use crate::instance::Instance;

const UNIT: &str = "waypost.service";
const SOCKET_UNIT: &str = "atlas-proxy-control.socket";

pub struct Service;

fn run_command(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} {}: {}",
        arguments.join(" "),
        stderr.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn get_property(name: &str) -> Option<String> {
    run_command("systemctl", &["show", "--value", "--property", name, UNIT]).ok()
}

impl Service {
    /// The unit, if it is installed and runs this nginx.conf.
    pub fn find(instance: &Instance<'_>) -> Option<Self> {
        let is_default_dir = instance.config.local.include_dir == Local::default().include_dir;
        (instance.is_standalone() && is_default_dir && get_property("LoadState")? == "loaded")
            .then_some(Self)
    }

    pub fn find_master(&self) -> Option<Master> {
        get_property("MainPID")?
            .parse()
            .ok()
            .filter(|&pid| pid != 0)
            .map(Master)
    }

    /// Starts the unit, and stops it again unless `check` passes.
    pub fn start(&self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = || {
            run_command("systemctl", &["start", UNIT])?;
            self.find_master()
                .context("nginx has exited")?
                .wait_until_started()?;
            check()
        };
        start().map_err(|error| {
            let error = self.append_journal(error);
            run_command("systemctl", &["stop", SOCKET_UNIT, UNIT]).ok();
            error
        })
    }

    /// Appends nginx's output from its last start to `error`.
    pub fn append_journal(&self, error: anyhow::Error) -> anyhow::Error {
        let invocation_filter = format!(
            "_SYSTEMD_INVOCATION_ID={}",
            get_property("InvocationID").unwrap_or_default()
        );
        run_command("journalctl", &["--sync"]).ok();
        let journal = run_command(
            "journalctl",
            &["--quiet", "--output=cat", "--lines=10", &invocation_filter],
        );
        anyhow!(
            "{error:#}; see `journalctl -u {UNIT}`\n{}",
            journal.unwrap_or_default()
        )
    }
}
