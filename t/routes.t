# Reading and writing sites and domains.
use lib 't/lib';
use Waypost 'no_plan';
run_tests();

__DATA__

=== TEST 1: a site is created, overwritten, read and deleted, and each write increments the generation
--- request eval
['GET /v1/sites',
 qq(PATCH /v1/sites/erp\n{"address": "10.0.0.5"}),
 qq(PATCH /v1/sites/erp\n{"address": "-"}),
 'GET /v1/sites/erp',
 'DELETE /v1/sites/erp',
 'DELETE /v1/sites/erp',
 'GET /v1/sites']
--- error_code eval
[200, 200, 200, 200, 204, 204, 200]
--- response_headers eval
[map { "X-Atlas-Proxy-Generation: $_" } 0, 1, 2, 2, 3, 4, 4]
--- response_body eval
["{}\n", qq({"site":"erp","address":"10.0.0.5"}\n), (qq({"site":"erp","address":"-"}\n)) x 2, '', '', "{}\n"]



=== TEST 2: domains share the generation with sites
--- sites: {"erp": "-"}
--- request eval
[qq(PATCH /v1/domains/www.example.com\n{"address": "[::1]:8443"}), 'GET /v1/domains', 'GET /v1/sites']
--- response_headers eval
[('X-Atlas-Proxy-Generation: 2') x 3]
--- response_body eval
[qq({"domain":"www.example.com","address":"[::1]:8443"}\n), qq({"www.example.com":"[::1]:8443"}\n), qq({"erp":"-"}\n)]



=== TEST 3: a PUT replaces the whole map, which reads back sorted, and {} empties it
--- sites: {"old": "10.0.0.1"}
--- request eval
[qq(PUT /v1/sites\n{"b": "10.0.0.2", "a": "10.0.0.1"}), 'GET /v1/sites', "PUT /v1/sites\n{}", 'GET /v1/sites']
--- response_body eval
[qq({"synced":true,"entries":2}\n), qq({"a":"10.0.0.1","b":"10.0.0.2"}\n), qq({"synced":true,"entries":0}\n), "{}\n"]



=== TEST 4: names and targets are stored in normalized form
--- request eval
[qq(PATCH /v1/sites/%20ERP.\n{"address": " FDAA:0:0::0B\\t"}),
 qq(PATCH /v1/domains/B%C3%BCcher.Example.COM./\n{"address": "[0::1]:0443"}),
 qq(PUT /v1/sites\n{"A": "::1", " a.": "0::1"}),
 'GET /v1/domains/xn--bcher-kva.example.com']
--- response_body eval
my $domain = qq({"domain":"xn--bcher-kva.example.com","address":"[::1]:443"}\n);
[qq({"site":"erp","address":"fdaa::b"}\n), $domain, qq({"synced":true,"entries":1}\n), $domain]



=== TEST 5: a body is parsed as JSON regardless of Content-Type, a byte order mark or CRLF
--- more_headers
Authorization: bEaReR sesame
Content-Type: application/x-www-form-urlencoded
--- request eval
qq(PATCH /v1/sites/erp\n\xEF\xBB\xBF{\r\n"address": "-"\r\n}\r\n)
--- response_body
{"site":"erp","address":"-"}



=== TEST 6: a chunked body is read
--- raw_request eval
"PATCH /v1/sites/erp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\nConnection: close\r\n"
. qq(Transfer-Encoding: chunked\r\n\r\n5\r\n{"add\r\na\r\nress":"-"}\r\n0\r\n\r\n)
--- response_body
{"site":"erp","address":"-"}



=== TEST 7: HEAD works wherever GET does
--- sites: {"erp": "-"}
--- request eval
[map { "HEAD $_" } qw(/v1/sites /v1/sites/erp /v1/sites/none /v1/cluster/status /docs /healthz /readyz)]
--- error_code eval
[200, 200, 404, 200, 200, 204, 204]
--- response_body eval
[('') x 7]



=== TEST 8: a node without [cluster] leads a cluster of one
--- sites: {"erp": "-"}
--- request
GET /v1/cluster/status
--- response_body_like chomp
^\{"node_id":"local","role":"leader","leader_id":"local","term":\d+,"generation":1,"members":1,"ready":true,"cluster_id":"\w{16}","digest":"\w{16}"



=== TEST 9: health endpoints need no credential
--- more_headers
--- request eval
['GET /healthz', 'GET /readyz']
--- error_code eval
[204, 204]
