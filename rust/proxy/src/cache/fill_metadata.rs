//! What the cache fill reports to the client's request. It goes through a shared dictionary, because
//! nginx discards the fill's headers when it sends a stale entry.

use crate::request::variables::{
    LOGGED_ATTEMPT_LISTS, LOGGED_HEADER_TIMES, LOGGED_RESPONSE_TIMES, RESPONSE_TIMES,
};
use crate::request::{Request, split_attempt_list};

/// Encoded as one line for each field, and then one for each list of attempts.
#[derive(Clone, Copy)]
pub struct FillMetadata {
    pub status: u16,
    pub is_stored: bool,
    /// Whether the proxy generated the error, and not the origin.
    pub is_proxy_error: bool,
}

impl FillMetadata {
    pub fn encode(self, fill: &impl Request) -> Vec<u8> {
        let fields = format!(
            "{}\n{}\n{}\n",
            self.status,
            u8::from(self.is_stored),
            self.is_proxy_error
        );
        let lists = LOGGED_ATTEMPT_LISTS
            .iter()
            .flat_map(|[source, _]| [fill.get(source), b"\n"]);
        fields.bytes().chain(lists.flatten().copied()).collect()
    }

    /// Also copies the fill's attempts into the variables that `request` logs.
    pub fn decode_into_log(encoded: &[u8], request: &impl Request) -> Option<Self> {
        let mut lines = encoded.split(|&byte| byte == b'\n');
        let metadata = Self {
            status: str::from_utf8(lines.next()?).ok()?.parse().ok()?,
            is_stored: lines.next()? != b"0",
            is_proxy_error: lines.next()? == b"true",
        };
        for ([_, logged], list) in LOGGED_ATTEMPT_LISTS.into_iter().zip(lines) {
            request.set(logged, list);
        }
        Some(metadata)
    }
}

/// The fill listed its attempts while the last was in progress. That one's duration is the fill's
/// total less that of the others.
pub fn complete_logged_response_time(request: &impl Request) {
    let parse_seconds = |item: &[u8]| str::from_utf8(item).ok()?.parse::<f64>().ok();
    let read_last = |variable| {
        split_attempt_list(request.get(variable))
            .next_back()
            .and_then(parse_seconds)
    };
    if let Some(earlier) = request.get(LOGGED_RESPONSE_TIMES).strip_suffix(b"-")
        && let Some(total) = read_last(RESPONSE_TIMES)
    {
        let remainder = total
            - split_attempt_list(earlier)
                .filter_map(parse_seconds)
                .sum::<f64>();
        let duration = format!(
            "{:.3}",
            remainder.max(read_last(LOGGED_HEADER_TIMES).unwrap_or(0.0))
        );
        request.set(
            LOGGED_RESPONSE_TIMES,
            &[earlier, duration.as_bytes()].concat(),
        );
    }
}
