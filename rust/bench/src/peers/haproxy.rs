//! HAProxy, with a map from hosts to backends.

use std::process::Command;

use itertools::Itertools;

use super::{OriginPair, Server, TIMEOUT_MS};
use crate::fixture::{Route, SECURITY_HEADERS};
use crate::pki::Identity;

const COMMON_CONFIG: &str = r#"
global
    nbthread 1
    maxconn 8000
    log stdout format raw local0
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    http-reuse always
    default-server pool-purge-delay 60s
"#;

pub(super) const FRONTEND: &str = r#"
    log global
    log-format '{"time":"%tr","remote_addr":"%ci","host":"%[var(txn.host),json]","request":"%{+E}r","status":"%ST","bytes_sent":"%B","request_time":"%Ta","upstream_addr":"%si:%sp","upstream_status":"%ST","upstream_response_time":"%Td","upstream_header_time":"%Tr"}'
    option forwardfor
    http-request set-var(txn.host) req.hdr(host),host_only
    http-request set-header X-Real-IP %ci
    http-request set-header X-Waypost-Hops 1
"#;

pub(super) fn start_haproxy(server: Server, sections: &str) -> Server {
    let config = server.write("haproxy.cfg", format!("{COMMON_CONFIG}{sections}\n"));
    server.start(Command::new("haproxy").arg("-db").arg("-f").arg(config))
}

/// With `tls`, a TCP frontend reads the name first, as it must on a port shared with passthrough.
pub fn start_host_router(routes: &[Route], tls: Option<&Identity>) -> Server {
    let server = Server::new();
    let line = |route: &Route| format!("{} {}\n", route.host, route.origin);
    server.write("hosts.map", routes.iter().map(line).collect::<String>());
    let port = server.port;
    let front = match tls {
        None => format!(
            "frontend web
                bind 127.0.0.1:{port}
                http-request set-header X-Forwarded-Proto http"
        ),
        Some(identity) => {
            server.write("identity.pem", identity.to_pem());
            format!(
                "frontend split
                    mode tcp
                    bind 127.0.0.1:{port}
                    tcp-request inspect-delay 15s
                    tcp-request content accept if {{ req.ssl_hello_type 1 }}
                    use_backend zone if {{ req.ssl_sni -i -m end .{} }}
                backend zone
                    mode tcp
                    server web unix@web.sock send-proxy-v2
                frontend web
                    bind unix@web.sock accept-proxy ssl crt identity.pem
                    http-request set-header X-Forwarded-Proto https\n{}",
                waypost_e2e::ZONE,
                SECURITY_HEADERS
                    .map(|(name, value)| format!("http-response set-header {name} '{value}'\n"))
                    .concat()
            )
        }
    };
    let backends: String = (routes.iter().map(|route| route.origin).unique())
        .map(|origin| format!("backend {origin}\nserver only {origin}\n"))
        .collect();
    let backend_rule = "use_backend %[var(txn.host),map_str(hosts.map)]";
    start_haproxy(
        server,
        &format!("{front}{FRONTEND}{backend_rule}\n{backends}"),
    )
}

pub fn start_failover(OriginPair { primary, standby }: &OriginPair) -> Server {
    let server = Server::new();
    let sections = format!(
        "listen web
            bind 127.0.0.1:{}{FRONTEND}
            timeout connect {TIMEOUT_MS}ms
            timeout server {TIMEOUT_MS}ms
            retries 3
            retry-on all-retryable-errors
            option redispatch 1
            option httpchk
            default-server check inter 100ms fall 1 observe layer4 error-limit 1 on-error mark-down
            server primary {primary}
            server standby {standby} backup",
        server.port
    );
    start_haproxy(server, &sections)
}
