//! The functions that LuaJIT calls for every request. Each returns a status, and writes its results to
//! a struct that Lua allocated once. Text in that struct is valid until the next call into the library.
//! `build.rs` generates the C declarations from this file.
//!
//! # Safety
//!
//! Each pointer and length is a Lua string, each `output` is Lua's own struct, and each `request` is the
//! one for which Lua is running.

use std::ffi::{c_char, c_int, c_void};
use std::slice;

use waypost_proxy::request::SyntheticRequest;
use waypost_proxy::{
    ListenerKind, NextStep, OriginAddress, RouteError, RouteTarget, is_plain_cache_hit,
};

use super::client_address::resolve_client_once;
use super::{Request, request_state, with_request_state};
use crate::worker::with_worker;

/// For `ffi.cdef`. They come from the library, so they always describe the version that is loaded.
pub const DECLARATIONS: &str = include_str!(concat!(env!("OUT_DIR"), "/exports.h"));

#[repr(C)]
pub struct WaypostOutput {
    host: *const c_char,
    pool_name: *const c_char,
    host_length: u32,
    pool_name_length: u32,
    port: u32,
    /// The position of a named location, from 1.
    location: u32,
    connect_seconds: f64,
    io_seconds: f64,
    idle_seconds: f64,
    extra_tries: i8,
    bypasses_cache: bool,
}

const OK: c_int = 0;
/// Call again after a short delay.
const WAIT: c_int = -1;
/// The request continues in `output.location`.
const REDIRECT: c_int = -2;

pub const STATUSES: [(&str, c_int); 3] = [("ok", OK), ("wait", WAIT), ("redirect", REDIRECT)];

/// Each error with `lookup`'s reason and the built-in page. A positive status is a position here, from 1.
pub const ROUTE_ERRORS: [(RouteError, &str, &str); 7] = [
    (RouteError::SiteNotFound, "site not found", "site-not-found"),
    (
        RouteError::DomainNotConfigured,
        "domain not configured",
        "domain-not-configured",
    ),
    (RouteError::Unavailable, "site unavailable", "unavailable"),
    (RouteError::NotLoaded, "routes not loaded", "unavailable"),
    (RouteError::Misdirected, "not the TLS name", "misdirected"),
    (RouteError::DotSegments, "dot segments", "bad-request"),
    (RouteError::Loop, "too many hops", "loop"),
];

#[inline(always)]
fn encode_status(outcome: Option<Result<c_int, RouteError>>) -> c_int {
    let find_position = |error| {
        1 + ROUTE_ERRORS
            .iter()
            .take_while(|known| known.0 != error)
            .count() as c_int
    };
    outcome
        .unwrap_or(Err(RouteError::NotLoaded))
        .unwrap_or_else(find_position)
}

impl WaypostOutput {
    #[inline(always)]
    fn set_address(&mut self, address: OriginAddress<'_>) {
        (self.host, self.host_length) = (address.host.as_ptr().cast(), address.host.len() as u32);
        self.port = address.port.into();
    }
}

/// Finds an origin for plain HTTP to `host`. `request` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_lookup(
    host: *const c_char,
    length: usize,
    request: *mut c_void,
    output: &mut WaypostOutput,
) -> c_int {
    // SAFETY: see the top of the file.
    let host = unsafe { slice::from_raw_parts(host.cast(), length) };
    encode_status(with_worker(|worker| {
        match worker.router.route(host, ListenerKind::Http)? {
            RouteTarget::Address(address) => output.set_address(address),
            RouteTarget::Resource(route) => {
                let request = (!request.is_null()).then(|| Request(request.cast()));
                output.set_address(match request.filter(|request| request.has_client()) {
                    Some(request) => worker.proxy.look_up_origin(&route, &request)?,
                    None => (worker.proxy).look_up_origin(&route, &SyntheticRequest::ROOT)?,
                })
            }
        }
        Ok(OK)
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_route(
    request: *mut c_void,
    is_acme_challenge: bool,
    output: &mut WaypostOutput,
) -> c_int {
    let request = Request(request.cast());
    encode_status(with_request_state(request, |worker, state| {
        resolve_client_once(worker, request, state);
        Ok(
            match worker.proxy.route_request(
                &mut worker.router,
                &request,
                state,
                is_acme_challenge,
            )? {
                NextStep::Proxy => OK,
                NextStep::Wait => WAIT,
                NextStep::Redirect {
                    location,
                    bypasses_cache,
                } => {
                    (output.location, output.bypasses_cache) =
                        (location as u32 + 1, bypasses_cache);
                    REDIRECT
                }
            },
        )
    }))
}

/// Selects the origin for an attempt. Returns false if no further attempt is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_select_upstream(
    request: *mut c_void,
    output: &mut WaypostOutput,
) -> bool {
    let request = Request(request.cast());
    let selected = with_request_state(request, |worker, state| {
        request.install_upstream_hooks(false);
        let choice = worker.proxy.select_upstream(&request, state)?;
        output.pool_name = choice.pool_name.as_ptr().cast();
        output.pool_name_length = choice.pool_name.len() as u32;
        output.connect_seconds = choice.connect_timeout.as_secs_f64();
        output.io_seconds = choice.io_timeout.as_secs_f64();
        output.idle_seconds = choice.idle_timeout.as_secs_f64();
        output.extra_tries = choice.extra_tries;
        output.set_address(choice.address);
        Some(())
    });
    selected.flatten().is_some()
}

/// For the balancer of a cache miss, which always goes to the cache fill.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_begin_cache_fill(request: *mut c_void) {
    with_worker(|_| Request(request.cast()).install_upstream_hooks(true));
}

/// This and the next let the common responses skip the slower call through mlua.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_needs_origin_filter(request: *mut c_void) -> bool {
    let request = Request(request.cast());
    with_request_state(request, |_, state| {
        state.needs_origin_filter(request.status())
    }) == Some(true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_is_plain_cache_hit(request: *mut c_void) -> bool {
    let request = Request(request.cast());
    with_worker(|_| is_plain_cache_hit(&request, request.status())) == Some(true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn waypost_mark_error_page(request: *mut c_void) {
    with_request_state(Request(request.cast()), |_, state| {
        state.is_error_page = true
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn waypost_start_counting() {
    request_state::install_header_filter();
}
