//! Applies a route's share of the worker's connections to a request.

use rapidhash::v3::rapidhash_v3;
use waypost_shm::metrics::Total;

use super::{Proxy, RequestState};
use crate::admission::Load;
use crate::request::Request;

/// Sent to the cache fill by `Location::CacheOnly`.
const CACHE_ONLY_HEADER: &[u8] = b"x-waypost-cache-only";

impl Proxy {
    /// Sets `state.is_rejected`, and returns whether the request may get only what the cache has.
    #[inline]
    pub(super) fn admit_request(
        &mut self,
        request: &impl Request,
        state: &mut RequestState,
        host: &[u8],
        hash_origin: impl FnOnce() -> u64,
        may_use_cache: bool,
    ) -> bool {
        let load = if state.is_cache_fill
            && request
                .request_header_values(CACHE_ONLY_HEADER)
                .next()
                .is_some()
        {
            Load::Critical
        } else if self.admission.is_counting() {
            let keys = state.route_keys.insert([rapidhash_v3(host), hash_origin()]);
            self.admission.begin_request(*keys)
        } else {
            Load::Normal
        };
        let is_cache_only = load == Load::High && may_use_cache;
        state.is_rejected = load != Load::Normal && !is_cache_only;
        if state.is_rejected {
            self.origins.metrics.add(Total::RejectedForConnections, 1);
            self.admission.warn_of_rejection(host);
        }
        is_cache_only
    }
}
