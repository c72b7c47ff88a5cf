//! Feature levels, which let the nodes of one cluster run different versions.
//!
//! A node applies every command up to its own level, and decodes none above it. So a write is
//! proposed only when every member has reported the level that the write requires.
//!
//! To add a feature that the last release cannot apply, raise [`SUPPORTED_FEATURE_LEVEL`] above that
//! release's, and return the new level from a match arm here, or from
//! [`ResourceKind::required_feature_level`](crate::resource::ResourceKind::required_feature_level).

use bytes::Bytes;

use crate::command::{Action, Command, Operation};
use crate::resource::{Collection, Resource};

/// A version that reports no level has level 0.
pub type FeatureLevel = u32;

/// The highest level that this version applies.
pub const SUPPORTED_FEATURE_LEVEL: FeatureLevel = 1;

impl Command {
    /// The lowest level at which a node can apply this command.
    pub fn required_feature_level(&self) -> FeatureLevel {
        let levels = self.operations.iter();
        levels
            .map(Operation::required_feature_level)
            .max()
            .unwrap_or(0)
    }
}

impl Operation {
    fn required_feature_level(&self) -> FeatureLevel {
        match &self.action {
            Some(Action::Revert(_)) => 1,
            Some(Action::SetResource(set)) => (set.encoded.as_ref())
                .map_or(0, |encoded| get_resource_level(set.collection, encoded)),
            Some(Action::Seed(image)) => image.required_feature_level(),
            // A rollback restores only resources that an earlier command or seed brought in.
            _ => 0,
        }
    }
}

/// The level of an encoded resource, or 0 if it does not decode.
pub(crate) fn get_resource_level(collection: i32, encoded: &Bytes) -> FeatureLevel {
    Collection::from_i32(collection)
        .and_then(|collection| Resource::decode(collection, encoded))
        .map_or(0, |resource| resource.required_feature_level())
}
