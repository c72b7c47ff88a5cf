//! Cache keys.

use std::io::Write;

use waypost_model::state::hash_url_to_slot;
use waypost_shm::View;
use waypost_shm::entries::build_purged_url_key;
use waypost_shm::origins::now_ms;

use crate::request::RequestInfo;

const UNCACHEABLE_SLOT_COUNT: usize = 4096;
const UNCACHEABLE_MS: u64 = 60_000;
const UNCACHEABLE_AFTER_ERROR_MS: u64 = 2000;

/// The key has the cluster's id because generations repeat after a recovery, while entries stay on disk.
pub fn write_key(
    key: &mut Vec<u8>,
    view: View<'_>,
    cache_version: u64,
    host: &[u8],
    authority: &[u8],
    info: &RequestInfo<'_>,
) {
    let purged = view.get(build_purged_url_key(
        &hash_url_to_slot(host, info.uri).to_ne_bytes(),
    ));
    let purge_version = purged
        .and_then(|value| value.try_into().ok())
        .map_or(0, u64::from_ne_bytes);
    let version = cache_version.max(purge_version);
    let scheme = if info.is_https { "https" } else { "http" };
    // The connection's own scheme selects the origin's port.
    let transport = if info.is_encrypted { "tls" } else { "tcp" };
    write!(
        key,
        "{:016x} {version} {transport} {scheme}://",
        view.version().cluster_id
    )
    .expect("writing to a Vec cannot fail");
    key.extend_from_slice(authority);
    key.extend_from_slice(info.uri);
}

/// Hashes of the keys whose last response was not stored, each with an expiry. Their requests are not collapsed.
pub struct UncacheableKeys(Box<[(u64, u64); UNCACHEABLE_SLOT_COUNT]>);

impl Default for UncacheableKeys {
    fn default() -> Self {
        Self(Box::new([(0, 0); UNCACHEABLE_SLOT_COUNT]))
    }
}

impl UncacheableKeys {
    pub fn contains(&self, key_hash: u64) -> bool {
        let (slot_hash, expiry_ms) = self.0[key_hash as usize % UNCACHEABLE_SLOT_COUNT];
        slot_hash == key_hash && now_ms() < expiry_ms
    }

    pub fn record_response(&mut self, key_hash: u64, is_stored: bool, status: u16) {
        let duration_ms = match status {
            // These do not show whether the full response would be stored.
            206 | 304 | 412 | 416 => return,
            500.. => UNCACHEABLE_AFTER_ERROR_MS,
            _ => UNCACHEABLE_MS,
        };
        let slot = &mut self.0[key_hash as usize % UNCACHEABLE_SLOT_COUNT];
        if !is_stored || slot.0 == key_hash {
            *slot = (key_hash, if is_stored { 0 } else { now_ms() + duration_ms });
        }
    }
}
