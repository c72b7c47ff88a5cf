//! The declaration of an endpoint: its path, handler, permission, limits and OpenAPI operation.

use std::time::Duration;

use futures_util::future::BoxFuture;
use waypost_model::version::EncodedPart;

use crate::body_limiter::BODY_BYTES_MAX;
use crate::context::{Api, PathParams, RequestContext};
use crate::error::ApiError;
use crate::openapi::Operation;
use crate::permission::Permission;
use crate::response::Response;
use crate::write::WritePlan;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(4);

type ResponseFuture<'a> = BoxFuture<'a, Result<Response, ApiError>>;
type AsyncFn = for<'a> fn(&'a RequestContext<'a>) -> ResponseFuture<'a>;
type ReadFn = dyn Fn(&RequestContext<'_>) -> Result<Response, ApiError> + Send + Sync;
type PlanFn =
    dyn Fn(&RequestContext<'_>, &[u8], &[u8]) -> Result<WritePlan, ApiError> + Send + Sync;
type CheckFn = fn(&RequestContext<'_>) -> Result<(), ApiError>;
type SelectFn = dyn Fn(&PathParams) -> Option<EncodedPart> + Send + Sync;

pub enum Handler {
    /// The worker responds without the owner: 204 once it has routes.
    Liveness,
    /// Needs no credential.
    Public(fn(&Api) -> ResponseFuture<'_>),
    Protected(Permission, Action),
}

pub enum Action {
    Read(Box<ReadFn>),
    Async(AsyncFn),
    /// Plans a write from the body and its Content-Type. A batch may contain only these.
    Write(Box<PlanFn>),
}

impl Handler {
    pub fn from_read(
        permission: Permission,
        handle: impl Fn(&RequestContext<'_>) -> Result<Response, ApiError> + Send + Sync + 'static,
    ) -> Self {
        Self::Protected(permission, Action::Read(Box::new(handle)))
    }

    pub fn from_async(permission: Permission, handle: AsyncFn) -> Self {
        Self::Protected(permission, Action::Async(handle))
    }

    pub fn from_write(
        permission: Permission,
        plan: impl Fn(&RequestContext<'_>, &[u8], &[u8]) -> Result<WritePlan, ApiError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self::Protected(permission, Action::Write(Box::new(plan)))
    }
}

pub struct Endpoint {
    pub method: &'static str,
    /// A template. `{name}` matches one segment, and `{path}` all remaining segments.
    pub path: String,
    pub handler: Handler,
    /// `None` if the OpenAPI document omits the endpoint.
    pub operation: Option<Operation>,
    /// `None` if the endpoint takes no body.
    pub body_bytes_max: Option<u64>,
    /// How long a worker waits for the owner, not counting the allowance for a large body.
    pub timeout: Duration,
    /// Checks, before the body is read, that the resource which contains this one exists.
    pub check_parent: Option<CheckFn>,
    /// Returns the part of the state that the path names, for the history's `resource` filter.
    pub select_state: Option<Box<SelectFn>>,
}

impl Endpoint {
    pub fn new(method: &'static str, path: &str, handler: Handler, operation: Operation) -> Self {
        Self {
            body_bytes_max: operation.has_body().then_some(BODY_BYTES_MAX),
            operation: Some(operation),
            method,
            ..Self::new_undocumented(path, handler)
        }
    }

    /// Creates a GET endpoint that the OpenAPI document omits.
    pub fn new_undocumented(path: &str, handler: Handler) -> Self {
        Self {
            method: "GET",
            path: path.to_owned(),
            handler,
            operation: None,
            body_bytes_max: None,
            timeout: DEFAULT_TIMEOUT,
            check_parent: None,
            select_state: None,
        }
    }

    pub fn with_body_limit(mut self, bytes_max: u64) -> Self {
        self.body_bytes_max = Some(bytes_max);
        self
    }

    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub fn with_parent_check(mut self, check_parent: CheckFn) -> Self {
        self.check_parent = Some(check_parent);
        self
    }

    pub fn with_state_selector(
        mut self,
        select_state: impl Fn(&PathParams) -> Option<EncodedPart> + Send + Sync + 'static,
    ) -> Self {
        self.select_state = Some(Box::new(select_state));
        self
    }

    pub fn is_public(&self) -> bool {
        !matches!(self.handler, Handler::Protected(..))
    }

    pub fn has_binary_body(&self) -> bool {
        self.operation
            .as_ref()
            .is_some_and(Operation::has_binary_body)
    }

    /// An endpoint accepts exactly the query parameters that it documents.
    pub fn query_keys(&self) -> &[&'static str] {
        self.operation.as_ref().map_or(&[], Operation::query_keys)
    }

    pub fn check_body_size(&self, body_bytes: u64) -> Result<(), ApiError> {
        match self.body_bytes_max {
            Some(limit) if body_bytes > limit => Err(ApiError::TooLarge(format!(
                "the limit for this body is {} MiB",
                limit >> 20
            ))),
            _ => Ok(()),
        }
    }
}
