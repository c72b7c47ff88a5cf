//! nginx's request and its variables.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use mlua::prelude::*;
use waypost_proxy::request::variables::Variable;
use waypost_proxy::request::{self, RequestId};

use super::connection::Connection;
use super::headers::HeaderList;
use super::upstream::{EventHandler, Upstream};
use super::{NgxStr, Pool};

/// A request that is live: nginx or Lua has passed it to the call that is running.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Request(pub(super) *mut HttpRequest);

/// `ngx_http_request_t`.
#[repr(C)]
pub(super) struct HttpRequest {
    pub signature: u32,
    pub connection: *mut Connection,
    contexts: *mut c_void,
    main_configurations: *mut c_void,
    server_configurations: *mut c_void,
    pub location_configurations: *const *mut c_void,
    pub read_handler: Option<EventHandler>,
    write_handler: Option<EventHandler>,
    cache: *mut c_void,
    pub upstream: *mut Upstream,
    upstream_states: *mut c_void,
    pub pool: *mut Pool,
    header_buffer: *mut c_void,
    pub request_headers: HeaderList,
}

/// `ngx_variable_value_t`, whose first word is a length of 28 bits and four flags.
#[repr(C)]
struct VariableValue {
    word: u32,
    bytes: *const u8,
}

const LENGTH_BITS: u32 = 28;
const NO_CACHEABLE: u32 = 1;
const NOT_FOUND: u32 = 2;
/// More than the longest of Waypost's variable names.
const NAME_BYTES_MAX: usize = 64;

unsafe extern "C" {
    fn ngx_http_get_variable(request: Request, name: &NgxStr, hash: usize) -> *const VariableValue;
    fn ngx_http_lua_ffi_get_resp_status(request: Request) -> c_int;
    fn ngx_http_lua_ffi_var_set(
        request: Request,
        name: *const u8,
        name_length: usize,
        lowercase_name: *mut u8,
        value: *const u8,
        value_length: usize,
        error: *mut u8,
        error_length: &mut usize,
    ) -> c_int;
}

impl VariableValue {
    #[inline]
    fn length(&self) -> usize {
        match cfg!(target_endian = "little") {
            true => (self.word & ((1 << LENGTH_BITS) - 1)) as usize,
            false => (self.word >> (u32::BITS - LENGTH_BITS)) as usize,
        }
    }

    #[inline]
    fn has_flag(&self, flag: u32) -> bool {
        let bit = match cfg!(target_endian = "little") {
            true => LENGTH_BITS + flag,
            false => u32::BITS - 1 - LENGTH_BITS - flag,
        };
        self.word >> bit & 1 == 1
    }
}

/// Waypost's Lua passes the address of the request that it is running for, and nothing else.
impl FromLua for Request {
    fn from_lua(address: LuaValue, lua: &Lua) -> LuaResult<Self> {
        Ok(Self(ptr::with_exposed_provenance_mut(usize::from_lua(
            address, lua,
        )?)))
    }
}

impl Request {
    /// 0 while there is none.
    #[inline]
    pub fn status(self) -> u16 {
        // SAFETY: the request is live.
        let status = unsafe { ngx_http_lua_ffi_get_resp_status(self) };
        status.try_into().unwrap_or(0)
    }

    /// A copy, since nginx overwrites its own when the variable changes.
    #[inline]
    fn read_variable(self, variable: &Variable) -> Option<VariableValue> {
        let name = NgxStr::new(variable.name.as_bytes());
        // SAFETY: the request is live, and the value is null or in its pool.
        unsafe {
            let value = ngx_http_get_variable(self, &name, variable.hash);
            (!value.is_null()).then(|| value.read())
        }
    }
}

impl request::Request for Request {
    #[inline]
    fn id(&self) -> RequestId {
        self.0.expose_provenance()
    }

    #[inline]
    fn configured_root(&self) -> &[u8] {
        self.read_configured_root()
    }

    #[inline]
    fn request_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.iterate_request_headers()
    }

    fn response_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.iterate_response_headers()
    }

    #[inline]
    fn remove_request_headers(&self, matches: impl FnMut(&[u8]) -> bool) {
        self.rename_request_headers(matches);
    }

    fn remove_response_headers(&self, matches: impl FnMut(&[u8]) -> bool) {
        self.disable_response_headers(matches);
    }

    #[inline]
    fn get(&self, variable: &Variable) -> &[u8] {
        match self.read_variable(variable) {
            // SAFETY: a value's bytes last as long as the request, and a new value gets new bytes.
            Some(value) if !value.has_flag(NOT_FOUND) && value.length() > 0 => unsafe {
                slice::from_raw_parts(value.bytes, value.length())
            },
            _ => &[],
        }
    }

    #[inline]
    fn is_volatile(&self, variable: &Variable) -> bool {
        self.read_variable(variable)
            .is_none_or(|value| value.has_flag(NO_CACHEABLE))
    }

    fn set(&self, variable: &Variable, value: &[u8]) {
        let (name, mut lowercase_name) = (variable.name, [0; NAME_BYTES_MAX]);
        let mut error = [0; 2 * NAME_BYTES_MAX];
        let mut error_length = error.len();
        // SAFETY: each buffer has the length that goes with it, and nginx copies the value.
        let status = unsafe {
            ngx_http_lua_ffi_var_set(
                *self,
                name.as_ptr(),
                name.len(),
                lowercase_name[..name.len()].as_mut_ptr(),
                value.as_ptr(),
                value.len(),
                error.as_mut_ptr(),
                &mut error_length,
            )
        };
        // Continuing would send the request to the wrong origin, or cache it under the wrong key.
        assert!(
            status == 0,
            "{}",
            String::from_utf8_lossy(&error[..error_length])
        );
    }
}
