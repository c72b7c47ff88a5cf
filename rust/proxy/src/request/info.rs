//! The properties of a request that routing and retries depend on.

use std::borrow::Cow;

use waypost_model::resource::decode_path;
use waypost_nginx_config::roots;

use super::Request;
use super::variables::{CONNECTION_SCHEME, CONTENT_LENGTH, HOPS, METHOD, SCHEME, UPGRADE, URI};

pub struct RequestInfo<'a> {
    pub method: &'a [u8],
    /// The client's scheme, which a trusted proxy may have reported.
    pub is_https: bool,
    /// Whether the connection to this node uses TLS.
    pub is_encrypted: bool,
    pub has_body: bool,
    pub is_upgrade: bool,
    pub is_forwarded_by_waypost: bool,
    /// The path and query as sent.
    pub uri: &'a [u8],
}

impl<'a> RequestInfo<'a> {
    #[inline]
    pub fn read(request: &'a impl Request) -> Self {
        let is_https = request.get(SCHEME) == b"https";
        Self {
            method: request.get(METHOD),
            is_https,
            is_encrypted: match request.get(CONNECTION_SCHEME) {
                b"" => is_https,
                scheme => scheme == b"https",
            },
            has_body: match request.get(CONTENT_LENGTH) {
                // Over HTTP/2 no header announces a body of unknown length. Only this shows it.
                b"" => request.is_volatile(CONTENT_LENGTH),
                length => length != b"0",
            },
            is_upgrade: !request.get(UPGRADE).is_empty(),
            is_forwarded_by_waypost: request.get(HOPS) != b"1",
            uri: request.get(URI),
        }
    }

    pub fn is_get_or_head(&self) -> bool {
        matches!(self.method, b"GET" | b"HEAD")
    }

    /// Whether an origin may be sent the request after another may have received it.
    pub fn is_replayable(&self) -> bool {
        !self.has_body
            && (self.is_get_or_head()
                || matches!(self.method, b"OPTIONS" | b"TRACE" | b"PUT" | b"DELETE"))
    }
}

/// The decoded path of `uri`. `None` if it has a dot segment, whether or not the origin treats `#` as
/// the end of the path.
#[inline]
pub fn decode_request_path(uri: &[u8]) -> Option<Cow<'_, [u8]>> {
    let raw = uri.split(|&byte| byte == b'?').next().unwrap_or_default();
    let decoded = decode_path(raw)?;
    match raw.iter().position(|&byte| byte == b'#') {
        Some(end) => decode_path(&raw[..end]),
        None if decoded.is_empty() => Some(Cow::Borrowed(b"/")),
        None => Some(decoded),
    }
}

/// Which of nginx's servers has a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerKind {
    Traffic,
    Api,
    CacheFill,
    /// One that `nginx/servers.conf.in` does not declare.
    Operator,
}

impl ServerKind {
    #[inline]
    pub fn from_request(request: &impl Request) -> Self {
        match request.configured_root() {
            root if root == roots::TRAFFIC.as_bytes() => Self::Traffic,
            root if root == roots::API.as_bytes() => Self::Api,
            root if root == roots::CACHE_FILL.as_bytes() => Self::CacheFill,
            _ => Self::Operator,
        }
    }
}
