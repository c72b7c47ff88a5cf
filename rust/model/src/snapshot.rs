//! The state as a snapshot stores it. Field tags are a stored format.

use bytes::Bytes;

use crate::resource::Collection;

#[derive(Clone, PartialEq, prost::Message)]
pub struct StateSnapshot {
    #[prost(uint64, tag = "1")]
    pub(crate) generation: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) sites: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) domains: Bytes,
    #[prost(message, repeated, tag = "4")]
    pub(crate) resources: Vec<ResourceSnapshot>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub(crate) cache_versions: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub(crate) history: Vec<Bytes>,
    #[prost(fixed64, tag = "7")]
    pub(crate) bootstrap_digest: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ResourceSnapshot {
    #[prost(enumeration = "Collection", tag = "1")]
    pub(crate) collection: i32,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) encoded: Bytes,
    #[prost(uint64, tag = "4")]
    pub(crate) cache_version: u64,
}
