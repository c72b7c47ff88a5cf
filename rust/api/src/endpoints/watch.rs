//! `/v1/watch`: the history as server-sent events, as writes are applied.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use super::{history, tags};
use crate::changes::HistoryFilter;
use crate::context::{Api, RequestContext};
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::{Operation, Parameter};
use crate::permission::Permission;
use crate::response::Response;
use crate::stream::{StreamLimiter, StreamWriter};

static WATCHERS: StreamLimiter = StreamLimiter::new(500, "watchers");
/// How often an idle watch checks its credential, and lets the worker check whether it is exiting.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Only a write to the socket detects that the client has disconnected.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// Coalesces consecutive writes into one chunk.
const COALESCE_INTERVAL: Duration = Duration::from_millis(10);
/// A cursor further ahead is a mistake, such as a Unix time, and would never receive an event.
const CURSOR_LEAD_MAX: u64 = 1_000_000;

struct Watch {
    api: Arc<Api>,
    credential: Bytes,
    filter: HistoryFilter,
    cluster_id: u64,
    /// The last generation that was sent or skipped.
    processed_generation: u64,
    /// The last generation that the client received as an event id.
    sent_generation: Option<u64>,
}

pub fn declare_endpoints() -> Vec<Endpoint> {
    let since = Parameter::query_string(
        "since",
        "A generation or an event's id. Events start after it, or from now. `Last-Event-ID` \
         overrides it.",
    );
    let example = "id: 5f0c2a9d41b7e863-1042\ndata: {\"generation\":1042,\
        \"time\":\"2027-01-02T12:00:00Z\",\"subject\":\"password\",\"changes\":[]}\n\n";
    vec![Endpoint::new(
        "GET",
        "/v1/watch",
        Handler::from_read(Permission::AnyMapScope, start_watch),
        Operation::new(tags::CHANGES, "watch", "Watch writes")
            .with_description(
                "Server-sent events, each with a `HistoryEntry` as its data, in order and with no \
                 gap. The stream ends on a reload and when the token expires; resume from the \
                 last id, on any node.",
            )
            .with_parameters([since.with_format("cursor").with_example(1041)])
            .with_parameters(history::describe_filter_parameters())
            .with_text_response("text/event-stream", example)
            .with_errors(&[410, 422]),
    )]
}

/// Parses `GENERATION` or `CLUSTER_ID-GENERATION`.
fn parse_cursor(text: &str) -> Option<(Option<u64>, u64)> {
    match text.split_once('-') {
        Some((cluster, generation)) => Some((
            Some(u64::from_str_radix(cluster, 16).ok()?),
            generation.parse().ok()?,
        )),
        None => Some((None, text.parse().ok()?)),
    }
}

impl Watch {
    fn write_id(&mut self, writer: &mut StreamWriter) {
        writer.write_text(&format!(
            "id: {:016x}-{}\n",
            self.cluster_id, self.processed_generation
        ));
        self.sent_generation = Some(self.processed_generation);
    }

    /// An event with no data moves the cursor past the writes that this watcher may not see.
    fn write_heartbeat(&mut self, writer: &mut StreamWriter) {
        if self.sent_generation == Some(self.processed_generation) {
            writer.write_text(":\n");
        } else {
            self.write_id(writer);
        }
        writer.write_text("\n");
    }

    /// Ends if it cannot continue without a gap. The client gets the error when it reconnects.
    async fn stream_events(mut self, writer: &mut StreamWriter) -> io::Result<()> {
        let (mut states, mut heartbeat_at) = (self.api.cluster.subscribe(), Instant::now());
        while !writer.stopped.is_cancelled() {
            let published = states.borrow_and_update().as_ref().map(|published| {
                (
                    published.cluster_id,
                    published.state.oldest_generation(),
                    published.state.history().clone(),
                )
            });
            let Some((_, _, history)) = published.filter(|&(cluster_id, oldest, _)| {
                cluster_id == self.cluster_id && oldest <= self.processed_generation
            }) else {
                break;
            };
            // After reading the state, so that nothing written since the token expired is sent.
            if self
                .api
                .authenticator
                .authenticate(&self.credential)
                .await
                .is_err()
            {
                break;
            }
            if heartbeat_at <= Instant::now() {
                self.write_heartbeat(writer);
                heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
            }
            while !writer.stopped.is_cancelled()
                && let Some(record) = history.get(self.processed_generation.saturating_add(1))
            {
                self.processed_generation += 1;
                if self.filter.includes(record) {
                    self.write_id(writer);
                    writer.write_text("data: ");
                    self.filter.write_entry(writer, record).await?;
                    writer.write_text("\n\n");
                }
                writer.flush_if_full().await?;
            }
            drop(history);
            writer.flush().await?;
            sleep(COALESCE_INTERVAL).await;
            writer
                .stopped
                .run_until_cancelled(timeout(IDLE_CHECK_INTERVAL, states.changed()))
                .await;
        }
        self.write_heartbeat(writer);
        Ok(())
    }
}

fn start_watch(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    // A browser that reconnects sends the header in addition to its original query.
    let header = context
        .request
        .last_event_id
        .as_deref()
        .map(str::trim)
        .filter(|id| !id.is_empty());
    let cursor = header.or(context.query.get("since")).map(|text| {
        parse_cursor(text).ok_or_else(|| {
            ApiError::invalid(
                "value_error",
                &["query", "since"],
                "since must be a generation, or the id of an event",
            )
        })
    });
    let (cursor, filter, published) = (
        cursor.transpose()?,
        history::parse_filter(context)?,
        context.get_published()?,
    );
    let (cluster_id, generation) = (published.cluster_id, published.state.generation());
    if cursor
        .and_then(|cursor| cursor.0)
        .is_some_and(|id| id != cluster_id)
    {
        let cause = "that id is from before this cluster was restored or recovered, or from \
            another cluster";
        return Err(ApiError::Gone(cause.into()));
    }
    // A node that is behind the cursor waits until it has caught up.
    let sent_generation = cursor.map(|cursor| cursor.1);
    let processed_generation = sent_generation.unwrap_or(generation);
    if processed_generation.saturating_sub(generation) > CURSOR_LEAD_MAX {
        let cause = format!("since must be a generation, and this node is only at {generation}");
        return Err(ApiError::invalid("value_error", &["query", "since"], cause));
    }
    published.state.check_in_history(processed_generation)?;
    let permit = WATCHERS.acquire_permit(&context.permissions)?;
    let watch = Watch {
        api: context.api.clone(),
        credential: context.request.authorization.clone(),
        filter,
        cluster_id,
        processed_generation,
        sent_generation,
    };
    let response = Response::from_stream("text/event-stream", move |writer| {
        async move {
            let _permit = permit;
            watch.stream_events(writer).await
        }
        .boxed()
    });
    Ok(response
        .with_header("X-Accel-Buffering", "no")
        .with_generation(generation))
}
