//! The node on this machine, for commands that use its files.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use waypost_api_types::error::{ErrorBody, Unavailable};
use waypost_config::{Config, DEFAULT_PATH, PATH_VARIABLE};

use crate::api_error::ApiError;
use crate::client::Client;
use crate::exit::ExitStatus;

const READINESS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The node's config file
    #[arg(long, env = PATH_VARIABLE, default_value = DEFAULT_PATH)]
    pub config: PathBuf,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

pub enum Readiness {
    Ready,
    /// The node is proposing a backup or an import to its empty cluster.
    Bootstrapping(String),
    Unready(String),
    /// Nothing listens on the API's port.
    Stopped,
}

impl Options {
    /// Reads the config, with `state_dir` resolved to the directory that contains the state.
    pub fn read_config(&self) -> Result<Config> {
        let mut config = self.read_unresolved_config()?;
        config.local.state_dir = waypost_node::locate_state(&config.local.state_dir);
        Ok(config)
    }

    pub fn read_unresolved_config(&self) -> Result<Config> {
        waypost_config::read_config(&self.config).map_err(|error| {
            let is_io_error = error.root_cause().is::<std::io::Error>();
            let hint = if is_io_error {
                "; run this as root on a node, or give --config"
            } else {
                ""
            };
            ExitStatus::BadInput.with_message(format!("{error:#}{hint}"))
        })
    }
}

pub fn check_readiness(config: &Config) -> Readiness {
    let client = match Client::without_credential(config) {
        Ok(client) => client,
        Err(error) => return Readiness::Unready(error.to_string()),
    };
    match client
        .build_request(Method::GET, "/readyz")
        .timeout(READINESS_TIMEOUT)
        .send()
    {
        Err(error) if error.is_connect() => Readiness::Stopped,
        Err(_) => {
            Readiness::Unready("nginx listens, but does not respond; see its error log".into())
        }
        Ok(response) => match client.check_status(response, false) {
            Ok(_) => Readiness::Ready,
            Err(error) => match error
                .downcast_ref()
                .and_then(|error: &ApiError| error.body.as_ref())
            {
                Some(ErrorBody::Unavailable(Unavailable { detail })) if detail.bootstrapping => {
                    Readiness::Bootstrapping(detail.error.clone())
                }
                Some(ErrorBody::Unavailable(body)) => Readiness::Unready(body.detail.error.clone()),
                _ => Readiness::Unready(error.to_string()),
            },
        },
    }
}
