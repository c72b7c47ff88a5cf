//! The OpenAPI tags, other than those that resource kinds declare.

use itertools::Itertools;
use waypost_model::dispatch_kind;
use waypost_model::resource::Collection;

use crate::kinds::ApiKind;
use crate::openapi::Tag;

pub const HEALTH: Tag = Tag::new(
    "Health",
    "Whether a node can serve, and its view of the cluster.",
)
.without_generation();
pub const MONITORING: Tag =
    Tag::new("Monitoring", "Client traffic and origin health.").without_generation();
pub const SITES: Tag = Tag::new("Sites", "Names one label below the proxy's own zone.");
pub const DOMAINS: Tag = Tag::new("Domains", "Customers' own DNS names.");
pub const CHANGES: Tag = Tag::new(
    "Changes",
    "Batches, the history of writes, and undoing them.",
);
pub const RECOVERY: Tag = Tag::new(
    "Recovery",
    "Recovery from the permanent loss of a majority of nodes.",
)
.without_generation();

/// Returns every tag, in the order of the reference page.
pub fn list_tags() -> Vec<Tag> {
    [HEALTH, MONITORING, SITES, DOMAINS, CHANGES]
        .into_iter()
        .chain(Collection::ALL.map(|collection| dispatch_kind!(collection, K => K::DOCS.tag)))
        .chain([RECOVERY])
        .unique_by(|tag| tag.name)
        .collect()
}
