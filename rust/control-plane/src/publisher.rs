//! Publishes the replicated state to shared memory.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::block_in_place;
use waypost_cluster::{Applier, Output, Publisher, Task};
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;
use waypost_model::state::{Change, State, StoredResource};
use waypost_model::target::StoredTarget;
use waypost_shm::{
    ControlBlock, Document, Key, Reader, Route, TableFull, TableId, TableVersion, Transaction,
    Writer,
};

use crate::handle::ClusterHandle;
use crate::owner::Owner;
use waypost_metrics::PublishedState;
use waypost_shm::entries::{build_purged_url_key, build_resource_key, build_route_key};

/// Replacing a map with more routes than this may block, however short the command is.
const INLINE_ROUTES_MAX: usize = 1000;

pub struct TablePublisher {
    control_block: Arc<ControlBlock>,
    writer: Writer,
    cluster: ClusterHandle,
    is_failing: bool,
    staged_state_path: PathBuf,
}

/// Encodes parts of a state as keys and values, reusing its buffers.
struct Encoder<'a> {
    state: &'a State,
    host: Vec<u8>,
    value: Vec<u8>,
}

impl Encoder<'_> {
    fn encode_route(&mut self, kind: MapKind, name: &str, target: &str) -> &[u8] {
        let route = match StoredTarget::split(target) {
            StoredTarget::Address { ip, port } => {
                let parts = if ip.contains(':') {
                    ["[", ip, "]"]
                } else {
                    ["", ip, ""]
                };
                self.host.clear();
                parts
                    .iter()
                    .for_each(|part| self.host.extend_from_slice(part.as_bytes()));
                Route::Address {
                    host: &self.host,
                    port: port.and_then(|port| port.parse().ok()),
                }
            }
            StoredTarget::Unavailable => Route::Unavailable,
            StoredTarget::Connector(connector) => Route::Connector(connector.as_bytes()),
            StoredTarget::Application(application) => Route::Application {
                name: application.as_bytes(),
                cache_version: self.state.cache_versions().get_route_version(kind, name),
            },
        };
        route.encode(&mut self.value);
        &self.value
    }

    fn encode_resource(&mut self, stored: &StoredResource) -> &[u8] {
        Document {
            digest: stored.digest,
            cache_version: stored.cache_version,
            bytes: &stored.bytes,
        }
        .encode(&mut self.value);
        &self.value
    }

    fn put_route(
        &mut self,
        table: &mut Transaction<'_>,
        kind: MapKind,
        name: &str,
        target: Option<&str>,
    ) -> Result<(), TableFull> {
        table.put(
            build_route_key(kind, name.as_bytes()),
            target.map(|target| self.encode_route(kind, name, target)),
        )
    }

    fn put_change(
        &mut self,
        table: &mut Transaction<'_>,
        change: &Change,
    ) -> Result<(), TableFull> {
        match change {
            Change::Route { before, after, .. } if before == after => Ok(()),
            Change::Route {
                kind, name, after, ..
            } => self.put_route(table, *kind, name, after.as_deref()),
            Change::Map {
                kind,
                before,
                after,
            } => before
                .diff(after)
                .try_for_each(|d| self.put_route(table, *kind, d.name, d.after)),
            Change::Resource {
                collection,
                name,
                after,
                ..
            } => table.put(
                build_resource_key(*collection, name.as_bytes()),
                after.as_ref().map(|stored| self.encode_resource(stored)),
            ),
            Change::RoutePurged { kind, name } => {
                self.put_route(table, *kind, name, self.state.routes(*kind).get(name))
            }
            Change::UrlPurged {
                slot,
                cache_version,
            } => table.put(
                build_purged_url_key(&slot.to_ne_bytes()),
                Some(&cache_version.to_ne_bytes()),
            ),
        }
    }

    fn encode_all(&mut self, put: &mut dyn FnMut(Key<'_>, &[u8])) {
        let state = self.state;
        for kind in MapKind::ALL {
            for (name, target) in state.routes(kind).iter() {
                put(
                    build_route_key(kind, name.as_bytes()),
                    self.encode_route(kind, name, target),
                );
            }
        }
        for collection in Collection::ALL {
            for (name, stored) in state.resources().iter(collection) {
                put(
                    build_resource_key(collection, name.as_bytes()),
                    self.encode_resource(stored),
                );
            }
        }
        for (slot, cache_version) in state.cache_versions().iter_url_versions() {
            put(
                build_purged_url_key(&slot.to_ne_bytes()),
                &cache_version.to_ne_bytes(),
            );
        }
    }
}

/// Whether the replaced maps differ in fewer than `limit` routes. A controller that resends a whole
/// map has seldom changed much of it.
fn has_fewer_differences(changes: &[Change], limit: usize) -> bool {
    let maps = changes.iter().filter_map(|change| match change {
        Change::Map { before, after, .. } => Some(before.diff(after)),
        _ => None,
    });
    maps.flatten().take(limit).count() < limit
}

impl TablePublisher {
    pub fn new(owner: &Owner) -> Self {
        let control_block = owner.control_block.clone();
        Self {
            writer: Writer::new(control_block.clone(), TableId::Routes),
            control_block,
            cluster: owner.cluster.clone(),
            is_failing: false,
            staged_state_path: waypost_node::bootstrap::get_path(&owner.setup.config),
        }
    }

    pub fn apply(&mut self, applier: &mut Applier, task: Task) -> Output {
        let output = applier.run_task(task, self);
        self.control_block
            .applied_index()
            .store(applier.applied_index(), Ordering::Release);
        output
    }

    /// Supplies the state in shared memory as a fallback for the corrupt files in `stored`.
    pub fn provide_fallback_state(&self, stored: &mut waypost_cluster::StoredState) {
        let mut reader = Reader::new(self.control_block.clone(), TableId::Routes, drop);
        if let Some(view) = reader.view()
            && let Some(state) = crate::state_decoder::decode_state(view)
        {
            stored.restore_published_state(
                view.version().cluster_id,
                self.control_block.applied_index().load(Ordering::Acquire),
                state,
            );
        }
    }

    pub fn unpublish(&mut self) -> io::Result<()> {
        self.cluster.set_published_state(None);
        self.writer.unpublish()
    }

    fn write_table(
        &mut self,
        version: TableVersion,
        state: &State,
        changes: Option<&[Change]>,
    ) -> io::Result<()> {
        let mut encoder = Encoder {
            state,
            host: Vec::new(),
            value: Vec::new(),
        };
        let replaced_count = changes.into_iter().flatten().map(|change| match change {
            Change::Map { before, after, .. } => before.count().max(after.count()),
            _ => 0,
        });
        let replaced_count: usize = replaced_count.sum();
        let mut update = |changes: &[Change]| {
            let put_all = |table: &mut Transaction<'_>| {
                changes
                    .iter()
                    .try_for_each(|change| encoder.put_change(table, change))
            };
            self.writer.update(version, put_all).is_ok()
        };
        let is_updated = match changes {
            Some(changes) if replaced_count <= INLINE_ROUTES_MAX => update(changes),
            // With more differences, a new segment is as fast to build, and has no obsolete
            // records.
            Some(changes) => block_in_place(|| {
                has_fewer_differences(changes, state.route_count() / 4) && update(changes)
            }),
            None => false,
        };
        if is_updated {
            Ok(())
        } else {
            block_in_place(|| self.writer.rebuild(version, |put| encoder.encode_all(put)))
        }
    }
}

impl Publisher for TablePublisher {
    fn get_published_version(&mut self) -> Option<(u64, u64)> {
        let version = Reader::new(self.control_block.clone(), TableId::Routes, drop)
            .view()?
            .version();
        Some((version.cluster_id, version.generation))
    }

    fn publish(
        &mut self,
        cluster_id: u64,
        state: &State,
        changes: Option<&[Change]>,
    ) -> Result<(), String> {
        // Imported routes must stay published while the cluster applies them.
        if cluster_id != 0 && state.is_empty() && self.staged_state_path.exists() {
            return Err(waypost_node::bootstrap::IN_PROGRESS_STATUS.into());
        }
        let version = TableVersion {
            cluster_id,
            generation: state.generation(),
            digest: state.digest(),
        };
        if self.writer.version() != Some(version)
            && let Err(error) = self.write_table(version, state, changes)
        {
            let cause = format!("cannot write routes to shared memory: {error}");
            if !std::mem::replace(&mut self.is_failing, true) {
                log::error!("{cause}");
            }
            return Err(cause);
        }
        self.is_failing = false;
        self.cluster.set_published_state(Some(PublishedState {
            cluster_id,
            state: state.clone(),
        }));
        Ok(())
    }
}
