//! Reading and editing the request that nginx is handling.

mod attempt;
pub mod headers;
mod info;
mod trusted_proxies;
pub mod variables;

pub use self::attempt::{LastAttempt, split_attempt_list};
pub use self::info::{RequestInfo, ServerKind, decode_request_path};
pub use self::trusted_proxies::TrustedProxies;
use self::variables::Variable;

/// The address of nginx's request, which stays the same across redirects to named locations.
pub type RequestId = usize;

/// One request's nginx variables and headers.
pub trait Request {
    fn id(&self) -> RequestId;

    /// Empty if the variable has no value.
    fn get(&self, variable: &Variable) -> &[u8];

    /// Whether nginx evaluates the variable again at each read.
    fn is_volatile(&self, variable: &Variable) -> bool;

    fn set(&self, variable: &Variable, value: &[u8]);

    /// The location's `root` as it is written in nginx's config.
    fn configured_root(&self) -> &[u8];

    /// Pairs of lower-case name and value.
    fn request_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// Pairs of name, in its original case, and value. `Content-Type` and `Content-Length` may be absent.
    fn response_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// Withholds from the origin each header whose lower-case name matches.
    fn remove_request_headers(&self, matches: impl FnMut(&[u8]) -> bool);

    /// Withholds from the client each header whose name, in its original case, matches.
    fn remove_response_headers(&self, matches: impl FnMut(&[u8]) -> bool);

    /// The values of every request header with the lower-case `name`.
    fn request_header_values(&self, name: &[u8]) -> impl Iterator<Item = &[u8]> {
        let headers = self.request_headers();
        headers.filter_map(move |(other, value)| (other == name).then_some(value))
    }

    /// The values of every response header with `name`, in any case.
    fn response_header_values(&self, name: &[u8]) -> impl Iterator<Item = &[u8]> {
        let headers = self.response_headers();
        headers.filter_map(move |(other, value)| other.eq_ignore_ascii_case(name).then_some(value))
    }
}

/// A GET with no headers that nginx does not hold, for `explain`, `lookup` and TLS passthrough.
pub struct SyntheticRequest<'a> {
    /// The path and the query.
    pub uri: &'a [u8],
}

impl SyntheticRequest<'_> {
    pub const ROOT: Self = Self { uri: b"/" };
}

impl Request for SyntheticRequest<'_> {
    fn id(&self) -> RequestId {
        0
    }

    #[inline]
    fn get(&self, variable: &Variable) -> &[u8] {
        match variable.name {
            name if name == variables::URI.name => self.uri,
            name if name == variables::METHOD.name => b"GET",
            _ => b"",
        }
    }

    fn is_volatile(&self, _: &Variable) -> bool {
        false
    }

    fn set(&self, _: &Variable, _: &[u8]) {}

    fn configured_root(&self) -> &[u8] {
        b""
    }

    fn request_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        std::iter::empty()
    }

    fn response_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        std::iter::empty()
    }

    fn remove_request_headers(&self, _: impl FnMut(&[u8]) -> bool) {}

    fn remove_response_headers(&self, _: impl FnMut(&[u8]) -> bool) {}
}
