//! An error response from a node's API.

use waypost_api_types::error::{ErrorBody, PathSegment};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: u16,
    /// The text for the user: the node's cause, with a hint where the node gives none.
    pub message: String,
    /// `None` if the body is not the API's, as when an intermediate proxy responds.
    pub body: Option<ErrorBody>,
}

impl ApiError {
    /// The HTTP status, if `error` is an [`ApiError`].
    pub fn get_status(error: &anyhow::Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|error| error.status)
    }

    /// For the response to a batch: the index of the operation that caused it, the path of the
    /// invalid field within that operation's body, and the cause. A 403 identifies no operation.
    pub fn find_operation(&self) -> Option<(usize, Vec<PathSegment>, &str)> {
        match self.body.as_ref()? {
            ErrorBody::Message(body) => {
                let operation = body.operation.as_ref()?;
                let path = Vec::from_iter(operation.reserved_name.clone().map(PathSegment::Key));
                Some((operation.index, path, &operation.cause))
            }
            ErrorBody::Invalid(body) => {
                let [_, _, PathSegment::Index(index), path @ ..] = &body.detail.first()?.loc[..]
                else {
                    return None;
                };
                let body_path = path.strip_prefix(&[PathSegment::Key("body".into())]);
                Some((*index, body_path.unwrap_or(path).to_vec(), &self.message))
            }
            ErrorBody::Unavailable(_) => None,
        }
    }
}
