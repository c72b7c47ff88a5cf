//! Definitions that the generated nginx configuration and the library must agree on.
#![forbid(unsafe_code)]

/// On port 80, requests below this path are ACME challenges.
pub const ACME_CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";
/// On port 80, this path returns the zone's name for every host.
pub const PRE_AUTHORIZE_PATH: &str = "/.well-known/frappe-pre-authorize/";

/// The `root` of each kind of server. No file is served from one: it identifies the server, even for
/// a request that nginx rejects before its first phase.
pub mod roots {
    pub const TRAFFIC: &str = "/nonexistent/waypost-traffic";
    pub const API: &str = "/nonexistent/waypost-api";
    pub const CACHE_FILL: &str = "/nonexistent/waypost-cache-fill";
}

/// How a named location is written into `connectors.conf`.
pub struct LocationDefinition {
    pub name: &'static str,
    /// A file in the include directory.
    pub include: Option<&'static str>,
    /// With neither these nor an include, `proxy.conf` defines the location.
    pub directives: &'static [&'static str],
}

macro_rules! define_locations {
    ($($(#[$doc:meta])* $variant:ident($name:literal, $include:expr, $directives:expr),)*) => {
        /// The named locations. There are several because nginx cannot vary certificate verification or
        /// the retried statuses by request, and so that the common cases run no Lua filter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Location {
            $($(#[$doc])* $variant,)*
        }

        /// Indexed by `Location as usize`.
        pub const LOCATIONS: &[LocationDefinition] = &[
            $(LocationDefinition { name: $name, include: $include, directives: &$directives },)*
        ];
    };
}

const FILTERED: Option<&str> = Some("filtered.conf");
const CACHE: Option<&str> = Some("cache.conf");
const VERIFY: &str = "proxy_ssl_verify on";
const RETRY_5XX: &str =
    "proxy_next_upstream error timeout invalid_header http_500 http_502 http_503 http_504";

define_locations! {
    Plain("@waypost_plain", None, ["proxy_pass http://waypost"]),
    Tls("@waypost_tls", None, ["proxy_pass https://waypost_verified", VERIFY]),
    /// This and the next three can rewrite the path, and replace an origin's error response.
    Filtered("@waypost_filtered", FILTERED, []),
    FilteredRetry5xx("@waypost_filtered_5xx", FILTERED, [RETRY_5XX]),
    Verified("@waypost_verified", FILTERED, [VERIFY]),
    VerifiedRetry5xx("@waypost_verified_5xx", FILTERED, [VERIFY, RETRY_5XX]),
    /// Collapses concurrent misses. The timeout is short, since uncacheable requests wait here too.
    Cache("@waypost_cache", CACHE, ["proxy_cache_lock on", "proxy_cache_lock_timeout 2s"]),
    /// For a key that was uncacheable last time. nginx would withhold these headers to get a whole response.
    CacheUncollapsed("@waypost_cache_uncollapsed", CACHE, [
        "proxy_set_header Range $http_range",
        "proxy_set_header If-Range $http_if_range",
        "proxy_set_header If-Match $http_if_match",
        "proxy_set_header If-None-Match $http_if_none_match",
        "proxy_set_header If-Modified-Since $http_if_modified_since",
        "proxy_set_header If-Unmodified-Since $http_if_unmodified_since",
    ]),
    /// For a route that holds too many connections. The cache fill fails at once, which gives a stale entry or 503.
    CacheOnly("@waypost_cache_only", CACHE, ["proxy_set_header X-Waypost-Cache-Only 1", "keepalive_timeout 0"]),
    /// Routes the request again.
    Reroute("@waypost_reroute", None, []),
    /// Handles an upstream error, or a request that needs no origin.
    LocalResponse("@waypost_local_response", None, []),
    /// Sends 503 to a route that holds too many connections, and closes this one.
    Rejected("@waypost_rejected_route", None, []),
}
