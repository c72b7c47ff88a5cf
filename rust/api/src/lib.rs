//! The control API. A worker forwards each request through [`client`] to the owner, which is the
//! worker that runs the control plane, and the owner calls [`Api::handle_request`].
//!
//! Each endpoint is declared once, with its handler under `endpoints/`. Routing, authorization,
//! limits and the OpenAPI document all derive from that declaration.

mod body;
mod body_limiter;
mod changes;
pub mod client;
mod context;
mod control_plane;
mod dashboard;
mod dispatch;
mod endpoint;
mod endpoints;
mod error;
mod etag;
mod kinds;
pub mod message;
mod openapi;
mod paths;
mod permission;
mod query;
pub mod response;
mod router;
pub mod stream;
mod write;

pub use self::context::Api;
pub use self::control_plane::ControlPlane;
pub use self::endpoints::{ROUTER, build_openapi_document};
