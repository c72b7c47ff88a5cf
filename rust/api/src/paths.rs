//! The API path of each part of the state.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use waypost_model::resource::Collection;
use waypost_model::version::Part;

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// Returns the path at which a GET reads `part`.
pub fn format_path(part: Part<'_>) -> String {
    match part {
        Part::Everything => "/v1/export".into(),
        Part::Map(kind) => ["/v1/", kind.noun(), "s"].concat(),
        Part::Route(kind, name) => ["/v1/", kind.noun(), "s/", name].concat(),
        Part::Resource(Collection::Objects, name) => {
            let (connector, path) = name.split_once('/').unwrap_or_default();
            let path = utf8_percent_encode(path, ESCAPED_IN_PATH);
            format!("/v1/connectors/{connector}/objects/{path}")
        }
        Part::Resource(collection, name) => {
            format!("{}/{name}", format_collection_path(collection))
        }
    }
}

pub fn format_collection_path(collection: Collection) -> String {
    format!("/v1/{}", collection.url_segment())
}
