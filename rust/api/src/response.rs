//! Responses, and the encoding in which Lua receives them.

use std::fmt::{Display, Write};
use std::io;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::Serialize;
use waypost_api_types::GENERATION_HEADER;
use waypost_api_types::error::{
    ErrorMessage, OperationError, Unavailable, UnavailableDetail, ValidationErrors,
};
use waypost_platform::log_buffer::sanitize_line;

use crate::error::ApiError;
use crate::stream::{BodyProducer, StreamWriter};

/// A separate media type, so that a generated client need not recognize a dry run by its shape.
pub const DRY_RUN_MEDIA_TYPE: &str = "application/vnd.waypost.dry-run+json";

pub struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    /// Streams the body, in place of `body`.
    producer: Option<BodyProducer>,
    /// For the error log only.
    log_message: String,
}

impl From<ApiError> for Response {
    fn from(error: ApiError) -> Self {
        let from_message = |status, detail| {
            Self::from_error_body(
                status,
                &ErrorMessage {
                    detail,
                    operation: None,
                },
            )
        };
        let from_operation = |status, operation: OperationError| {
            let (detail, operation) = (operation.to_string(), Some(operation));
            Self::from_error_body(status, &ErrorMessage { detail, operation })
        };
        let from_unavailable = |error, bootstrapping| {
            let detail = UnavailableDetail {
                error,
                retryable: true,
                bootstrapping,
            };
            Self::from_error_body(503, &Unavailable { detail }).with_header("Retry-After", 1)
        };
        // The client does not learn `reason`.
        let from_auth_error = |status, detail: &str, reason| Self {
            log_message: format!("{detail}: {reason}"),
            ..from_message(status, detail.into())
        };
        match error {
            ApiError::Unauthorized(reason) => from_auth_error(401, "unauthorized", reason)
                .with_header("WWW-Authenticate", "Bearer"),
            ApiError::Forbidden(reason) => from_auth_error(403, "forbidden", reason),
            ApiError::NotFound(cause) => from_message(404, cause),
            ApiError::MethodNotAllowed { allow } => {
                from_message(405, format!("this path takes {allow}")).with_header("Allow", allow)
            }
            ApiError::Conflict(cause) | ApiError::ReservedName { cause, .. } => {
                from_message(409, cause)
            }
            ApiError::OperationConflict(operation) => from_operation(409, operation),
            ApiError::OperationTooLarge(operation) => from_operation(413, operation),
            ApiError::Gone(cause) => from_message(410, cause),
            ApiError::PreconditionFailed(cause) => {
                from_message(412, format!("the condition does not hold: {cause}"))
            }
            ApiError::TooLarge(cause) => from_message(413, cause),
            ApiError::Invalid(error) => Self::from_error_body(
                422,
                &ValidationErrors {
                    detail: vec![error],
                },
            ),
            ApiError::Internal(cause) => from_message(502, cause),
            ApiError::Unavailable(cause) => from_unavailable(cause, false),
            ApiError::Bootstrapping(cause) => from_unavailable(cause, true),
        }
    }
}

impl Response {
    fn from_error_body(status: u16, body: &impl Serialize) -> Self {
        Self {
            status,
            ..Self::from_json(body)
        }
    }

    pub fn no_content() -> Self {
        Self {
            status: 204,
            headers: Vec::new(),
            body: Bytes::new(),
            producer: None,
            log_message: String::new(),
        }
    }

    /// Tells the worker to read the body and resend the request.
    pub fn continue_request() -> Self {
        Self {
            status: 100,
            ..Self::no_content()
        }
    }

    pub fn not_modified() -> Self {
        Self {
            status: 304,
            ..Self::no_content()
        }
    }

    pub fn from_stream(
        content_type: &str,
        produce: impl for<'a> FnOnce(&'a mut StreamWriter) -> BoxFuture<'a, io::Result<()>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let response = Self {
            status: 200,
            producer: Some(Box::new(produce)),
            ..Self::no_content()
        };
        response
            .with_header("Content-Type", content_type)
            .with_header("Cache-Control", "no-store")
    }

    pub fn from_bytes(content_type: &str, body: impl Into<Bytes>) -> Self {
        let response = Self {
            status: 200,
            body: body.into(),
            ..Self::no_content()
        };
        let length = response.body.len();
        response
            .with_header("Content-Type", content_type)
            .with_header("Content-Length", length)
    }

    pub fn from_json(value: &impl Serialize) -> Self {
        let mut body = serde_json::to_vec(value).expect("responses are plain data");
        body.push(b'\n');
        Self::from_bytes("application/json", body).with_header("Cache-Control", "no-store")
    }

    pub fn with_header(mut self, name: &'static str, value: impl Display) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn with_generation(self, generation: u64) -> Self {
        self.with_header(GENERATION_HEADER, generation)
    }

    /// Returns the head and body of a response that is not a stream.
    pub fn encode(self, head_only: bool) -> (String, Bytes) {
        let (head, body, _) = self.into_parts(head_only);
        (head, body)
    }

    /// The head is one line of tab-separated fields: the status, the body's length (-1 for a
    /// stream), the log message, then each header's name and value.
    pub fn into_parts(self, head_only: bool) -> (String, Bytes, Option<BodyProducer>) {
        let (body, producer) = if head_only {
            (Bytes::new(), None)
        } else {
            (self.body, self.producer)
        };
        let length = if producer.is_some() {
            -1
        } else {
            body.len() as i64
        };
        let mut head = format!(
            "{}\t{length}\t{}",
            self.status,
            sanitize_line(&self.log_message)
        );
        for (name, value) in self.headers {
            write!(head, "\t{name}\t{}", sanitize_line(&value))
                .expect("writing to a string cannot fail");
        }
        (head, body, producer)
    }
}
