-- The request path. All of it must stay within what LuaJIT compiles.

local balancer = require "ngx.balancer"
local base = require "resty.core.base"
local ffi = require "ffi"
local library = require "resty.waypost.library"
local responses = require "resty.waypost.responses"

local C = library.C
local errmsg = base.get_errmsg_ptr()
local ffi_string = ffi.string
local get_request = base.get_request
local native = library.native
local ngx = ngx
-- What balancer.set_current_peer calls, as that module declares it. It needs no Lua strings.
local set_current_peer = ffi.C.ngx_http_lua_ffi_balancer_set_current_peer
local type = type
local var = ngx.var

local LOCATIONS = native.locations
local ROUTE_ERRORS = native.route_errors
local OK, WAIT, REDIRECT = native.statuses.ok, native.statuses.wait, native.statuses.redirect
-- From a balancer this gives 502, where any HTTP status would become 500.
local NGX_BUSY = -3
local POOL_REQUESTS = 10000
local WAIT_SECONDS = 0.002

---@type any
local output = ffi.new("WaypostOutput")

local _M = {}

--- The origin for plain HTTP to `host`, ready for balancer.set_current_peer.
---@param host string
---@return string? ip
---@return integer|string port_or_reason
function _M.lookup(host)
    if type(host) ~= "string" then
        error("waypost.lookup: the host must be a string, not " .. type(host), 2)
    end
    local status = C.waypost_lookup(host, #host, get_request(), output)
    if status ~= OK then
        return nil, ROUTE_ERRORS[status].reason
    end
    return ffi_string(output.host, output.host_length), output.port
end

--- Returns the status of a routing error, or lets the request continue.
---@param is_acme_challenge boolean
---@return integer? route_error
local function dispatch_request(is_acme_challenge)
    local status = C.waypost_route(get_request(), is_acme_challenge, output)
    if status == OK then
        return nil
    elseif status == WAIT then
        ngx.sleep(WAIT_SECONDS)
        return dispatch_request(is_acme_challenge)
    elseif status ~= REDIRECT then
        return status
    end
    if output.bypasses_cache then
        ngx.header["X-Cache-Status"] = "BYPASS"
    end
    return ngx.exec(LOCATIONS[output.location])
end

--- For rewrite_by_lua or access_by_lua: selects the route, or ends the request with a page.
function _M.route()
    local route_error = dispatch_request(false)
    if route_error then
        return responses.send_built_in_page(ROUTE_ERRORS[route_error].page)
    end
end

--- As route, for an ACME challenge. One that no origin may handle goes to `location`.
---@param location string
function _M.route_challenge(location)
    local route_error = dispatch_request(true)
    if route_error and ROUTE_ERRORS[route_error].page == "loop" then
        return responses.send_built_in_page("loop")
    elseif route_error then
        return ngx.exec(location)
    end
end

--- Ends the attempts. nginx lists this as one more failed attempt, which must not set the status.
local function stop_attempts()
    -- A value that Lua has set is not evaluated again.
    local attempts = var.waypost_attempts
    var.waypost_attempts = attempts
    return ngx.exit(NGX_BUSY)
end

--- For balancer_by_lua, after route.
function _M.balance()
    local request = get_request()
    if not C.waypost_select_upstream(request, output) then
        return stop_attempts()
    end
    local ip, port, name = output.host, output.port, output.pool_name
    if
        set_current_peer(
            request,
            ip,
            output.host_length,
            port,
            name,
            output.pool_name_length,
            errmsg
        ) ~= 0
    then
        error(ffi_string(errmsg[0]))
    end
    if output.idle_seconds > 0 then
        balancer.enable_keepalive(output.idle_seconds, POOL_REQUESTS)
    end
    if output.io_seconds > 0 then
        local connect_seconds = output.connect_seconds > 0 and output.connect_seconds or nil
        balancer.set_timeouts(connect_seconds, output.io_seconds, output.io_seconds)
    end
    if output.extra_tries ~= 0 then
        balancer.set_more_tries(output.extra_tries)
    end
end

--- For balancer_by_lua in the cache fill's upstream, whose one server it leaves selected.
function _M.begin_cache_fill()
    C.waypost_begin_cache_fill(get_request())
end

return _M
