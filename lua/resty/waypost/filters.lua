-- The header and body filters of the cache's locations, and of those that may replace an error.

local library = require "resty.waypost.library"
local responses = require "resty.waypost.responses"

local C = library.C
local get_request = require("resty.core.base").get_request
local get_request_id = library.get_request_id
local native = library.native

local METADATA_TTL_SECONDS = 60

local _M = {}

---@param edit waypost.ResponseEdit?
local function apply_edit(edit)
    if not edit then
        return
    end
    responses.apply_head(edit)
    if edit.body then
        -- Otherwise a page with status 200 would be announced as a range, and sent whole.
        ngx.req.clear_header("Range")
        ngx.ctx.waypost_body = edit.body
    end
end

--- For header_filter_by_lua in a location that proxies to an origin, and in the cache fill.
function _M.filter_origin_response()
    if C.waypost_needs_origin_filter(get_request()) then
        local edit, key, metadata = native.filter_origin_response(get_request_id())
        apply_edit(edit)
        if key and metadata then
            ngx.shared.waypost:set(key, metadata, METADATA_TTL_SECONDS)
        end
    end
end

--- For header_filter_by_lua in front of the cache.
function _M.filter_cached_response()
    if C.waypost_is_plain_cache_hit(get_request()) then
        ngx.header["X-Cache-Status"] = "HIT"
        return
    end
    local key = ngx.var.request_id or ""
    local metadata = ngx.shared.waypost:get(key)
    if metadata then
        ngx.shared.waypost:delete(key)
    end
    return apply_edit(native.filter_cached_response(get_request_id(), metadata))
end

--- For body_filter_by_lua. It runs for every chunk, so it makes no call into the library.
function _M.filter_body()
    local body = ngx.ctx.waypost_body
    if body then
        ngx.arg[1], ngx.arg[2] = body, true
    end
end

return _M
