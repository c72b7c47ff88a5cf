-- Applies the library's edits to a response, and sends the responses that it generates.

local library = require "resty.waypost.library"

local C = library.C
local get_request = require("resty.core.base").get_request
local native = library.native

local _M = {}

---@type table<string, waypost.ResponseEdit?>
local built_in_pages = {}

---@param setup waypost.Setup
function _M.configure(setup)
    built_in_pages = setup.pages
end

--- Sets the status and the headers, but not the body.
---@param edit waypost.ResponseEdit
function _M.apply_head(edit)
    if edit.status then
        ngx.status = edit.status
    end
    for i = 1, #edit, 2 do
        local value = edit[i + 1]
        ngx.header[edit[i]] = value ~= "" and value or nil
    end
    if edit.is_error_page then
        C.waypost_mark_error_page(get_request())
    end
end

---@param response waypost.ResponseEdit
local function send_response(response)
    _M.apply_head(response)
    ngx.print(response.body)
    return ngx.exit(ngx.HTTP_OK)
end

--- Ends the request with a built-in page.
---@param name string
function _M.send_built_in_page(name)
    local page = built_in_pages[name]
    return send_response(assert(page, "waypost: no such page; was waypost.init() called?"))
end

--- For content_by_lua, when no origin has responded.
function _M.handle_upstream_error()
    local action = native.handle_upstream_error(library.get_request_id())
    if type(action) == "string" then
        return ngx.exec(action)
    elseif action then
        return send_response(action)
    end
    return _M.send_built_in_page("bad-gateway")
end

return _M
