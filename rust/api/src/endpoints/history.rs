//! `/v1/history`, `/v1/revert` and `/v1/rollback`.

use futures_util::FutureExt;
use serde_json::json;
use waypost_api_types::history::{
    Change, History, RevertRequest, Reverted, RollbackRequest, RolledBack,
};
use waypost_model::command::Action;
use waypost_model::version::EncodedPart;

use super::{ROUTER, tags};
use crate::body;
use crate::changes::{HISTORY_READERS, HistoryFilter};
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::{Components, Operation, Parameter, Schema};
use crate::permission::Permission;
use crate::response::Response;
use crate::write;

const REVERT_PERMISSION: Permission = Permission::FullAuthority;

pub fn declare_endpoints() -> Vec<Endpoint> {
    let history = Endpoint::new(
        "GET",
        "/v1/history",
        Handler::from_read(Permission::AnyMapScope, list_history),
        Operation::new(tags::CHANGES, "get_history", "List recent writes")
            .with_description(
                "The last 10,000 writes or 64 MiB of them, whichever is less, filtered to what \
                 the credential may read.",
            )
            .with_parameters(describe_filter_parameters())
            .with_parameters([
                Parameter::limit("At most this many writes."),
                Parameter::query_number("before", "Only writes before this generation.")
                    .with_example(1041),
            ])
            .with_response_schema(Schema::from_component("History", add_history_schema))
            .with_errors(&[422]),
    );
    let rollback = Endpoint::new(
        "POST",
        "/v1/rollback",
        Handler::from_async(Permission::FullAuthority, |context| {
            roll_back_state(context).boxed()
        }),
        Operation::new(tags::CHANGES, "rollback", "Roll back")
            .with_description(
                "Restores the whole state of an earlier generation, as a new one, which undoes \
                 every write since. `If-Match` takes the ETag of an export.",
            )
            .with_body::<RollbackRequest>()
            .with_response::<RolledBack>()
            .with_errors(&[410])
            .with_write_options(),
    );
    let revert = Endpoint::new(
        "POST",
        "/v1/revert",
        Handler::from_async(REVERT_PERMISSION, |context| revert_write(context).boxed()),
        Operation::new(tags::CHANGES, "revert", "Revert one write")
            .with_description(
                "Undoes the write that made one generation, as a new one, and keeps every other \
                 write. If a later write changed or depends on what it would restore, it changes \
                 nothing, and 409 names the conflict. Needs full authority. `If-Match` takes the \
                 ETag of an export.",
            )
            .with_body::<RevertRequest>()
            .with_response::<Reverted>()
            .with_errors(&[409, 410])
            .with_write_options(),
    );
    vec![history, rollback, revert]
}

/// Extends the derived schema of `HistoryEntry` with the fields that are streamed after it.
fn add_history_schema(components: &mut Components) {
    Schema::from_type::<History>().register(components);
    let change = Schema::from_type::<Change>().register(components);
    let entry = &mut components["HistoryEntry"];
    entry["properties"]["changes"] = json!({
        "type": "array",
        "description": "Those that the credential may read. A write that changed nothing has none.",
        "items": change,
    });
    entry["properties"]["omitted"] = json!({
        "type": "integer",
        "minimum": 0,
        "description": "With `brief`, how many more changes there are, if any.",
        "examples": [99_990],
    });
    entry["required"] = json!(["generation", "time", "subject", "changes"]);
}

/// The parameters that [`parse_filter`] reads.
pub fn describe_filter_parameters() -> [Parameter; 2] {
    [
        Parameter::query_string("resource", "Only changes to this map, route or resource.")
            .with_format("resource-path")
            .with_example("/v1/sites/erp"),
        Parameter::query_flag(
            "brief",
            "Show at most 10 changes of each write, and count the rest.",
        ),
    ]
}

/// Returns the map, route or resource that the API path `path` names.
fn parse_selector(path: &str) -> Option<EncodedPart> {
    let (endpoint, params) = ROUTER.find_endpoint("GET", path.as_bytes()).ok()?;
    endpoint.select_state.as_ref()?(&params)
}

pub fn parse_filter(context: &RequestContext<'_>) -> Result<HistoryFilter, ApiError> {
    let selector = context
        .query
        .get("resource")
        .map_or(Some(EncodedPart::default()), parse_selector)
        .ok_or_else(|| {
            let cause =
                "resource must be the path of a map, a route or a resource, such as /v1/sites/erp";
            ApiError::invalid("value_error", &["query", "resource"], cause)
        })?;
    Ok(HistoryFilter {
        permissions: context.permissions.clone(),
        selector,
        is_brief: context.query.get_flag("brief")?,
    })
}

fn list_history(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (filter, mut remaining) = (parse_filter(context)?, context.query.get_limit()?);
    let before = context.query.get_number("before")?.unwrap_or(u64::MAX);
    let (state, permit) = (
        context.get_state()?,
        HISTORY_READERS.acquire_permit(&context.permissions)?,
    );
    let (generation, oldest, history) = (
        state.generation(),
        state.oldest_generation(),
        state.history().clone(),
    );
    let may_revert = REVERT_PERMISSION.check(context).is_ok();
    let response = Response::from_stream("application/json", move |writer| {
        async move {
            let (_permit, mut separator) = (permit, "");
            writer.begin_trailing_array(&History {
                generation,
                oldest_generation: oldest,
                may_revert,
                entries: Vec::new(),
            });
            let mut generations = oldest + 1..before.min(generation + 1);
            while remaining > 0
                && let Some(record) = generations
                    .next_back()
                    .and_then(|generation| history.get(generation))
            {
                if filter.includes(record) {
                    writer.write_text(std::mem::replace(&mut separator, ","));
                    filter.write_entry(writer, record).await?;
                    remaining -= 1;
                }
                writer.flush_if_full().await?;
            }
            writer.write_text("]}\n");
            Ok(())
        }
        .boxed()
    });
    Ok(response.with_generation(generation))
}

async fn roll_back_state(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let RollbackRequest {
        generation: target_generation,
    } = body::parse_json(&context.read_body().await?)?;
    let build_response = |generation| {
        Response::from_json(&RolledBack {
            generation,
            rolled_back_to: target_generation,
        })
    };
    write::commit_operations(
        context,
        vec![Action::RollBack(target_generation).into()],
        &EncodedPart::default(),
        ApiError::from,
        build_response,
    )
    .await
}

async fn revert_write(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let RevertRequest {
        generation: reverted,
    } = body::parse_json(&context.read_body().await?)?;
    let operations = vec![Action::Revert(reverted).into()];
    let build_response = |generation| {
        Response::from_json(&Reverted {
            generation,
            reverted,
        })
    };
    write::commit_operations(
        context,
        operations,
        &EncodedPart::default(),
        ApiError::from,
        build_response,
    )
    .await
}
