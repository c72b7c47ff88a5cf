//! The library that nginx loads. Lua reaches it in two ways: through mlua for calls that are rare or
//! slow anyway, and through LuaJIT's FFI for those that every request makes.

mod api_requests;
#[allow(unsafe_code)]
mod ffi;
mod lua_module;
mod responses;
mod worker;
