//! Limits the total size of the large bodies in memory. Each takes several times its size, and the
//! owner also serves clients, so the others wait in nginx's temporary files.

use std::time::Instant;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout_at;

use crate::error::ApiError;

/// The default limit for a body.
pub const BODY_BYTES_MAX: u64 = 1 << 20;
/// The limit for a batch or a whole map.
pub const BULK_BODY_BYTES_MAX: u64 = 256 << 20;

static AVAILABLE_BYTES: Semaphore = Semaphore::const_new(BULK_BODY_BYTES_MAX as usize);

/// `body_length` must be within its endpoint's limit. A small body needs no permit.
pub async fn acquire_permit(
    body_length: Option<u64>,
    deadline: Instant,
) -> Result<Option<SemaphorePermit<'static>>, ApiError> {
    let Some(length) = body_length.filter(|&length| length > BODY_BYTES_MAX) else {
        return Ok(None);
    };
    let permit = timeout_at(deadline.into(), AVAILABLE_BYTES.acquire_many(length as u32)).await;
    permit
        .map(Result::ok)
        .map_err(|_| ApiError::unavailable("this node is busy with other large writes"))
}
