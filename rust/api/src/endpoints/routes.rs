//! `/v1/sites` and `/v1/domains`.

use serde_json::json;
use serde_json::value::RawValue;
use waypost_api_types::routes::{
    AddressUpdate, DomainMapping, MapReplaced, RouteMapping, SiteMapping,
};
use waypost_model::command;
use waypost_model::json::{for_each_entry, parse_json_string};
use waypost_model::message::truncate_middle;
use waypost_model::name::{MapKind, Name};
use waypost_model::routes::{DuplicateRoute, RoutePacker};
use waypost_model::state::ROUTES_MAX;
use waypost_model::target::Target;
use waypost_model::version::Part;

use super::listing::list_routes;
use super::tags;
use crate::body;
use crate::body_limiter::BULK_BODY_BYTES_MAX;
use crate::context::{RequestContext, block_if_large};
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::etag;
use crate::openapi::{Operation, Parameter, Schema};
use crate::paths::format_path;
use crate::permission::Permission;
use crate::response::Response;
use crate::write::WritePlan;

pub fn declare_endpoints() -> Vec<Endpoint> {
    MapKind::ALL.into_iter().flat_map(declare_map).collect()
}

fn declare_map(kind: MapKind) -> [Endpoint; 5] {
    let (tag, route_schema, example, name_rule) = match kind {
        MapKind::Sites => (
            tags::SITES,
            Schema::from_type::<SiteMapping>(),
            "erp",
            "One label: 1 to 63 letters, digits, `-` or `_`.",
        ),
        MapKind::Domains => (
            tags::DOMAINS,
            Schema::from_type::<DomainMapping>(),
            "www.example.com",
            "An exact DNS name outside the zone.",
        ),
    };
    let noun = kind.noun();
    let name_format = format!("{noun}-name");
    let name_description =
        format!("{name_rule} It is stored trimmed, in lower case and in IDNA's ASCII form.");
    let name = Parameter::path("name", &name_format, &name_description, example);
    let map_schema = Schema::from_json(json!({
        "type": "object",
        "description": "Each name and its target.",
        "propertyNames": Schema::describe_string(&name_format),
        "additionalProperties": Schema::describe_string("target"),
        "examples": [{ example: "fdaa:2a:0:1::7" }],
    }));
    let (map_path, route_path) = (
        format_path(Part::Map(kind)),
        format_path(Part::Route(kind, "{name}")),
    );
    let list = Endpoint::new(
        "GET",
        &map_path,
        Handler::from_read(Permission::MapScope(kind), move |context| {
            list_routes(context, kind)
        }),
        Operation::new(tag, format!("get_{noun}s"), format!("List {noun}s"))
            .with_description("The routes that the credential may read, sorted by name.")
            .with_parameters([
                Parameter::query_string("prefix", "Only names that start with this.")
                    .with_example(&example[..2]),
                Parameter::query_string("after", "Only names that sort after this one.")
                    .with_example(example),
                Parameter::limit(
                    "At most this many. If more follow, the `Link` header gives the next page.",
                ),
            ])
            .with_response_schema(map_schema.clone())
            .with_errors(&[422])
            .with_etag()
            .with_pagination(),
    )
    .with_state_selector(move |_| Some(Part::Map(kind).into()));
    let replace_all = Endpoint::new(
        "PUT",
        &map_path,
        Handler::from_write(Permission::WholeMap(kind), move |context, json, _| {
            block_if_large(json.len(), || plan_replace(context, kind, json))
        }),
        Operation::new(
            tag,
            format!("replace_{noun}s"),
            format!("Replace all {noun}s"),
        )
        .with_description(
            "Replaces the whole map atomically. One invalid entry rejects the request, and `{}` \
             empties the map.",
        )
        .with_body_schema(map_schema)
        .with_response::<MapReplaced>()
        .with_errors(&[409])
        .with_write_options(),
    )
    .with_body_limit(BULK_BODY_BYTES_MAX);
    let permission = Permission::NamedRoute(kind);
    let get = Endpoint::new(
        "GET",
        &route_path,
        Handler::from_read(permission, move |context| get_route(context, kind)),
        Operation::new(tag, format!("get_{noun}"), format!("Get a {noun}"))
            .with_description("One route, as this node serves it.")
            .with_parameters([name.clone()])
            .with_response_schema(route_schema.clone())
            .with_errors(&[404])
            .with_etag(),
    )
    .with_state_selector(move |params| {
        let name = Name::parse(kind, &params.name).ok()?;
        Some(Part::Route(kind, name.as_str()).into())
    });
    let set = Endpoint::new(
        "PATCH",
        &route_path,
        Handler::from_write(permission, move |context, json, _| {
            plan_set(context, kind, json)
        }),
        Operation::new(tag, format!("patch_{noun}"), format!("Set a {noun}"))
            .with_description("Creates or overwrites one route.")
            .with_parameters([name.clone()])
            .with_body::<AddressUpdate>()
            .with_response_schema(route_schema)
            .with_errors(&[409])
            .with_write_options(),
    );
    let delete = Endpoint::new(
        "DELETE",
        &route_path,
        Handler::from_write(permission, move |context, _, _| plan_delete(context, kind)),
        Operation::new(tag, format!("delete_{noun}"), format!("Delete a {noun}"))
            .with_description("Also succeeds if the route does not exist.")
            .with_parameters([name])
            .with_errors(&[409])
            .with_write_options(),
    );
    [list, replace_all, get, set, delete]
}

fn build_route_response(kind: MapKind, name: &Name<'_>, address: &str) -> Response {
    Response::from_json(&RouteMapping::new(kind, name.to_string(), address.into()))
}

fn get_route(context: &RequestContext<'_>, kind: MapKind) -> Result<Response, ApiError> {
    let not_found_message = format!("there is no {} {:?}", kind.noun(), context.params.name);
    let name = Name::parse(kind, &context.params.name)
        .map_err(|error| ApiError::NotFound(format!("{not_found_message}: {error}")))?;
    let published = context.get_published()?;
    let address = published
        .state
        .routes(kind)
        .get(name.as_str())
        .ok_or(ApiError::NotFound(not_found_message))?;
    etag::respond_conditionally(
        context,
        &published,
        Part::Route(kind, name.as_str()),
        || build_route_response(kind, &name, address),
    )
}

fn plan_set(
    context: &RequestContext<'_>,
    kind: MapKind,
    json: &[u8],
) -> Result<WritePlan, ApiError> {
    let update: AddressUpdate = body::parse_json(json)?;
    let target = Target::parse(kind, &update.address)
        .map_err(|error| ApiError::invalid("value_error", &["body", "address"], error))?;
    let is_granted = context.permissions.is_unrestricted() || !target.needs_full_permissions(kind);
    context.require_permission(
        is_granted,
        format_args!("the full authority that the target {target} needs"),
    )?;
    let name = parse_writable_name(context, kind)?;
    Ok(WritePlan {
        operation: command::Operation::set_route(kind, &name, Some(&target)),
        selector: Part::Route(kind, name.as_str()).into(),
        response: build_route_response(kind, &name, &target.to_string()),
    })
}

fn plan_delete(context: &RequestContext<'_>, kind: MapKind) -> Result<WritePlan, ApiError> {
    let name = parse_writable_name(context, kind)?;
    Ok(WritePlan {
        operation: command::Operation::set_route(kind, &name, None),
        selector: Part::Route(kind, name.as_str()).into(),
        response: Response::no_content(),
    })
}

fn parse_writable_name<'a>(
    context: &'a RequestContext<'_>,
    kind: MapKind,
) -> Result<Name<'a>, ApiError> {
    let name = context.parse_name(kind)?;
    context.check_not_reserved(kind, &name).map(|()| name)
}

fn parse_entry<'a>(
    kind: MapKind,
    key: &'a str,
    value: &RawValue,
) -> Result<(Name<'a>, Target), ApiError> {
    let invalid = |error_kind, cause: &dyn std::fmt::Display| {
        let key = &truncate_middle(key);
        ApiError::invalid(
            error_kind,
            &["body", key],
            format_args!("{} {key:?}: {cause}", kind.noun()),
        )
    };
    let name = Name::parse(kind, key).map_err(|error| invalid("value_error", &error))?;
    let text = parse_json_string(value)
        .ok_or_else(|| invalid("type_error", &"the target must be a string"))?;
    Ok((
        name,
        Target::parse(kind, &text).map_err(|error| invalid("value_error", &error))?,
    ))
}

/// Parses a whole map. Whatever the order of its errors, the precedence is 403, then 422, then 409.
fn plan_replace(
    context: &RequestContext<'_>,
    kind: MapKind,
    json: &[u8],
) -> Result<WritePlan, ApiError> {
    let (mut packer, mut privileged_routes, is_unrestricted) = (
        RoutePacker::default(),
        Vec::new(),
        context.permissions.is_unrestricted(),
    );
    let (mut invalid, mut conflict) = (Ok(()), Ok(()));
    let parse_result = for_each_entry(json, |key, value| match parse_entry(kind, key, value) {
        Ok((name, target)) if packer.count() <= ROUTES_MAX => {
            if conflict.is_ok() {
                conflict = context.check_not_reserved(kind, &name);
            }
            packer.push(&name, &target);
            if !is_unrestricted && target.needs_full_permissions(kind) {
                privileged_routes.push((name.into_string(), target.to_string()));
            }
        }
        Err(error) if invalid.is_ok() => invalid = Err(error),
        _ => {}
    });
    if !privileged_routes.is_empty() {
        let state = context.get_state()?;
        for (name, target) in &privileged_routes {
            let is_unchanged = state.routes(kind).get(name) == Some(target);
            context.require_permission(
                is_unchanged,
                format_args!("the full authority that {name}'s target {target} needs"),
            )?;
        }
    }
    parse_result.map_err(body::to_syntax_error)?;
    invalid?;
    if packer.count() > ROUTES_MAX {
        return Err(ApiError::invalid(
            "too_long",
            &["body"],
            format_args!("the limit is {ROUTES_MAX} routes"),
        ));
    }
    let routes = packer.finish().map_err(
        |DuplicateRoute {
             name,
             targets: [first, second],
         }| {
            let cause = format!(
                "two keys are both the {} {name:?}, with the targets {first} and {second}",
                kind.noun()
            );
            ApiError::invalid("value_error", &["body", &name], cause)
        },
    )?;
    conflict?;
    let privileged_routes = privileged_routes
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    Ok(WritePlan {
        operation: command::Operation::replace_routes(kind, &routes, privileged_routes),
        selector: Part::Map(kind).into(),
        response: Response::from_json(&MapReplaced {
            synced: true,
            entries: routes.count(),
        }),
    })
}
