//! The API's errors.

use std::fmt::Display;

use waypost_api_types::error::{OperationError, PathSegment, ValidationError};
use waypost_model::command::{CommandError, CommandErrorKind};
use waypost_model::resource::FieldError;

pub enum ApiError {
    Unauthorized(String),
    Forbidden(String),
    NotFound(String),
    MethodNotAllowed {
        allow: String,
    },
    TooLarge(String),
    Invalid(ValidationError),
    Conflict(String),
    /// The zone reserves `name`. The status is 409.
    ReservedName {
        name: String,
        cause: String,
    },
    /// A batch's 409.
    OperationConflict(OperationError),
    /// A batch's 413.
    OperationTooLarge(OperationError),
    Gone(String),
    /// If-Match or If-None-Match does not hold.
    PreconditionFailed(String),
    /// This node cannot apply the write or return the data. The status is 502.
    Internal(String),
    Unavailable(String),
    /// The node is not ready, because it is applying a backup or an import. The status is 503.
    Bootstrapping(String),
}

impl ApiError {
    pub fn invalid(kind: &str, loc: &[&str], cause: impl Display) -> Self {
        let loc = loc
            .iter()
            .map(|&key| PathSegment::Key(key.to_owned()))
            .collect();
        Self::Invalid(ValidationError {
            kind: kind.into(),
            loc,
            msg: cause.to_string(),
            code: None,
        })
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

impl From<FieldError> for ApiError {
    fn from(
        FieldError {
            field_path,
            reason,
            code,
        }: FieldError,
    ) -> Self {
        let parse_segment = |segment: &str| {
            segment
                .parse()
                .map_or_else(|_| PathSegment::Key(segment.to_owned()), PathSegment::Index)
        };
        let loc = ["body"]
            .into_iter()
            .chain(field_path.split('.'))
            .map(parse_segment)
            .collect();
        Self::Invalid(ValidationError {
            kind: "value_error".into(),
            loc,
            msg: format!("{field_path}: {reason}"),
            code,
        })
    }
}

impl From<CommandError> for ApiError {
    fn from(rejection: CommandError) -> Self {
        match rejection.kind() {
            CommandErrorKind::Conflict => Self::Conflict(rejection.reason),
            CommandErrorKind::Forbidden => Self::Forbidden(rejection.reason),
            CommandErrorKind::LimitExceeded => {
                Self::invalid("too_long", &["body"], rejection.reason)
            }
            CommandErrorKind::PreconditionFailed => Self::PreconditionFailed(rejection.reason),
            CommandErrorKind::Gone => Self::Gone(rejection.reason),
            CommandErrorKind::FutureGeneration => {
                Self::invalid("value_error", &["body", "generation"], rejection.reason)
            }
            CommandErrorKind::Unavailable => Self::Unavailable(rejection.reason),
        }
    }
}
