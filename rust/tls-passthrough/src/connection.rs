//! Handles one connection: reads its preamble, connects to a destination, and relays.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

use crate::copy::BidirectionalCopy;
use crate::loop_detection::{self, LoopDetector, PendingHello};
use crate::preamble::{Preamble, build_proxy_header};
use crate::{Attempts, Destination, Router, Timeouts};

const ROUTE_RETRY_INTERVAL: Duration = Duration::from_millis(2);
const FULL_BACKLOG_RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub struct Relay<R> {
    router: R,
    timeouts: Timeouts,
    loop_detector: LoopDetector,
}

struct Upstream<'a> {
    stream: Either<TcpStream, UnixStream>,
    header: Vec<u8>,
    pending_hello: Option<PendingHello<'a>>,
}

impl<R: Router> Relay<R> {
    pub fn new(router: R, timeouts: Timeouts) -> Self {
        Self {
            router,
            timeouts,
            loop_detector: LoopDetector::default(),
        }
    }

    pub async fn handle(self: Rc<Self>, mut client: UnixStream) {
        // Boxed, so that a long-lived connection does not retain the memory of the setup future.
        let Some((mut attempts, mut upstream, mut copy)) =
            Box::pin(self.establish_upstream(&mut client)).await
        else {
            return;
        };
        let on_progress = |has_responded| match has_responded {
            true => {
                upstream.pending_hello = None;
                attempts.on_response();
            }
            false => attempts.on_waiting(),
        };
        let result = copy
            .run(
                &mut client,
                &mut upstream.stream,
                self.timeouts.idle,
                on_progress,
            )
            .await;
        if let Err(error) = result {
            log::debug!("a relayed TLS connection failed: {error}");
        }
        attempts.on_finished(copy.bytes_from_client(), copy.bytes_to_client());
    }

    async fn establish_upstream(
        &self,
        stream: &mut UnixStream,
    ) -> Option<(R::Attempts, Upstream<'_>, BidirectionalCopy)> {
        let preamble = run_with_timeout(self.timeouts.hello, Preamble::read(stream))
            .await
            .inspect_err(|error| {
                log::debug!("closing a TLS connection without a server name: {error}")
            })
            .ok()?;
        let name = &preamble.hello.server_name;
        let mut attempts = loop {
            match self.router.route(name, &preamble.addresses) {
                Some(attempts) => break attempts,
                None => sleep(ROUTE_RETRY_INTERVAL).await,
            }
        };
        while let Some((destination, connect_timeout)) = attempts.next() {
            match run_with_timeout(connect_timeout, self.connect(&destination, &preamble)).await {
                Ok(mut upstream) => {
                    attempts.on_connected();
                    let copy = BidirectionalCopy::new(
                        std::mem::take(&mut upstream.header),
                        &preamble.bytes,
                    );
                    return Some((attempts, upstream, copy));
                }
                Err(error) => {
                    log::error!("cannot relay TLS for {name:?} to {destination}: {error}");
                    attempts.on_failed(&error);
                }
            }
        }
        None
    }

    async fn connect(
        &self,
        destination: &Destination,
        preamble: &Preamble,
    ) -> io::Result<Upstream<'_>> {
        let header = match destination {
            Destination::Origin {
                proxy_protocol: false,
                ..
            } => Vec::new(),
            _ => build_proxy_header(&preamble.addresses)?,
        };
        let pending_hello = match destination {
            Destination::Origin { .. } => Some(self.loop_detector.register(preamble.hello.random)?),
            Destination::Local(_) => None,
        };
        let stream = match destination {
            Destination::Origin { address, .. } => {
                loop_detection::reject_own_listener(*address, &preamble.addresses)?;
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Either::Left(stream)
            }
            Destination::Local(path) => Either::Right(connect_local(path).await?),
        };
        Ok(Upstream {
            stream,
            header,
            pending_hello,
        })
    }
}

/// Retries on `WouldBlock`, which a unix socket returns while its backlog is full.
async fn connect_local(path: &Path) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                sleep(FULL_BACKLOG_RETRY_INTERVAL).await
            }
            result => return result,
        }
    }
}

async fn run_with_timeout<T>(
    duration: Duration,
    future: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(duration, future).await?
}
