//! Checks the assumptions about nginx's internals, so that an incompatible build stops with a message
//! instead of corrupting memory.

use std::ffi::{CStr, c_void};

use anyhow::{Result, ensure};
use waypost_proxy::request::variables::hash_key;

use super::headers::HeaderList;
use super::{Pool, Request, ngx_cycle, ngx_http_core_module, ngx_pool_cleanup_add};

const POOL_BYTES: usize = 1024;
/// `NGX_HTTP_MODULE`.
const REQUEST_SIGNATURE: u32 = u32::from_le_bytes(*b"HTTP");

unsafe extern "C" {
    fn ngx_create_pool(size: usize, log: *mut c_void) -> *mut Pool;
    fn ngx_destroy_pool(pool: *mut Pool);
    fn ngx_list_create(pool: *mut Pool, capacity: usize, element_size: usize) -> *const HeaderList;
    fn ngx_hash_key(bytes: *const u8, length: usize) -> usize;
}

fn ensure_checks(checks: &[(&str, bool)]) -> Result<()> {
    for (name, is_as_expected) in checks {
        ensure!(
            *is_as_expected,
            "this build of nginx is not supported: its {name} is not as Waypost expects"
        );
    }
    Ok(())
}

/// For the master, where a failure stops the start or the reload.
pub fn check_core_layouts(nginx_version: usize) -> Result<()> {
    // SAFETY: the name is read only if the field after it is right. The pool is new, and larger than
    // everything that is read from it.
    unsafe {
        let module = &ngx_http_core_module;
        let is_module_valid = module.version == nginx_version
            && CStr::from_ptr(module.name) == c"ngx_http_core_module";
        ensure_checks(&[("ngx_module_t", is_module_valid)])?;
        super::directives::find_root_offset()?;
        let pool = ngx_create_pool(POOL_BYTES, (*ngx_cycle).log);
        ensure!(!pool.is_null(), "nginx cannot allocate a pool");
        let (cleanup, list) = (ngx_pool_cleanup_add(pool, 0), &*ngx_list_create(pool, 3, 5));
        let name = b"request_uri";
        let checks = [
            ("ngx_pool_t", (*pool).cleanups == cleanup),
            (
                "ngx_list_t",
                (list.capacity, list.element_size, list.pool) == (3, 5, pool),
            ),
            (
                "ngx_hash_key",
                ngx_hash_key(name.as_ptr(), name.len()) == hash_key(name),
            ),
        ];
        ngx_destroy_pool(pool);
        ensure_checks(&checks)
    }
}

/// For a worker's start, with the request that ngx_lua creates for it. The master has none.
pub fn check_request_layout(request: Request) -> Result<()> {
    // SAFETY: the request is live, and its connection is read only if the signature is right.
    unsafe {
        let fields = &*request.0;
        ensure_checks(&[("ngx_http_request_t", fields.signature == REQUEST_SIGNATURE)])?;
        let connection = &*fields.connection;
        ensure_checks(&[
            ("ngx_connection_t", connection.data == request.0.cast()),
            ("ngx_http_request_t", connection.pool == fields.pool),
        ])
    }
}
