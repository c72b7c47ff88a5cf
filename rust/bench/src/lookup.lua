-- Times lookups inside a worker, from compiled Lua.

local ffi = require "ffi"
local C = require("resty.waypost.library").C
local lookup = require("resty.waypost").lookup

local dict = ngx.shared.routes

local BATCH_SIZE = 1000
local LOOKUP_COUNT = 200000

ffi.cdef "void *malloc(size_t); void free(void *);"

-- The hosts, one per line in random order. They are allocated with malloc, because on the Lua heap
-- they would delay garbage collection and slow string interning, unlike in a real worker.
---@type any, any
local text, starts
local count = 0
---@type any
local output = ffi.new("WaypostOutput")
local batch = {}
local next_host = 0

local _M = {}

function _M.get_worker_id()
    return ngx.worker.id()
end

-- Loads the routes in `path` into the shared dict. Returns its bytes per route.
function _M.fill_dict(path)
    dict:flush_all()
    dict:flush_expired()
    local free, routes = dict:free_space(), 0
    for line in io.lines(path) do
        assert(dict:safe_set(line:match("(%S+) (%S+)")))
        routes = routes + 1
    end
    return (free - dict:free_space()) / routes
end

function _M.load_hosts(path)
    local file = assert(io.open(path))
    local lines = file:read("*a")
    file:close()
    ffi.C.free(text)
    ffi.C.free(starts)
    text = ffi.cast("char *", ffi.C.malloc(#lines + 1))
    ffi.copy(text, lines)
    starts = ffi.cast("uint32_t *", ffi.C.malloc(4 * (select(2, lines:gsub("\n", "")) + 1)))
    starts[0], count = 0, 0
    for start in lines:gmatch("\n()") do
        count = count + 1
        starts[count] = start - 1
    end
    -- The workers start at different offsets, so that one does not warm the CPU cache for the
    -- other.
    next_host = ngx.worker.id() * math.floor(count / 2)
    return count
end

-- Creates the next batch of host strings outside the timed section, as reading ngx.var would.
local function refill_batch()
    for i = 1, BATCH_SIZE do
        next_host = (next_host + 1) % count
        local start = starts[next_host]
        batch[i] = ffi.string(text + start, starts[next_host + 1] - 1 - start)
    end
end

local loops = {
    -- The request path: the address is passed to nginx as a pointer.
    request = function()
        for i = 1, BATCH_SIZE do
            local host = batch[i]
            assert(
                C.waypost_lookup(host, #host, nil, output) == 0
                    and output.host[output.host_length - 1] == 93
            )
        end
    end,
    lookup = function()
        for i = 1, BATCH_SIZE do
            assert(lookup(batch[i]):byte(-1) == 93)
        end
    end,
    dict = function()
        for i = 1, BATCH_SIZE do
            assert(dict:get(batch[i]):byte(-1) == 93)
        end
    end,
}

-- Returns the fraction of a batch for which the route table and the shared dict agree.
function _M.compare_results()
    refill_batch()
    local match_count = 0
    for i = 1, BATCH_SIZE do
        match_count = match_count + (lookup(batch[i]) == dict:get(batch[i]) and 1 or 0)
    end
    return match_count / BATCH_SIZE
end

-- Returns the CPU time per lookup, in ns.
function _M.measure_time(method)
    local seconds = 0
    collectgarbage()
    for _ = 1, LOOKUP_COUNT / BATCH_SIZE do
        refill_batch()
        local start = os.clock()
        loops[method]()
        seconds = seconds + os.clock() - start
    end
    return seconds * 1e9 / LOOKUP_COUNT
end

-- Returns the bytes allocated per lookup, after 10 warm-up batches.
function _M.measure_allocation(method)
    collectgarbage()
    collectgarbage("stop")
    local kib = 0
    for pass = 1, 20 do
        refill_batch()
        local before = collectgarbage("count")
        loops[method]()
        kib = kib + (pass > 10 and collectgarbage("count") - before or 0)
    end
    collectgarbage("restart")
    return kib * 1024 / (10 * BATCH_SIZE)
end

return _M
