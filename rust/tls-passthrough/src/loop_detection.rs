//! Detects routing loops, in which an origin address is the proxy itself.
//!
//! A looping ClientHello would exhaust file descriptors, even behind a PROXY header if the listener
//! accepts one. The source address cannot identify a loop, because it may belong to another worker
//! or node, or be rewritten by NAT. The ClientHello's random can: it is the same in every
//! iteration, and no origin responds to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;

use crate::ClientAddresses;

/// Real clients never repeat a random. The margin is for tools that replay a recorded hello.
const MAX_PENDING_PER_RANDOM: u32 = 32;

type Random = [u8; 32];

/// Counts, for each random, the ClientHellos forwarded to an origin that has not yet responded.
#[derive(Default)]
pub struct LoopDetector(RefCell<HashMap<Random, u32>>);

/// A guard for one counted ClientHello. Drop it when the origin responds.
pub struct PendingHello<'a> {
    loop_detector: &'a LoopDetector,
    random: Random,
}

impl LoopDetector {
    pub fn register(&self, random: Random) -> io::Result<PendingHello<'_>> {
        let mut counts = self.0.borrow_mut();
        let count = counts.entry(random).or_default();
        if *count == MAX_PENDING_PER_RANDOM {
            return Err(build_loop_error());
        }
        *count += 1;
        Ok(PendingHello {
            loop_detector: self,
            random,
        })
    }
}

impl Drop for PendingHello<'_> {
    fn drop(&mut self) {
        let mut counts = self.loop_detector.0.borrow_mut();
        if let Some(count @ 2..) = counts.remove(&self.random) {
            counts.insert(self.random, count - 1);
        }
    }
}

/// Returns an error if `origin` is the address that the client connected to.
pub fn reject_own_listener(origin: SocketAddr, addresses: &ClientAddresses) -> io::Result<()> {
    let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    if canonical(origin) == canonical(addresses.destination) {
        return Err(build_loop_error());
    }
    Ok(())
}

fn build_loop_error() -> io::Error {
    io::Error::other("the route leads back to this proxy")
}
