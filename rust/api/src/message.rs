//! An API request as a worker sends it to the owner: a big-endian length, then this message.

use bytes::Bytes;
use prost::Message as _;
use waypost_cluster::WriteId;

#[derive(Clone, PartialEq, prost::Message)]
pub struct ApiRequest {
    #[prost(string, tag = "1")]
    pub method: String,
    /// The path and query as sent.
    #[prost(bytes = "bytes", tag = "2")]
    pub uri: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub authorization: Bytes,
    #[prost(uint64, optional, tag = "4")]
    pub content_length: Option<u64>,
    /// Checks only the head, before the worker reads the body. The response is 100 or an error.
    #[prost(bool, tag = "5")]
    pub preauthorize_only: bool,
    #[prost(bytes = "bytes", tag = "6")]
    pub body: Bytes,
    #[prost(bytes = "vec", optional, tag = "7")]
    pub body_file: Option<Vec<u8>>,
    /// `id` and `unix_ms` stay the same when a write is resent.
    #[prost(message, required, tag = "8")]
    pub id: WriteId,
    #[prost(uint64, tag = "9")]
    pub unix_ms: u64,
    #[prost(uint64, tag = "10")]
    pub timeout_ms: u64,
    #[prost(bytes = "bytes", tag = "11")]
    pub content_type: Bytes,
    #[prost(string, optional, tag = "12")]
    pub if_match: Option<String>,
    #[prost(string, optional, tag = "13")]
    pub if_none_match: Option<String>,
    #[prost(string, optional, tag = "14")]
    pub last_event_id: Option<String>,
}

impl ApiRequest {
    pub fn encode_frame(&self) -> Vec<u8> {
        let length = self.encoded_len();
        let mut frame = Vec::with_capacity(4 + length);
        frame.extend((length as u32).to_be_bytes());
        self.encode(&mut frame).expect("a Vec grows as needed");
        frame
    }
}
