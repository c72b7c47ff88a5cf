//! `/v1/traffic`.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use serde::Serialize;
use utoipa::ToSchema;
use waypost_metrics::query::PeerQuery;
use waypost_metrics::query::traffic::{Series, TrafficCounts, TrafficWindow};
use waypost_model::name::{MapKind, Name};
use waypost_model::resource::Role;
use waypost_model::target::StoredTarget;
use waypost_shm::metrics::{
    CLIENT_CLOSED_REQUEST, OriginName, TIME_BUCKET_COUNT, TIME_BUCKET_SECONDS,
    get_current_time_bucket,
};

use super::tags;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::{Operation, Parameter};
use crate::permission::Permission;
use crate::response::Response;

/// Client traffic over all nodes. Each list has a number for each step, the last in progress.
#[derive(Serialize, ToSchema)]
struct Traffic {
    /// The length of a step.
    #[schema(examples(10))]
    step_seconds: u64,
    /// When the first step began, in Unix seconds.
    #[schema(examples(1798891200))]
    start: u64,
    /// Later than `start` only if there were so many busy hosts or origins that a node has had to
    /// overwrite earlier counts.
    #[schema(examples(1798891200))]
    complete_since: u64,
    /// The requested host, or null for all traffic.
    #[schema(examples("shop.example.com"))]
    host: Option<String>,
    /// The nodes whose counts these are.
    #[schema(examples(json!(["proxy-001", "proxy-002"])))]
    nodes: Vec<String>,
    /// The nodes that did not respond in time.
    #[schema(examples(json!(["proxy-003"])))]
    missing_nodes: Vec<String>,
    /// Requests by response status. 499 means that the client disconnected first.
    #[schema(examples(json!({"200": [120, 97], "502": [0, 3]})))]
    statuses: BTreeMap<String, Vec<u64>>,
    /// Responses by origin. Each node reports its 100 busiest.
    origins: Vec<OriginTraffic>,
    /// Responses from all other origins.
    #[schema(examples(json!([0, 0])))]
    other_origins: Vec<u64>,
    /// Requests by their `X-Cache-Status`.
    #[schema(examples(json!({"HIT": [80, 71], "MISS": [4, 2]})))]
    cache: BTreeMap<String, Vec<u64>>,
    /// Requests that were retried on another origin after one failed.
    #[schema(examples(json!([0, 2])))]
    failovers: Vec<u64>,
    /// Requests that got a built-in page or one from a page set.
    #[schema(examples(json!([0, 3])))]
    error_pages: Vec<u64>,
    /// Responses that had a status below 499, and then failed before the end of their body.
    #[schema(examples(json!([0, 0])))]
    truncated: Vec<u64>,
    /// Whether traffic moved: a request failed over from an origin that was considered up, or a
    /// connector's backups started or stopped serving.
    #[schema(examples(json!([false, true])))]
    moving: Vec<bool>,
    /// The success and error rates over these steps.
    summary: TrafficSummary,
}

/// The responses from one address of a connector, or from all direct addresses.
#[derive(Serialize, ToSchema)]
struct OriginTraffic {
    /// Null for direct addresses, as the next three are.
    #[schema(examples("app-origin"))]
    connector: Option<String>,
    /// The address as the connector lists it.
    #[schema(examples("primary.example.com"))]
    address: Option<String>,
    /// The port that responded.
    #[schema(examples(80))]
    port: Option<u16>,
    /// Its role when it was last used.
    server_role: Option<Role>,
    /// Its responses that were forwarded, and the TLS connections passed through to it.
    #[schema(examples(json!([40, 26])))]
    requests: Vec<u64>,
}

/// A request has succeeded if its status is below 499 and its response was not truncated.
#[derive(Serialize, ToSchema)]
struct TrafficSummary {
    /// All requests.
    #[schema(examples(220))]
    requests: u64,
    /// Those that succeeded.
    #[schema(examples(217))]
    succeeded: u64,
    /// From 0 to 1, or null if there were no requests.
    #[schema(examples(0.986))]
    success_share: Option<f64>,
    /// Requests in the steps in which traffic moved.
    #[schema(examples(100))]
    requests_while_moving: u64,
    /// The share of those that did not succeed, or null if there were none.
    #[schema(examples(0.03))]
    error_rate_while_moving: Option<f64>,
}

pub fn declare_endpoints() -> Vec<Endpoint> {
    let host = Parameter::query_string(
        "host",
        "Only this host, whose target is a connector or an application. A name without a dot is a \
         site's.",
    )
    .with_format("host")
    .with_example("shop.example.com");
    let since = Parameter::query_number(
        "since",
        "Start with the step that contains this time, in Unix seconds.",
    )
    .with_example(1798891200);
    vec![Endpoint::new(
        "GET",
        "/v1/traffic",
        Handler::from_async(Permission::FullAuthority, |context| {
            get_traffic(context).boxed()
        }),
        Operation::new(
            tags::MONITORING,
            "get_traffic",
            "Get the last hour's traffic",
        )
        .with_description(
            "Response statuses, responses by origin, and cache results, in steps of 10 s over all \
             nodes.",
        )
        .with_parameters([host, since])
        .with_response::<Traffic>()
        .with_errors(&[404, 422]),
    )]
}

fn parse_host(context: &RequestContext<'_>) -> Result<Option<String>, ApiError> {
    let Some(text) = context.query.get_text("host") else {
        return Ok(None);
    };
    let name = Name::parse(MapKind::Domains, text)
        .map_err(|cause| ApiError::invalid("value_error", &["query", "host"], cause))?;
    Ok(Some(
        context.qualify_host(&context.get_state()?, name.into_string()),
    ))
}

/// Fails with 404 where zeros would mislead: `host` is not counted separately, or is mistyped.
fn check_is_counted(context: &RequestContext<'_>, host: &str) -> Result<(), ApiError> {
    let (kind, name) = context.api.setup.config.zone.resolve_route(host);
    let cause = match context.get_state()?.routes(kind).get(name) {
        Some(target) if StoredTarget::parse_reference(target).is_some() => return Ok(()),
        Some(_) => format!(
            "{host} has no traffic of its own: only a host whose target is a connector or an \
             application is counted by name"
        ),
        None => format!("there is no {} {name:?}", kind.noun()),
    };
    Err(ApiError::NotFound(cause))
}

/// Both steps around a change count, since the errors that cause it may fall in the earlier one.
fn find_moving_steps(
    counts: &TrafficCounts,
    origins: &BTreeMap<&OriginName, Series>,
    steps: usize,
) -> Vec<bool> {
    let mut roles = BTreeMap::<&str, [Series; 2]>::new();
    for (origin, series) in origins {
        roles.entry(&origin.connector).or_default()[usize::from(origin.is_backup)].merge(series);
    }
    let mut moving: Vec<_> = (0..steps)
        .map(|step| counts.unexpected_failovers.get_count(step) > 0)
        .collect();
    for [primaries, backups] in roles.values() {
        // A step without responses does not show where traffic goes.
        let active_steps =
            (0..steps).filter(|&step| primaries.get_count(step) + backups.get_count(step) > 0);
        let mut previous = None;
        for step in active_steps {
            let serving = (primaries.get_count(step) > 0, backups.get_count(step) > 0);
            if previous.is_some_and(|previous| previous != serving) {
                moving[step - 1..=step].fill(true);
            }
            previous = Some(serving);
        }
    }
    moving
}

fn summarize_traffic(counts: &TrafficCounts, moving: &[bool], skipped: usize) -> TrafficSummary {
    let sum = |predicate: &dyn Fn(u16, bool) -> bool| -> u64 {
        let of_status = |(&status, series): (&u16, &Series)| -> u64 {
            let steps = (skipped..moving.len()).filter(|&step| predicate(status, moving[step]));
            steps.map(|step| series.get_count(step)).sum()
        };
        counts.statuses.iter().map(of_status).sum()
    };
    let count_truncated = |only_while_moving: bool| -> u64 {
        let steps = (skipped..moving.len()).filter(|&step| moving[step] || !only_while_moving);
        steps.map(|step| counts.truncated.get_count(step)).sum()
    };
    let share = |part: u64, total: u64| (total > 0).then(|| part as f64 / total as f64);
    let (requests, requests_while_moving) = (sum(&|_, _| true), sum(&|_, moving| moving));
    // A response may be truncated in a later step than the one that counted its status.
    let succeeded =
        sum(&|status, _| status < CLIENT_CLOSED_REQUEST).saturating_sub(count_truncated(false));
    let failed_while_moving = (sum(&|status, moving| moving && status >= CLIENT_CLOSED_REQUEST)
        + count_truncated(true))
    .min(requests_while_moving);
    TrafficSummary {
        requests,
        succeeded,
        success_share: share(succeeded, requests),
        requests_while_moving,
        error_rate_while_moving: share(failed_while_moving, requests_while_moving),
    }
}

/// The window's first step is only the baseline for `moving`, and is not returned.
fn build_traffic(
    window: TrafficWindow,
    responses: BTreeMap<String, TrafficCounts>,
    missing: Vec<String>,
) -> Traffic {
    let (nodes, steps) = (
        responses.keys().cloned().collect(),
        window.bucket_count as usize,
    );
    let counts = responses
        .into_values()
        .fold(TrafficCounts::default(), TrafficCounts::merge);
    let mut origins = BTreeMap::<_, Series>::new();
    for (origin, series) in &counts.origins {
        origins.entry(origin).or_default().merge(series);
    }
    let moving = find_moving_steps(&counts, &origins, steps);
    let to_list =
        |series: &Series| -> Vec<u64> { (1..steps).map(|step| series.get_count(step)).collect() };
    let is_used = |list: &[u64]| list.iter().any(|&count| count > 0);
    let to_lists = |all: &mut dyn Iterator<Item = (String, &Series)>| {
        let all = all.map(|(name, series)| (name, to_list(series)));
        all.filter(|(_, list)| is_used(list)).collect()
    };
    let named = origins.iter().map(|(&name, series)| (Some(name), series));
    let origins = named
        .chain([(None, &counts.direct)])
        .map(|(name, series)| OriginTraffic {
            connector: name.map(|name| name.connector.clone()),
            address: name.map(|name| name.address.clone()),
            port: name.map(|name| name.port),
            server_role: name.map(OriginName::role),
            requests: to_list(series),
        });
    let (statuses, cache) = (counts.statuses.iter(), counts.cache.iter());
    Traffic {
        step_seconds: TIME_BUCKET_SECONDS,
        start: u64::from(window.first_bucket + 1) * TIME_BUCKET_SECONDS,
        complete_since: u64::from(counts.complete_from.max(window.first_bucket + 1))
            * TIME_BUCKET_SECONDS,
        host: window.host,
        nodes,
        missing_nodes: missing,
        statuses: to_lists(&mut statuses.map(|(status, series)| (status.to_string(), series))),
        origins: origins.filter(|origin| is_used(&origin.requests)).collect(),
        other_origins: to_list(&counts.other_origins),
        cache: to_lists(&mut cache.map(|(result, series)| (result.clone(), series))),
        failovers: to_list(&counts.failovers),
        error_pages: to_list(&counts.error_pages),
        truncated: to_list(&counts.truncated),
        summary: summarize_traffic(&counts, &moving, 1),
        moving: moving[1..].to_vec(),
    }
}

async fn get_traffic(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (last, since) = (
        get_current_time_bucket(),
        context.query.get_number("since")?,
    );
    let requested_step = since.unwrap_or(0) / TIME_BUCKET_SECONDS;
    let first = requested_step.clamp((last + 1 - TIME_BUCKET_COUNT).into(), last.into()) as u32 - 1;
    let window = TrafficWindow {
        host: parse_host(context)?,
        first_bucket: first,
        bucket_count: last + 1 - first,
    };
    let mut cluster_query = context.start_cluster_query().await?;
    let responses = cluster_query
        .send_to_all(PeerQuery::Traffic(window.clone()))
        .await;
    tokio::task::block_in_place(|| {
        let traffic = build_traffic(window, responses, cluster_query.into_missing_nodes());
        if let (Some(host), 0) = (&traffic.host, traffic.summary.requests) {
            check_is_counted(context, host)?;
        }
        Ok(Response::from_json(&traffic))
    })
}
