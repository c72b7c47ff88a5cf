//! What happens to a request or a stream session before nginx's first phase: the client's address is
//! resolved, and the size of the request head is checked.

use std::net::SocketAddr;

use waypost_config::Socket;
use waypost_proxy::RequestState;
use waypost_proxy::request::ServerKind;
use waypost_proxy::request::headers::check_request_head_size;

use super::connection::Connection;
use super::{Request, with_request_state};
use crate::worker::{Worker, with_worker};

/// Whether anything may name a client other than the connection's peer.
#[inline]
fn may_be_proxied(worker: &Worker, request: Request) -> bool {
    !worker.trusted_proxies.is_empty() || request.with_connection(Connection::has_proxy_header)
}

/// The source in the connection's PROXY protocol header, if its sender is trusted.
fn read_trusted_source(
    worker: &Worker,
    connection: &Connection,
    is_own_server: bool,
) -> Option<SocketAddr> {
    let ([source, _], config) = (connection.read_proxy_header()?, &worker.setup.config.local);
    let is_trusted = match connection.peer_address() {
        // Only the relay connects to a unix listener of Waypost's with this header.
        None => is_own_server,
        Some(peer) => {
            config.accept_proxy_protocol
                && connection.listener_port()? == config.http_port.get()
                && worker.trusted_proxies.contains(peer.ip())
        }
    };
    is_trusted.then_some(source)
}

/// Applies the PROXY protocol header, and in Waypost's own servers a trusted proxy's HTTP headers.
/// Returns whether the HTTP peer is a trusted proxy.
fn resolve_client(worker: &Worker, request: Request, is_own_server: bool) -> bool {
    let (socket_peer, source) = request.with_connection(|connection| {
        (
            connection.peer_address(),
            read_trusted_source(worker, connection, is_own_server),
        )
    });
    let mut client = source.or(socket_peer);
    let proxies = &worker.trusted_proxies;
    let proxy = client
        .map(|peer| peer.ip())
        .filter(|&ip| is_own_server && proxies.contains(ip));
    if let Some(proxy) = proxy {
        let address = proxies.resolve_client(&request, proxy);
        client = client
            .filter(|_| address == proxy)
            .or(Some((address, 0).into()));
    }
    if let Some(client) = client.filter(|_| client != socket_peer) {
        request.set_client_address(client);
    }
    proxy.is_some()
}

/// For a request that Waypost serves. Later calls do nothing.
#[inline]
pub fn resolve_client_once(worker: &Worker, request: Request, state: &mut RequestState) {
    if state.is_from_trusted_proxy.is_none() && may_be_proxied(worker, request) {
        // The cache fill gets an address that has been resolved already.
        let is_cache_fill = ServerKind::from_request(&request) == ServerKind::CacheFill;
        state.is_from_trusted_proxy = Some(!is_cache_fill && resolve_client(worker, request, true));
    }
}

/// For a request that nginx may have rejected before its first phase, and will log all the same.
#[inline]
pub fn resolve_client_for_log(worker: &Worker, request: Request, state: &mut RequestState) {
    if state.is_from_trusted_proxy.is_none()
        && may_be_proxied(worker, request)
        && is_public_server(request)
    {
        resolve_client_once(worker, request, state);
    }
}

fn is_public_server(request: Request) -> bool {
    matches!(
        ServerKind::from_request(&request),
        ServerKind::Traffic | ServerKind::Api
    )
}

pub fn admit_request(request: Request) -> Option<u16> {
    let (is_proxied, rejection) = with_worker(|worker| {
        (
            may_be_proxied(worker, request),
            check_request_head_size(&request),
        )
    })?;
    if !is_proxied && rejection.is_none() {
        return None;
    }
    if !is_public_server(request) {
        // The operator's servers share `http_port`, and so its PROXY protocol header.
        with_worker(|worker| resolve_client(worker, request, false));
        return None;
    }
    with_request_state(request, |worker, state| {
        resolve_client_once(worker, request, state)
    });
    rejection
}

/// Applies the PROXY protocol header of a connection to `https_port`.
pub fn admit_session(connection: &mut Connection) {
    with_worker(|worker| {
        let listener_path = worker
            .setup
            .config
            .local
            .get_socket_path(Socket::ProxyProtocol);
        let resolve = |connection: &Connection| {
            let peer = connection.peer_address()?;
            let header = connection
                .read_proxy_header()
                .filter(|_| worker.trusted_proxies.contains(peer.ip()));
            header.or_else(|| Some([peer, connection.query_local_address()?]))
        };
        connection.replace_addresses(&listener_path, resolve)
    });
}
