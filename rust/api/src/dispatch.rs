//! The steps from a request to its handler. Their order decides which error a request gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use waypost_auth::{AuthError, Permissions};
use waypost_shm::metrics::Total;

use crate::context::{Api, RequestContext};
use crate::endpoint::{Action, Handler};
use crate::endpoints::ROUTER;
use crate::error::ApiError;
use crate::message::ApiRequest;
use crate::query::Query;
use crate::response::Response;
use crate::{body_limiter, write};

impl Api {
    pub async fn handle_request(self: &Arc<Self>, request: &ApiRequest) -> Response {
        let result = self.dispatch_request(request).await;
        match result {
            Err(ApiError::Unauthorized(_)) => self.origins.metrics.add(Total::Unauthorized, 1),
            Err(ApiError::Forbidden(_)) => self.origins.metrics.add(Total::Forbidden, 1),
            _ => {}
        }
        result.unwrap_or_else(Response::from)
    }

    async fn dispatch_request(
        self: &Arc<Self>,
        request: &ApiRequest,
    ) -> Result<Response, ApiError> {
        let deadline = Instant::now() + Duration::from_millis(request.timeout_ms);
        let (endpoint, params) = ROUTER.find_endpoint(&request.method, &request.uri)?;
        let (permission, action) = match &endpoint.handler {
            // A worker responds to this itself.
            Handler::Liveness => return Ok(Response::no_content()),
            Handler::Public(handle) => return handle(self).await,
            Handler::Protected(permission, action) => (permission, action),
        };
        let preconditions = parking_lot::Mutex::default();
        let mut context = RequestContext {
            api: self,
            request,
            params,
            query: Query::default(),
            permissions: self.authenticate_request(request).await?,
            deadline,
            preconditions: &preconditions,
        };
        permission.check(&context)?;
        if let Some(check_parent) = endpoint.check_parent {
            check_parent(&context)?;
        }
        endpoint.check_body_size(request.content_length.unwrap_or(0))?;
        context.query = Query::parse(&request.uri, endpoint.query_keys())?;
        if request.preauthorize_only {
            return Ok(Response::continue_request());
        }
        let body_length = endpoint.body_bytes_max.and(request.content_length);
        let _permit = body_limiter::acquire_permit(body_length, deadline).await?;
        match action {
            Action::Read(handle) => handle(&context),
            Action::Async(handle) => handle(&context).await,
            Action::Write(plan_write) => {
                let plan =
                    plan_write(&context, &context.read_body().await?, &request.content_type)?;
                write::commit_plan(&context, plan).await
            }
        }
    }

    async fn authenticate_request(
        &self,
        request: &ApiRequest,
    ) -> Result<Arc<Permissions>, ApiError> {
        let result = self
            .authenticator
            .authenticate(&request.authorization)
            .await;
        result.map_err(|error| match error {
            AuthError::Busy => ApiError::unavailable(error),
            AuthError::TooLong => ApiError::TooLarge("the limit for a token is 16 KiB".into()),
            _ => ApiError::Unauthorized(error.to_string()),
        })
    }
}
