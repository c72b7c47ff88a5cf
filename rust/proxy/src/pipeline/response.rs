//! An upstream's response as it arrives: its status line, its head and the end of its body.

use std::time::Duration;

use super::state::UpstreamKind;
use super::{Proxy, RequestState};
use crate::outcome::AttemptOutcome;
use crate::request::variables::{METHOD, ORIGIN_ADDRESSES, ORIGIN_KEEP_ALIVE, SENT_CONTENT_LENGTH};
use crate::request::{Request, headers};
use crate::status_line::{ResponseStart, parse_response_start};
use waypost_shm::metrics::CLIENT_CLOSED_REQUEST;

const WEBSOCKET_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// An endless series would keep the event loop busy.
const INFORMATIONAL_RESPONSES_MAX: u8 = 32;
const LOGGED_BYTES_MAX: usize = 40;

/// What to do with the bytes that an origin has sent so far.
pub enum HeadAction {
    ReadMore,
    Discard(usize),
    Parse,
    Reject,
}

/// What to change in the connections of a response whose head is about to be sent.
pub enum ConnectionAction {
    /// Do not return the origin's connection to the pool.
    Close,
    SetTimeout(Duration),
    /// Keep filling the cache if the client disconnects.
    IgnoreDisconnect,
}

impl Proxy {
    #[inline]
    pub fn inspect_response_start(
        request: &impl Request,
        state: &mut RequestState,
        bytes: &[u8],
    ) -> HeadAction {
        let cause = match parse_response_start(bytes, state.is_upgrade) {
            ResponseStart::Final => return HeadAction::Parse,
            ResponseStart::Incomplete => return HeadAction::ReadMore,
            ResponseStart::Informational(length)
                if state.informational_count < INFORMATIONAL_RESPONSES_MAX =>
            {
                state.informational_count += 1;
                return HeadAction::Discard(length);
            }
            ResponseStart::Informational(_) => "too many informational responses",
            ResponseStart::Invalid(cause) => cause,
        };
        let addresses = String::from_utf8_lossy(request.get(ORIGIN_ADDRESSES));
        log::error!(
            "an origin sent {cause}: \"{}\", upstream: \"{}\"",
            bytes[..bytes.len().min(LOGGED_BYTES_MAX)].escape_ascii(),
            addresses.rsplit(' ').next().unwrap_or_default()
        );
        HeadAction::Reject
    }

    /// For a response that is about to be sent.
    #[inline]
    pub fn handle_response_head(
        &mut self,
        request: &impl Request,
        state: &mut RequestState,
        status: u16,
    ) -> Option<ConnectionAction> {
        if state.is_error_page {
            return None;
        }
        state.is_relaying_body = status != 101;
        match state.upstream {
            UpstreamKind::Direct(_) | UpstreamKind::Connector => {}
            UpstreamKind::Cache => {
                // Such a client may have all that it asked for, and leave before the entry is whole.
                let is_partial = request.get(METHOD) == b"HEAD"
                    || (request.request_headers())
                        .any(|(name, _)| name == b"range" || name.starts_with(b"if-"));
                return is_partial.then_some(ConnectionAction::IgnoreDisconnect);
            }
            UpstreamKind::Unrouted | UpstreamKind::NoOrigin => return None,
        }
        headers::sanitize_response(request, status);
        if status == 101 {
            return Some(ConnectionAction::SetTimeout(WEBSOCKET_IDLE_TIMEOUT));
        }
        let header = request.get(ORIGIN_KEEP_ALIVE);
        let announced = self.idle_timeouts.record_header(state.origin_key, header)?;
        // A connection's timeout is set before its request, so only later ones get the origin's.
        (announced < state.idle_timeout).then_some(ConnectionAction::Close)
    }

    /// For an upstream that nginx has ended with `status`, 502 or 504.
    pub fn record_upstream_failure(
        &mut self,
        request: &impl Request,
        state: &mut RequestState,
        sent_status: u16,
        status: u16,
    ) {
        if !std::mem::take(&mut state.is_relaying_body) || state.is_error_page {
            return;
        }
        state.body_failure = match status {
            // A stream of unknown length may only be idle.
            504 if request.get(SENT_CONTENT_LENGTH).is_empty() => None,
            504 => Some(AttemptOutcome::TimedOut),
            _ => Some(AttemptOutcome::InvalidResponse),
        };
        if !state.is_cache_fill && sent_status < CLIENT_CLOSED_REQUEST {
            self.origins.metrics.record_truncated_response(state.host);
        }
    }
}
