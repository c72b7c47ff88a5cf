//! Periodically resolves origins' host names.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep_until};

use super::Monitor;
use super::sockets::AttemptHistory;
use crate::backoff::Backoff;
use waypost_outbound::resolver::{QUERY_TIMEOUT, Resolution};
use waypost_shm::entries::{LocalCacheKey, decode_ips, encode_ip};

const REFRESH_MIN: Duration = Duration::from_secs(1);
/// Also how soon an edit of `/etc/hosts` is noticed, since its entries have no TTL.
const REFRESH_MAX: Duration = Duration::from_secs(30);
const RETRY_MAX: Duration = Duration::from_secs(4);

pub async fn refresh_host(monitor: Rc<Monitor>, host: String) {
    let key = LocalCacheKey::Host(host.clone());
    let (mut backoff, mut is_failing) = (Backoff::new(REFRESH_MIN, RETRY_MAX), false);
    // The first lookup starts from the addresses that the previous owner published.
    let inherited_ips = decode_ips(monitor.local_cache.borrow().get(&key).unwrap_or_default());
    let history = AttemptHistory::new(!inherited_ips.is_empty());
    let resolution = RefCell::new(Resolution::from_ips(inherited_ips));
    let publish = |latest: Resolution| {
        let value = latest.ips.iter().copied().map(encode_ip).collect_vec();
        let mut local_cache = monitor.local_cache.borrow_mut();
        local_cache.set(&key, value.as_flattened());
        resolution.replace(latest);
    };
    let mut due = Instant::now();
    loop {
        let look_up = || async {
            let (started, last) = (Instant::now(), resolution.borrow().clone());
            let result = monitor.dns.refresh(&host, &last, publish).await;
            (result, started.elapsed())
        };
        let (result, _) = (monitor.lookups)
            .run_attempt(&history, due, look_up, |(_, duration)| {
                *duration >= QUERY_TIMEOUT
            })
            .await;
        let delay = match result {
            Ok(ttl) => {
                backoff.reset();
                if mem::take(&mut is_failing) {
                    log::warn!("{host} resolves again");
                }
                ttl.clamp(REFRESH_MIN, REFRESH_MAX)
            }
            Err(error) => {
                let mut local_cache = monitor.local_cache.borrow_mut();
                // An empty entry tells requests not to wait for the lookup.
                let last = local_cache.get(&key).unwrap_or_default().to_vec();
                local_cache.set(&key, &last);
                if !mem::replace(&mut is_failing, true) {
                    log::warn!(
                        "cannot resolve {host}, so its last {} addresses stay in use: {error}",
                        last.len() / 16
                    );
                }
                backoff.next_delay()
            }
        };
        due = Instant::now() + delay;
        sleep_until(due).await;
    }
}
