-- Waypost: a replicated edge router inside nginx. docs/lua.md describes each function.

local api = require "resty.waypost.api"
local errlog = require "ngx.errlog"
local library = require "resty.waypost.library"
local responses = require "resty.waypost.responses"
local proxy = require "resty.waypost.proxy"
local tls = require "resty.waypost.tls"
-- Loaded now, so that a worker never mixes two versions of the package.
require "resty.waypost.filters"

local native = library.native

local MAINTENANCE_INTERVAL_SECONDS = 0.1
local LEVELS = { ERROR = ngx.ERR, WARN = ngx.WARN, INFO = ngx.NOTICE }

local _M = {
    _VERSION = library.VERSION,
    api = api.serve,
    serve_rejected_api_request = api.serve_rejected,
    prepare_peer_request = api.prepare_peer_request,
    lookup = proxy.lookup,
    route = proxy.route,
    route_challenge = proxy.route_challenge,
    balance = proxy.balance,
    begin_cache_fill = proxy.begin_cache_fill,
    handle_upstream_error = responses.handle_upstream_error,
    set_certificate = tls.set_certificate,
}

---@type waypost.Setup?
local setup

--- nginx calls a pending timer early when the worker is told to exit.
---@param is_exiting boolean
local function run_maintenance(is_exiting)
    local lines = native.run_maintenance(is_exiting)
    for i = 1, #lines, 2 do
        errlog.raw_log(LEVELS[lines[i]] or ngx.INFO, lines[i + 1] or "")
    end
end

--- For init_by_lua. Raises an error, which stops the start or the reload, if the config is invalid.
---@param options? { config?: string }
function _M.init(options)
    local loaded, err = native.init(options and options.config, ngx.config.nginx_version)
    run_maintenance(false)
    if not loaded then
        error("waypost: " .. tostring(err), 0)
    end
    setup = loaded
    api.configure(loaded)
    responses.configure(loaded)
end

--- For init_worker_by_lua.
function _M.init_worker()
    if not setup then
        error("waypost: call waypost.init() in init_by_lua first", 2)
    end
    -- OpenResty's privileged agent has no id. It runs as root, and must not become the owner.
    if not ngx.worker.id() then
        return
    end
    local started, err = setup:start_worker(library.get_request_id())
    if not started then
        error("waypost: " .. tostring(err), 0)
    end
    library.C.waypost_start_counting()
    assert(ngx.timer.every(MAINTENANCE_INTERVAL_SECONDS, run_maintenance))
end

return _M
