//! A fully read HTTP response, for assertions.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use reqwest::blocking::RequestBuilder;
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::TIMEOUT;

/// Status 0 means that the request failed, and `text` then holds the error.
#[derive(Debug, Default)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    pub fn fetch(request: RequestBuilder) -> Self {
        let result = request.send().and_then(|response| {
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            Ok(Self {
                status,
                headers,
                text: response.text()?,
            })
        });
        result.unwrap_or_else(|error| Self {
            text: format!("{error:?}"),
            ..Self::default()
        })
    }

    /// Sends `request` without a client library's normalization, and reads until EOF.
    pub fn fetch_raw(port: u16, request: impl AsRef<[u8]>) -> Self {
        let mut stream = TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(request.as_ref()).unwrap();
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).ok();
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        let Ok(httparse::Status::Complete(length)) = response.parse(&bytes) else {
            return Self::default();
        };
        let convert_header =
            |h: &httparse::Header| (h.name.parse().unwrap(), h.value.try_into().unwrap());
        Self {
            status: response.code.unwrap(),
            headers: response.headers.iter().map(convert_header).collect(),
            text: String::from_utf8_lossy(&bytes[length..]).into(),
        }
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Returns an empty string if the header is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn generation(&self) -> u64 {
        self.header("X-Atlas-Proxy-Generation")
            .parse()
            .unwrap_or_else(|_| panic!("no generation: {self:?}"))
    }

    /// Returns the name of the [`crate::Origin`] that responded, or an empty string.
    pub fn origin(&self) -> &str {
        self.header("X-Origin")
    }
}
