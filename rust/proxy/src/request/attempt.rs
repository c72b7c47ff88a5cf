//! The outcome of an attempt at an origin, from nginx's `$upstream_*` variables.

use super::Request;
use super::variables::ATTEMPTS;
use crate::outcome::AttemptOutcome;

/// The last finished attempt, from `$waypost_attempts`.
#[derive(Debug, PartialEq, Eq)]
pub struct LastAttempt {
    pub outcome: AttemptOutcome,
    /// 504 if it timed out, and 502 for other failures.
    pub status: u16,
    /// The origin itself sent a 5xx.
    pub is_server_error: bool,
    /// Including this one.
    pub attempt_count: usize,
}

/// Splits the value of an `$upstream_*` variable, which has one item for each attempt.
pub fn split_attempt_list(list: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    list.split(|byte| matches!(byte, b',' | b':' | b' '))
        .filter(|item| !item.is_empty())
}

impl LastAttempt {
    pub fn read(request: &impl Request) -> Self {
        Self::parse(request.get(ATTEMPTS))
    }

    fn parse(text: &[u8]) -> Self {
        let mut lists = text.split(|&byte| byte == b'\n');
        let statuses = lists.clone().next().unwrap_or_default();
        let mut read_last = || {
            lists
                .next()
                .and_then(|list| split_attempt_list(list).next_back())
                .unwrap_or(b"-")
        };
        let (status, has_connected, has_responded) =
            (read_last(), read_last() != b"-", read_last() != b"-");
        let (sent, received) = (read_last() != b"0", read_last() != b"0");
        let outcome = match status {
            _ if has_responded => AttemptOutcome::Responded,
            b"502" | b"504" if !has_connected => AttemptOutcome::Unreachable,
            b"504" => AttemptOutcome::TimedOut,
            b"502" if received => AttemptOutcome::InvalidResponse,
            b"502" => AttemptOutcome::Closed { sent },
            _ => AttemptOutcome::ClientClosed,
        };
        Self {
            outcome,
            status: if status == b"504" { 504 } else { 502 },
            is_server_error: has_responded && status.starts_with(b"5"),
            attempt_count: split_attempt_list(statuses).count(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_attempt_is_read_from_nginxs_lists() {
        for (text, outcome, status, attempt_count) in [
            (
                "502\n0.001\n0.002\n80\n120",
                AttemptOutcome::Responded,
                502,
                1,
            ),
            (
                "502 : \n- : \n- : \n0 : \n0 : ",
                AttemptOutcome::Unreachable,
                502,
                1,
            ),
            (
                "502, 504\n0.000, -\n-, -\n80, 0\n0, 0",
                AttemptOutcome::Unreachable,
                504,
                2,
            ),
            (
                "502 : 504\n-, 0.000\n-, -\n0, 80\n0, 0",
                AttemptOutcome::TimedOut,
                504,
                2,
            ),
            (
                "502\n0.000\n-\n80\n0",
                AttemptOutcome::Closed { sent: true },
                502,
                1,
            ),
            (
                "502\n0.000\n-\n80\n9",
                AttemptOutcome::InvalidResponse,
                502,
                1,
            ),
            ("-\n0.000\n-\n80\n0", AttemptOutcome::ClientClosed, 502, 1),
            ("\n\n\n\n", AttemptOutcome::ClientClosed, 502, 0),
        ] {
            assert_eq!(
                LastAttempt::parse(text.as_bytes()),
                LastAttempt {
                    outcome,
                    status,
                    is_server_error: outcome == AttemptOutcome::Responded,
                    attempt_count
                },
                "{text:?}"
            );
        }
    }
}
