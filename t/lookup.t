# waypost.lookup, called from user-defined Lua.
use lib 't/lib';
use Waypost 'no_plan';
run_tests();

__DATA__

=== TEST 1: a custom balancer needs only lookup
--- sites: {"four": "127.0.0.2", "six": "[::1]:$PORT"}
--- http_config
    upstream custom {
        server 0.0.0.1;
        balancer_by_lua_block {
            local ip, port = require("resty.waypost").lookup(ngx.var.arg_host)
            assert(require("ngx.balancer").set_current_peer(ip, port))
        }
    }
--- config
    location /custom {
        proxy_pass http://custom;
    }
--- request eval
['GET /custom?host=four.zone.test', 'GET /custom?host=six.zone.test']
--- response_body_like eval
['^127.0.0.2 custom ', '^::1 custom ']



=== TEST 2: lookup returns an address and a port, or nil and a reason
--- sites: {"erp": "10.0.0.5:8080", "off": "-"}
--- domains: {"bücher.example": "[fdaa::5]:8443"}
--- config
    location /t {
        content_by_lua_block {
            local lookup = require("resty.waypost").lookup
            for _, host in ipairs({
                "erp.zone.test", "ERP.zone.test.:443", "xn--bcher-kva.example", "site-lpc8lqa.zone.test",
                "off.zone.test", "none.zone.test", "erp", "bücher.example", "\0\255", ("a"):rep(70000),
            }) do
                local ip, port = lookup(host)
                ngx.say(ip, " ", port == tonumber(ngx.var.server_port) and "HTTP" or port)
            end
            ngx.say(select(2, pcall(lookup)))
        }
    }
--- request
GET /t
--- response_body
10.0.0.5 8080
10.0.0.5 8080
[fdaa::5] HTTP
[fdaa:1:0:2::b] HTTP
nil site unavailable
nil site not found
nil domain not configured
nil domain not configured
nil domain not configured
nil domain not configured
waypost.lookup: the host must be a string, not nil



=== TEST 3: a loop of lookups becomes one compiled trace, and does not allocate
--- sites: {"erp": "10.0.0.5:8080"}
--- config
    location /t {
        content_by_lua_block {
            local lookup, util = require("resty.waypost").lookup, require("jit.util")
            local function run_lookups(count)
                local total = 0
                for _ = 1, count do
                    local ip, port = lookup("erp.zone.test")
                    total = total + #ip + port
                end
                return total
            end

            local events, through_lookup = {}, {}
            local function on_record(trace, func)
                through_lookup[trace] = through_lookup[trace] or func == lookup
            end
            local function on_trace(event, trace)
                if through_lookup[trace] and event ~= "start" then
                    events[#events + 1] = event == "stop" and util.traceinfo(trace).linktype or event
                end
            end
            jit.flush()
            jit.attach(on_record, "record")
            jit.attach(on_trace, "trace")
            run_lookups(1000)
            jit.attach(on_record)
            jit.attach(on_trace)
            -- lookup may become hot before the loop does, and be compiled as a separate trace.
            ngx.say((table.concat(events, " "):gsub("^return ", "")))

            collectgarbage("stop")
            local before = collectgarbage("count")
            ngx.say(run_lookups(100000))
            ngx.say(collectgarbage("count") - before < 16)
            collectgarbage("restart")
        }
    }
--- request
GET /t
--- response_body
loop
808800000
true
