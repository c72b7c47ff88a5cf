//! `waypost history`, `waypost revert` and `waypost rollback`.

use std::io::{IsTerminal, stdout};

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::Value;
use waypost_api_types::history::{History, HistoryEntry, RevertRequest, RollbackRequest};
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;

use super::changes::{build_rows, format_time, has_effect};
use super::outcome::Outcome;
use super::{CommonOptions, DryRunOptions};
use crate::api_error::ApiError;
use crate::client::{ApiResponse, Client, append_query};
use crate::exit::ExitStatus;
use crate::output::{self, print_line};

const PATH: &str = "/v1/history";
/// A pipe gets every change of a dry run.
const TERMINAL_LINES_MAX: usize = 50;

#[derive(clap::Args)]
pub struct Options {
    /// Only changes to this map, route or resource, such as sites/erp or connectors/shop
    resource: Option<String>,
    /// How many generations to show
    #[arg(long, default_value_t = 20)]
    limit: u64,
    /// Only generations below this
    #[arg(long, value_name = "GENERATION")]
    before: Option<u64>,
    /// Show every change of a large write, and not only its first ten
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct RollbackOptions {
    /// The generation to return to [default: the one before the last change]
    generation: Option<u64>,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct RevertOptions {
    /// The generation that the write made, as `waypost history` lists it
    generation: u64,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
    #[command(flatten)]
    common: CommonOptions,
}

/// Converts `sites/erp`, `site/erp` or `/v1/sites/erp` to an API path.
fn parse_resource_path(input: &str) -> Result<String> {
    let maps = MapKind::ALL.map(|kind| format!("{}s", kind.noun()));
    let collections = Collection::ALL
        .into_iter()
        .filter(|collection| collection.parent().is_none());
    let collections = collections.map(|collection| collection.url_segment().to_owned());
    let segments: Vec<_> = maps.into_iter().chain(collections).collect();
    let input = input
        .trim()
        .trim_start_matches('/')
        .trim_start_matches("v1/");
    let (kind, name) = input.split_at(input.find('/').unwrap_or(input.len()));
    let kind = kind.to_lowercase().replace('_', "-");
    let is_match = |segment: &&String| segment.trim_end_matches('s') == kind.trim_end_matches('s');
    let Some(segment) = segments.iter().find(is_match) else {
        let kinds = segments.join(", ");
        let name = if name.is_empty() { input } else { &name[1..] };
        bail!(ExitStatus::BadInput.with_message(format!(
            "specify the kind of resource, as in sites/{name}; the kinds are {kinds}"
        )));
    };
    Ok(format!("/v1/{segment}{name}"))
}

pub fn run(options: Options) -> Result<()> {
    let client = options.common.node.connect()?;
    let query = [
        (
            "resource",
            options
                .resource
                .as_deref()
                .map(parse_resource_path)
                .transpose()?,
        ),
        ("limit", Some(options.limit.to_string())),
        ("before", options.before.map(|before| before.to_string())),
        ("brief", (!options.full).then(|| "true".into())),
    ];
    let response = output::with_spinner("Reading the history", || {
        client.send_get(&append_query(PATH, &query))
    })?;
    if options.common.json {
        return output::print_json(&response.read_json::<Value>()?);
    }
    let history: History = response.read_json()?;
    let rows: Vec<_> = history.entries.iter().flat_map(build_rows).collect();
    output::print_table(["GENERATION", "TIME", "SUBJECT", "CHANGE"], &rows)
}

/// Skips purges and writes that changed nothing, such as a controller's periodic pushes.
fn find_last_change(client: &Client) -> Result<HistoryEntry> {
    let mut before = None;
    loop {
        let query = [
            ("limit", Some("200".into())),
            ("brief", Some("true".into())),
            ("before", before),
        ];
        let History { entries, .. } = client.get_json(&append_query(PATH, &query))?;
        let Some(oldest) = entries.last() else {
            bail!(ExitStatus::Conflict.with_message("the history holds no change to undo"));
        };
        before = Some(oldest.entry.generation.to_string());
        if let Some(record) = entries.into_iter().find(has_effect) {
            return Ok(record.entry);
        }
    }
}

pub fn roll_back(
    RollbackOptions {
        generation,
        dry_run_options,
        common,
    }: RollbackOptions,
) -> Result<()> {
    let client = common.node.connect()?;
    let (generation, etag) = match generation {
        Some(generation) => (generation, None),
        None => {
            // Read before the history, so that a concurrent write fails the precondition and is not
            // undone.
            let etag_request = client
                .build_request(Method::HEAD, "/v1/export")
                .header("If-None-Match", "*");
            let etag = client.send(etag_request)?.get_etag()?;
            let last = find_last_change(&client)?;
            let (generation, subject, time) = (last.generation, &last.subject, format_time(&last));
            // A second run, such as a retry after a timeout, must not undo the first.
            let rollback = last
                .rolled_back_to
                .map(|to| format!("rollback, to generation {to}"));
            let revert = last
                .reverted
                .map(|of| format!("revert, of generation {of}"));
            if let Some(undo) = rollback.or(revert) {
                bail!(ExitStatus::Conflict.with_message(format!(
                    "the last change was itself a {undo}. To undo that, run `waypost revert {generation}`; to go further back, pick a generation from `waypost history`"
                )));
            }
            if !common.json {
                print_line!("The last change is generation {generation}, by {subject} at {time}.")?;
            }
            (generation - 1, Some(etag))
        }
    };
    let request = client.build_write(
        Method::POST,
        "/v1/rollback",
        dry_run_options.dry_run,
        etag.as_ref(),
    );
    let send = || client.send(request.json(&RollbackRequest { generation }));
    let response = output::with_spinner("Rolling back", send).map_err(|error| match ApiError::get_status(&error) {
        Some(412) => ExitStatus::Conflict.with_message("another change was just committed, so nothing was undone; pick a generation from `waypost history`"),
        Some(410) => ExitStatus::Conflict.with_message(format!("{error}; apply an export from that time instead")),
        Some(422) => ExitStatus::BadInput.with_message(format!("there is no generation {generation} yet: {error}")),
        _ => error,
    })?;
    print_outcome(&client, response, dry_run_options, common.json)
}

pub fn revert_write(
    RevertOptions {
        generation,
        dry_run_options,
        common,
    }: RevertOptions,
) -> Result<()> {
    let client = common.node.connect()?;
    let request = client.build_write(Method::POST, "/v1/revert", dry_run_options.dry_run, None);
    let send = || client.send(request.json(&RevertRequest { generation }));
    let response = output::with_spinner("Reverting", send)?;
    print_outcome(&client, response, dry_run_options, common.json)
}

fn print_outcome(
    client: &Client,
    response: ApiResponse,
    dry_run_options: DryRunOptions,
    json: bool,
) -> Result<()> {
    let lines_max = if stdout().is_terminal() {
        TERMINAL_LINES_MAX
    } else {
        usize::MAX
    };
    Outcome::from_response(client, response, dry_run_options.dry_run)?
        .print_at_most(lines_max, json)
}
