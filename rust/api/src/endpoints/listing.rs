//! Reads of a whole map, or of a page of it.

use serde::{Serialize, Serializer};
use waypost_auth::Permissions;
use waypost_model::name::{MapKind, Name};
use waypost_model::routes::RouteMap;
use waypost_model::version::Part;

use crate::context::{RequestContext, block_if_large};
use crate::error::ApiError;
use crate::etag;
use crate::paths::format_path;
use crate::permission::{iter_permitted, to_auth_resource};
use crate::response::Response;

const TYPICAL_ROUTE_BYTES: usize = 40;

/// Part of a map, as a JSON object.
pub struct RoutePage<'a> {
    permissions: &'a Permissions,
    kind: MapKind,
    routes: &'a RouteMap,
    prefix: &'a str,
    after: &'a str,
    limit: usize,
}

impl<'a> RoutePage<'a> {
    /// Selects every route that `permissions` may read.
    pub fn new(permissions: &'a Permissions, kind: MapKind, routes: &'a RouteMap) -> Self {
        Self {
            permissions,
            kind,
            routes,
            prefix: "",
            after: "",
            limit: usize::MAX,
        }
    }

    fn iter_routes(&self) -> impl Iterator<Item = (&str, &str)> {
        iter_permitted(
            self.permissions,
            self.kind,
            self.prefix,
            self.after,
            |first| self.routes.iter_from(first),
        )
    }

    /// Returns the Link header for the next page, if there is one.
    fn format_next_link(&self) -> Option<String> {
        let mut tail =
            (self.limit < self.routes.count()).then(|| self.iter_routes().skip(self.limit - 1))?;
        let (last, _) = tail.next()?;
        tail.next()?;
        // `prefix` and `last` are prefixes of a stored name, which needs no escaping.
        let (path, prefix, limit) = (format_path(Part::Map(self.kind)), self.prefix, self.limit);
        Some(format!(
            "<{path}?prefix={prefix}&limit={limit}&after={last}>; rel=\"next\""
        ))
    }
}

impl Serialize for RoutePage<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter_routes().take(self.limit))
    }
}

/// Converts the query parameter `key` to the stored form of names. The IDNA form of a partial label
/// is not a prefix of that of the whole label, so only whole labels match.
fn normalize_bound(context: &RequestContext<'_>, key: &str) -> String {
    let text = context.query.get_text(key).unwrap_or_default();
    match Name::parse(MapKind::Domains, text) {
        Ok(name) if !text.is_ascii() && text.ends_with('.') => format!("{name}."),
        Ok(name) if !text.is_ascii() => name.into_string(),
        _ => text.to_lowercase(),
    }
}

pub fn list_routes(context: &RequestContext<'_>, kind: MapKind) -> Result<Response, ApiError> {
    let (prefix, after, limit) = (
        &normalize_bound(context, "prefix"),
        &normalize_bound(context, "after"),
        context.query.get_limit()?,
    );
    let published = context.get_published()?;
    let routes = published.state.routes(kind);
    let page = RoutePage {
        prefix,
        after,
        limit,
        ..RoutePage::new(&context.permissions, kind, routes)
    };
    let is_unconstrained = !context.permissions.is_constrained(to_auth_resource(kind));
    let routes_read = routes
        .count()
        .min(if is_unconstrained { limit } else { usize::MAX });
    let encode = || {
        block_if_large(routes_read * TYPICAL_ROUTE_BYTES, || {
            page.format_next_link()
                .into_iter()
                .fold(Response::from_json(&page), |response, link| {
                    response.with_header("Link", link)
                })
        })
    };
    // A partial map gets no ETag, which could be used to replace the whole map and would reveal
    // changes outside the page.
    if is_unconstrained && prefix.is_empty() && after.is_empty() && limit == usize::MAX {
        etag::respond_conditionally(context, &published, Part::Map(kind), encode)
    } else {
        Ok(encode().with_generation(published.state.generation()))
    }
}
