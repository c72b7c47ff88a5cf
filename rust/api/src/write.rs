//! The path of every write: a plan, its conditions, and then replication or a dry run.

use bytes::Bytes;
use prost::Message as _;
use tokio::task::block_in_place;
use waypost_cluster::{FeatureSupport, WriteResponse};
use waypost_model::command::{Action, Command, CommandError, Operation};
use waypost_model::feature::FeatureLevel;
use waypost_model::resource::{Collection, Resource};
use waypost_model::state::ApplyError;
use waypost_model::version::{EncodedPart, Part};

use crate::changes::stream_dry_run;
use crate::context::{RequestContext, block_if_large};
use crate::error::ApiError;
use crate::etag;
use crate::kinds::ResourceView;
use crate::response::Response;

/// A write that has passed every check outside the state machine.
pub struct WritePlan {
    pub operation: Operation,
    /// The part of the state that If-Match and If-None-Match refer to.
    pub selector: EncodedPart,
    /// Sent once the write has been applied.
    pub response: Response,
}

impl WritePlan {
    pub fn from_resource(name: &str, resource: &Resource) -> Self {
        Self {
            operation: Operation::set_resource(name, resource),
            selector: Part::Resource(resource.collection(), name).into(),
            response: Response::from_json(&ResourceView(resource)),
        }
    }

    pub fn from_deletion(collection: Collection, name: &str) -> Self {
        Self {
            operation: Operation::delete_resource(collection, name),
            selector: Part::Resource(collection, name).into(),
            response: Response::no_content(),
        }
    }
}

pub async fn commit_plan(
    context: &RequestContext<'_>,
    plan: WritePlan,
) -> Result<Response, ApiError> {
    let operations = vec![plan.operation];
    commit_operations(context, operations, &plan.selector, ApiError::from, |_| {
        plan.response
    })
    .await
}

/// Replicates `operations` as one command. `build_response` receives the new generation.
pub async fn commit_operations(
    context: &RequestContext<'_>,
    mut operations: Vec<Operation>,
    selector: &EncodedPart,
    map_rejection: impl FnOnce(CommandError) -> ApiError,
    build_response: impl FnOnce(u64) -> Response,
) -> Result<Response, ApiError> {
    let mut conditions = etag::parse_conditions(context, selector)?;
    let is_conditional = !conditions.is_empty();
    conditions.append(&mut context.preconditions.lock());
    // Last, since a conflict takes precedence over a failed condition.
    operations.extend(
        conditions
            .into_iter()
            .map(|condition| Action::Require(condition).into()),
    );
    let command = Command {
        operations,
        subject: context.permissions.subject().to_owned(),
        unix_ms: context.request.unix_ms,
    };
    let is_dry_run = context.query.get_flag("dry_run")?;
    let level = block_if_large(command.encoded_len(), || command.required_feature_level());
    let is_first_use = check_feature_level(context, level).await?;
    if is_dry_run {
        return execute_dry_run(context, command, map_rejection);
    }
    // Even a rejected command in the log raises the cluster's level, and so rules out a downgrade.
    // The second check covers a resent write whose first proposal was applied meanwhile.
    if is_first_use
        && let Err(ApplyError::Rejected(rejection)) = apply_to_copy(context, command.clone())?
        && check_feature_level(context, level).await?
    {
        return Err(map_rejection(rejection));
    }
    let generation = replicate_command(context, command, level)
        .await?
        .map_err(map_rejection)?;
    let response = build_response(generation).with_generation(generation);
    // A later write may be live by now, whose ETag would let this client overwrite it unread.
    let tag = is_conditional
        .then(|| etag::compute_etag(&context.get_published().ok()?, selector.to_part()?))
        .flatten();
    Ok(match tag {
        Some((tag, version)) if version.generation == generation => {
            response.with_header("ETag", tag)
        }
        _ => response,
    })
}

/// Fails unless every member supports `level`. Returns whether the cluster has not used it yet.
async fn check_feature_level(
    context: &RequestContext<'_>,
    level: FeatureLevel,
) -> Result<bool, ApiError> {
    if level == 0 {
        return Ok(false);
    }
    let cluster = &context.api.cluster;
    match cluster.check_feature_level(level, context.deadline).await {
        FeatureSupport::InUse => Ok(false),
        FeatureSupport::Available => Ok(true),
        FeatureSupport::Unsupported(message) => Err(ApiError::Conflict(message)),
        FeatureSupport::Unknown => Err(build_timeout_error(context).await),
    }
}

fn apply_to_copy(
    context: &RequestContext<'_>,
    command: Command,
) -> Result<Result<(), ApplyError>, ApiError> {
    let mut state = context.get_state()?;
    Ok(block_in_place(move || state.apply(command).map(drop)))
}

async fn build_timeout_error(context: &RequestContext<'_>) -> ApiError {
    let problem = context.api.cluster.get_status().await.problem;
    ApiError::unavailable(
        problem
            .as_deref()
            .unwrap_or("the write was not replicated in time"),
    )
}

fn execute_dry_run(
    context: &RequestContext<'_>,
    command: Command,
    map_rejection: impl FnOnce(CommandError) -> ApiError,
) -> Result<Response, ApiError> {
    let mut state = context.get_state()?;
    let base_generation = state.generation();
    let record = block_in_place(move || {
        state.apply(command)?;
        state
            .history()
            .get(base_generation + 1)
            .cloned()
            .ok_or(ApplyError::Unreadable)
    });
    match record {
        Ok(record) => Ok(stream_dry_run(context, record)?.with_generation(base_generation)),
        Err(ApplyError::Rejected(rejection)) => Err(map_rejection(rejection)),
        Err(ApplyError::Unreadable) => Err(ApiError::Internal(
            "this node cannot apply the write".into(),
        )),
    }
}

async fn replicate_command(
    context: &RequestContext<'_>,
    command: Command,
    level: FeatureLevel,
) -> Result<Result<u64, CommandError>, ApiError> {
    let (cluster, command) = (
        &context.api.cluster,
        block_if_large(command.encoded_len(), move || command.encode_to_vec()),
    );
    match cluster
        .write(
            context.request.id,
            Bytes::from(command),
            level,
            context.deadline,
        )
        .await
    {
        WriteResponse::Completed(outcome) => Ok(outcome.error.map_or(Ok(outcome.generation), Err)),
        WriteResponse::Unpublished(cause) => Err(ApiError::Internal(format!(
            "the write is stored, but not live here: {cause}"
        ))),
        WriteResponse::Unsupported(message) => Err(ApiError::Conflict(message)),
        WriteResponse::TimedOut => Err(build_timeout_error(context).await),
    }
}
