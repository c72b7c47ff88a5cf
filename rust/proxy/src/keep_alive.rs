//! How long a connection to an origin may stay idle. A request that meets the origin's own timeout fails.

use std::time::Duration;

use rapidhash::RapidHashMap;

use crate::request::headers::split_list;

pub const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Allows for the network's delay in both directions.
const MARGIN: Duration = Duration::from_secs(1);
const ORIGINS_MAX: usize = 1 << 16;

/// The timeouts that origins have announced, less a margin, by a hash of their address.
#[derive(Default)]
pub struct IdleTimeouts(RapidHashMap<u64, Duration>);

fn parse_timeout(header: &[u8]) -> Option<Duration> {
    let announced = split_list(header).find_map(|parameter| {
        let (name, value) = str::from_utf8(parameter).ok()?.split_once('=')?;
        let seconds = value.trim().trim_matches('"').parse().ok()?;
        (name.trim().eq_ignore_ascii_case("timeout")).then_some(Duration::from_secs(seconds))
    })?;
    Some(announced - MARGIN.min(announced / 2))
}

impl IdleTimeouts {
    /// `configured`, or the origin's own timeout if that is shorter.
    #[inline]
    pub fn get(&self, origin_key: u64, configured: Duration) -> Duration {
        let announced = self.0.get(&origin_key);
        announced.map_or(configured, |&announced| announced.min(configured))
    }

    /// Records a response's `Keep-Alive` header, which is empty if it has none, and returns its timeout.
    #[inline]
    pub fn record_header(&mut self, origin_key: u64, header: &[u8]) -> Option<Duration> {
        let timeout = parse_timeout(header)?;
        if self.0.len() == ORIGINS_MAX {
            self.0.clear();
        }
        self.0.insert(origin_key, timeout);
        Some(timeout)
    }
}
