//! `waypost explain`.

use anyhow::Result;
use serde_json::Value;
use waypost_api_types::explain::Explanation;

use super::CommonOptions;
use crate::client::append_query;
use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// The URL that a client would request; the scheme defaults to https
    #[arg(value_name = "URL")]
    request_url: String,
    #[command(flatten)]
    common: CommonOptions,
}

pub fn run(options: Options) -> Result<()> {
    let path = append_query("/v1/explain", &[("url", Some(options.request_url))]);
    let explanation: Value = options.common.node.connect()?.get_json(&path)?;
    if options.common.json {
        return output::print_json(&explanation);
    }
    let Explanation {
        url,
        node_id,
        generation,
        steps,
        ..
    } = serde_json::from_value(explanation)?;
    let rows: Vec<_> = steps
        .iter()
        .map(|it| [&it.step, &it.result, &it.why])
        .collect();
    output::print_lines([
        &format!("GET {url} on {node_id}, at generation {generation}"),
        "",
    ])?;
    output::print_table(["STEP", "RESULT", "WHY"], &rows)
}
