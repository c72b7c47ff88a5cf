//! The parts of a request that are rare or slow anyway, and so go through mlua: error pages, cache
//! misses and TLS handshakes.

use mlua::prelude::*;
use waypost_model::resource::Certificate;
use waypost_nginx_config::LOCATIONS;
use waypost_proxy::request::Request as _;
use waypost_proxy::request::variables::FILL_ID;
use waypost_proxy::{ErrorAction, RequestState, ResponseEdit};

use crate::ffi::{Request, with_request_state};
use crate::worker::{Worker, with_worker};

/// The table has the headers' names and values in turn, and the other fields by name.
pub fn convert_edit(lua: &Lua, edit: &ResponseEdit<'_>) -> LuaResult<LuaTable> {
    let table = lua.create_table_with_capacity(2 * edit.headers.len(), 3)?;
    for text in edit.headers.iter().flat_map(|(name, value)| [name, value]) {
        table.raw_push(lua.create_string(text)?)?;
    }
    table.raw_set("status", edit.status)?;
    table.raw_set(
        "body",
        edit.body.map(|body| lua.create_string(body)).transpose()?,
    )?;
    table.raw_set("is_error_page", edit.is_error_page)?;
    Ok(table)
}

/// Returns the response to send, or the name of the location at which to try again.
fn handle_upstream_error(lua: &Lua, request: Request) -> LuaResult<LuaValue> {
    let handle = |worker: &mut Worker, state: &mut RequestState| match worker
        .proxy
        .handle_upstream_error(&mut worker.router, &request, state)
    {
        Some(ErrorAction::Retry(location)) => LOCATIONS[location as usize].name.into_lua(lua),
        Some(ErrorAction::Send(response)) => convert_edit(lua, &response)?.into_lua(lua),
        None => Ok(LuaNil),
    };
    with_request_state(request, handle).unwrap_or(Ok(LuaNil))
}

/// Returns an edit and, in the cache fill, the key and the value of the metadata to store.
fn filter_origin_response(lua: &Lua, request: Request) -> LuaResult<LuaMultiValue> {
    let outcome = with_request_state(request, |worker, state| {
        let (edit, metadata) = (worker.proxy).filter_origin_response(
            &mut worker.router,
            &request,
            state,
            request.status(),
        );
        let edit = convert_edit(lua, &edit)?;
        match metadata {
            Some(metadata) => (
                edit,
                lua.create_string(request.get(FILL_ID))?,
                lua.create_string(metadata)?,
            )
                .into_lua_multi(lua),
            None => edit.into_lua_multi(lua),
        }
    });
    outcome.unwrap_or_else(|| ().into_lua_multi(lua))
}

fn filter_cached_response(
    lua: &Lua,
    (request, metadata): (Request, Option<LuaString>),
) -> LuaResult<Option<LuaTable>> {
    let metadata = metadata.as_ref().map(LuaString::as_bytes);
    let outcome = with_worker(|worker| {
        let edit = (worker.proxy).filter_cached_response(
            &mut worker.router,
            &request,
            request.status(),
            metadata.as_deref(),
        );
        convert_edit(lua, &edit)
    });
    outcome.transpose()
}

/// Returns the version of the certificate for a TLS name and, unless Lua has that one, its chain and key.
fn find_certificate(
    lua: &Lua,
    (name, cached_version): (LuaString, Option<String>),
) -> LuaResult<LuaMultiValue> {
    let find = |worker: &mut Worker| {
        let stored = worker.router.find_certificate(&name.as_bytes())?;
        let version = format!("{:016x}", stored.digest);
        let pem = (cached_version.as_ref() != Some(&version))
            .then(|| serde_json::from_slice::<Certificate>(stored.bytes).ok())
            .flatten();
        let (chain, key) = pem
            .map(|pem| (pem.fullchain_pem, pem.private_key_pem))
            .unzip();
        Some((version, chain, key))
    };
    with_worker(find)
        .flatten()
        .map_or(().into_lua_multi(lua), |found| found.into_lua_multi(lua))
}

pub fn export_functions(lua: &Lua, module: &LuaTable) -> LuaResult<()> {
    module.set(
        "handle_upstream_error",
        lua.create_function(handle_upstream_error)?,
    )?;
    module.set(
        "filter_origin_response",
        lua.create_function(filter_origin_response)?,
    )?;
    module.set(
        "filter_cached_response",
        lua.create_function(filter_cached_response)?,
    )?;
    module.set("find_certificate", lua.create_function(find_certificate)?)
}
