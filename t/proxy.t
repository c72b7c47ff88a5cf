# Proxying of plain HTTP requests.
use lib 't/lib';
use Waypost 'no_plan';
workers(1);
run_tests();

__DATA__

=== TEST 1: sites and domains reach IPv4 and IPv6 origins, over pooled connections
--- sites: {"four": "127.0.0.2:$PORT", "six": "[::1]:$PORT"}
--- domains: {"example.com": "127.0.0.2", "six.example.com": "::1"}
--- request eval
[map { "GET http://$_/a?b" } qw(four.zone.test six.zone.test example.com six.example.com)]
--- response_body eval
["127.0.0.2 four.zone.test /a?b #1\n", "::1 six.zone.test /a?b #1\n",
 "127.0.0.2 example.com /a?b #2\n", "::1 six.example.com /a?b #2\n"]



=== TEST 2: a domain's port is for TLS, so plain HTTP ignores it
--- domains: {"example.com": "127.0.0.2:1"}
--- more_headers
Host: example.com
--- request
GET /
--- response_body
127.0.0.2 example.com / #1



=== TEST 3: a host is matched in its normalized form
--- sites: {"erp": "127.0.0.2"}
--- more_headers
Host: ERP.Zone.Test.:8080
--- request
GET /
--- response_body
127.0.0.2 erp.zone.test / #1



=== TEST 4: a host with no origin gets an error page
--- sites: {"erp": "127.0.0.2", "off": "-"}
--- request eval
[(map { "GET http://$_/" } qw(none.zone.test a.erp.zone.test erp zone.test)), "POST http://off.zone.test/\nbody"]
--- error_code eval
[404, 404, 404, 404, 503]
--- response_headers eval
[('Content-Type: text/html; charset=utf-8') x 5]
--- response_body_like eval
[('Site not found') x 2, ('Domain not configured') x 2, 'Site unavailable']



=== TEST 5: the API is not served by the proxy server block
--- more_headers
Host: edge.zone.test
Authorization: Bearer sesame
--- request
GET /v1/sites
--- error_code: 404
--- response_body_like: Site not found



=== TEST 6: an unreachable origin returns 502 and does not affect other sites
--- sites: {"dead": "127.0.0.3", "live": "127.0.0.2"}
--- request eval
["POST http://dead.zone.test/\nbody", 'GET http://live.zone.test/']
--- error_code eval
[502, 200]
--- response_body_like eval
['Site not responding', '^127.0.0.2 ']
--- no_error_log
[lua]



=== TEST 7: a user-defined location routes in the access phase, after a subrequest
--- sites: {"erp": "127.0.0.2"}
--- proxy_config
    location = /allowed { return 204; }
    location /custom {
        access_by_lua_block {
            assert(ngx.location.capture("/allowed").status == 204)
            require("resty.waypost").route()
        }
        proxy_pass http://waypost;
    }
--- request
GET http://erp.zone.test/custom
--- response_body
127.0.0.2 erp.zone.test /custom #1
