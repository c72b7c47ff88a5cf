//! Keeps any one route from taking all of a worker's connections.
//!
//! A route's limit is a multiple of the connections that are still free. So one busy route may use
//! most of them, several share them equally, and some always remain for a route that holds few.

use rapidhash::RapidHashMap;
use waypost_platform::DescriptorBudget;
use waypost_shm::origins::now_ms;

/// The open requests that a host may have for each free connection. Each takes two connections, so
/// one host stops at four fifths of them.
const HOST_FACTOR: usize = 2;
/// The same for all the hosts of one connector or address. It is higher, so that one host does not
/// bring its neighbours to it.
const ORIGIN_FACTOR: usize = 4;
const WARNING_INTERVAL_MS: u64 = 10_000;

/// A worker's client and upstream connections.
#[derive(Clone, Copy)]
pub struct ConnectionPool {
    pub capacity: usize,
    /// Includes the idle client connections that nginx may close. Any thread may call it.
    pub count_free: fn() -> usize,
}

/// Hashes of a request's host, and of its connector or address.
pub type RouteKeys = [u64; 2];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Load {
    Normal,
    /// The request may be served from the cache, but must not wait for an origin.
    High,
    Critical,
}

pub struct Admission {
    count_free: fn() -> usize,
    /// The connections for which the worker has no file descriptors.
    unusable_count: usize,
    capacity: usize,
    open_requests: [RapidHashMap<u64, usize>; 2],
    next_warning_ms: u64,
}

impl Admission {
    pub fn new(pool: ConnectionPool, descriptors_per_connection: usize) -> Self {
        let descriptor_count = DescriptorBudget::read().traffic;
        let capacity = pool
            .capacity
            .min(descriptor_count / descriptors_per_connection);
        Self {
            count_free: pool.count_free,
            unusable_count: pool.capacity - capacity,
            capacity,
            open_requests: Default::default(),
            next_warning_ms: 0,
        }
    }

    #[inline]
    fn count_free_connections(&self) -> usize {
        (self.count_free)().saturating_sub(self.unusable_count)
    }

    /// Until a quarter of the connections are in use, requests are neither limited nor counted.
    #[inline]
    pub fn is_counting(&self) -> bool {
        self.count_free_connections() < self.capacity / 4 * 3
    }

    /// Counts a request until [`Admission::end_request`], and returns its route's load before it.
    pub fn begin_request(&mut self, keys: RouteKeys) -> Load {
        let free_count = self.count_free_connections();
        // A sixteenth is for routes with nothing open, and the last 64th for the API and the peers.
        let spare_count = free_count.saturating_sub(self.capacity / 16);
        let mut load = match free_count > self.capacity / 64 {
            true => Load::Normal,
            false => Load::Critical,
        };
        let counts = self.open_requests.iter_mut().zip(keys);
        for ((counts, key), factor) in counts.zip([HOST_FACTOR, ORIGIN_FACTOR]) {
            let (open_count, limit) = (counts.entry(key).or_default(), factor * spare_count);
            load = load.max(match *open_count {
                count if count <= limit => Load::Normal,
                count if count <= limit + limit / 2 => Load::High,
                _ => Load::Critical,
            });
            *open_count += 1;
        }
        load
    }

    pub fn end_request(&mut self, keys: RouteKeys) {
        for (counts, key) in self.open_requests.iter_mut().zip(keys) {
            if let Some(count @ 2..) = counts.remove(&key) {
                counts.insert(key, count - 1);
            }
        }
    }

    pub fn warn_of_rejection(&mut self, host: &[u8]) {
        if now_ms() >= self.next_warning_ms {
            self.next_warning_ms = now_ms() + WARNING_INTERVAL_MS;
            log::warn!(
                "this worker has {} of {} connections free, so it rejects requests to the routes that hold the most, such as {:?}",
                self.count_free_connections(),
                self.capacity,
                String::from_utf8_lossy(host)
            );
        }
    }
}
