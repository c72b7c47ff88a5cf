//! Traefik, from its file provider.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Map, Value, json};

use super::{OriginPair, Server, TIMEOUT_MS};
use crate::fixture::Route;

/// Enables `fastProxy` only if `timeout_ms` is `None`, because it ignores the response timeout.
fn start_traefik(routers: Value, services: Value, timeout_ms: Option<u64>) -> Server {
    let server = Server::new();
    let timeout = format!("{}ms", timeout_ms.unwrap_or(60_000));
    let http = json!({
        "routers": routers,
        "services": services,
        "middlewares": { "hops": { "headers": { "customRequestHeaders": { "X-Waypost-Hops": "1" } } } },
        "serversTransports": { "pool": {
            "maxIdleConnsPerHost": 256,
            "forwardingTimeouts": { "dialTimeout": timeout, "responseHeaderTimeout": timeout },
        } },
    });
    let logged = "StartUTC ClientHost RequestHost RequestMethod RequestPath RequestProtocol \
        DownstreamStatus DownstreamContentSize Duration ServiceAddr OriginStatus OriginDuration";
    let logged: Value = logged.split(' ').map(|field| (field, "keep")).collect();
    // JSON is YAML.
    let routes = server.write("routes.yml", json!({ "http": http }).to_string());
    let mut config = json!({
        "global": { "checkNewVersion": false, "sendAnonymousUsage": false },
        "entryPoints": { "web": { "address": format!("127.0.0.1:{}", server.port) } },
        "providers": { "file": { "filename": routes, "watch": false } },
        "log": { "level": "ERROR", "filePath": server.path("error.log") },
        "accessLog": { "format": "json", "fields": { "defaultMode": "drop", "names": logged } },
    });
    if timeout_ms.is_none() {
        config["experimental"] = json!({ "fastProxy": {} });
    }
    let config = server.write("traefik.yml", config.to_string());
    server.start(Command::new("traefik").arg("--configFile").arg(config))
}

fn build_router(rule: &str, service: &str) -> Value {
    json!({ "rule": rule, "service": service, "middlewares": ["hops"] })
}

fn build_service(origin: SocketAddr) -> Value {
    let servers = json!([{ "url": format!("http://{origin}") }]);
    json!({ "loadBalancer": { "servers": servers, "serversTransport": "pool" } })
}

pub fn start_host_router(routes: &[Route]) -> Server {
    let (mut routers, mut services) = (Map::new(), Map::new());
    for (n, Route { host, origin }) in routes.iter().enumerate() {
        let name = origin.ip().to_string().replace('.', "-");
        routers.insert(
            format!("r{n}"),
            build_router(&format!("Host(`{host}`)"), &name),
        );
        services.insert(name, build_service(*origin));
    }
    start_traefik(routers.into(), services.into(), None)
}

/// Traefik's best case, because it matches routers sequentially.
pub fn start_catch_all(origin: SocketAddr) -> Server {
    let routers = json!({ "all": build_router("PathPrefix(`/`)", "only") });
    start_traefik(routers, json!({ "only": build_service(origin) }), None)
}

pub fn start_failover(pair: &OriginPair) -> Server {
    let mut primary = build_service(pair.primary);
    primary["loadBalancer"]["healthCheck"] =
        json!({ "path": "/", "interval": "100ms", "timeout": "100ms" });
    let errors = json!({ "status": ["500-504"] });
    let services = json!({
        "pair": { "failover": { "service": "primary", "fallback": "standby", "errors": errors } },
        "primary": primary,
        "standby": build_service(pair.standby),
    });
    let routers = json!({ "all": build_router("PathPrefix(`/`)", "pair") });
    start_traefik(routers, services, Some(TIMEOUT_MS))
}
