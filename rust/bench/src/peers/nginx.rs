//! nginx without Waypost: origins, static upstreams, and Atlas's routing method.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use itertools::Itertools;

use super::{OriginPair, Server, TIMEOUT_MS};
use crate::comparison::LOAD_CORE;
use crate::fixture::{self, Route, SECURITY_HEADERS};
use crate::pki::Identity;

pub const LARGE_BYTES: usize = 1 << 20;
pub(super) const KEEPALIVE_DIRECTIVES: &str = "keepalive 256; keepalive_requests 10000;";

/// Starts the same nginx build that runs Waypost.
pub(super) fn start_nginx(server: Server, http: &str, stream: &str) -> Server {
    let default = || waypost_e2e::get_repository_root().join("target/runtime");
    let runtime = std::env::var_os("WAYPOST_RUNTIME").map_or_else(default, PathBuf::from);
    let read = |name| fs::read_to_string(runtime.join(name)).unwrap();
    let conf = format!(
        "{modules}
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections 16384; }}
        http {{ lua_package_path \"{lua_path};\"; {shared} {http} }}
        stream {{ {stream} }}",
        modules = read("modules.conf"),
        lua_path = read("lua-path").trim(),
        shared = include_str!("nginx.conf"),
    );
    let mut command = Command::new(runtime.join("nginx"));
    command.arg("-p").arg(server.path(""));
    command.arg("-c").arg(server.write("nginx.conf", conf));
    server.start(&mut command)
}

fn build_certificate_directives(server: &Server, identity: &Identity) -> String {
    let pem = server.write("identity.pem", identity.to_pem());
    format!("ssl_certificate {pem:?}; ssl_certificate_key {pem:?};")
}

fn build_zone_directives(server: &Server, identity: &Identity) -> String {
    let header = |(name, value)| format!("add_header {name} '{value}' always;");
    build_certificate_directives(server, identity) + &SECURITY_HEADERS.map(header).concat()
}

/// Starts an origin that responds with its address and the host in about 512 bytes, and at
/// `/headers` with the headers that the proxy added. With `tls`, it expects the PROXY protocol,
/// like an origin behind passthrough.
pub fn start_origin(ips: &[IpAddr], tls: Option<&Identity>) -> Server {
    let server = Server::new();
    let (port, padding) = (server.port, "x".repeat(470));
    let options = tls.map_or("", |_| "ssl proxy_protocol");
    let listen: String = (ips.iter().chain([&fixture::LOOPBACK]).unique())
        .map(|ip| format!("listen {ip}:{port} backlog=4096 {options};\n"))
        .collect();
    let certificate = tls.map_or(String::new(), |tls| {
        build_certificate_directives(&server, tls)
    });
    server.write("large", "x".repeat(LARGE_BYTES));
    let http = format!(
        "server {{
            {listen} {certificate} access_log off; keepalive_requests 1000000;
            location / {{ return 200 '$server_addr $host {padding}'; }}
            location = /large {{ root .; }}
            location = /headers {{
                return 200 '$http_x_real_ip $http_x_forwarded_for $http_x_forwarded_proto $http_x_waypost_hops';
            }}
        }}"
    );
    start_nginx(server, &http, "")
}

/// Like [`start_origin`], pinned to `LOAD_CORE`.
pub fn start_pinned_origin(ips: &[IpAddr], tls: Option<&Identity>) -> Server {
    let server = start_origin(ips, tls);
    fixture::pin_process(server.pid(), LOAD_CORE);
    server
}

/// The upper bound for a router in nginx: every route is in the config, and no Lua runs.
pub fn start_static(routes: &[Route]) -> Server {
    let server = Server::new();
    let by_origin = routes.iter().into_group_map_by(|route| route.origin);
    let block = |(n, (origin, routes)): (usize, (SocketAddr, Vec<&Route>))| {
        let names = routes.iter().map(|route| &route.host).join("\n");
        format!(
            "upstream u{n} {{ server {origin}; {KEEPALIVE_DIRECTIVES} }}
            server {{ listen 127.0.0.1:{}; server_name {names}; location / {{ proxy_pass http://u{n}; }} }}",
            server.port
        )
    };
    let http: String = by_origin.into_iter().enumerate().map(block).collect();
    start_nginx(server, &http, "")
}

/// The upper bound for HTTPS: one origin and a dedicated port.
pub fn start_static_tls(origin: SocketAddr, identity: &Identity) -> Server {
    let server = Server::new();
    let http = format!(
        "upstream only {{ server {origin}; {KEEPALIVE_DIRECTIVES} }}
        server {{ listen 127.0.0.1:{} ssl; {} location / {{ proxy_pass http://only; }} }}",
        server.port,
        build_zone_directives(&server, identity)
    );
    start_nginx(server, &http, "")
}

/// A shared dict and `proxy_pass $variable`, which has no pool. With `tls`, the stream module reads
/// the name and makes a second connection to `http {}` over loopback.
pub fn start_shared_dict(routes: &[Route], tls: Option<&Identity>) -> Server {
    let server = Server::new();
    let line = |route: &Route| format!("{} {}\n", route.host, route.origin);
    let file = server.write("routes", routes.iter().map(line).collect::<String>());
    let (port, inner_port) = (server.port, server.port + 1);
    let (listen, stream) = match tls {
        None => (format!("listen 127.0.0.1:{port};"), String::new()),
        Some(identity) => (
            format!(
                "listen 127.0.0.1:{inner_port} ssl proxy_protocol; {}
                set_real_ip_from 127.0.0.1; real_ip_header proxy_protocol;",
                build_zone_directives(&server, identity)
            ),
            format!(
                "map $ssl_preread_server_name $next {{ hostnames; .{} 127.0.0.1:{inner_port}; }}
                server {{ listen 127.0.0.1:{port}; ssl_preread on; proxy_protocol on; proxy_pass $next; }}",
                waypost_e2e::ZONE
            ),
        ),
    };
    let http = format!(
        "lua_shared_dict routes 16m;
        init_by_lua_block {{
            for line in io.lines({file:?}) do assert(ngx.shared.routes:set(line:match('(%S+) (%S+)'))) end
        }}
        server {{
            {listen}
            location / {{
                set $origin '';
                access_by_lua_block {{ ngx.var.origin = ngx.shared.routes:get(ngx.var.host) }}
                proxy_pass http://$origin;
            }}
        }}"
    );
    start_nginx(server, &http, &stream)
}

/// Sends every connection to one origin, without reading its name.
pub fn start_stream_proxy(origin: SocketAddr) -> Server {
    let server = Server::new();
    let stream = format!(
        "server {{
            listen 127.0.0.1:{}; proxy_pass {origin};
            proxy_protocol on; proxy_half_close on; proxy_buffer_size 64k;
        }}",
        server.port
    );
    start_nginx(server, "", &stream)
}

pub fn start_failover(OriginPair { primary, standby }: &OriginPair) -> Server {
    let server = Server::new();
    let http = format!(
        "upstream pair {{ server {primary}; server {standby} backup; {KEEPALIVE_DIRECTIVES} }}
        server {{
            listen 127.0.0.1:{} backlog=4096;
            proxy_connect_timeout {TIMEOUT_MS}ms; proxy_read_timeout {TIMEOUT_MS}ms;
            location / {{ proxy_pass http://pair; }}
        }}",
        server.port
    );
    start_nginx(server, &http, "")
}

pub fn start_caching_proxy(origin: SocketAddr) -> Server {
    let server = Server::new();
    let http = format!(
        "proxy_cache_path cache levels=1:2 keys_zone=cache:32m use_temp_path=off;
        server {{
            listen 127.0.0.1:{};
            proxy_buffering on; proxy_cache cache; proxy_cache_key $host$request_uri; proxy_cache_valid 1h;
            add_header X-Cache-Status $upstream_cache_status;
            location / {{ proxy_pass http://{origin}; }}
        }}",
        server.port
    );
    start_nginx(server, &http, "")
}
