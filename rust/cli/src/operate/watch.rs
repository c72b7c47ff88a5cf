//! `waypost watch`.

use std::io::{BufRead, BufReader, IsTerminal, stdout};
use std::time::Duration;

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use waypost_api_types::history::HistoryRecord;

use super::CommonOptions;
use super::changes::build_rows;
use crate::api_error::ApiError;
use crate::client::{Client, append_query};
use crate::exit::ExitStatus;
use crate::output;

/// The delay after a stream that ended without an error.
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// A reload causes fewer consecutive failures than this, and so no warning.
const WARNING_FAILURE_COUNT: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Start after this generation [default: now]
    #[arg(long, value_name = "GENERATION")]
    since: Option<String>,
    /// Show every change of a large write, and not only its first ten; --json always does
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    common: CommonOptions,
}

struct Watch {
    client: Client,
    json: bool,
    brief: bool,
    /// The id of the last complete event.
    cursor: Option<String>,
    has_connected: bool,
}

impl Watch {
    /// Prints events until the stream ends. An event is complete only after its blank line.
    fn read_stream(&mut self) -> Result<()> {
        let query = [
            ("since", self.cursor.clone()),
            ("brief", self.brief.then(|| "true".into())),
        ];
        let stream = self.client.send_get(&append_query("/v1/watch", &query))?.0;
        if !std::mem::replace(&mut self.has_connected, true) && stdout().is_terminal() {
            output::print_diagnostic("watching for changes; Ctrl-C stops it");
        }
        let (mut id, mut data) = (None, None);
        for line in BufReader::new(stream).lines().map_while(Result::ok) {
            match line.split_once(':') {
                Some(("id", value)) => id = Some(value.trim().to_owned()),
                Some(("data", value)) => data = Some(value.trim().to_owned()),
                None if line.is_empty() => {
                    data.take().map_or(Ok(()), |data| self.print_event(data))?;
                    self.cursor = id.take().or(self.cursor.take());
                }
                _ => {}
            }
            if output::is_stdout_closed() {
                break;
            }
        }
        Ok(())
    }

    fn print_event(&self, data: String) -> Result<()> {
        if self.json {
            return output::print_lines([data]);
        }
        let record: HistoryRecord = serde_json::from_str(&data)?;
        output::print_lines(build_rows(&record).map(|row| row.join("  ")))
    }
}

pub fn run(options: Options) -> Result<()> {
    let mut watch = Watch {
        client: options.common.node.connect()?,
        json: options.common.json,
        brief: !options.full && !options.common.json,
        cursor: options.since,
        has_connected: false,
    };
    let start_backoff = || (1..).zip(RECONNECT_BACKOFF.build());
    let mut backoff = start_backoff();
    while !output::is_stdout_closed() {
        let delay = match watch.read_stream() {
            Ok(()) => {
                backoff = start_backoff();
                RECONNECT_DELAY
            }
            Err(error)
                if watch.has_connected
                    && ExitStatus::from_error(&error) == ExitStatus::Unavailable =>
            {
                let (failure_count, delay) = backoff.next().ok_or(error)?;
                if failure_count == WARNING_FAILURE_COUNT {
                    output::print_diagnostic(
                        "the node does not respond; waiting to resume from the last change",
                    );
                }
                delay
            }
            Err(error) if ApiError::get_status(&error) == Some(410) => {
                let hint =
                    "changes have been missed: read `waypost export`, and watch without --since";
                return Err(ExitStatus::Conflict.with_message(format!("{error}; {hint}")));
            }
            Err(error) => return Err(error),
        };
        std::thread::sleep(delay);
    }
    Ok(())
}
