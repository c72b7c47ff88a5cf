//! The endpoints of every resource kind, such as `/v1/connectors` and `/v1/connectors/{name}`.

mod objects;

use std::collections::BTreeMap;

use waypost_model::dispatch_kind;
use waypost_model::name::Name;
use waypost_model::resource::{Collection, Resource};
use waypost_model::state::State;
use waypost_model::version::Part;

use crate::context::{RequestContext, block_if_large};
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::etag;
use crate::kinds::{ApiKind, ResourceView};
use crate::openapi::Operation;
use crate::paths::format_collection_path;
use crate::permission::Permission::FullAuthority;
use crate::response::Response;
use crate::write::WritePlan;

const TYPICAL_RESOURCE_BYTES: usize = 1000;

pub fn declare_endpoints() -> Vec<Endpoint> {
    let declare = |collection| match collection {
        Collection::Objects => objects::declare_endpoints(),
        _ => dispatch_kind!(collection, K => declare_kind::<K>()),
    };
    Collection::ALL.into_iter().flat_map(declare).collect()
}

/// Returns the operations to list, get, put and delete, without their path parameters and without
/// the response of the get.
fn describe_operations<K: ApiKind>() -> [Operation; 4] {
    let (docs, schemas, noun) = (K::DOCS, K::describe_schemas(), K::NOUN);
    let id = noun.replace(' ', "_");
    let article = if noun.starts_with(['a', 'e', 'i', 'o', 'u']) {
        "an"
    } else {
        "a"
    };
    let describe = |verb: &str, action: &str, description| {
        Operation::new(
            docs.tag,
            format!("{verb}_{id}"),
            format!("{action} {article} {noun}"),
        )
        .with_description(description)
    };
    let plural = K::EXPORT_KEY;
    let list = Operation::new(
        docs.tag,
        format!("get_{plural}"),
        format!("List {}", plural.replace('_', " ")),
    );
    let put = match schemas.request {
        Some(schema) => describe("put", "Set", docs.put_description).with_body_schema(schema),
        None => describe("put", "Store", docs.put_description).with_binary_body(),
    };
    [
        list.with_description("Sorted by name.")
            .with_response_schema(schemas.view.clone().into_map()),
        describe("get", "Get", docs.get_description)
            .with_errors(&[404])
            .with_etag(),
        put.with_response_schema(schemas.view).with_errors(&[409]),
        describe("delete", "Delete", docs.delete_description),
    ]
}

fn declare_kind<K: ApiKind>() -> [Endpoint; 4] {
    const {
        let is_supported = K::PARENT.is_none() || matches!(K::COLLECTION, Collection::Objects);
        assert!(is_supported, "a kind with a parent needs its own endpoints");
    }
    let collection = K::COLLECTION;
    let collection_path = format_collection_path(collection);
    let path = format!("{collection_path}/{{name}}");
    let [list, get, put, delete] = describe_operations::<K>();
    let [get, put, delete] = [get, put, delete]
        .map(|operation| operation.with_parameters([K::describe_name_parameter()]));
    [
        Endpoint::new(
            "GET",
            &collection_path,
            Handler::from_read(FullAuthority, move |context| {
                list_resources(context, collection)
            }),
            list,
        ),
        Endpoint::new(
            "GET",
            &path,
            Handler::from_read(FullAuthority, move |context| {
                get_resource(context, collection)
            }),
            get.with_response_schema(K::describe_schemas().view),
        )
        .with_state_selector(move |params| {
            let name = Name::parse(K::NAME_FORM, &params.name).ok()?;
            Some(Part::Resource(collection, name.as_str()).into())
        }),
        Endpoint::new(
            "PUT",
            &path,
            Handler::from_write(FullAuthority, plan_put::<K>),
            put.with_write_options(),
        ),
        Endpoint::new(
            "DELETE",
            &path,
            Handler::from_write(FullAuthority, move |context, _, _| {
                plan_delete(context, collection)
            }),
            delete.with_errors(&[409]).with_write_options(),
        ),
    ]
}

/// Returns the stored name and the resource that the path names, or fails with 404.
pub fn find_resource<'a>(
    context: &RequestContext<'_>,
    state: &'a State,
    collection: Collection,
) -> Result<(String, &'a Resource), ApiError> {
    let raw_name = &context.params.name;
    let name = Name::parse(collection.name_form(), raw_name).ok();
    let found = name.and_then(|name| {
        let stored = state.resources().get(collection, name.as_str())?;
        Some((name.to_string(), &stored.resource))
    });
    found.ok_or_else(|| {
        ApiError::NotFound(format!("there is no {} {raw_name:?}", collection.noun()))
    })
}

fn list_resources(
    context: &RequestContext<'_>,
    collection: Collection,
) -> Result<Response, ApiError> {
    let state = context.get_state()?;
    let resources = state.resources().iter(collection);
    let response = block_if_large(resources.len() * TYPICAL_RESOURCE_BYTES, || {
        let views = resources.map(|(name, stored)| (name, ResourceView(&stored.resource)));
        Response::from_json(&views.collect::<BTreeMap<_, _>>())
    });
    Ok(response.with_generation(state.generation()))
}

fn get_resource(
    context: &RequestContext<'_>,
    collection: Collection,
) -> Result<Response, ApiError> {
    let published = context.get_published()?;
    let (name, resource) = find_resource(context, &published.state, collection)?;
    etag::respond_conditionally(
        context,
        &published,
        Part::Resource(collection, &name),
        || Response::from_json(&ResourceView(resource)),
    )
}

fn plan_put<K: ApiKind>(
    context: &RequestContext<'_>,
    body: &[u8],
    content_type: &[u8],
) -> Result<WritePlan, ApiError> {
    let name = context.parse_name(K::NAME_FORM)?;
    let resource = K::parse_body(context, name.as_str(), body, content_type)?;
    Ok(WritePlan::from_resource(name.as_str(), &resource.into()))
}

fn plan_delete(
    context: &RequestContext<'_>,
    collection: Collection,
) -> Result<WritePlan, ApiError> {
    let name = context.parse_name(collection.name_form())?;
    Ok(WritePlan::from_deletion(collection, name.as_str()))
}
