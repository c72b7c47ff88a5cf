//! `waypost connectors`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail};
use itertools::Itertools;
use reqwest::Method;
use serde_json::value::RawValue;
use waypost_api_types::health::{ClusterHealth, ConnectorHealth};
use waypost_model::name::{MapKind, Name};
use waypost_model::resource::{Address, Connector};

use super::health::{count_open_requests, list_unhealthy_origins, warn_of_missing_nodes};
use super::outcome::Outcome;
use super::routes::parse_name;
use super::{CommonOptions, DryRunOptions, format_plain};
use crate::client::{Client, percent_encode, retry_on_conflict};
use crate::exit::ExitStatus;
use crate::output::{self, quote_for_shell};

/// The maximum `limit` of `/v1/health`.
const HEALTH_LIMIT_MAX: usize = 1000;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List each connector's addresses, their open requests, and their health [default]
    List {
        /// Only names that start with this
        #[arg(long, default_value = "", hide_default_value = true)]
        prefix: String,
    },
    /// Send an address no new requests; open ones finish
    Drain {
        #[command(flatten)]
        origin: AddressOptions,
        /// Drain it even if that leaves the connector no address that is up
        #[arg(long)]
        force: bool,
    },
    /// Send a drained address requests again
    Undrain(AddressOptions),
}

#[derive(clap::Args)]
struct AddressOptions {
    /// The connector's name
    connector: String,
    /// One of its addresses, with :PORT if it lists that address twice
    address: String,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
}

pub fn run(Options { action, common }: Options) -> Result<()> {
    let client = common.node.connect()?;
    let outcome = match action.unwrap_or(Action::List {
        prefix: String::new(),
    }) {
        Action::List { prefix } => return list_connectors(&client, &prefix, common.json),
        Action::Drain { origin, force } => {
            retry_on_conflict(|| set_active(&client, &origin, false, force))
        }
        Action::Undrain(origin) => retry_on_conflict(|| set_active(&client, &origin, true, true)),
    };
    outcome?.print(common.json)
}

fn format_with_port(address: &Address, port: u16) -> String {
    match address.ip() {
        Some(IpAddr::V6(ip)) => format!("[{ip}]:{port}"),
        _ => format!("{}:{port}", address.address),
    }
}

/// Formats `address` with the port that receives plain HTTP requests.
pub fn format_address(connector: &Connector, address: &Address) -> String {
    format_with_port(address, address.port(connector.uses_tls(false)))
}

/// Warns of the first address that sets only `http_port`, and counts the other connectors that have one.
pub fn warn_of_unset_https_ports<'a>(connectors: impl Iterator<Item = (&'a str, Connector)>) {
    let mut warnings = connectors.filter_map(|(name, connector)| {
        let mut addresses = connector.addresses.iter();
        let warning = addresses.find_map(|address| connector.describe_unset_https_port(address))?;
        Some(format!("warning: connector {name}: {warning}"))
    });
    if let Some(first) = warnings.next() {
        output::print_diagnostic(&match warnings.count() {
            0 => first,
            count => format!("{first} (also in {count} more)"),
        });
    }
}

fn list_connectors(client: &Client, prefix: &str, json: bool) -> Result<()> {
    let prefix = prefix.trim().to_lowercase();
    let mut connectors: BTreeMap<String, Box<RawValue>> = client.get_json("/v1/connectors")?;
    connectors.retain(|name, _| name.starts_with(&prefix));
    if json {
        return output::print_json(&connectors);
    }
    let path = format!(
        "/v1/health?limit={HEALTH_LIMIT_MAX}&prefix={}",
        percent_encode(&prefix)
    );
    let health: ClusterHealth =
        output::with_spinner("Querying the nodes", || client.get_json(&path))?;
    let unlisted_state = if health.unhealthy > HEALTH_LIMIT_MAX {
        "?"
    } else {
        "up"
    };
    let (mut rows, mut listed) = (Vec::new(), Vec::new());
    for (name, connector) in &connectors {
        let (connector, views): (Connector, _) = (
            serde_json::from_str(connector.get())?,
            health.connectors.get(name),
        );
        if connector.addresses.is_empty() {
            rows.push([name, "(storage)", "-", "-", "-", "up"].map(str::to_owned));
        }
        for address in &connector.addresses {
            let state = match views.map(|views| list_unhealthy_origins(&views.nodes, Some(address)))
            {
                _ if !address.active => "drained".into(),
                None => unlisted_state.into(),
                Some(unhealthy) if unhealthy.is_empty() => "up".into(),
                Some(unhealthy) => unhealthy
                    .iter()
                    .map(|origin| &origin.description)
                    .unique()
                    .join("; "),
            };
            rows.push([
                name.clone(),
                format_address(&connector, address),
                format_plain(&serde_json::to_value(address.server_role)?),
                address.weight.to_string(),
                views.map_or("?".into(), |views| {
                    count_open_requests(&views.nodes, address).to_string()
                }),
                state,
            ]);
        }
        listed.push((name.as_str(), connector));
    }
    output::print_table(
        ["CONNECTOR", "ADDRESS", "ROLE", "WEIGHT", "OPEN", "STATE"],
        &rows,
    )?;
    if connectors.len() > HEALTH_LIMIT_MAX {
        output::print_diagnostic(&format!(
            "the nodes describe {HEALTH_LIMIT_MAX} connectors at a time; for those with a ?, give --prefix"
        ));
    }
    warn_of_unset_https_ports(listed.into_iter());
    warn_of_missing_nodes(&health);
    Ok(())
}

/// Describes `drained` if draining it leaves the connector no usable address.
fn check_last_address(
    client: &Client,
    path: &str,
    connector: &Connector,
    drained: &Address,
) -> Result<Option<&'static str>> {
    let mut others = connector
        .addresses
        .iter()
        .filter(|address| address.active)
        .peekable();
    if others.peek().is_none() {
        return Ok(Some("the last active address"));
    }
    let health: ConnectorHealth = client.get_json(&format!("{path}/health"))?;
    let is_up = |address| list_unhealthy_origins(&health.nodes, Some(address)).is_empty();
    Ok((is_up(drained) && !others.any(is_up)).then_some("the only address that is up"))
}

fn matches_input(address: &Address, input: &str) -> bool {
    let is_host = |host: &str| match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => address.ip() == Some(ip),
        Err(_) => {
            Name::parse(MapKind::Domains, host).is_ok_and(|name| name.as_str() == address.address)
        }
    };
    let has_port = |port: &str| {
        [address.http_port, address.https_port]
            .map(Ok)
            .contains(&port.parse())
    };
    is_host(input)
        || input
            .rsplit_once(':')
            .is_some_and(|(host, port)| has_port(port) && is_host(host))
}

fn set_active(
    client: &Client,
    origin: &AddressOptions,
    active: bool,
    force: bool,
) -> Result<Outcome> {
    let name = parse_name(MapKind::Sites, "connector", &origin.connector)?;
    let (path, input) = (format!("/v1/connectors/{name}"), origin.address.trim());
    let response = client.send_get(&path)?;
    let etag = response.get_etag()?;
    let mut connector: Connector = response.read_json()?;
    let labels: Vec<_> = connector
        .addresses
        .iter()
        .map(|address| format_address(&connector, address))
        .collect();
    let matching: Vec<_> = connector
        .addresses
        .iter()
        .positions(|address| matches_input(address, input))
        .collect();
    let index = match matching[..] {
        [index] => index,
        [] => bail!(ExitStatus::Conflict.with_message(format!(
            "connector {name} has no address {input:?}; it has [{}]",
            labels.join(", ")
        ))),
        _ => bail!(ExitStatus::BadInput.with_message(format!(
            "connector {name} lists {input} more than once; give one of {}",
            matching.iter().map(|&index| &labels[index]).join(", ")
        ))),
    };
    let was_active = std::mem::replace(&mut connector.addresses[index].active, active);
    if was_active
        && !force
        && let Some(description) =
            check_last_address(client, &path, &connector, &connector.addresses[index])?
    {
        bail!(ExitStatus::Conflict.with_message(format!(
            "{input} is {description} in {name}, so its clients would get errors; restore another address first, or give --force"
        )));
    }
    let dry_run = origin.dry_run_options.dry_run;
    let request = client.build_write(Method::PUT, &path, dry_run, Some(&etag));
    let outcome = Outcome::from_response(client, client.send(request.json(&connector))?, dry_run)?;
    // Unlike a revert, this keeps the cache, and works after other changes to the connector.
    let inverse = if active { "drain" } else { "undrain" };
    Ok(outcome.with_undo_command(client, |_| {
        format!("connectors {inverse} {name} {}", quote_for_shell(input))
    }))
}
