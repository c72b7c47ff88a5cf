-- Loads libwaypost.so twice: as a Lua module for control, and through the FFI for requests.

local ffi = require "ffi"

local VERSION = "0.1.0"

--- Its array part has header names and values in turn. An empty value removes the header.
---@class waypost.ResponseEdit
---@field [integer] string
---@field status? integer
---@field body? string
---@field is_error_page boolean

---@class waypost.Setup
---@field reload_id string
---@field owner_socket string
---@field private_links_socket? string
---@field pages table<string, waypost.ResponseEdit>
---@field start_worker fun(self: waypost.Setup, request: number): boolean?, string?

---@class waypost.ApiRequest
---@field set_body fun(self: waypost.ApiRequest, body?: string, file?: string)
---@field encode_frame fun(self: waypost.ApiRequest): string?, integer, boolean, string?
---@field encode_timeout_response fun(self: waypost.ApiRequest): string, string
---@field finish fun(self: waypost.ApiRequest, status: integer)

--- The response to send, or the location at which to try again.
---@alias waypost.ErrorAction waypost.ResponseEdit|string

---@class waypost.Native
---@field version string
---@field declarations string
---@field statuses table<string, integer>
---@field locations table<number, string>
---@field route_errors table<integer, { reason: string, page: string }>
---@field init fun(config?: string, nginx_version: integer): waypost.Setup?, string?
---@field run_maintenance fun(is_exiting: boolean): string[]
---@field begin_api_request fun(request: number, content_length?: number): ...
---@field protect_body fun(request: number)
---@field handle_upstream_error fun(request: number): waypost.ErrorAction?
---@field filter_origin_response fun(request: number): waypost.ResponseEdit?, string?, string?
---@field filter_cached_response fun(request: number, metadata?: string): waypost.ResponseEdit?
---@field find_certificate fun(name: string, cached_version?: string): string?, string?, string?

if
    ngx.config.subsystem ~= "http"
    or ngx.config.nginx_version < 1025005
    or not require("ngx.balancer").enable_keepalive
then
    error(
        "waypost: needs the http {} block of OpenResty 1.27.1 or later, "
            .. "or of nginx 1.25.5 or later with ngx_lua 0.10.28 or later",
        0
    )
end

local found = package.searchpath("libwaypost", package.cpath)
if not found then
    error("waypost: libwaypost.so is not in lua_package_cpath: " .. package.cpath, 0)
end

-- The loader identifies a library by the path that opened it. Following the link to the versioned
-- file lets a reload pick up a new version.
ffi.cdef 'char *waypost_realpath(const char *path, char *resolved) asm("realpath");'
local path = ffi.string(ffi.C.waypost_realpath(found, ffi.new("char[4096]")))

---@type waypost.Native
local native = assert(package.loadlib(path, "luaopen_waypost"))()
if native.version ~= VERSION then
    error(("waypost: %s is version %s, but the Lua is %s"):format(path, native.version, VERSION), 0)
end
ffi.cdef(native.declarations)
---@type any
local C = ffi.load(path)

local get_request = require("resty.core.base").get_request

--- The request's address, which identifies it to the library.
---@return number
local function get_request_id()
    return tonumber(ffi.cast("uintptr_t", get_request())) --[[@as number]]
end

return {
    get_request_id = get_request_id,
    VERSION = VERSION,
    native = native,
    C = C,
}
