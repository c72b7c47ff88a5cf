//! Attributes a failure to connect. nginx reports a refused connection, an invalid certificate and its
//! own lack of ports in the same way, so a separate connection distinguishes them.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use socket2::{Domain, Socket, Type};
use waypost_platform::is_resource_exhausted;
use waypost_shm::DownCause;

use super::{Pool, RetryState};
use crate::outcome::AttemptOutcome;
use waypost_shm::origins::{Endpoint, Failure, Origins, now_ms};

const CHECKS_MAX: usize = 64;

/// Connections whose outcome is not known yet.
#[derive(Default)]
pub struct ConnectChecks(Vec<Check>);

struct Check {
    socket: Socket,
    pool: Rc<Pool>,
    endpoint: Endpoint,
    started_ms: u64,
}

fn start_connecting(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

impl ConnectChecks {
    /// Classifies the current attempt, which failed to connect without timing out.
    pub fn classify_failure(&mut self, retry: &RetryState, origins: &Origins) -> AttemptOutcome {
        let Some((&endpoint, started_ms)) = retry.current_endpoint() else {
            return AttemptOutcome::ConnectFailedInconclusively;
        };
        self.poll(origins);
        if origins.health.get_state(endpoint.shared_key).down.is_some()
            || self.0.iter().any(|check| check.endpoint == endpoint)
        {
            return AttemptOutcome::ConnectFailedInconclusively;
        }
        match start_connecting(endpoint.address) {
            Err(error) if is_resource_exhausted(&error) => {
                AttemptOutcome::ConnectFailedInconclusively
            }
            Ok(socket) if retry.uses_tls => {
                if self.0.len() < CHECKS_MAX {
                    self.0.push(Check {
                        socket,
                        pool: retry.pool.clone(),
                        endpoint,
                        started_ms,
                    });
                    self.poll(origins);
                }
                AttemptOutcome::ConnectFailedInconclusively
            }
            _ => AttemptOutcome::Unreachable,
        }
    }

    /// Records the outcome of each check that has one.
    pub fn poll(&mut self, origins: &Origins) {
        self.0.retain(|check| {
            let (pool, socket) = (&check.pool, &check.socket);
            let failure = if socket.take_error().is_ok_and(|error| error.is_some()) {
                Failure::Unreachable
            } else if socket.peer_addr().is_err() {
                let timeout = pool.connector.connection_timeout.to_duration();
                return now_ms() < check.started_ms + timeout.as_millis() as u64;
            } else if pool.connector.fixed_host().is_some() {
                Failure::Conclusive(DownCause::Handshake)
            } else {
                // A certificate that lacks one client's host may be valid for all the others.
                return false;
            };
            origins.record_failure(&pool.name, &check.endpoint, failure, check.started_ms);
            false
        });
    }
}
