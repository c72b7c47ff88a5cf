//! `waypost sites` and `waypost domains`.

use anyhow::{Result, bail};
use reqwest::Method;
use reqwest::header::{HeaderName, HeaderValue, IF_MATCH, IF_NONE_MATCH};
use serde_json::Value;
use waypost_api_types::routes::{AddressUpdate, RouteMapping};
use waypost_model::name::{MapKind, Name, NameError};
use waypost_model::target::Target;

use super::outcome::Outcome;
use super::pairs::Pairs;
use super::{CommonOptions, DryRunOptions};
use crate::api_error::ApiError;
use crate::client::{Client, append_query, parse_json, retry_on_conflict};
use crate::exit::ExitStatus;
use crate::output::{self, quote_for_shell};

/// What `--if-target` takes for a route that does not exist.
const NO_TARGET: &str = "none";

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the routes, sorted by name [default]
    List(PageOptions),
    /// Print one route's target
    Get {
        /// A site's label, or a domain's full name
        name: String,
    },
    /// Create or overwrite a route
    Set {
        /// A site's label, or a domain's full name
        name: String,
        /// IP, IP:PORT, connector:NAME, application:NAME, or - to take a site offline
        target: String,
        #[command(flatten)]
        precondition: Precondition,
        #[command(flatten)]
        dry_run_options: DryRunOptions,
    },
    /// Delete a route
    Delete {
        /// A site's label, or a domain's full name
        name: String,
        #[command(flatten)]
        precondition: Precondition,
        #[command(flatten)]
        dry_run_options: DryRunOptions,
    },
}

#[derive(clap::Args)]
struct Precondition {
    /// Write only if the route has this target now; `none` means that there is no such route
    #[arg(long, value_name = "TARGET")]
    if_target: Option<String>,
}

#[derive(clap::Args, Default)]
struct PageOptions {
    /// Only names that start with this
    #[arg(long)]
    prefix: Option<String>,
    /// At most this many
    #[arg(long)]
    limit: Option<u64>,
    /// Only names after this one
    #[arg(long)]
    after: Option<String>,
}

/// Returns the canonical name. It is validated locally, since a name such as `..` would change the
/// request's path.
pub fn parse_name(kind: MapKind, noun: &str, input: &str) -> Result<String> {
    Name::parse(kind, input)
        .map(Name::into_string)
        .map_err(|error| {
            let hint = match error {
                NameError::DottedSite if noun == kind.noun() => {
                    "; leave the zone out, or for a name outside it use `waypost domains`"
                }
                _ => "",
            };
            ExitStatus::BadInput.with_message(format!("{noun} {input:?}: {error}{hint}"))
        })
}

pub fn run(kind: MapKind, Options { action, common }: Options) -> Result<()> {
    let (client, noun, json) = (common.node.connect()?, kind.noun(), common.json);
    match action.unwrap_or(Action::List(PageOptions::default())) {
        Action::List(page) => list_routes(&client, noun, page, json),
        Action::Get { name } => {
            let response =
                client.send_get(&format!("/v1/{noun}s/{}", parse_name(kind, noun, &name)?))?;
            if json {
                output::print_json(&response.read_json::<Value>()?)
            } else {
                output::print_lines([response.read_json::<RouteMapping>()?.into_address()])
            }
        }
        Action::Set {
            name,
            target,
            precondition,
            dry_run_options,
        } => write_route(
            &client,
            kind,
            &name,
            Some(target),
            &precondition,
            dry_run_options,
        )?
        .print(json),
        Action::Delete {
            name,
            precondition,
            dry_run_options,
        } => {
            let outcome = write_route(&client, kind, &name, None, &precondition, dry_run_options)?;
            if outcome.changes.is_empty() && !outcome.is_history_missing {
                output::print_diagnostic(&format!("warning: there is no {noun} {name:?}"));
            }
            outcome.print(json)
        }
    }
}

fn list_routes(client: &Client, noun: &str, page: PageOptions, json: bool) -> Result<()> {
    let limit = page.limit.map(|limit| limit.to_string());
    let query = [
        ("prefix", page.prefix),
        ("limit", limit),
        ("after", page.after),
    ];
    let path = append_query(&format!("/v1/{noun}s"), &query);
    let body = output::with_spinner("Reading the routes", || client.send_get(&path)?.read_body())?;
    // Stored names and targets have no escapes, so they can be borrowed from `body`.
    let Pairs::<&str, &str>(routes) = parse_json(&body)?;
    if json {
        return output::print_lines([str::from_utf8(&body)?.trim_end()]);
    }
    output::print_long_listing((&noun.to_uppercase(), "TARGET"), &routes)
}

/// Fails unless the route at `path` has the `expected` target. Returns the header that makes a write
/// conditional on the version that was read.
fn check_target(
    client: &Client,
    kind: MapKind,
    path: &str,
    expected: &str,
) -> Result<(HeaderName, HeaderValue)> {
    let expected = match expected.trim() {
        NO_TARGET => NO_TARGET.into(),
        text => Target::parse(kind, text)
            .map_err(|error| {
                ExitStatus::BadInput.with_message(format!("--if-target {text:?}: {error}"))
            })?
            .to_string(),
    };
    let (header, current) = match client.send_get(path) {
        Err(error) if ApiError::get_status(&error) == Some(404) => (
            (IF_NONE_MATCH, HeaderValue::from_static("*")),
            NO_TARGET.into(),
        ),
        response => {
            let response = response?;
            (
                (IF_MATCH, response.get_etag()?),
                response.read_json::<RouteMapping>()?.into_address(),
            )
        }
    };
    if current != expected {
        bail!(ExitStatus::Conflict.with_message(format!(
            "the target of {} is {current}, not {expected}, so nothing was changed",
            path.trim_start_matches("/v1/")
        )));
    }
    Ok(header)
}

/// Deletes the route if `target` is `None`.
fn write_route(
    client: &Client,
    kind: MapKind,
    input: &str,
    target: Option<String>,
    precondition: &Precondition,
    DryRunOptions { dry_run }: DryRunOptions,
) -> Result<Outcome> {
    let noun = kind.noun();
    let name = parse_name(kind, noun, input)?;
    let path = format!("/v1/{noun}s/{name}");
    let build_request = |method| client.build_write(method, &path, dry_run, None);
    let response = retry_on_conflict(|| {
        let mut request = match target.clone() {
            Some(address) => build_request(Method::PATCH).json(&AddressUpdate { address }),
            None => build_request(Method::DELETE),
        };
        if let Some(expected) = &precondition.if_target {
            let (header, value) = check_target(client, kind, &path, expected)?;
            request = request.header(header, value);
        }
        client.send(request)
    })?;
    let outcome = Outcome::from_response(client, response, dry_run)?;
    if outcome.undo.is_some() {
        return Ok(outcome);
    }
    // A scoped token may not revert, so its undo command is the inverse write with a precondition.
    Ok(outcome.with_undo_command(client, |change| {
        let current = quote_for_shell(change.after.as_str().unwrap_or(NO_TARGET));
        match change.before.as_str() {
            Some(old) => format!(
                "{noun}s set {name} {} --if-target {current}",
                quote_for_shell(old)
            ),
            None => format!("{noun}s delete {name} --if-target {current}"),
        }
    }))
}
