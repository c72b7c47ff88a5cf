//! The Lua module: loading, a worker's start, and maintenance. A failure is returned as nil and a
//! message, since an mlua error reaches nginx's log as "unknown reason".

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use mlua::prelude::*;
use waypost_config::{DEFAULT_PATH, PATH_VARIABLE, Socket, read_config};
use waypost_nginx_config::LOCATIONS;
use waypost_node::{Setup, bootstrap};
use waypost_platform::log_buffer;
use waypost_proxy::ResponseEdit;

use crate::api_requests::{self, convert_path};
use crate::ffi::exports::{DECLARATIONS, ROUTE_ERRORS, STATUSES};
use crate::ffi::openssl::OpenSslContext;
use crate::ffi::{
    Request, client_address, connection_pool, directives, dumpable, listeners, phases, process,
    self_test, unix_listeners, upstream,
};
use crate::responses::{self, convert_edit};
use crate::worker::{WORKER, Worker, with_worker};

/// Held by the Lua state and not by a static, so that a failed reload leaves nothing behind for a
/// worker that starts later.
struct LuaSetup(Arc<Setup>);

fn format_error<T>(outcome: anyhow::Result<T>) -> Result<T, String> {
    outcome.map_err(|error| format!("{error:#}"))
}

/// For the master, at each start and reload.
fn prepare_node(config_path: Option<LuaString>, nginx_version: usize) -> anyhow::Result<LuaSetup> {
    self_test::check_core_layouts(nginx_version)?;
    let read_environment = || std::env::var_os(PATH_VARIABLE).map(PathBuf::from);
    let path = config_path
        .map(convert_path)
        .or_else(read_environment)
        .unwrap_or(DEFAULT_PATH.into());
    let mut setup = Setup::new(read_config(&path)?)?;
    let origin_tls =
        OpenSslContext::new(setup.config.local.extra_ca_file.as_deref(), nginx_version)
            .context("cannot create the TLS context for probes")?;
    setup.origin_tls = Some(Arc::new(origin_tls));
    setup.prepare(directives::are_workers_unprivileged()?)?;
    let config = setup.locate_state();
    waypost_atlas_migration::run_import(&config)?;
    bootstrap::install_staged_state(&config)?;
    if setup.has_private_directories()
        && let Err(error) = dumpable::keep_children_undumpable()
    {
        log::warn!(
            "other processes of nginx's user can read its cache manager's memory, since installing a seccomp filter failed: {error}"
        );
    }
    // Last, since no worker accepts on the new sockets if the reload fails.
    unix_listeners::rebind_deleted_listeners(&config.local.run_dir)?;
    Ok(LuaSetup(Arc::new(setup)))
}

fn start_worker(setup: &Arc<Setup>, request: Request) -> anyhow::Result<bool> {
    anyhow::ensure!(
        WORKER.with_borrow(Option::is_none),
        "init_worker was called twice"
    );
    if setup.has_private_directories() {
        dumpable::disable_dumping();
    }
    self_test::check_request_layout(request)?;
    phases::install_request_hook(client_address::admit_request)?;
    phases::keep_pass_working_during_exit()?;
    if setup.config.local.accept_proxy_protocol {
        phases::install_session_hook(client_address::admit_session);
    }
    if let Err(error) = listeners::defer_accepts(setup.config.local.https_port.get()) {
        log::warn!("cannot set TCP_DEFER_ACCEPT on the HTTPS port: {error}");
    }
    let connections = connection_pool::find_connection_pool()?;
    let worker = Worker::start(setup.clone(), connections, process::is_exiting)?;
    let shutdown_handle = worker.shutdown_handle.clone();
    process::set_exit_handler(move || {
        shutdown_handle.shut_down();
        let lines = log_buffer::take_lines();
        let warnings = lines.iter().filter(|(level, _)| *level <= log::Level::Warn);
        warnings.for_each(|(_, text)| eprintln!("{text}"));
    });
    WORKER.set(Some(worker));
    Ok(true)
}

impl LuaUserData for LuaSetup {
    fn add_fields<F: LuaUserDataFields<Self>>(fields: &mut F) {
        fields.add_field_method_get("reload_id", |_, this| Ok(this.0.reload_id.clone()));
        fields.add_field_method_get("owner_socket", |_, this| {
            Ok(this.0.get_owner_socket_path(Socket::ApiRequests))
        });
        fields.add_field_method_get("private_links_socket", |_, this| {
            Ok((this.0.has_private_directories())
                .then(|| this.0.get_owner_socket_path(Socket::PeerConnections)))
        });
        fields.add_field_method_get("pages", |lua, this| {
            let pages = lua.create_table()?;
            for page in this.0.pages.iter() {
                pages.set(
                    page.name,
                    convert_edit(lua, &ResponseEdit::from_built_in_page(page))?,
                )?;
            }
            Ok(pages)
        });
    }

    fn add_methods<M: LuaUserDataMethods<Self>>(methods: &mut M) {
        methods.add_method("start_worker", |_, this, request| {
            Ok(format_error(start_worker(&this.0, request)))
        });
    }
}

/// Returns the buffered log lines, as levels and texts in turn.
fn run_maintenance(lua: &Lua, is_exiting: bool) -> LuaResult<LuaTable> {
    with_worker(|worker| {
        worker.run_maintenance();
        upstream::abandon_stalled_attempts(&mut worker.proxy);
        is_exiting.then(|| worker.begin_shutdown())
    });
    let lines = log_buffer::take_lines().into_iter();
    lua.create_sequence_from(lines.flat_map(|(level, text)| [level.to_string(), text]))
}

#[mlua::lua_module]
fn waypost(lua: &Lua) -> LuaResult<LuaTable> {
    log_buffer::install_logger();
    let route_errors = (ROUTE_ERRORS.iter())
        .map(|(_, reason, page)| lua.create_table_from([("reason", *reason), ("page", *page)]));
    let module = lua.create_table()?;
    module.set("version", env!("CARGO_PKG_VERSION"))?;
    module.set("declarations", DECLARATIONS)?;
    module.set("statuses", lua.create_table_from(STATUSES)?)?;
    module.set(
        "locations",
        lua.create_sequence_from(LOCATIONS.iter().map(|location| location.name))?,
    )?;
    module.set("route_errors", route_errors.collect::<LuaResult<Vec<_>>>()?)?;
    let init = |_: &Lua, (path, version)| Ok(format_error(prepare_node(path, version)));
    module.set("init", lua.create_function(init)?)?;
    module.set("run_maintenance", lua.create_function(run_maintenance)?)?;
    api_requests::export_functions(lua, &module)?;
    responses::export_functions(lua, &module)?;
    Ok(module)
}
