//! `waypost purge`.

use anyhow::Result;
use reqwest::Method;
use waypost_api_types::purge::{PURGE_PATH, PurgeRequest};

use super::outcome::Outcome;
use super::{CommonOptions, DryRunOptions};

#[derive(clap::Args)]
pub struct Options {
    /// A site or a host, for all its cache entries, or one URL
    #[arg(required = true, value_name = "HOST|URL")]
    targets: Vec<String>,
    #[command(flatten)]
    dry_run_options: DryRunOptions,
    #[command(flatten)]
    common: CommonOptions,
}

pub fn run(options: Options) -> Result<()> {
    let (client, dry_run) = (
        options.common.node.connect()?,
        options.dry_run_options.dry_run,
    );
    let (urls, hosts): (Vec<_>, Vec<_>) = options
        .targets
        .iter()
        .map(|it| it.trim())
        .partition(|it| it.contains('/'));
    // A purge covers both schemes, so the default makes no difference.
    let add_scheme = |url: &str| {
        if url.contains("://") {
            url.into()
        } else {
            format!("https://{url}")
        }
    };
    let body = PurgeRequest {
        hosts: hosts.into_iter().map(str::to_owned).collect(),
        urls: urls.into_iter().map(add_scheme).collect(),
    };
    let request = client.build_write(Method::POST, PURGE_PATH, dry_run, None);
    let response = client.send(request.json(&body))?;
    Outcome::from_response(&client, response, dry_run)?.print(options.common.json)
}
