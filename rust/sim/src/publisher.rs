//! A mock of a node's shared memory, which holds the routes that it serves.

use waypost_cluster::Publisher;
use waypost_model::name::MapKind;
use waypost_model::routes::RouteMap;
use waypost_model::state::{Change, State};

use crate::Bug;

#[derive(Clone, Default)]
pub struct View {
    pub cluster_id: u64,
    pub generation: u64,
    maps: [RouteMap; 2],
}

impl View {
    pub fn sites(&self) -> &RouteMap {
        &self.maps[MapKind::Sites as usize]
    }

    pub fn has_site(&self, site: &str) -> bool {
        self.sites().get(site).is_some()
    }

    pub fn digest(&self) -> [u64; 2] {
        self.maps.each_ref().map(RouteMap::digest)
    }
}

#[derive(Default)]
pub struct MockPublisher {
    pub view: Option<View>,
    /// Whether publishing fails for lack of space.
    pub is_full: bool,
    pub bug: Option<Bug>,
    delayed_view: Option<View>,
}

impl MockPublisher {
    pub fn clear(&mut self) {
        (self.view, self.delayed_view) = (None, None);
    }
}

impl Publisher for MockPublisher {
    fn get_published_version(&mut self) -> Option<(u64, u64)> {
        let view = self
            .view
            .as_ref()
            .filter(|_| self.bug != Some(Bug::UnreportedGeneration))?;
        Some((view.cluster_id, view.generation))
    }

    fn publish(
        &mut self,
        cluster_id: u64,
        state: &State,
        changes: Option<&[Change]>,
    ) -> Result<(), String> {
        if self.is_full {
            return Err("shared memory is full".to_owned());
        }
        let mut view = self
            .delayed_view
            .clone()
            .or(self.view.take())
            .unwrap_or_default();
        (view.cluster_id, view.generation) = (cluster_id, state.generation());
        if changes.is_none() {
            view.maps = [MapKind::Sites, MapKind::Domains].map(|kind| state.routes(kind).clone());
        }
        for change in changes.unwrap_or_default() {
            match change {
                Change::Route {
                    kind, name, after, ..
                } => {
                    view.maps[*kind as usize].set(name, after.as_deref());
                }
                Change::Map { .. } if self.bug == Some(Bug::DroppedChange) => {}
                Change::Map { kind, after, .. } => view.maps[*kind as usize] = after.clone(),
                _ => {}
            }
        }
        self.view = match self.bug {
            Some(Bug::LatePublish | Bug::LatePublishOnIdleNode) => self.delayed_view.replace(view),
            _ => Some(view),
        };
        Ok(())
    }
}
