//! Keeps each request's state in its pool, and observes its status and its end without Lua, whose log
//! phase alone costs a microsecond.
//!
//! A header filter counts a request when its status is sent, and a cleanup handler counts one that ends
//! without a status.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use waypost_proxy::RequestState;

use super::client_address::resolve_client_for_log;
use super::{CleanupHandler, PoolCleanup, Request, ngx_pool_cleanup_add};
use crate::worker::{Worker, with_worker};

type HeaderFilter = unsafe extern "C" fn(Request) -> isize;

unsafe extern "C" {
    static mut ngx_http_top_header_filter: HeaderFilter;
    fn ngx_http_cleanup_add(request: Request, size: usize) -> *mut PoolCleanup;
}

static NEXT_FILTER: OnceLock<HeaderFilter> = OnceLock::new();
/// A function may have several addresses, and this is the one that marks a record.
static MARKER: CleanupHandler = mark_record;

struct Record {
    request: Request,
    /// Subrequests share their parent's pool, and only the first record in a pool is counted.
    is_counted: bool,
    state: RequestState,
}

/// For a worker's start. The master's filter chain is unchanged, so a reload starts from the original.
pub(super) fn install_header_filter() {
    NEXT_FILTER.get_or_init(|| {
        // SAFETY: only this thread, nginx's own, uses the chain of filters.
        unsafe { ptr::replace(&raw mut ngx_http_top_header_filter, filter_header) }
    });
}

/// A record is the data of a pool cleanup, since that list is at a fixed offset.
unsafe extern "C" fn mark_record(_: *mut c_void) {}

/// # Safety
///
/// No other reference to the record is live.
#[inline]
unsafe fn find_or_create_record<'a>(request: Request) -> Option<&'a mut Record> {
    // SAFETY: each cleanup is in the request's pool, and marked ones have an aligned `Record` as data.
    unsafe {
        let pool = (*request.0).pool;
        let (mut next, mut is_counted) = ((*pool).cleanups, false);
        while let Some(cleanup) = next.as_ref() {
            if cleanup
                .handler
                .is_some_and(|handler| ptr::fn_addr_eq(handler, MARKER))
            {
                let record = cleanup.data.cast::<Record>();
                if (*record).request == request {
                    return record.as_mut();
                }
                is_counted = true;
            }
            next = cleanup.next;
        }
        let holder = ngx_pool_cleanup_add(pool, size_of::<Record>()).as_mut()?;
        // Unlike the pool's cleanups, a request's run before nginx writes the access log.
        let finisher = ngx_http_cleanup_add(request, 0).as_mut()?;
        let record = holder.data.cast::<Record>();
        record.write(Record {
            request,
            is_counted,
            state: RequestState::default(),
        });
        holder.handler = Some(MARKER);
        finisher.handler = Some(finish_request);
        finisher.data = holder.data;
        record.as_mut()
    }
}

/// Runs `work` on a request's state. From then on the request is certain to be counted and finished.
#[inline(always)]
pub fn with_request_state<T>(
    request: Request,
    work: impl FnOnce(&mut Worker, &mut RequestState) -> T,
) -> Option<T> {
    with_worker(|worker| {
        // SAFETY: a record is referenced only while the worker is borrowed, which is never twice at once.
        let record = unsafe { find_or_create_record(request) }?;
        Some(work(worker, &mut record.state))
    })?
}

impl Record {
    #[inline]
    fn count_once(&mut self, worker: &mut Worker) {
        if !std::mem::replace(&mut self.is_counted, true) {
            let (request, state) = (self.request, &mut self.state);
            resolve_client_for_log(worker, request, state);
            worker
                .proxy
                .count_request(&request, state, request.status());
        }
    }
}

/// Removes hop-by-hop headers before the other filters, and counts after them, since they may change
/// the status.
unsafe extern "C" fn filter_header(request: Request) -> isize {
    let record = with_worker(|worker| {
        // SAFETY: as in `with_request_state`.
        let record = unsafe { find_or_create_record(request) }?;
        let action =
            (worker.proxy).handle_response_head(&request, &mut record.state, request.status());
        action.and_then(|action| request.apply_connection_action(action));
        Some(ptr::from_mut(record))
    });
    // SAFETY: nginx's caller still uses the request after the filters.
    let outcome = unsafe { NEXT_FILTER.wait()(request) };
    if let Some(record) = record.flatten() {
        // SAFETY: the record is in the request's pool, and otherwise as in `with_request_state`.
        with_worker(|worker| unsafe { &mut *record }.count_once(worker));
    }
    outcome
}

unsafe extern "C" fn finish_request(record: *mut c_void) {
    with_worker(|worker| {
        // SAFETY: this is the cleanup's own data, and otherwise as in `with_request_state`.
        let record = unsafe { &mut *record.cast::<Record>() };
        record.count_once(worker);
        worker
            .proxy
            .finish_request(&record.request, &mut record.state);
    });
}
