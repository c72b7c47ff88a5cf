//! The API's endpoints. Each module declares its own beside their handlers.

mod batch;
mod docs;
mod explain;
mod export;
mod health;
mod history;
mod listing;
mod metrics;
mod purge;
mod recovery;
mod resources;
mod routes;
mod status;
mod tags;
mod traffic;
mod watch;

use std::sync::LazyLock;

use serde_json::Value;

use crate::openapi::{self, PathOperation};
use crate::router::Router;

pub static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let declarations = [
        batch::declare_endpoints,
        docs::declare_endpoints,
        explain::declare_endpoints,
        export::declare_endpoints,
        health::declare_endpoints,
        history::declare_endpoints,
        metrics::declare_endpoints,
        purge::declare_endpoints,
        recovery::declare_endpoints,
        resources::declare_endpoints,
        routes::declare_endpoints,
        status::declare_endpoints,
        traffic::declare_endpoints,
        watch::declare_endpoints,
    ];
    Router::new(declarations.iter().flat_map(|declare| declare()).collect())
});

pub fn build_openapi_document() -> Value {
    let operations = ROUTER.endpoints().iter().filter_map(|endpoint| {
        Some(PathOperation {
            method: endpoint.method,
            path: &endpoint.path,
            is_public: endpoint.is_public(),
            operation: endpoint.operation.as_ref()?,
        })
    });
    openapi::build_document(&tags::list_tags(), operations)
}
