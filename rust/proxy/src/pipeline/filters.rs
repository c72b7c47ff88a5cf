//! The header filters of the cache's locations, and of those that may replace an origin's error.
//!
//! nginx's cache takes lifetimes only from an upstream's headers. So a miss goes through the cache
//! fill, a server of Waypost's that sends the origin request and sets those headers by the rules.

use std::time::SystemTime;

use itertools::Itertools;

use super::errors::{LocalResponse, ResponseEdit};
use super::{Proxy, RequestState};
use crate::cache::{FillMetadata, OriginResponse, remove_cookie_from_vary};
use crate::request::Request;
use crate::request::variables::{
    SENT_CONTENT_LENGTH, SENT_CONTENT_TYPE, STALE_UNTIL, UPSTREAM_CACHE_STATUS,
    UPSTREAM_CONTENT_TYPE,
};
use crate::router::Router;

const CACHE_STATUS_HEADER: &str = "X-Cache-Status";
/// The headers of a replaced response that its error page keeps.
const PRESERVED_HEADERS: [&str; 8] = [
    "allow",
    "connection",
    "referrer-policy",
    "retry-after",
    "strict-transport-security",
    "www-authenticate",
    "x-content-type-options",
    "x-frame-options",
];

fn parse_number(text: &[u8]) -> u64 {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(0)
}

fn get_unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_secs())
}

/// Whether [`Proxy::filter_cached_response`] would do nothing but set `X-Cache-Status: HIT`.
#[inline]
pub fn is_plain_cache_hit(request: &impl Request, status: u16) -> bool {
    status < 400 && request.get(UPSTREAM_CACHE_STATUS) == b"HIT"
}

/// The edit that sends `page` in place of the response in progress.
fn replace_response<'a>(request: &impl Request, mut page: LocalResponse<'a>) -> ResponseEdit<'a> {
    let is_preserved = |name: &[u8]| {
        PRESERVED_HEADERS
            .iter()
            .any(|other| other.as_bytes().eq_ignore_ascii_case(name))
    };
    let removed = request
        .response_headers()
        .filter(|(name, _)| !is_preserved(name));
    let mut edit = ResponseEdit {
        headers: removed
            .map(|(name, _)| (name.to_vec().into(), Vec::new().into()))
            .collect(),
        ..ResponseEdit::default()
    };
    // nginx appends the replaced response's charset to a type that has no semicolon.
    if request.get(UPSTREAM_CONTENT_TYPE).contains(&b';') && !page.content_type.contains(&b';') {
        page.content_type.to_mut().push(b';');
    }
    edit.set_content(page);
    edit
}

impl Proxy {
    /// For an origin's response in a filtered location, and for every response of the cache fill. In
    /// the fill it also returns the encoded metadata for the client's request.
    pub fn filter_origin_response<'a>(
        &'a mut self,
        router: &'a mut Router,
        request: &impl Request,
        state: &RequestState,
        status: u16,
    ) -> (ResponseEdit<'a>, Option<Vec<u8>>) {
        if state.is_cache_fill {
            let (edit, metadata) = self.apply_cache_policy(request, status);
            return (edit, Some(metadata.encode(request)));
        }
        let page = (status >= 400)
            .then(|| self.find_error_page(router.view(), request.id(), status, false));
        let mut edit = ResponseEdit::default();
        if let Some(page) = page.flatten() {
            edit = replace_response(request, page);
        } else if state.bypasses_cache {
            // The origin may have sent a header of the same name.
            edit.set_header(CACHE_STATUS_HEADER, b"BYPASS");
        }
        (edit, None)
    }

    fn apply_cache_policy(
        &self,
        fill: &impl Request,
        status: u16,
    ) -> (ResponseEdit<'static>, FillMetadata) {
        let join_values = |name: &str| {
            fill.response_header_values(name.as_bytes())
                .map(String::from_utf8_lossy)
                .join(",")
        };
        let has_request_header = |name| fill.request_header_values(name).next().is_some();
        let response = OriginResponse {
            status,
            content_type: &String::from_utf8_lossy(fill.get(SENT_CONTENT_TYPE)),
            vary: &join_values("vary"),
            cache_control: &join_values("cache-control"),
            cdn_cache_control: &join_values("cdn-cache-control"),
            expires: &join_values("expires"),
            age: &join_values("age"),
            sets_cookie: fill.response_header_values(b"set-cookie").next().is_some(),
            had_authorization: has_request_header(b"authorization"),
            had_cookies: has_request_header(b"cookie"),
        };
        let context = self.contexts.get(&fill.id());
        let (cache, length) = (
            context.and_then(|context| context.cache),
            parse_number(fill.get(SENT_CONTENT_LENGTH)),
        );
        let lifetime = cache
            .and_then(|cache| response.compute_lifetime(&cache, SystemTime::now()))
            .filter(|_| self.disk_space.has_space_for(&self.config.local, length));
        let (is_stored, lifetime) = (lifetime.is_some(), lifetime.unwrap_or_default());

        let mut edit = ResponseEdit::default();
        if cache.is_some_and(|cache| cache.ignore_cookies) {
            edit.set_header("Vary", remove_cookie_from_vary(response.vary).into_bytes());
        }
        edit.set_header(
            "X-Accel-Expires",
            lifetime.fresh_seconds.to_string().into_bytes(),
        );
        // A response that is not stored streams, with nothing written to disk.
        edit.set_header(
            "X-Accel-Buffering",
            if is_stored { "" } else { "no" }.as_bytes(),
        );
        let stale_until = get_unix_seconds() + lifetime.fresh_seconds + lifetime.stale_seconds;
        edit.set_header(
            "X-Waypost-Stale-Until",
            stale_until.to_string().into_bytes(),
        );
        // nginx sends a stale entry only for 500 and 502 to 504. The client's request restores the status.
        edit.status = (status == 501 || status > 504).then_some(500);
        let is_proxy_error = context.is_some_and(|context| context.is_proxy_error);
        (
            edit,
            FillMetadata {
                status,
                is_stored,
                is_proxy_error,
            },
        )
    }

    /// For the response that the cache is about to send to the client.
    pub fn filter_cached_response<'a>(
        &'a mut self,
        router: &'a mut Router,
        request: &impl Request,
        status: u16,
        fill_metadata: Option<&[u8]>,
    ) -> ResponseEdit<'a> {
        let fill =
            fill_metadata.and_then(|encoded| FillMetadata::decode_into_log(encoded, request));
        let (view, id, cache_status) = (
            router.view(),
            request.id(),
            request.get(UPSTREAM_CACHE_STATUS),
        );
        if let (Some(fill), Some(context)) = (fill, self.contexts.get(&id)) {
            self.uncacheable_keys.record_response(
                context.cache_key_hash,
                fill.is_stored,
                fill.status,
            );
        }
        let restored_status = fill.map(|fill| fill.status).filter(|_| status == 500);
        let status = restored_status.unwrap_or(status);
        let is_too_stale =
            cache_status == b"STALE" && get_unix_seconds() > parse_number(request.get(STALE_UNTIL));
        let mut has_page = |status| {
            let page_set = self.find_page_set(view, id);
            (502..=504).contains(&status)
                || page_set.is_some_and(|page_set| page_set.find_page(status).is_some())
        };
        // nginx has already discarded the origin's error in favour of the stale entry.
        let (status, is_proxy_error) = match fill {
            Some(fill) if is_too_stale && has_page(fill.status) => (fill.status, true),
            _ if is_too_stale => (502, true),
            fill => (
                status,
                fill.is_some_and(|fill| fill.is_proxy_error && fill.status == status),
            ),
        };
        let mut edit = match self.find_error_page(view, id, status, is_proxy_error) {
            Some(page) => replace_response(request, page),
            None => ResponseEdit {
                status: restored_status,
                ..ResponseEdit::default()
            },
        };
        edit.set_header(
            CACHE_STATUS_HEADER,
            if is_too_stale {
                b"EXPIRED"
            } else {
                cache_status
            }
            .to_vec(),
        );
        edit
    }
}
