//! The phases of an HTTP request, in order:
//!
//! | nginx phase | method | file |
//! |---|---|---|
//! | rewrite | [`Proxy::route_request`] | `routing.rs` |
//! | balancer, for each attempt | [`Proxy::select_upstream`] | `upstream.rs` |
//! | reading the origin's response | [`Proxy::inspect_response_start`], [`Proxy::handle_response_head`] | `response.rs` |
//! | content, if no origin responded | [`Proxy::handle_upstream_error`] | `errors.rs` |
//! | header filter, in some locations | [`Proxy::filter_origin_response`], [`Proxy::filter_cached_response`] | `filters.rs` |
//! | header filter, always | [`Proxy::count_request`] | `state.rs` |
//! | cleanup | [`Proxy::finish_request`] | `upstream.rs` |

mod admission;
mod direct;
mod errors;
mod filters;
mod response;
mod routing;
mod state;
mod upstream;

use std::hash::RandomState;
use std::rc::Rc;
use std::sync::Arc;

use rapidhash::RapidHashMap;
use waypost_config::Config;
use waypost_config::pages::Page;
use waypost_model::resource::Cache;
use waypost_nginx_config::Location;
use waypost_shm::ControlBlock;
use waypost_shm::origins::{Origins, now_ms};

pub use self::errors::{ErrorAction, ResponseEdit};
pub use self::filters::is_plain_cache_hit;
pub use self::response::{ConnectionAction, HeadAction};
pub use self::routing::NextStep;
pub use self::state::RequestState;
pub use self::upstream::UpstreamChoice;
use crate::admission::{Admission, ConnectionPool};
use crate::balancer::{ConnectChecks, RetryState};
use crate::cache::{DiskSpaceMonitor, UncacheableKeys};
use crate::keep_alive::IdleTimeouts;
use crate::request::RequestId;
use crate::resource_cache::ResourceCache;

/// One worker's state for the requests that it proxies.
pub struct Proxy {
    config: Arc<Config>,
    pages: Arc<[Page]>,
    origins: Arc<Origins>,
    resources: ResourceCache,
    contexts: RapidHashMap<RequestId, RequestContext>,
    admission: Admission,
    idle_timeouts: IdleTimeouts,
    connect_checks: ConnectChecks,
    uncacheable_keys: UncacheableKeys,
    disk_space: DiskSpaceMonitor,
    hasher: RandomState,
    /// A reusable buffer for text that nginx is about to copy.
    buffer: Vec<u8>,
}

/// What a request to a connector or an application needs beyond its [`RequestState`].
struct RequestContext {
    retry: RetryState,
    location: Location,
    tls_name_hash: u64,
    page_set: Option<Rc<str>>,
    cache: Option<Cache>,
    cache_key_hash: u64,
    /// Whether the response is an error that the proxy generated, and not the origin.
    is_proxy_error: bool,
}

impl Proxy {
    pub fn new(
        config: Arc<Config>,
        pages: Arc<[Page]>,
        control_block: Arc<ControlBlock>,
        origins: Arc<Origins>,
        connections: ConnectionPool,
    ) -> Self {
        Self {
            config,
            pages,
            origins,
            resources: ResourceCache::new(control_block),
            contexts: RapidHashMap::default(),
            admission: Admission::new(connections, 1),
            idle_timeouts: IdleTimeouts::default(),
            connect_checks: ConnectChecks::default(),
            uncacheable_keys: UncacheableKeys::default(),
            disk_space: DiskSpaceMonitor::default(),
            hasher: RandomState::new(),
            buffer: Vec::new(),
        }
    }

    pub fn run_maintenance(&mut self) {
        self.resources.read_local_cache();
        self.connect_checks.poll(&self.origins);
        self.origins.load.clear_dead_shards();
    }

    /// Reports the attempts that have stalled. Returns the requests that can go to another origin,
    /// whose upstream connections the caller must shut down.
    pub fn check_stalls(&mut self) -> Vec<RequestId> {
        let (origins, now_ms) = (&self.origins, now_ms());
        (self.contexts.iter_mut())
            .filter_map(|(&id, context)| context.retry.check_stall(origins, now_ms).then_some(id))
            .collect()
    }
}

fn is_cache_location(location: Location) -> bool {
    matches!(
        location,
        Location::Cache | Location::CacheUncollapsed | Location::CacheOnly
    )
}
