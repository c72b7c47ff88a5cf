//! `/metrics`.

use futures_util::FutureExt;
use tokio::task::spawn_blocking;
use waypost_metrics::scrape::{MEDIA_TYPE, Scrape};

use super::tags;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::openapi::Operation;
use crate::permission::Permission;
use crate::response::Response;

pub fn declare_endpoints() -> Vec<Endpoint> {
    vec![Endpoint::new(
        "GET",
        "/metrics",
        Handler::from_async(Permission::ReadMetrics, |context| {
            get_metrics(context).boxed()
        }),
        Operation::new(tags::MONITORING, "get_metrics", "Get this node's metrics")
            .with_description(
                "OpenMetrics text, for Prometheus. Needs the scope `metrics:read`, or full \
                 authority.",
            )
            .with_text_response(
                MEDIA_TYPE,
                "waypost_requests_total{status=\"200\"} 217\n# EOF\n",
            ),
    )]
}

async fn get_metrics(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let scrape = Scrape {
        status: context.api.cluster.get_status().await,
        source: context.create_metrics_source(),
    };
    let Ok(Ok(text)) = spawn_blocking(|| scrape.into_text()).await else {
        return Err(ApiError::Internal("cannot encode the metrics".into()));
    };
    let content_type = format!("{MEDIA_TYPE}; version=1.0.0; charset=utf-8");
    Ok(Response::from_bytes(&content_type, text).with_header("Cache-Control", "no-store"))
}
