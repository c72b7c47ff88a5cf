//! `waypost status`.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use waypost_api_types::health::ClusterHealth;
use waypost_api_types::status::{ClusterMember, ClusterStatus};

use super::CommonOptions;
use super::health::{list_unhealthy_origins, warn_of_missing_nodes};
use crate::client::{Client, parse_json};
use crate::exit::ExitStatus;
use crate::output::{self, format_count, print_line};

const CONNECTORS_SHOWN_MAX: usize = 100;
const REREADS_MAX: usize = 20;
const REREAD_INTERVAL: Duration = Duration::from_millis(50);

/// Returns the status, and its JSON with any fields that this version does not know.
///
/// Peers report their generation every 100 ms, so just after a write it polls while one lags.
fn read_status(client: &Client) -> Result<(ClusterStatus, Value)> {
    let read = || -> Result<(ClusterStatus, Value)> {
        let body = client.send_get("/v1/cluster/status")?.read_body()?;
        Ok((parse_json(&body)?, parse_json(&body)?))
    };
    let (mut status, mut json) = read()?;
    let expected_generation = Some(status.generation);
    let is_lagging =
        |node: &ClusterMember| node.in_contact && node.generation < expected_generation;
    for _ in 0..REREADS_MAX {
        if !status.nodes.iter().any(is_lagging) {
            break;
        }
        sleep(REREAD_INTERVAL);
        (status, json) = read()?;
    }
    Ok((status, json))
}

fn print_summary(status: &ClusterStatus) -> Result<()> {
    let readiness = if status.ready { "ready" } else { "NOT READY" };
    print_line!("{} is {readiness}.", status.node_id)?;
    if !status.problem.is_empty() {
        print_line!("Problem: {}", status.problem)?;
    }
    if !status.digest.is_empty() {
        print_line!(
            "Cluster {} has {} and {} at generation {}, digest {}.",
            status.cluster_id,
            format_count(status.sites, "site"),
            format_count(status.domains, "domain"),
            status.generation,
            status.digest
        )?;
    }
    if let level @ 1.. = status.used_feature_level {
        print_line!("It uses feature level {level}, so no node can be downgraded below that.")?;
    }
    Ok(())
}

fn print_members(status: &ClusterStatus) -> Result<()> {
    let generations = status.nodes.iter().filter_map(|node| node.generation);
    let newest_generation = generations.max().unwrap_or(0);
    let format_number =
        |number: Option<u64>| number.map_or("?".into(), |number| number.to_string());
    let to_row = |node: &ClusterMember| {
        let role = match node.votes {
            _ if node.node_id == status.leader_id => "leader",
            true => "follower",
            false => "learner",
        };
        [
            node.node_id.clone(),
            role.into(),
            if node.in_contact { "yes" } else { "NO" }.into(),
            format_number(node.generation),
            format_number(
                node.generation
                    .map(|generation| newest_generation - generation),
            ),
            format_number(node.feature_level.map(u64::from)),
            node.address.clone(),
        ]
    };
    let rows: Vec<_> = status.nodes.iter().map(to_row).collect();
    output::print_table(
        [
            "NODE",
            "ROLE",
            "CONTACT",
            "GENERATION",
            "LAG",
            "LEVEL",
            "ADDRESS",
        ],
        &rows,
    )
}

fn print_origins(health: &ClusterHealth) -> Result<()> {
    let mut rows = Vec::new();
    for (name, views) in &health.connectors {
        for origin in list_unhealthy_origins(&views.nodes, None) {
            rows.push([
                name.clone(),
                origin.address.into(),
                origin.port.to_string(),
                origin.description,
            ]);
        }
    }
    if rows.is_empty() {
        print_line!("No origin is down.")?;
    } else {
        output::print_table(["CONNECTOR", "ORIGIN", "PORT", "STATE"], &rows)?;
    }
    if health.unhealthy > CONNECTORS_SHOWN_MAX {
        let omitted = format_count(health.unhealthy - CONNECTORS_SHOWN_MAX, "more connector");
        print_line!("And {omitted}; see `waypost connectors list`.")?;
    }
    warn_of_missing_nodes(health);
    Ok(())
}

pub fn run(common: CommonOptions) -> Result<()> {
    let client = common.node.connect()?;
    let (status, mut json) = read_status(&client)?;
    // This fails on a node without routes, or with a scoped token. The status is still printed.
    let health = client.get_json::<Value>(&format!(
        "/v1/health?unhealthy=true&limit={CONNECTORS_SHOWN_MAX}"
    ));
    if common.json {
        json["health"] = health.unwrap_or_default();
        output::print_json(&json)?;
        return ExitStatus::Unavailable.fail_if(!status.ready);
    }
    print_summary(&status)?;
    print_line!("")?;
    print_members(&status)?;
    print_line!("")?;
    match health {
        Ok(health) => print_origins(&ClusterHealth::deserialize(health)?)?,
        Err(error) => print_line!("Origins are not shown: {error}")?,
    }
    ExitStatus::Unavailable.fail_if(!status.ready)
}
