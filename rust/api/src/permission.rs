//! Authorization of endpoints and of the routes that they return.

use waypost_auth::{Permissions, Resource};
use waypost_model::name::{MapKind, Name};

use crate::context::RequestContext;
use crate::error::ApiError;

/// What an endpoint requires of the credential.
#[derive(Clone, Copy)]
pub enum Permission {
    FullAuthority,
    WildcardScope,
    ReadMetrics,
    /// The scope of either map. The handler filters or authorizes each item.
    AnyMapScope,
    /// The map's scope. The handler filters the routes.
    MapScope(MapKind),
    /// The map's scope, with no constraint on names.
    WholeMap(MapKind),
    /// The map's scope, and access to the route that the path names.
    NamedRoute(MapKind),
}

impl Permission {
    pub fn check(self, context: &RequestContext<'_>) -> Result<(), ApiError> {
        let permissions = &context.permissions;
        let has_scope = |kind| permissions.has_scope(to_auth_resource(kind));
        match self {
            Self::FullAuthority => {
                context.require_permission(permissions.is_unrestricted(), "full authority")
            }
            Self::WildcardScope => {
                context.require_permission(permissions.has_wildcard_scope(), "the scope *")
            }
            Self::ReadMetrics => {
                context.require_permission(permissions.can_read_metrics(), "the scope metrics:read")
            }
            Self::AnyMapScope => context.require_permission(
                MapKind::ALL.into_iter().any(has_scope),
                "a scope for routes",
            ),
            Self::MapScope(kind) => context
                .require_permission(has_scope(kind), format_args!("the scope {}:*", kind.noun())),
            Self::WholeMap(kind) => {
                Self::MapScope(kind).check(context)?;
                let is_granted = !permissions.is_constrained(to_auth_resource(kind));
                context
                    .require_permission(is_granted, format_args!("the whole {} map", kind.noun()))
            }
            Self::NamedRoute(kind) => {
                Self::MapScope(kind).check(context)?;
                let is_permitted = |name: &str| permissions.permits(to_auth_resource(kind), name);
                let raw_name = &context.params.name;
                let normalized = Name::parse(kind, raw_name).ok();
                let is_granted = is_permitted(raw_name)
                    && normalized.is_none_or(|name| is_permitted(name.as_str()));
                context.require_permission(
                    is_granted,
                    format_args!("the {} {raw_name:?}", kind.noun()),
                )
            }
        }
    }
}

pub fn to_auth_resource(kind: MapKind) -> Resource {
    match kind {
        MapKind::Sites => Resource::Site,
        MapKind::Domains => Resource::Domain,
    }
}

/// Iterates over the items that `permissions` may read, whose names start with `prefix` and sort
/// after `after`. `iter_from` yields items in order from a given name, so the cost is proportional
/// to the result and not to the map.
pub fn iter_permitted<'a, T, I: Iterator<Item = (&'a str, T)>>(
    permissions: &'a Permissions,
    kind: MapKind,
    prefix: &'a str,
    after: &'a str,
    iter_from: impl Fn(&str) -> I,
) -> impl Iterator<Item = (&'a str, T)> {
    let resource = to_auth_resource(kind);
    let is_unconstrained = !permissions.is_constrained(resource);
    let iter_range = move |granted_prefix: &'a str| {
        iter_from(granted_prefix.max(prefix).max(after)).take_while(move |(name, _)| {
            name.starts_with(granted_prefix) && name.starts_with(prefix)
        })
    };
    let items = permissions
        .list_prefixes(resource)
        .into_iter()
        .flat_map(iter_range);
    items.filter(move |&(name, _)| {
        name != after && (is_unconstrained || permissions.permits(resource, name))
    })
}
