//! Transfers frames over one upgraded connection to a peer, whichever side opened it.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use futures_util::StreamExt;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use waypost_cluster::{FRAME_BYTES_MAX, Frame, LinkId};

pub const PATH: &str = "/internal/link";
pub const PROTOCOL: &str = "waypost-link/1";
/// Peers send a status frame ten times a second.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const WRITE_BYTES_TARGET: usize = 64 << 10;

pub trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

pub type Stream = Pin<Box<dyn Duplex>>;

pub struct InboundFrame {
    pub link: LinkId,
    /// `None` when the link has closed.
    pub frame: Option<Frame>,
    pub bytes: usize,
}

pub async fn transfer_frames(
    link: LinkId,
    stream: Stream,
    unsent: mpsc::Receiver<Frame>,
    inbound_frames: mpsc::Sender<InboundFrame>,
    mut open: oneshot::Sender<()>,
) {
    let (reader, writer) = tokio::io::split(stream);
    tokio::select! {
        // Sending has priority, so that an owner's last status frame is sent at shutdown.
        biased;
        _ = send_frames(writer, unsent) => {}
        _ = receive_frames(link, reader, &inbound_frames) => {}
        () = open.closed() => {}
    }
    inbound_frames
        .send(InboundFrame {
            link,
            frame: None,
            bytes: 0,
        })
        .await
        .ok();
}

async fn receive_frames(
    link: LinkId,
    reader: impl AsyncRead + Unpin,
    inbound_frames: &mpsc::Sender<InboundFrame>,
) -> Option<()> {
    let mut frames = LengthDelimitedCodec::builder()
        .max_frame_length(FRAME_BYTES_MAX)
        .new_read(reader);
    loop {
        let bytes = timeout(IDLE_TIMEOUT, frames.next())
            .await
            .ok()??
            .ok()?
            .freeze();
        let inbound_frame = InboundFrame {
            link,
            bytes: bytes.len(),
            frame: Some(Frame::decode(bytes).ok()?),
        };
        inbound_frames.send(inbound_frame).await.ok()?;
    }
}

async fn send_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut unsent: mpsc::Receiver<Frame>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    while let Some(first) = unsent.recv().await {
        let mut next = Some(first);
        while let Some(frame) = next {
            bytes.extend((frame.encoded_len() as u32).to_be_bytes());
            frame.encode(&mut bytes)?;
            next = (bytes.len() < WRITE_BYTES_TARGET)
                .then(|| unsent.try_recv().ok())
                .flatten();
        }
        timeout(IDLE_TIMEOUT, async {
            writer.write_all(&bytes).await.and(writer.flush().await)
        })
        .await??;
        bytes.clear();
    }
    Ok(())
}
