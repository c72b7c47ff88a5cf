//! Publishes this node's DNS results and error pages. They are in shared memory, so the last valid
//! values outlive the owner that fetched them.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use waypost_model::resource::Address;
use waypost_shm::{ControlBlock, Reader, TableId, TableVersion, Writer};

use waypost_shm::entries::{LocalCacheKey, decode_ips};

pub struct LocalCacheWriter {
    writer: Writer,
    /// The previous owner's entries, until `retain_keys` has copied those that are still required.
    inherited: Option<Reader>,
    values: HashMap<LocalCacheKey, Vec<u8>>,
}

/// Workers only test whether the version has changed.
fn generate_version() -> TableVersion {
    TableVersion {
        generation: fastrand::u64(..),
        ..TableVersion::default()
    }
}

impl LocalCacheWriter {
    pub fn new(control_block: Arc<ControlBlock>) -> Self {
        let inherited = Some(Reader::new(
            control_block.clone(),
            TableId::LocalCache,
            drop,
        ));
        Self {
            writer: Writer::new(control_block, TableId::LocalCache),
            inherited,
            values: HashMap::new(),
        }
    }

    pub fn retain_keys(&mut self, required_keys: &HashSet<LocalCacheKey>) {
        if let Some(mut reader) = self.inherited.take()
            && let Some(view) = reader.view()
        {
            let inherit = |cache_key: &LocalCacheKey| {
                Some((cache_key.clone(), view.get(cache_key.key())?.to_vec()))
            };
            self.values = required_keys.iter().filter_map(inherit).collect();
            return self.rebuild();
        }
        let removed: Vec<_> = self
            .values
            .extract_if(|cache_key, _| !required_keys.contains(cache_key))
            .collect();
        removed
            .iter()
            .for_each(|(cache_key, _)| self.publish(cache_key));
    }

    pub fn get(&self, cache_key: &LocalCacheKey) -> Option<&[u8]> {
        self.values.get(cache_key).map(Vec::as_slice)
    }

    pub fn get_ips(&self, address: &Address) -> Vec<IpAddr> {
        let read_cached_ips = || {
            decode_ips(
                self.get(&LocalCacheKey::Host(address.address.clone()))
                    .unwrap_or_default(),
            )
        };
        address.ip().map_or_else(read_cached_ips, |ip| vec![ip])
    }

    pub fn set(&mut self, cache_key: &LocalCacheKey, value: &[u8]) {
        if self.get(cache_key) != Some(value) || self.writer.version().is_none() {
            self.values.insert(cache_key.clone(), value.to_vec());
            self.publish(cache_key);
        }
    }

    fn publish(&mut self, cache_key: &LocalCacheKey) {
        let value = self.values.get(cache_key).map(Vec::as_slice);
        if self
            .writer
            .update(generate_version(), |table| {
                table.put(cache_key.key(), value)
            })
            .is_err()
        {
            self.rebuild();
        }
    }

    fn rebuild(&mut self) {
        let values = &self.values;
        if let Err(error) = self.writer.rebuild(generate_version(), |put| {
            values
                .iter()
                .for_each(|(cache_key, value)| put(cache_key.key(), value))
        }) {
            log::error!("cannot write DNS results and error pages to shared memory: {error}");
        }
    }
}
