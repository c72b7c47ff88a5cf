//! `waypost backup` and `waypost restore`. They use the node's files, so private keys never pass
//! through the API.

use std::io::{ErrorKind, IsTerminal, stdout};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use serde_json::{Value, json};
use waypost_cluster::{BootstrapState, ReplicaError, StateDirectory};
use waypost_config::Config;
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;
use waypost_model::state::State;
use waypost_node::{Setup, bootstrap};

use crate::diagnose;
use crate::exit::ExitStatus;
use crate::files;
use crate::local::{self, Readiness, check_readiness};
use crate::operate::DryRunOptions;
use crate::output::{self, format_count, print_line, with_spinner};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const READ_BACKOFF: ConstantBuilder = ConstantBuilder::new()
    .with_delay(POLL_INTERVAL)
    .with_max_times(9);
/// How long a running node may take to find a leader, as it must after a start.
const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(120);
const HAS_DATA_HINT: &str = "A restore never replaces data: use `waypost rollback` or `waypost apply`, \
                              or else stop every node and empty each state directory";

#[derive(clap::Args)]
pub struct Options {
    /// The backup, or - for a pipe. It contains private keys, and is not encrypted
    file: PathBuf,
    #[command(flatten)]
    node: local::Options,
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    #[command(flatten)]
    backup: Options,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
}

/// Reads the state from the node's files. Returns `None` if it is empty.
fn read_stored_state(config: &Config) -> Result<Option<BootstrapState>> {
    let dir = &config.local.state_dir;
    let read = || BootstrapState::read_backup(&StateDirectory(dir.clone()));
    // A snapshot that replaces the log during a read makes valid files look corrupt.
    let is_corrupt = |error: &ReplicaError| matches!(error, ReplicaError::Corruption { .. });
    match read
        .retry(READ_BACKOFF)
        .sleep(thread::sleep)
        .when(is_corrupt)
        .call()
    {
        Ok(stored) => Ok(stored.filter(|stored| !stored.state.is_empty())),
        Err(ReplicaError::Disk(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(ReplicaError::Disk(error)) => bail!(
            "cannot read {}: {error}; run this as root on a node",
            dir.display()
        ),
        Err(error) => bail!("{}: {error}; use another node", dir.display()),
    }
}

fn print_summary(options: &Options, state: &State, result: &str, message: &str) -> Result<()> {
    let routes = MapKind::ALL.map(|kind| {
        let noun = kind.noun();
        (format!("{noun}s"), noun, state.routes(kind).count())
    });
    let resources = Collection::ALL.map(|collection| {
        let count = state.resources().iter(collection).count();
        (collection.export_key().into(), collection.noun(), count)
    });
    let (counts, digest) = (
        routes.into_iter().chain(resources),
        format!("{:016x}", state.digest()),
    );
    if options.node.json {
        let mut summary =
            json!({ "result": result, "generation": state.generation(), "digest": digest });
        counts.for_each(|(key, _, count)| summary[key] = Value::from(count));
        return output::print_json(&summary);
    }
    let counts: Vec<_> = counts
        .filter(|&(.., count)| count > 0)
        .map(|(_, noun, count)| format_count(count, noun))
        .collect();
    let counts = if counts.is_empty() {
        "nothing".into()
    } else {
        counts.join(", ")
    };
    print_line!("{message}")?;
    print_line!(
        "It holds {counts}, at generation {}, digest {digest}.",
        state.generation()
    )
}

pub fn create_backup(options: Options) -> Result<()> {
    let (config, is_piped) = (options.node.read_config()?, options.file == *"-");
    if is_piped && stdout().is_terminal() {
        bail!(ExitStatus::BadInput.with_message(
            "a backup is binary and contains private keys; name a file, or redirect it"
        ));
    }
    // Checked before the read: a node that was ready then has every acknowledged write.
    let warning = match check_readiness(&config) {
        Readiness::Ready => None,
        Readiness::Stopped => Some("nginx is not running".into()),
        Readiness::Bootstrapping(problem) | Readiness::Unready(problem) => Some(problem),
    };
    let Some(stored) = with_spinner("Reading the node's state", || read_stored_state(&config))?
    else {
        bail!(
            ExitStatus::Conflict
                .with_message("this node holds no data, so there is nothing to back up")
        );
    };
    with_spinner("Writing the backup", || {
        files::write_output(&options.file, &stored.encode().1, 0o600)
    })?;
    warning.iter().for_each(|warning| {
        output::print_diagnostic(&format!(
            "warning: this node may be behind the others: {warning}"
        ))
    });
    if is_piped {
        ensure!(
            !output::is_stdout_closed(),
            "the pipe closed before the backup was complete"
        );
        return Ok(());
    }
    print_summary(
        &options,
        &stored.state,
        "written",
        &format!("Wrote {}.", options.file.display()),
    )
}

fn read_backup(options: &Options) -> Result<BootstrapState> {
    let (bytes, name) = (files::read_input(&options.file)?, options.file.display());
    let has_magic = bytes.starts_with(b"WAYPOST");
    let cause = match BootstrapState::decode(bytes.into()) {
        Ok(Some(backup)) if backup.is_backup() => return Ok(backup),
        Err(ReplicaError::NewerVersion(_)) => {
            "was written by a newer version of Waypost; upgrade this node".into()
        }
        Err(ReplicaError::Corruption { reason, .. }) if has_magic => {
            format!("is corrupt: {reason}; use another copy")
        }
        _ => "is not from `waypost backup`; for an export, use `waypost apply`".into(),
    };
    bail!(ExitStatus::BadInput.with_message(format!("{name} {cause}")))
}

/// Whether the node already has the state of `backup`. Fails if the cluster has other data.
fn is_restored(config: &Config, backup: &State) -> Result<bool> {
    let make_conflict_error = |node_name: &str, generation| {
        ExitStatus::Conflict.with_message(format!(
            "{node_name} holds data, at generation {generation}. {HAS_DATA_HINT}"
        ))
    };
    if let Some(BootstrapState { state, .. }) = read_stored_state(config)? {
        let is_same =
            (state.generation(), state.digest()) == (backup.generation(), backup.digest());
        return is_same
            .then_some(true)
            .ok_or_else(|| make_conflict_error("this node", state.generation()));
    }
    // A peer at the backup's generation may have been given this same file.
    for (peer, result) in diagnose::query_peers(&Setup::new(config.clone())?)? {
        if let Some(generation) = result
            .ok()
            .flatten()
            .filter(|&peer_generation| peer_generation != backup.generation())
        {
            return Err(make_conflict_error(&peer.node_id, generation));
        }
    }
    Ok(false)
}

/// Returns `None` once the cluster has applied the backup, or else the event that the restore waits
/// for.
fn wait_for_restore(config: &Config) -> Result<Option<String>> {
    let (started, mut last_progress) = (Instant::now(), Instant::now());
    while bootstrap::get_path(config).exists() {
        match check_readiness(config) {
            Readiness::Stopped => {
                return Ok(Some("nginx is started on this node and its peers".into()));
            }
            Readiness::Unready(problem) if last_progress.elapsed() > LEADER_TIMEOUT => {
                return Ok(Some(format!(
                    "this node is in a cluster that has a leader (now: {problem})"
                )));
            }
            _ if started.elapsed() > RESTORE_TIMEOUT => {
                bail!(ExitStatus::Unavailable.with_message(
                    "the node has not applied the backup yet, and keeps retrying; see its error log"
                ));
            }
            Readiness::Unready(_) => {}
            Readiness::Ready | Readiness::Bootstrapping(_) => last_progress = Instant::now(),
        }
        thread::sleep(POLL_INTERVAL);
    }
    match fs::read_to_string(bootstrap::get_rejection_path(config)) {
        Ok(reason) => {
            fs::remove_file(bootstrap::get_rejection_path(config))
                .context("cannot remove the rejection file")?;
            // If the cluster is still empty, it rejected the backup's feature level.
            let has_data = !matches!(read_stored_state(config), Ok(None));
            let hint = if has_data {
                HAS_DATA_HINT
            } else {
                "Then restore it again"
            };
            bail!(ExitStatus::Conflict.with_message(format!("{reason}. {hint}")))
        }
        Err(_) => Ok(None),
    }
}

pub fn restore_backup(
    RestoreOptions {
        backup: options,
        dry_run_options,
    }: RestoreOptions,
) -> Result<()> {
    let (mut config, name) = (options.node.read_config()?, options.file.display());
    let backup = with_spinner("Reading the backup", || read_backup(&options))?;
    let (result, message) = if with_spinner("Checking the cluster", || {
        is_restored(&config, &backup.state)
    })? {
        ("unchanged", format!("This node holds {name} already."))
    } else if dry_run_options.dry_run {
        (
            "possible",
            format!("Would restore {name}. Nothing was changed."),
        )
    } else {
        let state_dir = options.node.read_unresolved_config()?.local.state_dir;
        config.local.state_dir = waypost_node::locate_state_for_writing(&state_dir)?;
        match with_spinner("Restoring", || {
            bootstrap::stage_state(&config, &backup).and_then(|()| wait_for_restore(&config))
        })? {
            // A concurrent restore on this node may have replaced the staged file.
            None if !read_stored_state(&config)?
                .is_some_and(|stored| stored.state.is_bootstrapped_from(&backup.state)) =>
            {
                bail!(ExitStatus::Conflict.with_message(format!(
                    "the cluster was initialized with other data. {HAS_DATA_HINT}"
                )));
            }
            None => ("restored", format!("Restored {name}.")),
            Some(event) => (
                "pending",
                format!(
                    "{name} takes effect once {event}. Block writes from controllers until then."
                ),
            ),
        }
    };
    print_summary(&options, &backup.state, result, &message)
}
