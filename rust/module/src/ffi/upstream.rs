//! Wraps the proxy module's callbacks in a request's upstream, where Lua has no phase: the reading of a
//! status line, the end of a body, and the return of a connection to the pool.

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{ptr, slice};

use waypost_proxy::request::RequestId;
use waypost_proxy::{ConnectionAction, HeadAction, Proxy};

use super::connection::Connection;
use super::{Module, Request, with_request_state};

/// More than the size of `ngx_http_upstream_t` in any build.
const UPSTREAM_WORDS_MAX: usize = 160;
/// More than the distance from the upstream's `buffer` to its callbacks.
const BUFFER_WORDS_MAX: usize = 24;
/// From the upstream's callbacks to the end of its `ssl_name`. Any field between that and its `cleanup` is empty.
const SSL_NAME_END_WORDS: usize = 19;
/// From the upstream's `conf` to the timeouts that OpenResty adds, in this order.
const TIMEOUTS_OFFSET_WORDS: usize = 3;
const TIMEOUT_DIRECTIVES: [&str; 3] = [
    "proxy_connect_timeout",
    "proxy_send_timeout",
    "proxy_read_timeout",
];
/// In the first byte of the upstream's flags.
const STORE: u8 = get_flag_mask(0);
const CACHEABLE: u8 = get_flag_mask(1);
const ACCEL: u8 = get_flag_mask(2);
const NGX_OK: isize = 0;
const NGX_AGAIN: isize = -2;
const NGX_HTTP_UPSTREAM_INVALID_HEADER: isize = 40;
const NGX_PEER_FAILED: usize = 4;

type Handler = unsafe extern "C" fn(Request) -> isize;
pub(super) type EventHandler = unsafe extern "C" fn(Request);
type Finalizer = unsafe extern "C" fn(Request, isize);
type FreePeer = unsafe extern "C" fn(*mut c_void, *mut c_void, usize);

/// `ngx_http_upstream_t`, with its `ngx_peer_connection_t`.
#[repr(C)]
pub(super) struct Upstream {
    event_handlers: [*const c_void; 2],
    connection: *const Connection,
    peer_fields: [usize; 5],
    get_peer: *const c_void,
    free_peer: FreePeer,
}

/// The fields of `ngx_http_upstream_t` from `input_filter_ctx`, which is the request.
#[derive(Clone, Copy)]
#[repr(C)]
struct Callbacks {
    request: Request,
    create_key: *const c_void,
    create_request: *const c_void,
    reinit_request: Handler,
    process_header: Handler,
    abort_request: *const c_void,
    finalize_request: Finalizer,
}

/// `ngx_buf_t`.
#[repr(C)]
struct Buffer {
    position: *mut u8,
    last: *mut u8,
    file_range: [libc::off_t; 2],
    memory_range: [*mut u8; 2],
    tag: *const Module,
}

/// Where the fields that vary by build are, in words, and the proxy module's own callbacks.
struct Layout {
    configuration_index: usize,
    callbacks_index: usize,
    flags_index: usize,
    /// OpenResty's patch gives each upstream its own connect, send and read timeouts.
    timeouts_index: Option<usize>,
    reinit_request: Handler,
    process_status_line: Handler,
    finalize_request: Finalizer,
}

static LAYOUT: OnceLock<Option<Layout>> = OnceLock::new();
/// That of origins' upstreams, which differs from the cache fill's.
static FREE_PEER: OnceLock<FreePeer> = OnceLock::new();
/// nginx's read handler for a request that waits for the cache fill.
static CHECK_BROKEN_CONNECTION: OnceLock<EventHandler> = OnceLock::new();
/// A function may have several addresses, and this is the one that is installed.
static CHECK_CLIENT: EventHandler = check_client;
/// Shows whether a call into nginx has ended an upstream, and so may have freed its request.
static FINALIZED_COUNT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    static ngx_http_proxy_module: Module;
}

const fn get_flag_mask(position: u8) -> u8 {
    if cfg!(target_endian = "little") {
        1 << position
    } else {
        0x80 >> position
    }
}

fn get_layout() -> Option<&'static Layout> {
    LAYOUT.get()?.as_ref()
}

fn get_installed_layout() -> &'static Layout {
    get_layout().expect("hooks are installed only with a layout")
}

/// Each function here is for a live request that has an upstream of the proxy module's.
impl Request {
    #[inline]
    fn get_upstream_word<T>(self, index: usize) -> *mut T {
        // SAFETY: the request is live.
        unsafe {
            (*self.0)
                .upstream
                .cast::<usize>()
                .wrapping_add(index)
                .cast()
        }
    }

    fn get_proxy_configuration(self) -> *mut c_void {
        // SAFETY: the request has a configuration for each module.
        unsafe {
            *(*self.0)
                .location_configurations
                .add(ngx_http_proxy_module.context_index)
        }
    }

    /// For the worker's first attempt, before anything has changed the upstream. The search ends within
    /// the struct if the layout is as expected, and otherwise reads further into the request's pool.
    fn find_layout(self) -> Option<Layout> {
        // SAFETY: the callbacks are read only after both marker words have been found in order.
        unsafe {
            let mut indexes = 0..UPSTREAM_WORDS_MAX;
            let mut find = |word: *mut c_void| {
                indexes.find(|&index| *self.get_upstream_word::<*mut c_void>(index) == word)
            };
            let configuration_index = find(self.get_proxy_configuration())?;
            let callbacks_index = find(self.0.cast())?;
            let words = *self
                .get_upstream_word::<[usize; size_of::<Callbacks>() / size_of::<usize>()]>(
                    callbacks_index,
                );
            (!words.contains(&0)).then_some(())?;
            let callbacks = *self.get_upstream_word::<Callbacks>(callbacks_index);
            // The flags follow the pointer to the upstream's cleanup.
            let flags_index = 1
                + (callbacks_index + SSL_NAME_END_WORDS..UPSTREAM_WORDS_MAX)
                    .find(|&index| *self.get_upstream_word::<usize>(index) != 0)?;
            (*self.get_upstream_word::<u8>(flags_index) & (STORE | ACCEL) == ACCEL).then_some(())?;
            Some(Layout {
                flags_index,
                timeouts_index: self.find_timeouts_index(configuration_index),
                configuration_index,
                callbacks_index,
                reinit_request: callbacks.reinit_request,
                process_status_line: callbacks.process_header,
                finalize_request: callbacks.finalize_request,
            })
        }
    }

    /// Until the balancer changes them, the upstream's timeouts equal the location's.
    fn find_timeouts_index(self, configuration_index: usize) -> Option<usize> {
        let (configuration, index) = (
            self.get_proxy_configuration(),
            configuration_index + TIMEOUTS_OFFSET_WORDS,
        );
        // SAFETY: the words are within the upstream, and each offset is that of a timeout.
        unsafe {
            for (directive, index) in TIMEOUT_DIRECTIVES.into_iter().zip(index..) {
                let offset = ngx_http_proxy_module.find_offset(directive).ok()?;
                let expected = *configuration.byte_add(offset).cast::<usize>();
                (*self.get_upstream_word::<usize>(index) == expected).then_some(())?;
            }
        }
        Some(index)
    }

    /// For the balancer, at each attempt. `uses_cache` is whether the upstream is the cache fill.
    #[inline]
    pub(super) fn install_upstream_hooks(self, uses_cache: bool) {
        let find_layout = || {
            let layout = self.find_layout();
            if layout.is_none() {
                log::error!(
                    "this build of nginx is not supported: its ngx_http_upstream_t is not as Waypost expects"
                );
            }
            layout
        };
        let Some(layout) = LAYOUT.get_or_init(find_layout) else {
            return;
        };
        // SAFETY: every upstream has this layout, and only the proxy module's callbacks are replaced.
        unsafe {
            let callbacks = self.get_upstream_word::<Callbacks>(layout.callbacks_index);
            if !ptr::fn_addr_eq((*callbacks).finalize_request, layout.finalize_request) {
                return;
            }
            (*callbacks).finalize_request = finalize_request;
            if uses_cache {
                if let Some(original) = (*self.0).read_handler.replace(CHECK_CLIENT) {
                    CHECK_BROKEN_CONNECTION.get_or_init(|| original);
                }
            } else {
                (*callbacks).reinit_request = reinit_request;
                (*callbacks).process_header = process_status_line;
            }
        }
    }

    /// The buffer that the proxy module has tagged, which directly precedes a few other fields.
    fn find_upstream_buffer(self, layout: &Layout) -> Option<*mut Buffer> {
        let end = layout.callbacks_index;
        // SAFETY: the range is within the upstream.
        unsafe {
            let tag = (end - BUFFER_WORDS_MAX..end)
                .rev()
                .map(|index| self.get_upstream_word::<*const Module>(index))
                .find(|&tag| *tag == &raw const ngx_http_proxy_module)?;
            Some(tag.byte_sub(offset_of!(Buffer, tag)).cast())
        }
    }

    /// For the header filter.
    pub(super) fn apply_connection_action(self, action: ConnectionAction) -> Option<()> {
        let layout = get_layout()?;
        // SAFETY: the request is live, and each write is made only where the field has its expected value.
        unsafe {
            let upstream = (*self.0).upstream.as_mut()?;
            match action {
                ConnectionAction::Close
                    if ptr::fn_addr_eq(
                        upstream.free_peer,
                        *FREE_PEER.get_or_init(|| upstream.free_peer),
                    ) =>
                {
                    upstream.free_peer = free_peer_without_pooling
                }
                ConnectionAction::IgnoreDisconnect
                    if (*self.0)
                        .read_handler
                        .is_some_and(|handler| ptr::fn_addr_eq(handler, CHECK_CLIENT)) =>
                {
                    (*self.0).read_handler = Some(*CHECK_BROKEN_CONNECTION.get()?)
                }
                ConnectionAction::SetTimeout(timeout) => {
                    self.set_upstream_timeouts(layout, timeout)?
                }
                _ => {}
            }
        }
        Some(())
    }

    /// Sets the send and read timeouts. Without OpenResty's patch, the balancer has given the request a
    /// copy of the location's settings, by setting its timeouts.
    fn set_upstream_timeouts(self, layout: &Layout, timeout: Duration) -> Option<()> {
        // SAFETY: the proxy module's configuration starts with the upstream's, which has both settings.
        unsafe {
            let timeout_ms = timeout.as_millis() as usize;
            if let Some(index) = layout.timeouts_index {
                *self.get_upstream_word::<[usize; 2]>(index + 1) = [timeout_ms; 2];
                return Some(());
            }
            let configuration = *self.get_upstream_word::<*mut c_void>(layout.configuration_index);
            (configuration != self.get_proxy_configuration()).then_some(())?;
            for directive in &TIMEOUT_DIRECTIVES[1..] {
                let offset = ngx_http_proxy_module.find_offset(directive).ok()?;
                *configuration.byte_add(offset).cast::<usize>() = timeout_ms;
            }
        }
        Some(())
    }
}

/// Moves the requests that wait for a frozen origin to another.
pub fn abandon_stalled_attempts(proxy: &mut Proxy) {
    for id in proxy.check_stalls() {
        // SAFETY: a request has a context only until its cleanup.
        unsafe { shut_down_upstream(id) };
    }
}

/// Makes nginx's attempt fail as if the origin had closed the connection.
///
/// # Safety
///
/// `id` is that of a live request.
unsafe fn shut_down_upstream(id: RequestId) {
    let request = Request(ptr::with_exposed_provenance_mut(id));
    // SAFETY: the caller's contract. The upstream and its connection are null or live.
    unsafe {
        if let Some(upstream) = (*request.0).upstream.as_ref()
            && let Some(connection) = upstream.connection.as_ref()
        {
            libc::shutdown(connection.descriptor, libc::SHUT_RDWR);
        }
    }
}

/// nginx's own function restores its `process_header` for the next attempt.
unsafe extern "C" fn reinit_request(request: Request) -> isize {
    let layout = get_installed_layout();
    // SAFETY: nginx would have called the original with this request.
    unsafe {
        let status = (layout.reinit_request)(request);
        if status == NGX_OK {
            (*request.get_upstream_word::<Callbacks>(layout.callbacks_index)).process_header =
                process_status_line;
        }
        status
    }
}

/// nginx's own function replaces this one once it has read a status line.
unsafe extern "C" fn process_status_line(request: Request) -> isize {
    let layout = get_installed_layout();
    // SAFETY: the buffer holds the unparsed bytes, and nginx would have called the original.
    unsafe {
        while let Some(buffer) = request.find_upstream_buffer(layout) {
            let (start, length) = (
                (*buffer).position,
                (*buffer).last.offset_from_unsigned((*buffer).position),
            );
            let action = with_request_state(request, |_, state| {
                Proxy::inspect_response_start(&request, state, slice::from_raw_parts(start, length))
            });
            match action {
                Some(HeadAction::ReadMore) => return NGX_AGAIN,
                Some(HeadAction::Reject) => return NGX_HTTP_UPSTREAM_INVALID_HEADER,
                Some(HeadAction::Discard(count)) => {
                    start.copy_from(start.add(count), length - count);
                    (*buffer).last = start.add(length - count);
                }
                Some(HeadAction::Parse) | None => break,
            }
        }
        (layout.process_status_line)(request)
    }
}

/// nginx's own handler ignores a client's disconnect while the response is cacheable.
unsafe extern "C" fn check_client(request: Request) {
    let finalized_count = FINALIZED_COUNT.load(Ordering::Relaxed);
    // SAFETY: nginx would have called the original. The flags are restored only if the upstream is live.
    unsafe {
        let flags = request.get_upstream_word::<u8>(get_installed_layout().flags_index);
        let cacheable = *flags & CACHEABLE;
        *flags &= !CACHEABLE;
        CHECK_BROKEN_CONNECTION.wait()(request);
        if FINALIZED_COUNT.load(Ordering::Relaxed) == finalized_count {
            *flags |= cacheable;
        }
    }
}

unsafe extern "C" fn finalize_request(request: Request, status: isize) {
    FINALIZED_COUNT.fetch_add(1, Ordering::Relaxed);
    if let Ok(status @ (502 | 504)) = u16::try_from(status) {
        with_request_state(request, |worker, state| {
            (worker.proxy).record_upstream_failure(&request, state, request.status(), status)
        });
    }
    let layout = get_installed_layout();
    // SAFETY: nginx would have called the original with these arguments.
    unsafe { (layout.finalize_request)(request, status) }
}

unsafe extern "C" fn free_peer_without_pooling(peer: *mut c_void, data: *mut c_void, state: usize) {
    // SAFETY: as above. ngx_lua's balancer closes the connection of a failed attempt.
    unsafe { FREE_PEER.wait()(peer, data, state | NGX_PEER_FAILED) }
}
