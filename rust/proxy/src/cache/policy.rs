//! Which responses may be stored, and for how long.

use std::time::SystemTime;

use itertools::Itertools;
use waypost_model::resource::{Behavior, Cache};

/// nginx selects a variant by the client's own headers, so it cannot vary on those that the proxy sets.
const PROXY_SET_HEADERS: [&str; 3] = ["*", "x-real-ip", "x-forwarded-for"];
const DIRECTIVES: [&str; 8] = [
    "max-age",
    "s-maxage",
    "public",
    "private",
    "no-store",
    "no-cache",
    "must-revalidate",
    "proxy-revalidate",
];

/// An origin's response, and the request that caused it. Absent headers are empty.
#[derive(Default)]
pub struct OriginResponse<'a> {
    pub status: u16,
    pub content_type: &'a str,
    pub vary: &'a str,
    pub cache_control: &'a str,
    pub cdn_cache_control: &'a str,
    pub expires: &'a str,
    pub age: &'a str,
    pub sets_cookie: bool,
    pub had_authorization: bool,
    pub had_cookies: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    pub fresh_seconds: u64,
    pub stale_seconds: u64,
}

/// The names and unquoted values in a `Cache-Control` or `CDN-Cache-Control` header.
fn parse_directives(header: &str) -> impl Iterator<Item = (&str, &str)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_separator = move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = is_quoted && character == '\\' && !is_escaped;
        !is_quoted && matches!(character, ',' | ';')
    };
    header.split(is_separator).map(|directive| {
        let (name, value) = directive.split_once('=').unwrap_or((directive, ""));
        (name.trim(), value.trim().trim_matches('"'))
    })
}

/// It ignores quoting, so that a stray quote cannot hide either directive.
fn forbids_sharing(header: &str) -> bool {
    let mut words = header.split([',', ';', '=']).map(str::trim);
    words.any(|word| word.eq_ignore_ascii_case("private") || word.eq_ignore_ascii_case("no-store"))
}

fn parse_vary(header: &str) -> impl Iterator<Item = &str> {
    header
        .split([',', ' ', '\t'])
        .filter(|name| !name.is_empty())
}

/// For a response to a request whose cookies were removed. nginx would otherwise store a variant
/// for each client's cookies.
pub fn remove_cookie_from_vary(header: &str) -> String {
    parse_vary(header)
        .filter(|name| !name.eq_ignore_ascii_case("cookie"))
        .join(", ")
}

impl OriginResponse<'_> {
    /// By RFC 9213, `CDN-Cache-Control` replaces both `Cache-Control` and `Expires`.
    fn is_cdn_controlled(&self) -> bool {
        let is_known = |name: &str| {
            DIRECTIVES
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        parse_directives(self.cdn_cache_control).any(|(name, _)| is_known(name))
    }

    /// The value of a directive, which is empty if it has none.
    fn find_directive(&self, name: &str) -> Option<&str> {
        let header = if self.is_cdn_controlled() {
            self.cdn_cache_control
        } else {
            self.cache_control
        };
        parse_directives(header)
            .find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
    }

    fn has_directive(&self, name: &str) -> bool {
        self.find_directive(name).is_some()
    }

    fn varies_on(&self, name: &str) -> bool {
        parse_vary(self.vary).any(|other| other.eq_ignore_ascii_case(name))
    }

    /// Whether the response may belong to the one client that sent the request.
    fn is_private(&self, now: SystemTime) -> bool {
        let is_public = self.has_directive("public");
        // `override` ignores a lifetime of 0, so only a positive one counts as permission to share.
        let has_lifetime = self.get_origin_lifetime(now) > 0;
        let allows_cookies = is_public
            || (self.has_directive("s-maxage") && has_lifetime)
            || self.varies_on("cookie");
        self.sets_cookie
            || PROXY_SET_HEADERS.iter().any(|name| self.varies_on(name))
            || forbids_sharing(self.cdn_cache_control)
            || (forbids_sharing(self.cache_control) && !(self.is_cdn_controlled() && has_lifetime))
            || (self.had_authorization && !is_public)
            || (self.had_cookies && !allows_cookies)
    }

    /// An event stream never ends, and its events would be delayed in the cache's buffers.
    fn is_event_stream(&self) -> bool {
        let media_type = self.content_type.split(';').next().unwrap_or_default();
        media_type.trim().eq_ignore_ascii_case("text/event-stream")
    }

    /// 0 if the origin states none, or an invalid one.
    fn get_origin_lifetime(&self, now: SystemTime) -> u64 {
        if self.has_directive("no-cache") {
            return 0;
        }
        if let Some(seconds) = self
            .find_directive("s-maxage")
            .or_else(|| self.find_directive("max-age"))
        {
            let age = self.age.trim().parse().unwrap_or(0);
            return seconds.parse::<u64>().unwrap_or(0).saturating_sub(age);
        }
        let expires = httpdate::parse_http_date(self.expires.trim()).ok();
        let expires = expires.filter(|_| !self.is_cdn_controlled());
        let remaining = expires.and_then(|expires| expires.duration_since(now).ok());
        remaining.map_or(0, |remaining| remaining.as_secs())
    }

    /// `None` if the response must not be stored.
    pub fn compute_lifetime(&self, cache: &Cache, now: SystemTime) -> Option<Lifetime> {
        let is_honor = cache.behavior == Behavior::Honor;
        let is_storable_status = match self.status {
            200 | 203 | 204 | 301 | 308 => true,
            300 | 302 | 307 | 404 | 410 => is_honor,
            _ => false,
        };
        let never_stale = is_honor
            && (self.has_directive("must-revalidate") || self.has_directive("proxy-revalidate"));
        let fresh_seconds = match cache.behavior {
            Behavior::Honor => self.get_origin_lifetime(now).min(i32::MAX as u64 / 2),
            Behavior::Override => cache.max_age.into(),
        };
        let stale_seconds = if never_stale { 0 } else { cache.stale.into() };
        (is_storable_status
            && !self.is_private(now)
            && fresh_seconds > 0
            && !self.is_event_stream())
        .then_some(Lifetime {
            fresh_seconds,
            stale_seconds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_comes_from_the_origin_or_the_rule() {
        let now = httpdate::parse_http_date("Sat, 02 Jan 2027 12:00:00 GMT").unwrap();
        let soon = "Sat, 02 Jan 2027 12:00:07 GMT";
        for (status, cache_control, expires, age, honored, overridden) in [
            (200, "", "", "", None, Some(60)),
            (200, "public", "", "", None, Some(60)),
            (200, "x=\"a, max-age=9, b\"", "", "", None, Some(60)),
            (
                200,
                "public, Max-Age=\"10\"",
                soon,
                "3",
                Some((7, 300)),
                Some(60),
            ),
            (
                200,
                "max-age=10, s-maxage=20",
                "",
                "",
                Some((20, 300)),
                Some(60),
            ),
            (
                200,
                "max-age=10, must-revalidate",
                "",
                "",
                Some((10, 0)),
                Some(60),
            ),
            (200, "", soon, "", Some((7, 300)), Some(60)),
            (200, "", "0", "", None, Some(60)),
            (200, "no-cache", "", "", None, Some(60)),
            (200, "max-age=-1", "", "", None, Some(60)),
            (200, "max-age=10, PRIVATE=\"x\"", "", "", None, None),
            (404, "", "", "", None, None),
            (404, "max-age=5", "", "", Some((5, 300)), None),
            (503, "max-age=5", "", "", None, None),
        ] {
            let response = OriginResponse {
                status,
                cache_control,
                expires,
                age,
                ..OriginResponse::default()
            };
            let lifetime = |behavior| {
                response.compute_lifetime(
                    &Cache {
                        behavior,
                        ..Cache::default()
                    },
                    now,
                )
            };
            assert_eq!(
                lifetime(Behavior::Honor).map(|l| (l.fresh_seconds, l.stale_seconds)),
                honored,
                "{cache_control} {expires}"
            );
            assert_eq!(
                lifetime(Behavior::Override).map(|l| l.fresh_seconds),
                overridden,
                "{cache_control} {expires}"
            );
        }
    }
}
