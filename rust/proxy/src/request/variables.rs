//! The nginx variables that the library reads and sets. `nginx/http.conf` defines Waypost's own, and
//! references the built-in ones so that nginx evaluates each only once per request.

pub struct Variable {
    pub name: &'static str,
    pub hash: usize,
}

/// nginx's `ngx_hash_key`.
pub const fn hash_key(name: &[u8]) -> usize {
    let (mut hash, mut index) = (0usize, 0);
    while index < name.len() {
        hash = hash.wrapping_mul(31).wrapping_add(name[index] as usize);
        index += 1;
    }
    hash
}

const fn define_variable(name: &'static str) -> Variable {
    let hash = hash_key(name.as_bytes());
    Variable { name, hash }
}

pub const HOST: &Variable = &define_variable("host");
pub const METHOD: &Variable = &define_variable("request_method");
pub const CLIENT: &Variable = &define_variable("remote_addr");
pub const CONTENT_LENGTH: &Variable = &define_variable("content_length");
pub const URI: &Variable = &define_variable("request_uri");
pub const TLS_NAME: &Variable = &define_variable("ssl_server_name");
pub const SERVER_PORT: &Variable = &define_variable("server_port");
pub const CACHE_STATUS: &Variable = &define_variable("sent_http_x_cache_status");
pub const ORIGIN_CONNECTION: &Variable = &define_variable("upstream_http_connection");
pub const ORIGIN_KEEP_ALIVE: &Variable = &define_variable("upstream_http_keep_alive");
pub const ORIGIN_ADDRESSES: &Variable = &define_variable("upstream_addr");
pub const RESPONSE_TIMES: &Variable = &define_variable("upstream_response_time");

pub const LISTENER: &Variable = &define_variable("waypost_listener");
pub const HOPS: &Variable = &define_variable("waypost_hops");
pub const SCHEME: &Variable = &define_variable("waypost_scheme");
/// Empty unless a trusted proxy has reported the scheme.
pub const CONNECTION_SCHEME: &Variable = &define_variable("waypost_connection_scheme");
pub const FORWARDED_FOR: &Variable = &define_variable("waypost_forwarded_for");
pub const UPGRADE: &Variable = &define_variable("waypost_upgrade");
pub const ATTEMPTS: &Variable = &define_variable("waypost_attempts");
pub const ORIGIN_HOST: &Variable = &define_variable("waypost_host");
pub const TARGET: &Variable = &define_variable("waypost_target");

pub const FILL_ID: &Variable = &define_variable("http_x_waypost_note");
pub const UPSTREAM_CACHE_STATUS: &Variable = &define_variable("upstream_cache_status");
pub const UPSTREAM_CONTENT_TYPE: &Variable = &define_variable("upstream_http_content_type");
pub const STALE_UNTIL: &Variable = &define_variable("upstream_http_x_waypost_stale_until");
pub const SENT_CONTENT_TYPE: &Variable = &define_variable("sent_http_content_type");
pub const SENT_CONTENT_LENGTH: &Variable = &define_variable("sent_http_content_length");

pub const LOGGED_RESPONSE_TIMES: &Variable = &define_variable("waypost_upstream_response_time");
pub const LOGGED_HEADER_TIMES: &Variable = &define_variable("waypost_upstream_header_time");
/// Each list of attempts in the cache fill, and the variable from which the client's request logs it.
pub const LOGGED_ATTEMPT_LISTS: [[&Variable; 2]; 4] = [
    [ORIGIN_ADDRESSES, &define_variable("waypost_upstream_addr")],
    [
        &define_variable("upstream_status"),
        &define_variable("waypost_upstream_status"),
    ],
    [RESPONSE_TIMES, LOGGED_RESPONSE_TIMES],
    [
        &define_variable("upstream_header_time"),
        LOGGED_HEADER_TIMES,
    ],
];
