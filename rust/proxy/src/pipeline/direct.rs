//! A request whose target is an address. It has no context: its few fields are in its request state.

use std::time::Duration;

use rapidhash::v3::rapidhash_v3;

use super::upstream::UpstreamChoice;
use crate::keep_alive::DEFAULT_IDLE_TIMEOUT;
use crate::request::{LastAttempt, Request, RequestInfo};
use crate::router::OriginAddress;

/// An IPv6 address in brackets.
const HOST_BYTES_MAX: usize = 41;
/// As in `nginx/proxy.conf`.
const IO_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct DirectUpstream {
    host: [u8; HOST_BYTES_MAX],
    host_length: u8,
    port: u16,
    is_tried: bool,
    is_repeat: bool,
}

/// Whether the first attempt's connection closed in a way that allows one repeat.
pub fn should_repeat(request: &impl Request) -> bool {
    let attempt = LastAttempt::read(request);
    attempt.attempt_count == 1
        && attempt
            .outcome
            .should_repeat(RequestInfo::read(request).is_replayable())
}

impl DirectUpstream {
    /// The address is copied, since the route table may be replaced before the balancer runs.
    #[inline]
    pub fn new(address: OriginAddress<'_>, previous: Option<&Self>) -> Self {
        let mut host = [0; HOST_BYTES_MAX];
        host[..address.host.len()].copy_from_slice(address.host);
        Self {
            host,
            host_length: address.host.len() as u8,
            port: address.port,
            is_tried: false,
            is_repeat: previous.is_some_and(|previous| previous.is_tried),
        }
    }

    #[inline]
    pub fn hash_address(&self) -> u64 {
        rapidhash_v3(&self.host[..self.host_length.into()]) ^ u64::from(self.port)
    }

    /// nginx runs the balancer a second time if a pooled connection turns out to be closed.
    #[inline]
    pub fn start_attempt(
        &mut self,
        request: &impl Request,
        is_upgrade: bool,
    ) -> Option<UpstreamChoice<'_>> {
        if std::mem::replace(&mut self.is_tried, true) {
            should_repeat(request).then_some(())?;
            self.is_repeat = true;
        }
        Some(UpstreamChoice {
            address: OriginAddress {
                host: &self.host[..self.host_length.into()],
                port: self.port,
            },
            pool_name: b"",
            connect_timeout: Duration::ZERO,
            // Setting it gives the request its own timeouts, which are raised after the handshake.
            io_timeout: if is_upgrade {
                IO_TIMEOUT
            } else {
                Duration::ZERO
            },
            // Other idle connections may be closed too.
            idle_timeout: if self.is_repeat {
                Duration::ZERO
            } else {
                DEFAULT_IDLE_TIMEOUT
            },
            extra_tries: 0,
        })
    }
}
