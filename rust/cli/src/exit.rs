//! The command's exit statuses.

use std::path::Path;
use std::process::ExitCode;

use crate::api_error::ApiError;

pub const HELP: &str = "\
Exit status:
  0  success
  1  any other failure, or `check` found a fault
  2  an invalid argument, file or config
  3  `diff` found differences
  4  the credential is missing, invalid, or lacks permission
  5  the cluster's state does not allow it
  6  the node is unreachable or not ready; a retry may succeed";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExitStatus {
    Failed = 1,
    BadInput = 2,
    Differs = 3,
    Denied = 4,
    Conflict = 5,
    Unavailable = 6,
}

/// An error with its exit status. An empty message means that it has already been reported.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct ExitError(ExitStatus, String);

impl ExitStatus {
    pub fn with_message(self, message: impl ToString) -> anyhow::Error {
        ExitError(self, message.to_string()).into()
    }

    /// An error context that names the file at `path`, and sets the status to `BadInput`.
    pub fn invalid_file(path: &Path) -> ExitError {
        ExitError(Self::BadInput, path.display().to_string())
    }

    /// Returns an error with this status and no message if `condition` is true.
    pub fn fail_if(self, condition: bool) -> anyhow::Result<()> {
        if condition {
            Err(self.with_message(""))
        } else {
            Ok(())
        }
    }

    pub fn from_error(error: &anyhow::Error) -> Self {
        if let Some(ExitError(status, _)) = error.downcast_ref() {
            return *status;
        }
        match ApiError::get_status(error) {
            Some(401 | 403) => Self::Denied,
            Some(404 | 409 | 410 | 412) => Self::Conflict,
            Some(413 | 422) => Self::BadInput,
            Some(502..=504) => Self::Unavailable,
            _ => Self::Failed,
        }
    }
}

impl From<ExitStatus> for ExitCode {
    fn from(status: ExitStatus) -> Self {
        Self::from(status as u8)
    }
}
