//! How an attempt at an origin ended.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    Responded,
    /// No connection was made, because of the origin.
    Unreachable,
    /// No connection was made within the connector's timeout, which may be short for other connectors.
    ConnectTimedOut,
    /// No connection was made, and the cause may be local or specific to this request.
    ConnectFailedInconclusively,
    /// The connection closed before a response, as an idle one may at any time.
    Closed {
        sent: bool,
    },
    TimedOut,
    InvalidResponse,
    ClientClosed,
}

impl AttemptOutcome {
    /// Whether another attempt is safe, given whether an origin may receive the request twice.
    pub fn allows_retry(self, is_replayable: bool) -> bool {
        match self {
            Self::Unreachable
            | Self::ConnectTimedOut
            | Self::ConnectFailedInconclusively
            | Self::Closed { sent: false } => true,
            Self::ClientClosed => false,
            _ => is_replayable,
        }
    }

    /// Whether to try the same origin again on a new connection.
    pub fn should_repeat(self, is_replayable: bool) -> bool {
        matches!(self, Self::Closed { .. }) && self.allows_retry(is_replayable)
    }
}
