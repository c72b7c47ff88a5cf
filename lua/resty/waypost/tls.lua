-- Presents customers' certificates.

local lrucache = require "resty.lrucache"
local native = require("resty.waypost.library").native
local ssl = require "ngx.ssl"

local CACHE_ENTRIES_MAX = 10000

local certificate_cache = assert(lrucache.new(CACHE_ENTRIES_MAX))

local _M = {}

--- For ssl_certificate_by_lua. A name that has no certificate keeps the placeholder.
function _M.set_certificate()
    local name = (ssl.server_name() or ""):lower()
    local cached = certificate_cache:get(name)
    local version, chain, key = native.find_certificate(name, cached and cached.version)
    if not version then
        return certificate_cache:delete(name)
    end
    if chain and key then
        cached = {
            version = version,
            chain = assert(ssl.parse_pem_cert(chain)),
            key = assert(ssl.parse_pem_priv_key(key)),
        }
        certificate_cache:set(name, cached)
    end
    assert(ssl.clear_certs())
    assert(ssl.set_cert(cached.chain))
    assert(ssl.set_priv_key(cached.key))
end

return _M
