//! `waypost serve`: executes nginx in the foreground, for systemd or a container to supervise.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use waypost_config::Local;

use crate::instance::{Instance, get_applied_config_path};

/// The descriptor of the first socket that systemd passes.
const FIRST_SOCKET_FD: u32 = 3;

#[derive(clap::Args)]
pub struct Options {
    /// The config's waypost.include_dir
    #[arg(long, default_value_os_t = Local::default().include_dir)]
    include_dir: PathBuf,
}

/// Lists systemd's sockets in the format of nginx's binary upgrade.
fn list_inherited_sockets() -> Option<String> {
    let read_number = |name| env::var(name).ok()?.parse::<u32>().ok();
    let count = read_number("LISTEN_FDS")
        .filter(|_| read_number("LISTEN_PID") == Some(std::process::id()))?;
    Some(
        (FIRST_SOCKET_FD..FIRST_SOCKET_FD + count)
            .map(|fd| format!("{fd};"))
            .collect(),
    )
}

pub fn run(options: Options) -> Result<()> {
    let config = waypost_config::read_config(&get_applied_config_path(&options.include_dir))
        .context("this node is not set up: run `waypost init` or `waypost configure`")?;
    let instance = Instance::new(&config)?;
    let mut nginx = instance.build_command();
    nginx.args(["-g", "daemon off;"]);
    nginx.envs(list_inherited_sockets().map(|sockets| ("NGINX", sockets)));
    Err(nginx.exec()).with_context(|| format!("cannot run {}", instance.runtime.nginx.display()))
}
