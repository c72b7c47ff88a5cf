//! Which headers pass between a client and an origin.

use std::borrow::Cow;
use std::collections::HashSet;

use super::Request;
use super::variables::{ORIGIN_CONNECTION, URI};

/// For the URL and the headers together. It is checked here because nginx's own limits apply to
/// each line over HTTP/1.1, and to each compressed field over HTTP/2.
const REQUEST_HEAD_BYTES_MAX: usize = 32 << 10;
const URI_BYTES_MAX: usize = 24 << 10;
/// nginx's own code for a head that exceeds its buffers, so that both limits give one response.
const REQUEST_HEADER_TOO_LARGE: u16 = 494;
/// The colon, the space and the line ending.
const HEADER_OVERHEAD_BYTES: usize = 4;

/// The non-empty elements of a comma-separated header value.
pub fn split_list(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let elements = value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    elements.filter(|element| !element.is_empty())
}

/// The status with which to reject a request whose head is too large.
#[inline]
pub fn check_request_head_size(request: &impl Request) -> Option<u16> {
    let uri_bytes = request.get(URI).len();
    let sizes = (request.request_headers())
        .map(|(name, value)| name.len() + value.len() + HEADER_OVERHEAD_BYTES);
    if uri_bytes > URI_BYTES_MAX {
        return Some(414);
    }
    (uri_bytes + sizes.sum::<usize>() > REQUEST_HEAD_BYTES_MAX).then_some(REQUEST_HEADER_TOO_LARGE)
}

/// Proxies report the parts of a URL in several families of headers, such as `X-Original-Host`.
const URL_HEADER_FAMILIES: [&str; 4] = [
    "x-forwarded-",
    "x-original-",
    "x-envoy-original-",
    "x-real-",
];
const URL_PARTS: [&str; 16] = [
    "host",
    "hostname",
    "server",
    "port",
    "proto",
    "protocol",
    "scheme",
    "ssl",
    "https",
    "url",
    "uri",
    "request-uri",
    "path",
    "prefix",
    "query",
    "context",
];

/// Whether an origin may take the request's host, port, scheme or URL from this header.
#[inline]
fn overrides_url(name: &[u8]) -> bool {
    let is_in_family = |family: &&str| {
        let part = name.strip_prefix(family.as_bytes());
        part.is_some_and(|part| URL_PARTS.iter().any(|known| known.as_bytes() == part))
    };
    match name {
        b"forwarded" | b"x-forwarded" => true,
        b"x-host" | b"x-host-override" | b"x-http-host-override" | b"disguised-host" => true,
        b"x-frappe-site-name" | b"x-server-port" => true,
        b"x-scheme" | b"x-url-scheme" | b"x-proto" | b"x-appservice-proto" => true,
        b"cf-visitor" | b"cloudfront-forwarded-proto" | b"fastly-ssl" | b"ssl-offloaded" => true,
        b"https" | b"x-https" | b"x-ssl" | b"x-arr-ssl" | b"front-end-https" => true,
        b"x-rewrite-url" | b"x-override-url" | b"x-http-destinationurl" | b"x-request-uri" => true,
        b"x-waws-unencoded-url" | b"x-replaced-path" | b"x-ingress-path" => true,
        b"script-name" | b"x-script-name" => true,
        _ => name.starts_with(b"x-") && URL_HEADER_FAMILIES.iter().any(is_in_family),
    }
}

/// CGI and WSGI origins read `X_Forwarded_Host` as `X-Forwarded-Host`. nginx drops such names
/// unless the operator's `http {}` allows them.
fn normalize_separators(name: &[u8]) -> Cow<'_, [u8]> {
    let is_standard = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
    if name.iter().all(is_standard) {
        return Cow::Borrowed(name);
    }
    (name
        .iter()
        .map(|byte| if is_standard(byte) { *byte } else { b'-' }))
    .collect()
}

/// Whether a request header must not reach the origin as it was received.
#[inline]
fn is_forgeable(name: &[u8], is_from_trusted_proxy: bool) -> bool {
    match &*normalize_separators(name) {
        // Waypost reads these, and then sends its own.
        own @ (b"x-forwarded-for" | b"x-real-ip" | b"x-waypost-hops") => own != name,
        b"proxy" | b"proxy-connection" | b"trailer" => true,
        // Even a trusted proxy passes the URL headers on as its client sent them.
        name => {
            overrides_url(name)
                || name.starts_with(b"x-waypost-")
                || (!is_from_trusted_proxy && name.starts_with(b"x-forwarded-"))
        }
    }
}

/// The lower-case header names that `Connection` lists, other than those in `exempt`.
#[inline]
fn parse_connection_options<'a>(
    values: impl IntoIterator<Item = &'a [u8]>,
    exempt: &[&str],
) -> Option<HashSet<Vec<u8>>> {
    let mut options: Option<HashSet<_>> = None;
    for option in values.into_iter().flat_map(split_list) {
        let mut ignored = ["keep-alive", "close"].iter().chain(exempt);
        if !ignored.any(|name| name.as_bytes().eq_ignore_ascii_case(option)) {
            options
                .get_or_insert_default()
                .insert(option.to_ascii_lowercase());
        }
    }
    options
}

/// Removes hop-by-hop headers, and those with which a client could mislead the origin.
#[inline]
pub fn sanitize_request(request: &impl Request, is_from_trusted_proxy: bool) {
    let connection = request.request_header_values(b"connection");
    let options = parse_connection_options(connection, &["upgrade", "host", "x-waypost-hops"]);
    request.remove_request_headers(|name| {
        is_forgeable(name, is_from_trusted_proxy)
            || options
                .as_ref()
                .is_some_and(|options| options.contains(name))
    });
}

/// Removes the headers that the origin's `Connection` lists, and an `Upgrade` that only advertises
/// protocols, which HTTP/2 clients reject.
#[inline]
pub fn sanitize_response(request: &impl Request, status: u16) {
    // Without the last four a response would be stored or decoded wrongly.
    let exempt = [
        "upgrade",
        "cache-control",
        "cdn-cache-control",
        "vary",
        "content-encoding",
    ];
    let options = parse_connection_options([request.get(ORIGIN_CONNECTION)], &exempt);
    request.remove_response_headers(|name| {
        (status != 101 && name.eq_ignore_ascii_case(b"upgrade"))
            || (options.as_ref())
                .is_some_and(|options| options.contains(&name.to_ascii_lowercase()))
    });
}

/// The port in the request's `Host` header.
#[inline]
pub fn get_host_port(request: &impl Request) -> Option<u16> {
    let host = request.request_header_values(b"host").next()?;
    let separator = host.iter().rposition(|byte| !byte.is_ascii_digit())?;
    let digits = host[separator..].strip_prefix(b":")?;
    str::from_utf8(digits).ok()?.parse().ok()
}
