//! Caddy, from its JSON config.

use std::process::Command;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{OriginPair, Server, TIMEOUT_MS};
use crate::fixture::Route;

fn start_caddy(route: Value) -> Server {
    let server = Server::new();
    let delete = json!({ "filter": "delete" });
    let encoder = json!({
        "format": "filter",
        "wrap": { "format": "json" },
        "fields": { "request>headers": delete, "resp_headers": delete },
    });
    let config = json!({
        "admin": { "disabled": true, "config": { "persist": false } },
        "logging": { "logs": {
            "default": { "level": "ERROR", "exclude": ["http.log.access"] },
            "access": { "writer": { "output": "stdout" }, "encoder": encoder, "include": ["http.log.access"] },
        } },
        "apps": { "http": { "servers": { "web": {
            "listen": [format!("127.0.0.1:{}", server.port)],
            "automatic_https": { "disable": true },
            "logs": {},
            "routes": [route],
        } } } },
    });
    let config = server.write("caddy.json", config.to_string());
    server.start(Command::new("caddy").args(["run", "--config"]).arg(config))
}

fn build_reverse_proxy(upstreams: &[String], timeout_ms: u64) -> Value {
    let timeout = format!("{timeout_ms}ms");
    json!({
        "handler": "reverse_proxy",
        "upstreams": upstreams.iter().map(|dial| json!({ "dial": dial })).collect_vec(),
        "headers": { "request": { "set": {
            "X-Real-IP": ["{http.request.remote.host}"],
            "X-Waypost-Hops": ["1"],
        } } },
        "transport": {
            "protocol": "http",
            "compression": false,
            "dial_timeout": timeout,
            "response_header_timeout": timeout,
            "keep_alive": { "max_idle_conns_per_host": 256 },
        },
    })
}

/// Uses one matcher for all hosts, which Caddy binary-searches, and a map if their origins differ.
pub fn start_host_router(routes: &[Route]) -> Server {
    let handle = match routes.iter().map(|route| route.origin).all_equal_value() {
        Ok(origin) => json!([build_reverse_proxy(&[origin.to_string()], 60_000)]),
        Err(_) => {
            let mapping = |route: &Route| json!({ "input": route.host, "outputs": [route.origin] });
            let map = json!({
                "handler": "map",
                "source": "{http.request.host}",
                "destinations": ["{origin}"],
                "mappings": routes.iter().map(mapping).collect_vec(),
            });
            json!([map, build_reverse_proxy(&["{origin}".into()], 60_000)])
        }
    };
    let hosts = routes.iter().map(|route| &route.host).collect_vec();
    start_caddy(json!({ "match": [{ "host": hosts }], "handle": handle }))
}

pub fn start_failover(pair: &OriginPair) -> Server {
    let upstreams = [pair.primary, pair.standby].map(|origin| origin.to_string());
    let mut proxy = build_reverse_proxy(&upstreams, TIMEOUT_MS);
    proxy["load_balancing"] = json!({ "selection_policy": { "policy": "first" }, "retries": 3 });
    proxy["health_checks"] = json!({ "passive": { "fail_duration": "10s" } });
    start_caddy(json!({ "handle": [proxy] }))
}
