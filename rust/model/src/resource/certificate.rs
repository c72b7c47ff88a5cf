//! A domain's TLS certificate and private key.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::kind::{ResourceKind, ResourceLookup, decode_json, encode_json};
use super::{Collection, Invalid};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub fullchain_pem: String,
    pub private_key_pem: String,
}

impl std::fmt::Debug for Certificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Certificate")
    }
}

impl ResourceKind for Certificate {
    const NOUN: &'static str = "certificate";
    const URL_SEGMENT: &'static str = "certificates";
    const EXPORT_KEY: &'static str = "certificates";
    const NAME_FORM: MapKind = MapKind::Domains;
    const DEPENDENCIES: &'static [Collection] = &[];

    fn encode(&self) -> Bytes {
        encode_json(self)
    }

    fn decode(bytes: &Bytes) -> Option<Self> {
        decode_json(bytes)
    }

    fn normalize(&mut self) -> Result<(), Invalid> {
        // The API validates the PEM, which needs the clock and the stored key.
        Ok(())
    }

    fn references(&self) -> Vec<(Collection, &str)> {
        Vec::new()
    }

    fn check_constraints(
        &self,
        _: &str,
        _: Option<&Self>,
        _: &impl ResourceLookup,
    ) -> Result<(), String> {
        Ok(())
    }

    fn keeps_epoch(&self, previous: &Self) -> bool {
        self == previous
    }

    fn required_feature_level(&self) -> FeatureLevel {
        0
    }
}
