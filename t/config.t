# Config file validation in nginx's master process.
use lib 't/lib';
use Waypost 'no_plan';
run_tests();

__DATA__

=== TEST 1: an invalid value aborts startup, and the error names its key and line
--- toml
waypost.http_port = "eighty"
--- must_die
--- error_log
config.toml: line 11: waypost.http_port: wrong type or value: expected a number from 1 to 65535



=== TEST 2: an unknown key logs a warning that suggests the nearest key
--- toml
auth.jwks_ulr = "https://example.com/"
--- request
GET /readyz
--- error_code: 204
--- error_log
line 11: auth.jwks_ulr: unknown key, ignored; the nearest is auth.jwks_url



=== TEST 3: a file that the config names must be usable
--- toml
waypost.extra_ca_file = "/nowhere/ca.pem"
--- must_die
--- error_log
waypost.extra_ca_file: cannot use /nowhere/ca.pem



=== TEST 4: an nginx whose structures fail the self-test does not start
--- before_init
-- The library finds nginx's version at a known offset of ngx_module_t.
ngx.config.nginx_version = ngx.config.nginx_version + 1
--- must_die
--- error_log
this build of nginx is not supported: its ngx_module_t is not as Waypost expects



=== TEST 5: a worker whose request fails the self-test installs no hook
--- before_init
local ffi = require "ffi"
local library = require "resty.waypost.library"
package.loaded.zeroed_request = ffi.new("uint64_t[512]")
library.get_request_id = function()
    return tonumber(ffi.cast("uintptr_t", package.loaded.zeroed_request))
end
--- config
location = /alive { return 204; }
--- request
GET /alive
--- error_code: 204
--- error_log
this build of nginx is not supported: its ngx_http_request_t is not as Waypost expects
--- no_error_log
[crit]
[alert]
