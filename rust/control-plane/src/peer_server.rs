//! Serves peers' links and queries, which nginx proxies from `/internal/`.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, http};
use hyper_util::rt::TokioIo;
use tokio::net::UnixListener;
use tokio::time::timeout;

use crate::link::{self, PROTOCOL};
use crate::owner::Owner;
use crate::socket::accept_connection;
use waypost_api::ControlPlane;
use waypost_metrics::query::{self, MetricsSource};
use waypost_outbound::{PASSWORD_HEADER, list_valid_passwords};
use waypost_shm::metrics::Total;

/// Set by the worker that proxies the request.
const RELOAD_HEADER: &str = "X-Waypost-Reload";

pub async fn serve_peers(owner: Arc<Owner>, listener: UnixListener) {
    loop {
        let (stream, owner) = (
            TokioIo::new(accept_connection(&listener).await),
            owner.clone(),
        );
        let service = service_fn(move |request| handle_request(owner.clone(), request));
        tokio::spawn(
            http1::Builder::new()
                .serve_connection(stream, service)
                .with_upgrades(),
        );
    }
}

async fn handle_request(
    owner: Arc<Owner>,
    request: Request<Incoming>,
) -> http::Result<Response<String>> {
    let result = match authenticate_peer(&owner, &request) {
        Ok(_) if request.uri().path() == query::PATH => handle_query(&owner, request).await,
        Ok(lifetime) => match validate_link_request(&owner, &request) {
            Ok(()) => return accept_link(owner, request, lifetime),
            Err(status) => Err(status),
        },
        Err(status) => Err(status),
    };
    let format_error = |status: StatusCode| {
        let detail = status.canonical_reason().unwrap_or_default().to_lowercase();
        (status, serde_json::json!({ "detail": detail }).to_string())
    };
    let (status, body) = result.map_or_else(format_error, |body| (StatusCode::OK, body));
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, "application/json")
        .body(body)
}

async fn handle_query(owner: &Owner, request: Request<Incoming>) -> Result<String, StatusCode> {
    let source = MetricsSource {
        setup: owner.setup.clone(),
        control_block: owner.control_block.clone(),
        origins: owner.origins.clone(),
        cluster: Arc::new(owner.cluster.clone()),
    };
    let query_string = request.uri().query().unwrap_or_default();
    let response = source.handle_query(query_string).await;
    response.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

fn accept_link(
    owner: Arc<Owner>,
    request: Request<Incoming>,
    lifetime: Duration,
) -> http::Result<Response<String>> {
    tokio::spawn(timeout(lifetime, async move {
        if let Ok(stream) = hyper::upgrade::on(request).await {
            owner.cluster.run_link(Box::pin(TokioIo::new(stream))).await;
        }
    }));
    Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(CONNECTION, "upgrade")
        .header(UPGRADE, PROTOCOL)
        .body(String::new())
}

fn get_header<'a>(request: &'a Request<Incoming>, name: &str) -> &'a [u8] {
    let value = request.headers().get(name);
    value.map_or(&[], |value| value.as_bytes())
}

/// Verifies the cluster password. Returns its remaining lifetime, which also limits a link's.
fn authenticate_peer(owner: &Owner, request: &Request<Incoming>) -> Result<Duration, StatusCode> {
    let cluster = owner
        .setup
        .config
        .cluster
        .as_ref()
        .ok_or(StatusCode::NOT_FOUND)?;
    // Digests have a fixed length, so the comparison does not reveal the password's.
    let received_digest = digest(&SHA256, get_header(request, PASSWORD_HEADER));
    let matches = |password: &str| {
        verify_slices_are_equal(
            digest(&SHA256, password.as_bytes()).as_ref(),
            received_digest.as_ref(),
        )
    };
    let matched = list_valid_passwords(cluster).find(|(password, _)| matches(password).is_ok());
    matched.map(|(_, lifetime)| lifetime).ok_or_else(|| {
        owner.origins.metrics.add(Total::WrongClusterPassword, 1);
        StatusCode::UNAUTHORIZED
    })
}

fn validate_link_request(owner: &Owner, request: &Request<Incoming>) -> Result<(), StatusCode> {
    let header = |name| get_header(request, name);
    if request.uri().path() != link::PATH || header(UPGRADE.as_str()) != PROTOCOL.as_bytes() {
        return Err(StatusCode::NOT_FOUND);
    }
    // A link through a worker from before a reload would keep that worker from ever exiting.
    if header(RELOAD_HEADER) != owner.setup.reload_id.as_bytes()
        || owner.cluster.get_fatal_error().is_some()
    {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    Ok(())
}
