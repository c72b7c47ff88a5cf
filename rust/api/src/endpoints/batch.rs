//! `/v1/batch`.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use waypost_api_types::batch::{BatchApplied, BatchOperation, BatchRequest, OPERATIONS_MAX};
use waypost_api_types::error::{OperationError, PathSegment};
use waypost_model::command::{Action, CommandError, CommandErrorKind, Operation};
use waypost_model::json::parse_json_string;
use waypost_model::resource::Collection;
use waypost_model::state::RESOURCES_MAX;
use waypost_model::version::{Condition, EncodedPart, Part};

use super::{ROUTER, tags};
use crate::body;
use crate::body_limiter::BULK_BODY_BYTES_MAX;
use crate::context::{RequestContext, block_if_large};
use crate::endpoint::{self, Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi;
use crate::permission::Permission;
use crate::query::Query;
use crate::response::Response;
use crate::write;

/// Fits the longest name with every byte percent-encoded. Error messages quote the path.
const PATH_BYTES_MAX: usize = 4 << 10;

/// A [`BatchRequest`] that allocates nothing, however many operations it has.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CountedBatch {
    operations: Vec<IgnoredAny>,
}

pub fn declare_endpoints() -> Vec<Endpoint> {
    let endpoint = Endpoint::new(
        "POST",
        "/v1/batch",
        Handler::from_async(Permission::AnyMapScope, |context| {
            apply_batch(context).boxed()
        }),
        openapi::Operation::new(tags::CHANGES, "batch", "Apply a batch")
            .with_description(
                "Atomic, as one generation. Each operation is authorized as if it were sent \
                 alone. `If-Match` takes the ETag of an export.",
            )
            .with_body::<BatchRequest>()
            .with_response::<BatchApplied>()
            .with_errors(&[409])
            .with_write_options(),
    );
    vec![endpoint.with_body_limit(BULK_BODY_BYTES_MAX)]
}

fn decode_body<'a>(
    operation: &'a BatchOperation,
    endpoint: &Endpoint,
) -> Result<Cow<'a, [u8]>, ApiError> {
    let invalid = |field, cause| ApiError::invalid("value_error", &[field], cause);
    let is_binary = endpoint.has_binary_body();
    match (&operation.body, &operation.body_base64) {
        (None, Some(encoded)) if is_binary => {
            // The base64 command breaks its lines.
            let decoded = BASE64_STANDARD.decode(encoded.replace(['\r', '\n', ' ', '\t'], ""));
            decoded
                .map(Cow::from)
                .map_err(|_| invalid("body_base64", "this is not base64"))
        }
        (_, Some(_)) => Err(invalid(
            "body_base64",
            "body_base64 is allowed only for an object, and not together with body",
        )),
        (Some(body), None) if is_binary => {
            let text = parse_json_string(body)
                .ok_or_else(|| invalid("body", "an object's body is a string"))?;
            Ok(text.into_owned().into_bytes().into())
        }
        (Some(body), None) => Ok(body.get().as_bytes().into()),
        (None, None) if endpoint.body_bytes_max.is_none() => Ok(Cow::default()),
        (None, None) => Err(ApiError::invalid(
            "missing",
            &["body"],
            "this operation needs a body",
        )),
    }
}

/// Returns the operation, and the condition that its `if_unchanged_since` stands for.
fn plan_operation(
    batch: &RequestContext<'_>,
    json: &RawValue,
) -> Result<(Operation, Option<Condition>), ApiError> {
    let input: BatchOperation = body::parse_json(json.get().as_bytes()).map_err(|mut error| {
        // These fields are the operation's own, not those of its body.
        if let ApiError::Invalid(validation_error) = &mut error {
            validation_error.loc.remove(0);
        }
        error
    })?;
    let (method, path) = (input.method.trim().to_ascii_uppercase(), input.path.trim());
    if path.len() > PATH_BYTES_MAX {
        return Err(ApiError::invalid(
            "too_long",
            &["path"],
            "this is far longer than any path",
        ));
    }
    // The query might be `?dry_run=true`, on a write that would then be applied.
    if path.contains('?') {
        return Err(ApiError::invalid(
            "value_error",
            &["path"],
            "a query belongs on the batch, not on one operation",
        ));
    }
    let (endpoint, params) = ROUTER
        .find_endpoint(&method, path.as_bytes())
        .map_err(|error| match error {
            ApiError::MethodNotAllowed { allow } => ApiError::invalid(
                "value_error",
                &["method"],
                format_args!("{path} takes {allow}"),
            ),
            ApiError::NotFound(cause) => {
                ApiError::invalid("value_error", &["path"], format_args!("{path:?}: {cause}"))
            }
            error => error,
        })?;
    let context = RequestContext {
        params,
        query: Query::default(),
        permissions: batch.permissions.clone(),
        ..*batch
    };
    let (permission, action) = match &endpoint.handler {
        Handler::Protected(permission, action) => (*permission, Some(action)),
        Handler::Liveness | Handler::Public(_) => (Permission::FullAuthority, None),
    };
    permission.check(&context)?;
    let body = decode_body(&input, endpoint)?;
    endpoint.check_body_size(body.len() as u64)?;
    let Some(endpoint::Action::Write(plan_write)) = action else {
        let cause = "a batch holds only writes to routes and resources, and purges";
        return Err(ApiError::invalid("value_error", &["path"], cause));
    };
    let content_type = input.content_type.as_deref().unwrap_or_default();
    let planned = plan_write(&context, &body, content_type.as_bytes())?;
    let build_condition = |generation| {
        let part = planned.selector.to_part().unwrap_or(Part::Everything);
        let condition = context
            .get_state()?
            .build_unchanged_condition(part, generation);
        condition.ok_or_else(|| {
            ApiError::PreconditionFailed(format!(
                "{path} has changed since generation {generation}, or that generation has \
                    left the history"
            ))
        })
    };
    let condition = input.if_unchanged_since.map(build_condition).transpose()?;
    Ok((planned.operation, condition))
}

fn attribute_error(index: usize, error: ApiError) -> ApiError {
    let build_error = |cause, reserved_name| OperationError {
        index,
        reserved_name,
        cause,
    };
    match error {
        ApiError::Invalid(mut validation_error) => {
            let prefix = [
                PathSegment::Key("body".into()),
                PathSegment::Key("operations".into()),
                PathSegment::Index(index),
            ];
            validation_error.loc.splice(..0, prefix);
            ApiError::Invalid(validation_error)
        }
        ApiError::Forbidden(cause) => ApiError::Forbidden(build_error(cause, None).to_string()),
        ApiError::TooLarge(cause) => ApiError::OperationTooLarge(build_error(cause, None)),
        ApiError::Conflict(cause) => ApiError::OperationConflict(build_error(cause, None)),
        ApiError::ReservedName { name, cause } => {
            ApiError::OperationConflict(build_error(cause, Some(name)))
        }
        error => error,
    }
}

/// Records what `operation` stores, and fails if the batch alone now exceeds the limit. The state
/// machine would too, but only after every certificate's key had been checked.
fn check_resource_count(
    stored: &mut HashMap<Collection, HashSet<String>>,
    operation: &Operation,
) -> Result<(), ApiError> {
    let Some(Action::SetResource(set)) = &operation.action else {
        return Ok(());
    };
    let (collection, names) = (
        set.collection(),
        stored.entry(set.collection()).or_default(),
    );
    // A child resource is also deleted with its parent, so this count would be too high.
    if set.encoded.is_some() && collection.parent().is_none() {
        names.insert(set.name.clone());
    } else {
        names.remove(&set.name);
    }
    if names.len() > RESOURCES_MAX {
        let cause = format!("the limit is {RESOURCES_MAX} {}s", collection.noun());
        return Err(ApiError::invalid("too_long", &["body"], cause));
    }
    Ok(())
}

fn plan_batch(
    context: &RequestContext<'_>,
    json: &[u8],
) -> Result<(Vec<Operation>, Vec<Condition>), ApiError> {
    let count = body::parse_json::<CountedBatch>(json)?.operations.len();
    if !(1..=OPERATIONS_MAX).contains(&count) {
        let kind = if count == 0 { "too_short" } else { "too_long" };
        return Err(ApiError::invalid(
            kind,
            &["body", "operations"],
            format_args!("a batch has 1 to {OPERATIONS_MAX} operations, not {count}"),
        ));
    }
    let (mut operations, mut first_error) = (Vec::with_capacity(count), None);
    let (mut stored, mut conditions) = (HashMap::new(), Vec::new());
    for (index, json) in body::parse_json::<BatchRequest>(json)?
        .operations
        .into_iter()
        .enumerate()
    {
        let planned = plan_operation(context, json).and_then(|(operation, condition)| {
            check_resource_count(&mut stored, &operation)?;
            conditions.extend(condition);
            Ok(operation)
        });
        match planned.map_err(|error| attribute_error(index, error)) {
            Ok(operation) => operations.push(operation),
            // As for a single write, 403 takes precedence over any other error.
            Err(forbidden @ ApiError::Forbidden(_)) => return Err(forbidden),
            Err(error) if context.permissions.is_unrestricted() => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok((operations, conditions)), Err)
}

async fn apply_batch(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let json = context.read_body().await?;
    let (mut planned, conditions) = block_if_large(json.len(), move || plan_batch(context, &json))?;
    let operations = planned.len();
    // After the operations, so that the index in a rejection matches the request.
    planned.extend(
        conditions
            .into_iter()
            .map(|condition| Action::Require(condition).into()),
    );
    let map_rejection = |rejection: CommandError| match rejection
        .operation_index
        .filter(|_| rejection.kind() != CommandErrorKind::PreconditionFailed)
    {
        Some(index) => attribute_error(index as usize, rejection.into()),
        None => rejection.into(),
    };
    let build_response = |generation| {
        Response::from_json(&BatchApplied {
            generation,
            operations,
        })
    };
    write::commit_operations(
        context,
        planned,
        &EncodedPart::default(),
        map_rejection,
        build_response,
    )
    .await
}
