//! Wraps nginx's phase handlers, where Lua has no phase: the client's address must be right before the
//! operator's `set_real_ip_from` and access rules read it, and `stream {}` may have no Lua at all.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::listeners::ListenerCount;
use super::{Module, Request, ngx_http_core_module};

/// `ngx_http_phase_handler_t` or `ngx_stream_phase_handler_t`.
#[repr(C)]
struct PhaseHandler {
    checker: *const c_void,
    handler: *const c_void,
    next: usize,
}

/// `ngx_http_core_main_conf_t` or `ngx_stream_core_main_conf_t`.
#[repr(C)]
struct CoreConfiguration {
    servers: [usize; 5],
    phase_handlers: *mut PhaseHandler,
}

/// `ngx_stream_session_t`.
#[repr(C)]
struct Session {
    signature: u32,
    connection: *mut Connection,
}

type HttpHandler = unsafe extern "C" fn(Request) -> isize;
type StreamChecker = unsafe extern "C" fn(*mut Session, *mut PhaseHandler) -> isize;

/// Returns the status with which to reject the request, if any.
pub type RequestHook = fn(Request) -> Option<u16>;
/// It may be called several times for one session.
pub type SessionHook = fn(&mut Connection);

static HTTP_HOOK: OnceLock<(RequestHook, HttpHandler)> = OnceLock::new();
static STREAM_HOOK: OnceLock<(SessionHook, StreamChecker)> = OnceLock::new();
static CONTENT_CHECKER: OnceLock<(ListenerCount, StreamChecker)> = OnceLock::new();

unsafe extern "C" {
    static ngx_http_module: Module;
    fn ngx_http_core_generic_phase(request: Request, handler: *mut c_void) -> isize;
}

/// # Safety
///
/// `block` is the module of `http {}` or `stream {}`, and `core` is that block's core module.
unsafe fn find_handlers(block: &Module, core: &Module) -> Option<*mut PhaseHandler> {
    // SAFETY: a block's configuration starts with the array of its modules' main configurations.
    unsafe {
        let configurations = *block
            .get_configuration()
            .cast::<*const *const CoreConfiguration>()
            .as_ref()?;
        Some((**configurations.add(core.context_index)).phase_handlers)
    }
}

unsafe extern "C" fn run_http_hook(request: Request) -> isize {
    let (hook, original) = HTTP_HOOK.wait();
    // SAFETY: nginx would have called the original with this request.
    hook(request).map_or_else(|| unsafe { original(request) }, |status| status as isize)
}

unsafe extern "C" fn run_stream_hook(session: *mut Session, handler: *mut PhaseHandler) -> isize {
    let (hook, original) = STREAM_HOOK.wait();
    // SAFETY: the session is live, and nginx would have called the original with it.
    unsafe {
        hook(&mut *(*session).connection);
        original(session, handler)
    }
}

/// For a worker's start, so that the master's handlers stay as they are.
pub fn install_request_hook(hook: RequestHook) -> Result<()> {
    // SAFETY: these are nginx's own modules, and only this thread uses the phase handlers.
    unsafe {
        let first = &mut *find_handlers(&ngx_http_module, &ngx_http_core_module)
            .context("nginx has no http {} block")?;
        ensure!(
            first.checker == ngx_http_core_generic_phase as *const c_void,
            "nginx has no post-read phase handler: it must be built --with-http_realip_module"
        );
        HTTP_HOOK.get_or_init(|| {
            (
                hook,
                std::mem::transmute::<*const c_void, HttpHandler>(first.handler),
            )
        });
        first.handler = run_http_hook as *const c_void;
    }
    Ok(())
}

fn find_symbol(name: &CStr) -> *const c_void {
    // SAFETY: the name ends with a zero byte.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// `None` in an nginx with no `stream {}` block. The stream module may be a dynamic one, or absent.
fn find_stream_handlers() -> Option<*mut PhaseHandler> {
    // SAFETY: these symbols are nginx's own modules.
    unsafe {
        let find_module = |name| find_symbol(name).cast::<Module>().as_ref();
        find_handlers(
            find_module(c"ngx_stream_module")?,
            find_module(c"ngx_stream_core_module")?,
        )
    }
}

/// # Safety
///
/// `handler` is one of the stream engine's, and only this thread uses those.
unsafe fn replace_checker(handler: *mut PhaseHandler, checker: StreamChecker) -> StreamChecker {
    // SAFETY: the caller's contract.
    unsafe {
        (&raw mut (*handler).checker)
            .cast::<StreamChecker>()
            .replace(checker)
    }
}

/// As [`install_request_hook`], if there is a `stream {}` block.
pub fn install_session_hook(hook: SessionHook) {
    if let Some(first) = find_stream_handlers() {
        // SAFETY: it is the engine's first handler.
        STREAM_HOOK.get_or_init(|| (hook, unsafe { replace_checker(first, run_stream_hook) }));
    }
}

unsafe extern "C" fn run_content_phase(session: *mut Session, handler: *mut PhaseHandler) -> isize {
    let (listener_count, original) = CONTENT_CHECKER.wait();
    // SAFETY: nginx would have called the original with these arguments.
    listener_count.restore_during(|| unsafe { original(session, handler) })
}

/// Lets a worker that has been told to exit still `pass` the connections that it has accepted.
pub fn keep_pass_working_during_exit() -> Result<()> {
    let Some(first) = find_stream_handlers() else {
        return Ok(());
    };
    let (listener_count, content_phase) = (
        ListenerCount::find()?,
        find_symbol(c"ngx_stream_core_content_phase"),
    );
    // SAFETY: the engine's handlers end with one that has no checker.
    unsafe {
        let mut handlers = (0..)
            .map(|index| first.add(index))
            .take_while(|&handler| !(*handler).checker.is_null());
        let content = handlers.find(|&handler| (*handler).checker == content_phase);
        let content = content.context("nginx's stream {} has no content phase")?;
        CONTENT_CHECKER
            .get_or_init(|| (listener_count, replace_checker(content, run_content_phase)));
    }
    Ok(())
}
