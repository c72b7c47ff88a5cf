//! The DNS zone that contains the sites, and its reserved names.

use crate::auto_proxy::AutoProxy;
use crate::name::{MapKind, Name};

#[derive(Clone, Debug)]
pub struct Zone {
    /// The zone's name with a leading dot.
    suffix: String,
    /// The first labels of the control names and of peers.
    reserved_labels: Vec<String>,
    pub auto_proxy: AutoProxy,
}

impl Zone {
    pub fn new(name: &Name<'_>, auto_proxy: AutoProxy) -> Self {
        Self {
            suffix: format!(".{name}"),
            reserved_labels: Vec::new(),
            auto_proxy,
        }
    }

    pub fn name(&self) -> &str {
        &self.suffix[1..]
    }

    /// Returns the labels before the zone, if `host` is a subdomain of it.
    #[inline]
    pub fn strip_zone<'a>(&self, host: &'a [u8]) -> Option<&'a [u8]> {
        host.strip_suffix(self.suffix.as_bytes())
    }

    /// Returns the map and name of the route for the canonical `host`.
    pub fn resolve_route<'a>(&self, host: &'a str) -> (MapKind, &'a str) {
        host.strip_suffix(&self.suffix)
            .map_or((MapKind::Domains, host), |label| (MapKind::Sites, label))
    }

    /// Reserves `host` so that no site can use it. Returns whether it is one label under the zone.
    pub fn reserve_host(&mut self, host: &str) -> bool {
        let label = host
            .strip_suffix(&self.suffix)
            .filter(|label| !label.contains('.'));
        self.reserved_labels.extend(label.map(str::to_owned));
        label.is_some()
    }

    /// Returns why `name` cannot have a route, or `None` if it can.
    pub fn get_reservation_reason(&self, kind: MapKind, name: &Name<'_>) -> Option<&'static str> {
        let name = name.as_str();
        match kind {
            MapKind::Domains => (name == self.name() || name.ends_with(&self.suffix))
                .then_some("it is in the proxy's own zone, where names are sites"),
            MapKind::Sites if self.auto_proxy.is_reserved(name) => {
                Some("it matches an auto-proxy prefix")
            }
            MapKind::Sites => (name == "proxy"
                || name.starts_with("proxy-")
                || self.reserved_labels.iter().any(|label| label == name))
            .then_some("it is reserved for the proxy's nodes"),
        }
    }
}
