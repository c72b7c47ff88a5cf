//! `waypost cluster recover`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use reqwest::Method;
use waypost_api_types::recovery::{RecoveryConsent, RecoveryRisks};
use waypost_api_types::status::ClusterStatus;

use crate::client;
use crate::exit::ExitStatus;
use crate::output::{self, print_line};

const PATH: &str = "/v1/cluster/recovery";
const READY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: client::Options,
    /// Do not prompt for confirmation
    #[arg(long, short)]
    yes: bool,
}

pub fn run(options: Options) -> Result<()> {
    let client = options.node.connect()?;
    let RecoveryRisks { node_id, risks } = client.get_json(PATH)?;
    output::print_lines(risks.lines())?;
    let prompt = "\nContinue only if the missing nodes will not return. Recover?";
    if !options.yes && !output::confirm(prompt)? {
        bail!(
            ExitStatus::Conflict
                .with_message("nothing was changed; to recover, enter y or give --yes")
        );
    }
    let consent = RecoveryConsent { node_id };
    client.send(client.build_request(Method::POST, PATH).json(&consent))?;
    let generation = output::with_spinner("Recovering", || wait_until_ready(&client))?;
    print_line!(
        "Recovered at generation {generation}. The nodes that it lists rejoin automatically."
    )
}

/// Returns the generation.
fn wait_until_ready(client: &client::Client) -> Result<u64> {
    let deadline = Instant::now() + READY_TIMEOUT;
    loop {
        let status: ClusterStatus = client.get_json("/v1/cluster/status")?;
        if status.ready {
            return Ok(status.generation);
        }
        ensure!(
            Instant::now() < deadline,
            "the node is still not ready: {:?}",
            status.problem
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}
