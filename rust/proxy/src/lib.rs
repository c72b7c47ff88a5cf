//! The request path: routing, rules, load balancing and cache policy, on a worker's event loop.
#![forbid(unsafe_code)]

mod admission;
mod balancer;
mod cache;
pub mod explain;
mod keep_alive;
mod outcome;
pub mod passthrough;
mod pipeline;
pub mod request;
mod resource_cache;
mod router;
mod rules;
mod status_line;

pub use self::admission::ConnectionPool;
pub use self::pipeline::{
    ConnectionAction, ErrorAction, HeadAction, NextStep, Proxy, RequestState, ResponseEdit,
    UpstreamChoice, is_plain_cache_hit,
};
pub use self::router::{ListenerKind, OriginAddress, RouteError, RouteTarget, Router};
