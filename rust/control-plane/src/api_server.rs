//! Serves workers' API requests on a unix socket, one at a time on each connection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use futures_util::StreamExt;
use prost::Message as _;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::socket::accept_connection;
use waypost_api::Api;
use waypost_api::message::ApiRequest;
use waypost_api::stream::StreamWriter;

/// How long a worker has to close its side. It normally does so at once, but may not be scheduled.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve_workers(
    api: Arc<Api>,
    listener: UnixListener,
    stopped: CancellationToken,
    connections: TaskTracker,
    streams: Handle,
) {
    loop {
        let stream = accept_connection(&listener).await;
        connections.spawn(serve_connection(
            api.clone(),
            stream,
            stopped.child_token(),
            streams.clone(),
        ));
    }
}

/// Once `stopped` is cancelled, it closes without a response, and the worker retries with the next
/// owner. A streaming response moves to `streams`, so that its readers cannot delay Raft.
async fn serve_connection(
    api: Arc<Api>,
    stream: UnixStream,
    stopped: CancellationToken,
    streams: Handle,
) -> io::Result<()> {
    let mut frames = LengthDelimitedCodec::builder()
        .max_frame_length(u32::MAX as usize)
        .new_read(stream);
    loop {
        let handle_request = async {
            let message = ApiRequest::decode(frames.next().await?.ok()?.freeze()).ok()?;
            Some(
                api.handle_request(&message)
                    .await
                    .into_parts(message.method == "HEAD"),
            )
        };
        let Some(Some((head, body, producer))) = stopped.run_until_cancelled(handle_request).await
        else {
            break;
        };
        frames
            .get_mut()
            .write_all_buf(&mut Buf::chain(head.as_bytes(), &b"\n"[..]).chain(body))
            .await?;
        if let Some(produce) = producer {
            let socket = frames.into_inner().into_std()?;
            return streams
                .spawn(async {
                    StreamWriter::run(UnixStream::from_std(socket)?, stopped, produce).await
                })
                .await?;
        }
    }
    // Closing with a request unread or in flight would make nginx log an error.
    frames.get_mut().shutdown().await?;
    timeout(CLOSE_TIMEOUT, copy(frames.get_mut(), &mut sink()))
        .await?
        .map(drop)
}
