-- Carries API requests to the owner and its responses back. Rust decides what each one means.

local library = require "resty.waypost.library"

local native = library.native

local CHUNK_BYTES = 65536
local YIELD_BYTES = 8 * CHUNK_BYTES
local CHUNK_TIMEOUT_MS = 30000
local POOL_IDLE_MS = 60000
local POOL_SIZE = 256
local BACKOFF_SECONDS_MIN = 0.001
local BACKOFF_SECONDS_MAX = 0.016
local CONTINUE = "^100\t"
local CONDITIONAL_HEADERS = { "if-match", "if-none-match", "if-unmodified-since" }

local owner_address = ""
local reload_id = ""
---@type string?
local private_links_socket

local _M = {}

---@param setup waypost.Setup
function _M.configure(setup)
    owner_address = "unix:" .. setup.owner_socket
    reload_id = setup.reload_id
    private_links_socket = setup.private_links_socket
end

--- Sets the status and headers from a response's head, and returns its body's length, or -1.
---@param head string
---@return integer
local function set_head(head)
    local status, length, warning, headers = head:match("^(%d+)\t(%-?%d+)\t([^\t]*)(.*)")
    ngx.status = tonumber(status) --[[@as integer]]
    -- If the body is unread, nginx would send "100 Continue" after this response.
    if ngx.var.http_expect then
        ngx.req.clear_header("Expect")
    end
    if warning ~= "" then
        ngx.log(ngx.WARN, "waypost: ", warning)
    end
    for name, value in tostring(headers):gmatch("\t([^\t]+)\t([^\t]*)") do
        ngx.header[name] = value
    end
    return tonumber(length) --[[@as integer]]
end

---@param head string
---@param body string
local function send_response(head, body)
    if set_head(head) > 0 then
        ngx.print(body)
    end
end

--- Sends the request until an owner responds or it times out. A write may be sent twice, since
--- its id ensures that it is applied once.
---@param api_request waypost.ApiRequest
---@return ngx.tcp? socket
---@return string head
local function send_request(api_request)
    local backoff = BACKOFF_SECONDS_MIN
    while true do
        local frame, timeout_ms, is_listening, fallback_socket = api_request:encode_frame()
        if not frame then
            return nil, ""
        end
        if is_listening then
            local socket = ngx.socket.tcp()
            socket:settimeout(timeout_ms)
            local address = fallback_socket and "unix:" .. fallback_socket or owner_address
            local head = socket:connect(address) and socket:send(frame) and socket:receive()
            if head then
                return socket, head
            end
            socket:close()
        end
        ngx.sleep(backoff)
        backoff = math.min(backoff * 2, BACKOFF_SECONDS_MAX)
    end
end

--- Relays a response of unknown length, in which each chunk follows its own length.
---@param socket ngx.tcp
local function relay_stream(socket)
    socket:settimeout(CHUNK_TIMEOUT_MS)
    local bytes_since_yield = 0
    local is_endless = ngx.header["Content-Type"] == "text/event-stream"
    while not (is_endless and ngx.worker.exiting()) do
        local line = socket:receive()
        if line == "end" then
            break
        end
        local length = tonumber(line) --[[@as integer?]]
        local chunk = length and socket:receive(length)
        if not chunk or (chunk ~= "" and not (ngx.print(chunk) and ngx.flush(true))) then
            socket:close()
            return ngx.exit(ngx.ERROR)
        end
        bytes_since_yield = bytes_since_yield + #chunk
        if bytes_since_yield > YIELD_BYTES then
            bytes_since_yield = 0
            ngx.sleep(BACKOFF_SECONDS_MIN)
        end
    end
    socket:close()
end

--- Relays a response in chunks, so that a large map neither blocks the worker nor fills memory.
---@param api_request waypost.ApiRequest
---@param socket ngx.tcp?
---@param head string
local function relay_response(api_request, socket, head)
    if not socket then
        send_response(api_request:encode_timeout_response())
        return api_request:finish(ngx.status)
    end
    local remaining = set_head(head)
    api_request:finish(ngx.status)
    if remaining < 0 then
        return relay_stream(socket)
    end
    while remaining > 0 do
        local chunk = socket:receive(math.min(remaining, CHUNK_BYTES))
        if not chunk or not ngx.print(chunk) then
            socket:close()
            return ngx.exit(ngx.ERROR)
        end
        remaining = remaining - #chunk
        if remaining > 0 then
            socket:settimeout(CHUNK_TIMEOUT_MS)
            ngx.flush(true)
            -- If neither side ever blocked, nothing else in this worker would run.
            if remaining % YIELD_BYTES < CHUNK_BYTES then
                ngx.sleep(BACKOFF_SECONDS_MIN)
            end
        end
    end
    socket:setkeepalive(POOL_IDLE_MS, POOL_SIZE)
end

---@param content_length number?
local function serve_request(content_length)
    local api_request, has_body, needs_preauthorization =
        native.begin_api_request(library.get_request_id(), content_length)
    -- nginx would evaluate these against the response, and send 412 for a write that was applied.
    for _, name in ipairs(CONDITIONAL_HEADERS) do
        ngx.req.clear_header(name)
    end
    if not api_request then
        local head, body = has_body, needs_preauthorization
        return send_response(assert(head, "waypost: waypost.init_worker() has not run"), body)
    end
    if needs_preauthorization then
        local socket, head = send_request(api_request)
        if not socket or not head:find(CONTINUE) then
            return relay_response(api_request, socket, head)
        end
        socket:setkeepalive(POOL_IDLE_MS, POOL_SIZE)
    end
    if has_body then
        native.protect_body(library.get_request_id())
        ngx.req.read_body()
        api_request:set_body(ngx.req.get_body_data(), ngx.req.get_body_file())
    else
        api_request:set_body()
    end
    return relay_response(api_request, send_request(api_request))
end

--- For content_by_lua.
function _M.serve()
    return serve_request(tonumber(ngx.var.http_content_length))
end

--- For a request that nginx has rejected, since an invalid credential must get 401 and not 413.
function _M.serve_rejected()
    return serve_request(math.huge)
end

--- For access_by_lua, before a peer's request is passed to the owner.
function _M.prepare_peer_request()
    ngx.req.set_header("X-Waypost-Reload", reload_id)
    if private_links_socket then
        ngx.var.waypost_links_socket = private_links_socket
    end
end

return _M
