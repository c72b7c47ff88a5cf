//! `/v1/export`.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::json;
use utoipa::ToSchema;
use waypost_model::dispatch_kind;
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;
use waypost_model::version::Part;

use super::listing::RoutePage;
use super::tags;
use crate::context::RequestContext;
use crate::endpoint::{Endpoint, Handler};
use crate::error::ApiError;
use crate::etag;
use crate::kinds::{ApiKind, ResourceExport};
use crate::openapi::{Components, Operation, Schema};
use crate::permission::Permission;
use crate::response::Response;

/// Everything that the credential may read, at one generation. It contains no private key.
#[derive(Serialize, ToSchema)]
#[schema(as = Export)]
struct ExportedMaps<'a> {
    /// Each site and its target.
    #[schema(value_type = BTreeMap<String, String>, examples(json!({"erp": "10.0.0.5"})))]
    sites: RoutePage<'a>,
    /// Each domain and its target.
    #[schema(value_type = BTreeMap<String, String>, examples(json!({"www.example.com": "application:shop"})))]
    domains: RoutePage<'a>,
}

#[derive(Serialize)]
struct Export<'a> {
    #[serde(flatten)]
    maps: ExportedMaps<'a>,
    #[serde(flatten)]
    collections: Collections<'a>,
}

/// Each collection under its export key, in an order in which a batch can recreate them.
struct Collections<'a>(Vec<(Collection, BTreeMap<&'a str, ResourceExport<'a>>)>);

impl Serialize for Collections<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            self.0
                .iter()
                .map(|(collection, resources)| (collection.export_key(), resources)),
        )
    }
}

pub fn declare_endpoints() -> Vec<Endpoint> {
    vec![Endpoint::new(
        "GET",
        "/v1/export",
        Handler::from_read(Permission::AnyMapScope, get_export),
        Operation::new(tags::CHANGES, "export", "Export everything")
            .with_description("Everything that the credential may read, at one generation.")
            .with_response_schema(Schema::from_component("Export", add_export_schema))
            .with_etag(),
    )]
}

/// Extends the derived schema of [`ExportedMaps`] with a property for each collection.
fn add_export_schema(components: &mut Components) {
    Schema::from_type::<ExportedMaps>().register(components);
    for collection in Collection::DEPENDENCY_ORDER {
        let (docs, schemas) = dispatch_kind!(collection, K => (K::DOCS, K::describe_schemas()));
        let mut property = schemas.export.into_map().register(components);
        property["description"] = docs.export_description.into();
        property["propertyNames"] = json!({ "type": "string" });
        let export = &mut components["Export"];
        export["properties"][collection.export_key()] = property;
        let required = export["required"]
            .as_array_mut()
            .expect("`sites` is required");
        required.push(collection.export_key().into());
    }
}

fn get_export(context: &RequestContext<'_>) -> Result<Response, ApiError> {
    let (published, permissions) = (context.get_published()?, &context.permissions);
    let state = &published.state;
    let encode = || {
        let [sites, domains] =
            MapKind::ALL.map(|kind| RoutePage::new(permissions, kind, state.routes(kind)));
        let collections = Collection::DEPENDENCY_ORDER.map(|collection| {
            let readable = state
                .resources()
                .iter(collection)
                .take_while(|_| permissions.is_unrestricted());
            let resources = readable.map(|(name, stored)| (name, ResourceExport(&stored.resource)));
            (collection, resources.collect())
        });
        let collections = Collections(collections.into());
        Response::from_json(&Export {
            maps: ExportedMaps { sites, domains },
            collections,
        })
    };
    etag::respond_conditionally(context, &published, Part::Everything, || {
        tokio::task::block_in_place(encode)
    })
}
