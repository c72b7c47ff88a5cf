//! `/v1/cluster/recovery`.

use futures_util::FutureExt;
use waypost_api_types::recovery::{RecoveryConsent, RecoveryRisks};

use super::tags;
use crate::body;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::{Operation, Parameter};
use crate::permission::Permission;
use crate::response::Response;

pub fn declare_endpoints() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            "GET",
            "/v1/cluster/recovery",
            Handler::from_async(Permission::FullAuthority, |context| {
                get_risks(context).boxed()
            }),
            Operation::new(
                tags::RECOVERY,
                "get_recovery_risks",
                "See what a recovery may lose",
            )
            .with_description(
                "Changes nothing. 409 gives the reason why this node cannot recover, such as that \
                 its cluster has a leader.",
            )
            .with_response::<RecoveryRisks>()
            .with_errors(&[409]),
        ),
        Endpoint::new(
            "POST",
            "/v1/cluster/recovery",
            Handler::from_async(Permission::FullAuthority, |context| {
                start_recovery(context).boxed()
            }),
            Operation::new(tags::RECOVERY, "recover", "Recover with this node alone")
                .with_description(
                    "Starts a new cluster from this node's state, and is complete when `/readyz` \
                     returns 204. Acknowledged writes may be lost, and nodes that were only \
                     partitioned may become a second cluster. So never automate it: `waypost \
                     cluster recover` shows the risks and asks for confirmation.",
                )
                .with_parameters([Parameter::dry_run("Only report what may be lost.")])
                .with_body::<RecoveryConsent>()
                .with_response::<RecoveryRisks>()
                .with_errors(&[409]),
        ),
    ]
}

async fn request_recovery(
    context: &RequestContext<'_>,
    is_confirmed: bool,
) -> Result<Response, ApiError> {
    let risks = context
        .api
        .cluster
        .recover(is_confirmed)
        .await
        .map_err(ApiError::Conflict)?;
    let node_id = context.api.setup.config.node_id.clone();
    Ok(Response::from_json(&RecoveryRisks { node_id, risks }))
}

async fn get_risks(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    request_recovery(context, false).await
}

async fn start_recovery(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (RecoveryConsent { node_id }, local_id) = (
        body::parse_json(&context.read_body().await?)?,
        &context.api.setup.config.node_id,
    );
    if node_id != *local_id {
        return Err(ApiError::Conflict(format!(
            "this is {local_id}, not {node_id:?}: call that node by its own name"
        )));
    }
    request_recovery(context, !context.query.get_flag("dry_run")?).await
}
