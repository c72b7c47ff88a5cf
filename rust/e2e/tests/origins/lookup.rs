//! `waypost.lookup` on a route to a connector, from an operator's own balancer.

use std::fs;

use reqwest::blocking::RequestBuilder;
use serde_json::json;
use waypost_e2e::{Origin, Response, format_site_host};

use crate::support::*;

/// Adds a server that proxies through its own balancer, and returns its port.
fn add_custom_server(edge: &EdgeFixture) -> u16 {
    let (custom_address, conf) = (edge.allocate_address(), edge.resolve_path("nginx.conf"));
    let server = format!(
        r#"
        upstream own {{
            server {custom_address};
            balancer_by_lua_block {{
                local ip, port = require("resty.waypost").lookup(ngx.var.host)
                assert(require("ngx.balancer").set_current_peer(ip, port))
            }}
        }}
        server {{
            listen {custom_address};
            set_real_ip_from 127.0.0.1;
            location / {{ proxy_pass http://own; }}
            location /timer {{
                content_by_lua_block {{
                    local host, result = ngx.var.host
                    ngx.timer.at(0, function() result = select(2, require("resty.waypost").lookup(host)) end)
                    repeat ngx.sleep(0.001) until result
                    ngx.print(result)
                }}
            }}
            location /miss {{
                content_by_lua_block {{ ngx.print(select(2, require("resty.waypost").lookup(ngx.var.host))) }}
            }}
        }}"#
    );
    let text = fs::read_to_string(&conf).unwrap();
    let (before, after) = text.split_once("\nstream {").unwrap();
    let before = before.trim_end().strip_suffix('}').unwrap();
    fs::write(conf, format!("{before}{server}\n}}\nstream {{{after}")).unwrap();
    edge.reload();
    custom_address.port()
}

fn build_request(edge: &EdgeFixture, port: u16, path: &str) -> RequestBuilder {
    let host = format_site_host("shop");
    edge.client().get(format!("http://{host}:{port}{path}"))
}

#[test]
fn lookup_follows_an_applications_path_rules() {
    let edge = EdgeFixture::with_one_worker();
    let port = add_custom_server(&edge);
    let origins = ["web", "api"].map(|name| {
        let origin = Origin::start(name);
        edge.route_to_connector(name, [build_primary(origin.address)], json!({}));
        origin
    });
    let rules = json!([
        { "path_prefix": "/", "connector": "web" },
        { "path_prefix": "/api/", "connector": "api" },
        { "path_prefix": "/timer", "connector": "api" },
    ]);
    edge.put_resource("applications/shop", json!({ "rules": rules }));
    edge.set_site("shop", "application:shop").expect(200);
    let fetch = |path| Response::fetch(build_request(&edge, port, path)).expect(200);
    assert_eq!(fetch("/index.html").origin(), "web");
    assert_eq!(fetch("/api/orders?page=2").origin(), "api");
    // A timer has no request, so it gets the origin for `/`.
    assert_eq!(fetch("/timer").text, origins[0].address.port().to_string());
    let host = format_site_host("shop");
    let request = format!("GET /api/../miss HTTP/1.0\r\nHost: {host}\r\n\r\n");
    assert_eq!(Response::fetch_raw(port, request).text, "dot segments");
}

#[test]
fn lookup_with_ip_hash_gives_each_client_its_own_origin() {
    let edge = EdgeFixture::with_one_worker();
    let port = add_custom_server(&edge);
    let origins = ["a", "b"].map(Origin::start);
    let addresses = origins
        .each_ref()
        .map(|origin| build_primary(origin.address));
    edge.route_to_connector("shop", addresses, json!({ "method": "ip_hash" }));
    let list_origins = || -> Vec<String> {
        let get_origin = |client| {
            let request = build_request(&edge, port, "/");
            let response =
                Response::fetch(request.header("X-Real-IP", format!("192.0.2.{client}")));
            response.expect(200).origin().to_owned()
        };
        (1..=40).map(get_origin).collect()
    };
    let selected = list_origins();
    assert!(selected.contains(&"a".into()) && selected.contains(&"b".into()));
    assert_eq!(list_origins(), selected);
}

#[test]
fn lookup_rotates_among_the_addresses_that_are_up() {
    let edge = EdgeFixture::with_one_worker();
    let port = add_custom_server(&edge);
    let send_request = |path| Response::fetch(build_request(&edge, port, path)).expect(200);
    let get_origin_sequence = || -> String {
        (0..4)
            .map(|_| send_request("/").origin().to_owned())
            .collect()
    };

    let ([a, b], standby) = (
        ["a", "b"].map(|name| edge.start_origin(name)),
        Origin::start("s"),
    );
    let addresses = [
        build_primary(a.address),
        build_primary(b.address),
        build_backup(standby.address),
    ];
    let check = json!({ "health_check": { "interval": 0.05, "timeout": 30 } });
    edge.route_to_connector("shop", addresses, check);
    assert_eq!(get_origin_sequence(), "abab");
    edge.wait_for_open_requests("shop", &[0, 0, 0]);
    drop(a);
    edge.wait_for_states("shop", &["down", "up", "up"]);
    assert_eq!(get_origin_sequence(), "bbbb");
    drop(b);
    edge.wait_for_states("shop", &["down", "down", "up"]);
    assert_eq!(get_origin_sequence(), "ssss");

    let drained = merge_json(build_primary(standby.address), json!({ "active": false }));
    edge.route_to_connector("shop", [drained], json!({}));
    assert_eq!(send_request("/miss").text, "site unavailable");
}
