//! The pages that need no credential: the API reference and the dashboard. The node serves all
//! their assets.

use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::FutureExt;
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::build_openapi_document;
use crate::dashboard;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::response::Response;

/// Restricts the script to requests to this node.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; script-src 'self' 'unsafe-inline'; \
    style-src 'self' 'unsafe-inline'; img-src 'self' data:; font-src 'self' data:; frame-ancestors 'none'";

pub fn declare_endpoints() -> Vec<Endpoint> {
    let declare = |path, handle| Endpoint::new_undocumented(path, Handler::Public(handle));
    vec![
        declare("/dashboard", |api| {
            async { Ok(dashboard::get_page(api)) }.boxed()
        }),
        declare("/docs", |_| async { Ok(get_reference_page()) }.boxed()),
        declare("/docs/scalar.js", |_| async { get_script() }.boxed()),
        declare("/docs/swagger.json", |_| {
            async { Ok(get_document()) }.boxed()
        }),
    ]
}

fn get_reference_page() -> Response {
    let settings = json!({
        "url": "/docs/swagger.json",
        "defaultHttpClient": { "targetKey": "shell", "clientKey": "curl" },
        "featuredClients": ["shell/curl"],
        "authentication": { "preferredSecurityScheme": "BearerAuth" },
        "persistAuth": false,
        "withDefaultFonts": false,
        "telemetry": false,
        "agent": { "disabled": true },
        "mcp": { "disabled": true },
        "showDeveloperTools": "never",
        "hideClientButton": true,
        "documentDownloadType": "json",
    });
    let html = include_str!("docs.html").replace("SETTINGS", &settings.to_string());
    Response::from_bytes("text/html; charset=utf-8", html)
        .with_header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
}

/// The script, with a permit that is held until one client has received it.
struct Download {
    script: &'static [u8],
    _permit: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        self.script
    }
}

/// Limits concurrent downloads: the script is large and needs no credential, and each slow client
/// holds one of the owner's descriptors.
fn get_script() -> Result<Response, ApiError> {
    static SCRIPT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        scalar_api_reference::get_asset("scalar.js").expect("the crate embeds it")
    });
    static DOWNLOADS: Semaphore = Semaphore::const_new(32);
    let _permit = DOWNLOADS
        .try_acquire()
        .map_err(|_| ApiError::unavailable("too many clients are loading this page"))?;
    let body = Bytes::from_owner(Download {
        script: &SCRIPT,
        _permit,
    });
    Ok(Response::from_bytes("text/javascript; charset=utf-8", body)
        .with_header("Cache-Control", "max-age=3600"))
}

fn get_document() -> Response {
    static DOCUMENT: LazyLock<Bytes> =
        LazyLock::new(|| build_openapi_document().to_string().into());
    Response::from_bytes("application/json", DOCUMENT.clone())
}
