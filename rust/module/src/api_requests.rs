//! A worker's side of an API request, for Lua, which carries it to the owner.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use bytes::Bytes;
use mlua::prelude::*;
use waypost_api::client::PendingRequest;
use waypost_api::message::ApiRequest;
use waypost_proxy::request::Request as _;
use waypost_proxy::request::variables::{METHOD, URI};

use crate::ffi::Request;
use crate::worker::with_worker;

struct LuaApiRequest(PendingRequest);

pub fn convert_path(text: LuaString) -> PathBuf {
    OsString::from_vec(text.as_bytes().to_vec()).into()
}

impl LuaUserData for LuaApiRequest {
    fn add_methods<M: LuaUserDataMethods<Self>>(methods: &mut M) {
        methods.add_method_mut(
            "set_body",
            |_, this, (body, file): (Option<LuaString>, Option<LuaString>)| {
                let body =
                    body.map_or_else(Bytes::new, |body| Bytes::copy_from_slice(&body.as_bytes()));
                with_worker(|worker| {
                    worker
                        .api_client
                        .prepare_request(&mut this.0, body, file.map(convert_path))
                });
                Ok(())
            },
        );
        methods.add_method_mut("encode_frame", |lua, this, ()| {
            let is_listening = with_worker(|worker| worker.api_client.is_owner_listening());
            let fallback = with_worker(|worker| worker.health.get_owner_socket_fallback());
            match this.0.encode_frame() {
                Some((frame, timeout)) => (
                    lua.create_string(frame)?,
                    timeout.as_millis() as u32,
                    is_listening,
                    fallback.flatten(),
                )
                    .into_lua_multi(lua),
                None => ().into_lua_multi(lua),
            }
        });
        methods.add_method("encode_timeout_response", |lua, this, ()| {
            let problem = with_worker(|worker| worker.health.get_problem()).flatten();
            let (head, body) = this.0.encode_timeout_response(problem);
            Ok((head, lua.create_string(body)?))
        });
        methods.add_method("finish", |_, this, status: u16| {
            with_worker(|worker| worker.api_client.finish_request(&this.0, status));
            Ok(())
        });
    }
}

/// Returns an API request, whether it has a body to read, and whether it must be preauthorized first.
/// If the worker responds by itself, it returns nil and the response's head and body.
fn begin_api_request(
    lua: &Lua,
    (request, content_length): (Request, Option<f64>),
) -> LuaResult<LuaMultiValue> {
    // A repeated header is one comma-separated list.
    let read_header = |name: &str| {
        let values: Vec<_> = request.request_header_values(name.as_bytes()).collect();
        (!values.is_empty()).then(|| Bytes::from(values.join(&b',')))
    };
    let read_text =
        |name| read_header(name).map(|value| String::from_utf8_lossy(&value).into_owned());
    let head = ApiRequest {
        method: String::from_utf8_lossy(request.get(METHOD)).into_owned(),
        uri: Bytes::copy_from_slice(request.get(URI)),
        authorization: read_header("authorization").unwrap_or_default(),
        content_type: read_header("content-type").unwrap_or_default(),
        content_length: content_length.map(|length| length as u64),
        if_match: read_text("if-match"),
        if_none_match: read_text("if-none-match"),
        last_event_id: read_text("last-event-id"),
        ..ApiRequest::default()
    };
    let outcome = with_worker(|worker| {
        let api_request = worker.api_client.begin_request(
            head,
            worker.router.view().is_some(),
            worker.health.get_problem(),
        )?;
        Ok((
            api_request.needs_body(),
            worker.api_client.needs_preauthorization(&api_request),
            api_request,
        ))
    });
    match outcome {
        Some(Ok((has_body, needs_preauthorization, api_request))) => {
            (LuaApiRequest(api_request), has_body, needs_preauthorization).into_lua_multi(lua)
        }
        Some(Err((head, body))) => {
            (LuaNil, head as String, lua.create_string(body as Bytes)?).into_lua_multi(lua)
        }
        None => ().into_lua_multi(lua),
    }
}

/// For a request whose body is about to be read, and may hold private keys.
fn protect_body(_: &Lua, request: Request) -> LuaResult<()> {
    let outcome =
        with_worker(|worker| Some(request.set_body_directory(worker.setup.private_body_dir()?)));
    outcome
        .flatten()
        .unwrap_or(Ok(()))
        .map_err(LuaError::runtime)
}

pub fn export_functions(lua: &Lua, module: &LuaTable) -> LuaResult<()> {
    module.set("begin_api_request", lua.create_function(begin_api_request)?)?;
    module.set("protect_body", lua.create_function(protect_body)?)
}
