//! The commands in the Raft log. Field tags are a stored format: add new ones, never reuse one.

use bytes::Bytes;

use crate::name::{MapKind, Name};
use crate::resource::{Collection, Resource};
use crate::routes::PackedRoutes;
use crate::snapshot::StateSnapshot;
use crate::target::Target;
use crate::version::Condition;

/// One write: its operations apply together, as one generation, or not at all.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Command {
    #[prost(message, repeated, tag = "1")]
    pub operations: Vec<Operation>,
    /// The authenticated subject that sent the write.
    #[prost(string, tag = "2")]
    pub subject: String,
    /// The time at which the write was received, by the receiving node's clock.
    #[prost(uint64, tag = "3")]
    pub unix_ms: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Operation {
    /// `None` when a newer version wrote it.
    #[prost(oneof = "Action", tags = "1, 2, 3, 4, 5, 6, 7, 8")]
    pub action: Option<Action>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Action {
    #[prost(message, tag = "1")]
    SetRoute(SetRoute),
    #[prost(message, tag = "2")]
    ReplaceRoutes(ReplaceRoutes),
    #[prost(message, tag = "3")]
    SetResource(SetResource),
    #[prost(message, tag = "4")]
    Purge(Purge),
    #[prost(message, tag = "5")]
    Require(Condition),
    /// Restores the state at this generation. It must be its command's only change.
    #[prost(uint64, tag = "6")]
    RollBack(u64),
    /// Initializes an empty state from a backup or an import. It must be its command's only
    /// operation.
    #[prost(message, boxed, tag = "7")]
    Bootstrap(Box<StateSnapshot>),
    /// Undoes the write that created this generation. It must be its command's only change.
    #[prost(uint64, tag = "8")]
    Revert(u64),
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SetRoute {
    #[prost(enumeration = "MapKind", tag = "1")]
    pub map: i32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// `None` deletes the route.
    #[prost(string, optional, tag = "3")]
    pub target: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ReplaceRoutes {
    #[prost(enumeration = "MapKind", tag = "1")]
    pub map: i32,
    #[prost(bytes = "bytes", tag = "2")]
    pub packed: Bytes,
    /// Routes that the caller may include unchanged, but has no permission to set.
    #[prost(string, repeated, tag = "3")]
    pub must_be_unchanged: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SetResource {
    #[prost(enumeration = "Collection", tag = "1")]
    pub collection: i32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// `None` deletes the resource.
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub encoded: Option<Bytes>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Purge {
    #[prost(string, repeated, tag = "1")]
    pub sites: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub domains: Vec<String>,
    #[prost(uint32, repeated, tag = "3")]
    pub url_slots: Vec<u32>,
}

impl Command {
    pub fn is_bootstrap(&self) -> bool {
        let first_action = self.operations.first().and_then(|it| it.action.as_ref());
        matches!(first_action, Some(Action::Bootstrap(_)))
    }

    /// Whether the time to apply it can grow with the size of the state, even if it is short.
    pub fn is_expensive(&self) -> bool {
        self.operations
            .iter()
            .any(|operation| match &operation.action {
                Some(
                    Action::ReplaceRoutes(_)
                    | Action::RollBack(_)
                    | Action::Revert(_)
                    | Action::Bootstrap(_),
                ) => true,
                Some(Action::SetResource(set)) => set.encoded.is_none(),
                _ => false,
            })
    }
}

impl From<Action> for Operation {
    fn from(action: Action) -> Self {
        Self {
            action: Some(action),
        }
    }
}

impl Operation {
    pub fn set_resource(name: &str, resource: &Resource) -> Self {
        let (collection, encoded) = (resource.collection().into(), Some(resource.encode()));
        Action::SetResource(SetResource {
            collection,
            name: name.into(),
            encoded,
        })
        .into()
    }

    pub fn delete_resource(collection: Collection, name: &str) -> Self {
        Action::SetResource(SetResource {
            collection: collection.into(),
            name: name.into(),
            encoded: None,
        })
        .into()
    }

    pub fn purge(routes: Vec<(MapKind, String)>, url_slots: Vec<u32>) -> Self {
        let names = |kind| {
            routes
                .iter()
                .filter(|route| route.0 == kind)
                .map(|route| route.1.clone())
                .collect()
        };
        Action::Purge(Purge {
            sites: names(MapKind::Sites),
            domains: names(MapKind::Domains),
            url_slots,
        })
        .into()
    }

    pub fn set_route(kind: MapKind, name: &Name<'_>, target: Option<&Target>) -> Self {
        let (name, target) = (name.to_string(), target.map(Target::to_string));
        Action::SetRoute(SetRoute {
            map: kind.into(),
            name,
            target,
        })
        .into()
    }

    pub fn replace_routes(
        kind: MapKind,
        routes: &PackedRoutes,
        must_be_unchanged: Vec<String>,
    ) -> Self {
        let packed = routes.bytes().clone();
        let replace = ReplaceRoutes {
            map: kind.into(),
            packed,
            must_be_unchanged,
        };
        Action::ReplaceRoutes(replace).into()
    }
}

/// Why the state machine rejected a command. Every node computes the same error.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct CommandError {
    #[prost(enumeration = "CommandErrorKind", tag = "1")]
    pub kind: i32,
    #[prost(string, tag = "2")]
    pub reason: String,
    /// The index of the operation that caused the error, if any.
    #[prost(uint32, optional, tag = "3")]
    pub operation_index: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum CommandErrorKind {
    Conflict = 0,
    Forbidden = 1,
    LimitExceeded = 2,
    /// The cluster cannot accept this write now, but a retry may succeed.
    Unavailable = 3,
    /// A precondition of the write is false.
    PreconditionFailed = 4,
    /// The generation has been evicted from the history.
    Gone = 5,
    /// There is no such generation yet.
    FutureGeneration = 6,
}

impl CommandError {
    pub fn new(kind: CommandErrorKind, reason: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            reason: reason.into(),
            operation_index: None,
        }
    }
}
