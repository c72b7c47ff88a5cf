//! A file that a storage connector serves.

use bytes::Bytes;

use super::{Collection, Connector, Invalid, ResourceKind, ResourceLookup, decode_path};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

pub const OBJECT_PATH_BYTES_MAX: usize = 190;

/// The name of the object that a raw path and query ask a connector for. A folder has an index.
pub fn object_for(connector: &str, uri: &[u8]) -> Option<String> {
    let path = decode_path(uri.split(|&byte| byte == b'?').next()?)?;
    let index = if path.ends_with(b"/") {
        "index.html"
    } else {
        ""
    };
    Some(format!("{connector}{}{index}", str::from_utf8(&path).ok()?))
}

/// As [`object_for`], for a visitor or a page, who get what is under the connector's prefix.
pub fn served_object(name: &str, connector: &Connector, uri: &[u8]) -> Option<String> {
    let prefix = connector.path_prefix.as_deref().unwrap_or_default();
    object_for(name, &[prefix.as_bytes(), uri].concat())
}

/// Stored as its type, a line feed, and its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub content_type: String,
    pub body: Bytes,
}

impl Object {
    pub fn encode(&self) -> Vec<u8> {
        [self.content_type.as_bytes(), b"\n", &self.body].concat()
    }

    /// The type and the body.
    pub fn split(stored: &[u8]) -> Option<(&[u8], &[u8])> {
        let end = stored.iter().position(|&byte| byte == b'\n')?;
        Some((&stored[..end], &stored[end + 1..]))
    }
}

impl ResourceKind for Object {
    const NOUN: &'static str = "object";
    const URL_SEGMENT: &'static str = "objects";
    const EXPORT_KEY: &'static str = "objects";
    const NAME_FORM: MapKind = MapKind::Sites;
    const PARENT: Option<Collection> = Some(Collection::Connectors);
    const DEPENDENCIES: &'static [Collection] = &[Collection::Connectors];

    fn encode(&self) -> Bytes {
        Object::encode(self).into()
    }

    fn decode(bytes: &Bytes) -> Option<Self> {
        let (content_type, body) = Self::split(bytes)?;
        Some(Self {
            content_type: str::from_utf8(content_type).ok()?.to_owned(),
            body: bytes.slice_ref(body),
        })
    }

    fn normalize(&mut self) -> Result<(), Invalid> {
        // The API validates the size and the content type while it reads the request.
        Ok(())
    }

    fn references(&self) -> Vec<(Collection, &str)> {
        Vec::new()
    }

    fn check_constraints(
        &self,
        name: &str,
        _: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String> {
        let connector = name.split('/').next().unwrap_or_default();
        if !resources
            .get_as(connector)
            .is_some_and(Connector::is_storage)
        {
            return Err(format!("there is no storage connector {connector:?}"));
        }
        Ok(())
    }

    fn keeps_epoch(&self, previous: &Self) -> bool {
        self == previous
    }

    fn required_feature_level(&self) -> FeatureLevel {
        0
    }
}
