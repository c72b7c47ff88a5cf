//! The entire desired state as a file: `waypost export`, `diff` and `apply`.

pub mod export;
mod file;
mod merge;
mod plan;
mod section;
mod tree;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use waypost_model::resource::{Collection, Connector};

use self::file::{DesiredState, Source};
use self::plan::Plan;
use self::section::{Export, Section};
use crate::api_error::ApiError;
use crate::client::{Client, retry_on_conflict};
use crate::exit::ExitStatus;
use crate::operate::connectors::warn_of_unset_https_ports;
use crate::operate::outcome::Outcome;
use crate::operate::{CommonOptions, DryRunOptions};
use crate::output::{self, with_spinner};

/// `diff` lists every change.
const APPLIED_LINES_MAX: usize = 50;
const SHORT_FILE_ENTRIES_MAX: usize = 10_000;

#[derive(clap::Args)]
pub struct DiffOptions {
    /// TOML or JSON in the form that `waypost export` writes, or - for standard input
    file: PathBuf,
    /// Also delete every route and resource that is not in the file
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct ApplyOptions {
    #[command(flatten)]
    diff: DiffOptions,
    /// Prune even if that empties a section or deletes much of one
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    DryRun,
    Apply { is_confirmed: bool },
}

fn has_json_extension(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("json"))
}

pub fn diff_file(options: DiffOptions) -> Result<()> {
    let outcome = reconcile_file(options, Mode::DryRun)?;
    ExitStatus::Differs.fail_if(!outcome.changes.is_empty())
}

pub fn apply_file(options: ApplyOptions) -> Result<()> {
    let is_confirmed = options.yes;
    let mode = if options.dry_run_options.dry_run {
        Mode::DryRun
    } else {
        Mode::Apply { is_confirmed }
    };
    reconcile_file(options.diff, mode).map(drop)
}

fn reconcile_file(options: DiffOptions, mode: Mode) -> Result<Outcome> {
    let (client, prune) = (options.common.node.connect()?, options.prune);
    let source = Source::read(&options.file)?;
    let desired = with_spinner(&format!("Reading {}", source.name), || {
        source.parse_entries()
    })?;
    if source.is_truncated() {
        output::print_diagnostic(&format!(
            "warning: {} lacks the last line of an export, and may be truncated",
            source.name
        ));
    }
    let outcome = retry_on_conflict(|| reconcile_state(&client, &source, &desired, prune, mode))?;
    let lines_max = if mode == Mode::DryRun {
        usize::MAX
    } else {
        APPLIED_LINES_MAX
    };
    outcome.print_at_most(lines_max, options.common.json)?;
    let connectors = desired.entries(Section::Resources(Collection::Connectors));
    warn_of_unset_https_ports(
        connectors
            .iter()
            .filter_map(|entry| Some((&*entry.name, Connector::deserialize(&entry.value).ok()?))),
    );
    Ok(outcome)
}

fn reconcile_state(
    client: &Client,
    source: &Source,
    desired: &DesiredState<'_>,
    prune: bool,
    mode: Mode,
) -> Result<Outcome> {
    // Sending every entry of a short file avoids reading the entire state. That read is still
    // needed after an error, since entries that are already stored, such as an expired certificate,
    // can then be omitted.
    if !prune
        && (1..=SHORT_FILE_ENTRIES_MAX).contains(&desired.entry_count())
        && let Some(stored) = read_merged_sections(client, desired)?
    {
        let plan = Plan::new(source, desired, &stored, false);
        if let Some(dry_run_outcome) =
            with_spinner("Validating the changes", || plan.try_dry_run(client))?
        {
            return execute_plan(client, source, &plan, dry_run_outcome, mode);
        }
    }
    let export = Export::read(client)?;
    let plan = with_spinner("Comparing", || Plan::new(source, desired, &export, prune));
    let dry_run_outcome = if plan.is_empty() {
        plan.build_empty_outcome()
    } else {
        with_spinner("Validating the changes", || {
            Outcome::from_dry_run(plan.send(client, true)?)
        })?
    };
    execute_plan(client, source, &plan, dry_run_outcome, mode)
}

/// Reads the sections in which an entry depends on the stored value. Returns `None` if the node
/// rejects a read.
fn read_merged_sections(client: &Client, desired: &DesiredState<'_>) -> Result<Option<Export>> {
    let is_merged = |&section: &Section| {
        let mut entries = desired.entries(section).iter();
        entries.any(|entry| merge::depends_on_stored(section, &entry.value))
    };
    let sections: Vec<_> = Section::iter().filter(is_merged).collect();
    match Export::read_sections(client, &sections) {
        Err(error) if error.is::<ApiError>() => Ok(None),
        stored => stored.map(Some),
    }
}

/// `dry_run_outcome` is the outcome of the plan's dry run.
fn execute_plan(
    client: &Client,
    source: &Source,
    plan: &Plan<'_>,
    mut dry_run_outcome: Outcome,
    mode: Mode,
) -> Result<Outcome> {
    dry_run_outcome.preserved.clone_from(&plan.preserved);
    let warning = (!plan.prune_warnings.is_empty()).then(|| {
        format!(
            "pruning by {} deletes {}",
            source.name,
            plan.prune_warnings.join(", ")
        )
    });
    let Mode::Apply { is_confirmed } = mode else {
        warning
            .iter()
            .for_each(|warning| output::print_diagnostic(&format!("warning: {warning}")));
        return Ok(dry_run_outcome);
    };
    if dry_run_outcome.changes.is_empty() {
        // A partitioned node may match the file only because its state is stale.
        client.send_get("/readyz")?;
        return Ok(Outcome {
            dry_run: false,
            ..dry_run_outcome
        });
    }
    if let Some(warning) = warning.filter(|_| !is_confirmed) {
        let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
        if !is_interactive
            || !output::confirm(&format!(
                "Warning: {}. Continue?",
                output::escape_line(&warning)
            ))?
        {
            let hint = "Nothing was changed. Check that the file is complete; if this is intended, give --yes";
            return Err(ExitStatus::Conflict.with_message(format!("{warning}. {hint}")));
        }
    }
    let outcome = Outcome::from_response(
        client,
        with_spinner("Applying", || plan.send(client, false))?,
        false,
    )?;
    // The history lists only the first few.
    Ok(Outcome {
        changes: dry_run_outcome.changes,
        preserved: dry_run_outcome.preserved,
        omitted: 0,
        ..outcome
    })
}
