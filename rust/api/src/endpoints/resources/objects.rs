//! `/v1/connectors/{name}/objects`.

use std::collections::BTreeMap;

use waypost_model::name::Name;
use waypost_model::resource::{
    Collection, OBJECT_PATH_BYTES_MAX, Object, Resource, resolve_object_name,
};
use waypost_model::state::State;
use waypost_model::version::Part;

use super::{describe_operations, find_resource};
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::etag;
use crate::kinds::ApiKind;
use crate::openapi::Parameter;
use crate::permission::Permission::FullAuthority;
use crate::response::Response;
use crate::write::WritePlan;

pub fn declare_endpoints() -> [Endpoint; 4] {
    let (list_path, path) = (
        "/v1/connectors/{name}/objects",
        "/v1/connectors/{name}/objects/{path}",
    );
    let [list, get, put, delete] = describe_operations::<Object>().map(|operation| {
        operation
            .with_parameters([Object::describe_name_parameter()])
            .with_errors(&[404])
    });
    let path_parameter = Parameter::path(
        "path",
        "object-path",
        "The object's path, which may contain slashes.",
        "errors/503.html",
    );
    let [get, put, delete] =
        [get, put, delete].map(|operation| operation.with_parameters([path_parameter.clone()]));
    [
        Endpoint::new(
            "GET",
            list_path,
            Handler::from_read(FullAuthority, list_objects),
            list,
        ),
        Endpoint::new(
            "GET",
            path,
            Handler::from_read(FullAuthority, get_object),
            get.with_binary_response(),
        )
        .with_state_selector(|params| {
            let connector = Name::parse(Collection::Connectors.name_form(), &params.name).ok()?;
            let name = resolve_object_name(connector.as_str(), &params.path)?;
            Some(Part::Resource(Collection::Objects, &name).into())
        }),
        Endpoint::new(
            "PUT",
            path,
            Handler::from_write(FullAuthority, plan_put),
            put.with_write_options(),
        ),
        Endpoint::new(
            "DELETE",
            path,
            Handler::from_write(FullAuthority, |context, _, _| plan_delete(context)),
            delete.with_write_options(),
        ),
    ]
    .map(|endpoint| endpoint.with_parent_check(check_connector_exists))
}

fn check_connector_exists(context: &RequestContext<'_>) -> Result<(), ApiError> {
    find_resource(context, &context.get_state()?, Collection::Connectors).map(drop)
}

/// Returns the stored name of the object that the path names.
fn parse_object_name(context: &RequestContext<'_>) -> Result<String, ApiError> {
    let connector = context.parse_name(Collection::Connectors.name_form())?;
    let name = resolve_object_name(connector.as_str(), &context.params.path).filter(|name| {
        name.len() - connector.as_str().len() <= OBJECT_PATH_BYTES_MAX
            && !name.contains(char::is_control)
    });
    name.ok_or_else(|| {
        let rule = format!(
            "a path has at most {OBJECT_PATH_BYTES_MAX} bytes of UTF-8, and no . or .. segment"
        );
        ApiError::invalid("value_error", &["path", "path"], rule)
    })
}

fn find_object<'a>(state: &'a State, name: &str) -> Option<&'a Object> {
    match &state.resources().get(Collection::Objects, name)?.resource {
        Resource::Object(object) => Some(object),
        _ => None,
    }
}

fn list_objects(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let state = context.get_state()?;
    let (connector, _) = find_resource(context, &state, Collection::Connectors)?;
    let names = state.resources().list_objects(&connector);
    let views = names.iter().filter_map(|name| {
        Some((
            &name[connector.len()..],
            find_object(&state, name)?.to_view(),
        ))
    });
    Ok(Response::from_json(&views.collect::<BTreeMap<_, _>>()).with_generation(state.generation()))
}

fn get_object(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (published, name) = (
        context.get_published()?,
        parse_object_name(context).unwrap_or_default(),
    );
    let object = find_object(&published.state, &name)
        .ok_or_else(|| ApiError::NotFound("there is no such object".into()))?;
    // A stored page must never run as a page of the control domain.
    let download = || {
        Response::from_bytes(&object.content_type, object.body.clone())
            .with_header("Content-Disposition", "attachment")
            .with_header("Content-Security-Policy", "sandbox; default-src 'none'")
            .with_header("Cache-Control", "no-store")
    };
    etag::respond_conditionally(
        context,
        &published,
        Part::Resource(Collection::Objects, &name),
        download,
    )
}

fn plan_put(
    context: &RequestContext<'_>,
    body: &[u8],
    content_type: &[u8],
) -> Result<WritePlan, ApiError> {
    let name = parse_object_name(context)?;
    let object = Object::parse_body(context, &name, body, content_type)?;
    Ok(WritePlan::from_resource(&name, &object.into()))
}

fn plan_delete(context: &RequestContext<'_>) -> Result<WritePlan, ApiError> {
    Ok(WritePlan::from_deletion(
        Collection::Objects,
        &parse_object_name(context)?,
    ))
}
