//! Streamed responses. The worker receives each chunk as its length on one line followed by its
//! bytes, and then the line `end`.

use std::io;

use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;
use waypost_auth::Permissions;

use crate::error::ApiError;

const CHUNK_BYTES: usize = 32 << 10;

pub type BodyProducer =
    Box<dyn for<'a> FnOnce(&'a mut StreamWriter) -> BoxFuture<'a, io::Result<()>> + Send + Sync>;

pub struct StreamWriter {
    socket: UnixStream,
    buffer: Vec<u8>,
    /// Cancelled when the owner shuts down. An endless stream must then stop.
    pub stopped: CancellationToken,
}

impl StreamWriter {
    pub async fn run(
        socket: UnixStream,
        stopped: CancellationToken,
        produce: BodyProducer,
    ) -> io::Result<()> {
        let mut writer = Self {
            socket,
            buffer: Vec::new(),
            stopped,
        };
        produce(&mut writer).await?;
        writer.flush().await?;
        writer.socket.write_all(b"end\n").await
    }

    pub fn write_text(&mut self, text: &str) {
        self.buffer.extend_from_slice(text.as_bytes());
    }

    pub fn write_json(&mut self, value: &impl Serialize) {
        serde_json::to_writer(&mut self.buffer, value).expect("responses are plain data");
    }

    /// Writes `object`, whose last field must be an empty array, without the closing `]}`.
    pub fn begin_trailing_array(&mut self, object: &impl Serialize) {
        self.write_json(object);
        debug_assert!(self.buffer.ends_with(b"[]}"));
        self.buffer.truncate(self.buffer.len() - 2);
    }

    /// Sends the buffer if it holds a whole chunk, and yields to other tasks.
    pub async fn flush_if_full(&mut self) -> io::Result<()> {
        tokio::task::consume_budget().await;
        if self.buffer.len() >= CHUNK_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// An empty chunk is a keepalive for the worker.
    pub async fn flush(&mut self) -> io::Result<()> {
        let length = format!("{}\n", self.buffer.len());
        self.socket
            .write_all_buf(&mut bytes::Buf::chain(length.as_bytes(), &self.buffer[..]))
            .await?;
        self.buffer.clear();
        Ok(())
    }
}

/// Limits the concurrent streams of one kind, since each holds descriptors and some history. Scoped
/// tokens have a separate pool, so that they cannot lock out an operator.
pub struct StreamLimiter {
    pools: [Semaphore; 2],
    pool_size: usize,
    description: &'static str,
}

impl StreamLimiter {
    pub const fn new(pool_size: usize, description: &'static str) -> Self {
        Self {
            pools: [
                Semaphore::const_new(pool_size),
                Semaphore::const_new(pool_size),
            ],
            pool_size,
            description,
        }
    }

    pub fn acquire_permit(
        &self,
        permissions: &Permissions,
    ) -> Result<SemaphorePermit<'_>, ApiError> {
        let pool = &self.pools[usize::from(permissions.is_unrestricted())];
        pool.try_acquire().map_err(|_| {
            ApiError::unavailable(format_args!(
                "the limit is {} {} on a node",
                self.pool_size, self.description
            ))
        })
    }
}
