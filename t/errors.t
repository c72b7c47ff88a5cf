# API errors: their status codes, precedence and messages.
use lib 't/lib';
use Waypost 'no_plan';
run_tests();

__DATA__

=== TEST 1: an unknown path or method is rejected before authentication
--- more_headers
--- request eval
['GET /v1/nothing', 'GET /v1/sites/a/b', 'GET /internal/link', 'POST /v1/sites', 'PUT /v1/sites/erp', 'DELETE /v1/sites/']
--- error_code eval
[404, 404, 404, 405, 405, 405]
--- response_headers eval
[('!Allow') x 3, 'Allow: GET, HEAD, PUT', 'Allow: GET, HEAD, PATCH, DELETE', 'Allow: GET, HEAD, PUT']
--- response_body_like eval
[('^\{"detail":"[^"]+"\}$') x 6]



=== TEST 2: a missing or wrong credential is 401, with the reason in the log only
--- raw_request eval
[map { "GET /v1/sites/none HTTP/1.0\r\nHost: localhost\r\n$_\r\n\r\n" }
 'X: none', 'Authorization: Bearer guess', 'Authorization: Basic sesame', 'Authorization: sesame']
--- error_code eval
[(401) x 4]
--- response_body eval
[(qq({"detail":"unauthorized"}\n)) x 4]
--- error_log
waypost: unauthorized: the 
--- no_error_log
guess
sesame
[error]



=== TEST 3: 401 is returned before the body is read, regardless of its size
--- raw_request eval
[map { "PUT /v1/sites HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer guess\r\nContent-Length: $_\r\n\r\n" } 20, 300 << 20]
--- shutdown: 1
--- error_code eval
[401, 401]
--- no_error_log
[crit]



=== TEST 4: a body over its limit is 413, and names the limit
--- raw_request eval
[map { "$_->[0] HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\nContent-Length: $_->[1]\r\n\r\n" }
 ['PATCH /v1/sites/erp', (1 << 20) + 1], ['PUT /v1/sites', (256 << 20) + 1]]
--- shutdown: 1
--- error_code eval
[413, 413]
--- response_body eval
[map { qq({"detail":"the limit for this body is $_ MiB"}\n) } 1, 256]
--- no_error_log
[crit]



=== TEST 5: an invalid body is 422, with the field path
--- request eval
[map { "PATCH /v1/sites/erp\n$_" } '{}', '{"address": "-", "port": 1}', '{"address": 5}', '{"address": ""}',
 '{"address": "example.com"}', '{"address": "::1"', '["::1"]', '']
--- error_code eval
[(422) x 8]
--- response_body_like eval
[map { qq(^\\{"detail":\\[\\{"type":"$_->[0]","loc":\\["body"$_->[1]\\],"msg":".+"\\}\\]\\}\$) }
 ['missing', ',"address"'], ['extra_forbidden', ',"port"'], ['type_error', ',"address"'],
 (['value_error', ',"address"']) x 2, (['json_invalid', '']) x 3]



=== TEST 6: an invalid name is 422, and so is "-" for a domain
--- request eval
[(map { qq(PATCH /v1/$_\n{"address": "::1"}) } 'sites/a.b', 'sites/a%2Fb', 'sites/' . 'a' x 64, 'domains/*.example.com'),
 'DELETE /v1/domains/a..b', qq(PATCH /v1/domains/example.com\n{"address": "-"})]
--- error_code eval
[(422) x 6]
--- response_body_like eval
[('"loc":\["path","name"\]') x 5, 'only a site']



=== TEST 7: reserved names are 409
--- request eval
[(map { qq(PATCH /v1/$_\n{"address": "::1"}) }
  qw(sites/proxy sites/PROXY-7 sites/edge sites/site-admin sites/a-vm-b-c domains/zone.test domains/a.b.zone.test)),
 'DELETE /v1/sites/proxy', qq(PUT /v1/sites\n{"a": "::1", "proxy": "::1"})]
--- error_code eval
[(409) x 9]
--- response_body_like eval
[('^\{"detail":"the (site|domain) .+ is reserved: .+"\}$') x 9]



=== TEST 8: one invalid entry fails the whole PUT, is named, and does not increment the generation
--- sites: {"existing": "::1"}
--- request eval
[(map { "PUT /v1/sites\n$_" } '{"a": "::1", "b": "nowhere"}', '{"a": "::1", "b": null}', '{"b": "::1", "B.": "::2"}',
  '{"b": "::1", "b": "::2"}', '{"proxy": "::1", "b": ""}', '{"b": "connector:none"}'),
 'GET /v1/sites']
--- error_code eval
[(422) x 5, 409, 200]
--- response_headers eval
[('!X-Atlas-Proxy-Generation') x 6, 'X-Atlas-Proxy-Generation: 1']
--- response_body_like eval
[('"loc":\["body","b"\]') x 5, 'connector:none, which does not exist', '^\{"existing":"::1"\}$']



=== TEST 9: a missing route is 404
--- request
GET /v1/domains/example.com
--- error_code: 404
--- response_body
{"detail":"there is no domain \"example.com\""}



=== TEST 10: a PUT with an empty name does not replace the map
--- sites: {"existing": "::1"}
--- request eval
[qq(PUT /v1/sites/\n{"address": "::1"}), 'GET /v1/sites/']
--- error_code eval
[404, 200]
--- response_body_like eval
['no name follows the slash', '^\{"existing":"::1"\}$']
