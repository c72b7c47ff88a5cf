//! ETags, and conditional requests.

use waypost_metrics::PublishedState;
use waypost_model::version::{Condition, EncodedPart, Part, Version};

use crate::context::RequestContext;
use crate::error::ApiError;
use crate::response::Response;

/// Returns the ETag and version of `part`, or `None` if it does not exist.
pub fn compute_etag(published: &PublishedState, part: Part<'_>) -> Option<(String, Version)> {
    let version = published.state.get_version(part)?;
    let (cluster_id, Version { generation, digest }) = (published.cluster_id, version);
    Some((
        format!("\"{cluster_id:016x}-{generation}-{digest:x}\""),
        version,
    ))
}

/// More lenient than RFC 9110: a compressing proxy makes a tag weak, and a shell strips its quotes.
fn parse_etag(tag: &str, cluster_id: u64) -> Option<Version> {
    let mut fields = tag
        .trim()
        .trim_start_matches("W/")
        .trim_matches('"')
        .split('-');
    let mut parse_field = |radix| u64::from_str_radix(fields.next()?, radix).ok();
    let (tag_cluster_id, generation, digest) =
        (parse_field(16)?, parse_field(10)?, parse_field(16)?);
    (tag_cluster_id == cluster_id && fields.next().is_none())
        .then_some(Version { generation, digest })
}

/// Converts If-Match and If-None-Match to conditions on `selector`. A malformed ETag, or one from
/// another cluster, matches nothing.
pub fn parse_conditions(
    context: &RequestContext<'_>,
    selector: &EncodedPart,
) -> Result<Vec<Condition>, ApiError> {
    let headers = [
        (&context.request.if_match, false),
        (&context.request.if_none_match, true),
    ];
    let build_condition = |(tags, negated): (&String, bool)| {
        let cluster_id = context.get_published()?.cluster_id;
        Ok(Condition {
            part: selector.clone(),
            versions: tags
                .split(',')
                .filter_map(|tag| parse_etag(tag, cluster_id))
                .collect(),
            any: tags.trim() == "*",
            negated,
        })
    };
    headers
        .into_iter()
        .filter_map(|(tags, negated)| Some((tags.as_ref()?, negated)))
        .map(build_condition)
        .collect()
}

/// Responds to a read of `part` with its ETag. It does not call `encode` for a 304 or 412.
pub fn respond_conditionally(
    context: &RequestContext<'_>,
    published: &PublishedState,
    part: Part<'_>,
    encode: impl FnOnce() -> Response,
) -> Result<Response, ApiError> {
    let (tag, version) = compute_etag(published, part)
        .ok_or_else(|| ApiError::NotFound("it does not exist".into()))?;
    let failed_condition = parse_conditions(context, &part.into())?
        .into_iter()
        .find_map(|condition| Some((condition.find_violation(Some(version))?, condition.negated)));
    let response = match failed_condition {
        Some((reason, false)) => return Err(ApiError::PreconditionFailed(reason.into())),
        Some((_, true)) => Response::not_modified(),
        None => encode(),
    };
    Ok(response
        .with_header("ETag", tag)
        .with_generation(published.state.generation()))
}
