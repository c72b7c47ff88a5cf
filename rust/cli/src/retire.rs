//! `waypost retire`, which `setup.sh` runs when it reverts a node to the old daemon. That daemon's
//! routes are authoritative from then on, so the next swap must import them again.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use waypost_config::{DEFAULT_PATH, PATH_VARIABLE};

use crate::output::print_line;

#[derive(clap::Args)]
pub struct Options {
    /// The node's config file
    #[arg(long, env = PATH_VARIABLE, default_value = DEFAULT_PATH)]
    config: PathBuf,
}

pub fn run(options: Options) -> Result<()> {
    let config = waypost_config::read_config(&options.config)?;
    let (state_dir, now) = (&config.local.state_dir, time::UtcDateTime::now());
    let backup_dir =
        state_dir.with_added_extension(format!("reverted-{}", now.unix_timestamp_nanos()));
    let marker = waypost_atlas_migration::get_marker_path(&config);
    if marker.exists() {
        fs::remove_file(&marker).with_context(|| format!("cannot remove {}", marker.display()))?;
    }
    if state_dir.exists() {
        fs::rename(state_dir, &backup_dir)
            .with_context(|| format!("cannot move {}", state_dir.display()))?;
        print_line!("Waypost's state is kept in {}.", backup_dir.display())?;
    }
    Ok(())
}
