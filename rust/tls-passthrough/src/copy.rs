//! Copies bytes in both directions between two sockets.
//!
//! `tokio::io::copy_bidirectional` allocates two buffers per connection, which are either too small
//! for throughput or too large for many idle connections. Here all connections read into one
//! thread-local buffer, and retain only the bytes that could not be written immediately.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};

const BUFFER_BYTES: usize = 64 * 1024;
const WAITING_INTERVAL: Duration = Duration::from_millis(500);
/// A client that has closed its side has usually left, and a frozen origin never closes the other.
/// These replace the idle timeout then: before the origin's first byte, and after it.
const HALF_CLOSED_TIMEOUTS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_BYTES]);
}

pub struct BidirectionalCopy {
    to_origin: Direction,
    to_client: Direction,
    header_bytes: u64,
}

impl BidirectionalCopy {
    /// `header` and `first_bytes` are sent in one write, and so usually in one packet.
    pub fn new(mut header: Vec<u8>, first_bytes: &[u8]) -> Self {
        let header_bytes = header.len() as u64;
        header.extend_from_slice(first_bytes);
        Self {
            to_origin: Direction {
                pending: header,
                ..Direction::default()
            },
            to_client: Direction::default(),
            header_bytes,
        }
    }

    pub fn bytes_from_client(&self) -> u64 {
        self.to_origin
            .bytes_written
            .saturating_sub(self.header_bytes)
    }

    pub fn bytes_to_client(&self) -> u64 {
        self.to_client.bytes_written
    }

    /// Runs until both directions are closed. Calls `on_progress` with false periodically until the
    /// origin's first byte, and then once with true.
    pub async fn run(
        &mut self,
        client: &mut (impl AsyncRead + AsyncWrite + Unpin),
        origin: &mut (impl AsyncRead + AsyncWrite + Unpin),
        idle_timeout: Duration,
        mut on_progress: impl FnMut(bool),
    ) -> io::Result<()> {
        let mut has_responded = false;
        let mut idle_timer = pin!(sleep(idle_timeout.min(WAITING_INTERVAL)));
        let mut last_activity = Instant::now();
        poll_fn(|context| {
            let before = self.bytes_written();
            let sent = self.to_origin.poll(context, client, origin)?;
            let received = self.to_client.poll(context, origin, client)?;
            if !has_responded && self.to_client.bytes_written > 0 {
                has_responded = true;
                on_progress(true);
            }
            if sent.is_ready() && received.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if self.bytes_written() != before {
                last_activity = Instant::now();
            }
            let deadline = last_activity
                + match sent.is_ready() {
                    true => idle_timeout.min(HALF_CLOSED_TIMEOUTS[usize::from(has_responded)]),
                    false => idle_timeout,
                };
            if deadline < idle_timer.deadline() {
                idle_timer.as_mut().reset(deadline);
            }
            // The timer is postponed only when it fires, which avoids a timer update for each read.
            loop {
                ready!(idle_timer.as_mut().poll(context));
                if Instant::now() >= deadline {
                    return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
                }
                idle_timer.as_mut().reset(if has_responded {
                    deadline
                } else {
                    on_progress(false);
                    deadline.min(Instant::now() + WAITING_INTERVAL)
                });
            }
        })
        .await
    }

    fn bytes_written(&self) -> u64 {
        self.to_origin.bytes_written + self.to_client.bytes_written
    }
}

/// One direction of a connection.
#[derive(Default)]
struct Direction {
    /// Read but not yet written. Nothing more is read until it is empty.
    pending: Vec<u8>,
    bytes_written: u64,
    is_closed: bool,
}

impl Direction {
    /// Tokio's cooperative budget makes I/O yield, so a busy connection cannot starve the others.
    fn poll(
        &mut self,
        context: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        if !self.pending.is_empty() {
            let mut pending = std::mem::take(&mut self.pending);
            let consumed = self.write(context, sink, &pending);
            if consumed < pending.len() {
                pending.drain(..consumed);
                self.pending = pending;
            }
        }
        BUFFER.with_borrow_mut(|buffer| {
            while !self.is_closed {
                if !self.pending.is_empty() {
                    return Poll::Pending;
                }
                let mut buffer = ReadBuf::new(buffer);
                ready!(Pin::new(&mut *source).poll_read(context, &mut buffer))?;
                let bytes = buffer.filled();
                if bytes.is_empty() {
                    // If the sink is disconnected, the other direction detects it.
                    let _ = ready!(Pin::new(&mut *sink).poll_shutdown(context));
                    self.is_closed = true;
                }
                let consumed = self.write(context, sink, bytes);
                self.pending = bytes[consumed..].to_vec();
            }
            Poll::Ready(Ok(()))
        })
    }

    /// Returns the number of bytes consumed. If that is less than `bytes.len()`, `sink` will wake
    /// the task.
    fn write(
        &mut self,
        context: &mut Context,
        sink: &mut (impl AsyncWrite + Unpin),
        bytes: &[u8],
    ) -> usize {
        let mut consumed = 0;
        while consumed < bytes.len() {
            match Pin::new(&mut *sink).poll_write(context, &bytes[consumed..]) {
                Poll::Pending => break,
                Poll::Ready(Ok(written @ 1..)) => {
                    consumed += written;
                    self.bytes_written += written as u64;
                }
                // Close only this direction: the peer may have sent a response before
                // disconnecting.
                Poll::Ready(_) => {
                    self.is_closed = true;
                    return bytes.len();
                }
            }
        }
        consumed
    }
}
