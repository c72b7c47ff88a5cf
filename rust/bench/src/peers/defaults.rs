//! nginx and HAProxy with their default timeouts, retries and buffering.

use std::net::SocketAddr;

use super::haproxy::{FRONTEND, start_haproxy};
use super::nginx::{KEEPALIVE_DIRECTIVES, start_nginx};
use super::{OriginPair, Server};
use crate::isolation::{BAD_HOST, BadTenant, CHECK_COUNT, CHECK_TIMEOUT_SECONDS, generate_names};

/// These undo the tuning that the other benchmarks share.
const NGINX_DEFAULTS: &str = "proxy_buffering on; proxy_request_buffering on;";
const HAPROXY_DEFAULTS: &str = "http-reuse safe\ndefault-server pool-purge-delay 5s";

/// Starts an origin that reads each request and never responds.
pub fn start_unresponsive_origin() -> Server {
    let server = Server::new();
    let http = format!(
        "server {{
            listen 127.0.0.1:{} backlog=4096; access_log off; lua_check_client_abort on;
            location / {{ content_by_lua_block {{ ngx.sleep(3600) }} }}
        }}",
        server.port
    );
    start_nginx(server, &http, "")
}

pub fn start_nginx_pair(OriginPair { primary, standby }: &OriginPair) -> Server {
    let server = Server::new();
    let http = format!(
        "upstream pair {{ server {primary}; server {standby} backup; {KEEPALIVE_DIRECTIVES} }}
        server {{ listen 127.0.0.1:{}; {NGINX_DEFAULTS} location / {{ proxy_pass http://pair; }} }}",
        server.port
    );
    start_nginx(server, &http, "")
}

/// HAProxy uses a backup only after a check fails, so it has its default check, a TCP connection.
pub fn start_haproxy_pair(OriginPair { primary, standby }: &OriginPair) -> Server {
    let server = Server::new();
    let sections = format!(
        "listen web
            bind 127.0.0.1:{}{FRONTEND}{HAPROXY_DEFAULTS}
            server primary {primary} check
            server standby {standby} check backup",
        server.port
    );
    start_haproxy(server, &sections)
}

/// Routes [`BAD_HOST`] to the bad tenant's address, and every other host to `good_origin`.
pub fn start_nginx_tenants(
    good_origin: SocketAddr,
    bad_tenant: Option<(BadTenant, SocketAddr)>,
) -> Server {
    let server = Server::new();
    let format_tenant = |name: &str, origin: SocketAddr, directives: &str| {
        format!(
            "upstream {name} {{ server {origin}; {KEEPALIVE_DIRECTIVES} }}
            server {{
                listen 127.0.0.1:{}; server_name {name}; {NGINX_DEFAULTS} {directives}
                location / {{ proxy_pass http://{name}; }}
            }}",
            server.port
        )
    };
    let bad_config = match bad_tenant {
        None => String::new(),
        Some((BadTenant::UnresponsiveAddress, origin)) => format_tenant(BAD_HOST, origin, ""),
        Some((BadTenant::UnresponsiveCachedOrigin, origin)) => {
            format_tenant(BAD_HOST, origin, "proxy_cache cache; proxy_cache_valid 1h;")
                + "proxy_cache_path cache keys_zone=cache:32m;"
        }
        Some(_) => unreachable!("this nginx has no health checks or background lookups"),
    };
    let http = format_tenant("good", good_origin, "") + &bad_config;
    start_nginx(server, &http, "")
}

/// Like [`start_nginx_tenants`].
pub fn start_haproxy_tenants(
    good_origin: SocketAddr,
    bad_tenant: Option<(BadTenant, SocketAddr)>,
) -> Server {
    let server = Server::new();
    let bad_config = match bad_tenant {
        None => String::new(),
        Some((BadTenant::UnresponsiveAddress, origin)) => format!("server only {origin}"),
        Some((BadTenant::UnresponsiveCachedOrigin, origin)) => format!(
            "http-request cache-use pages
            http-response cache-store pages
            server only {origin}
            cache pages
                total-max-size 32"
        ),
        // Without `timeout check`, the interval is also the check's timeout.
        Some((BadTenant::BlackholedChecks, origin)) => format!(
            "option httpchk
            server-template s {CHECK_COUNT} {origin} check inter {CHECK_TIMEOUT_SECONDS}s"
        ),
        Some((BadTenant::UnresolvableNames, dns_server)) => {
            let port = good_origin.port();
            let servers: String = generate_names()
                .map(|name| format!("server {name} {name}:{port} resolvers dns init-addr none\n"))
                .collect();
            format!("{servers}resolvers dns\nnameserver only {dns_server}")
        }
    };
    let sections = format!(
        "global
            max-spread-checks 2s
        listen web
            bind 127.0.0.1:{}{FRONTEND}{HAPROXY_DEFAULTS}
            use_backend bad if {{ var(txn.host) -m str {BAD_HOST} }}
            server only {good_origin}
        backend bad
            {HAPROXY_DEFAULTS}
            {bad_config}",
        server.port
    );
    start_haproxy(server, &sections)
}
