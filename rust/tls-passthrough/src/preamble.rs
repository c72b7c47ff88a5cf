//! Reads a connection's preamble (nginx's PROXY line and the ClientHello), and builds the PROXY
//! header for the upstream.

use std::io;

use ppp::{v1, v2};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::ClientAddresses;
use crate::hello::{Hello, HelloReader};

const MAX_PROXY_LINE_BYTES: usize = 107;
/// A hello with a post-quantum key share fits in one read.
const READ_BYTES: usize = 4096;

pub struct Preamble {
    pub addresses: ClientAddresses,
    pub hello: Hello,
    /// All bytes received from the client so far, which may extend beyond the ClientHello.
    pub bytes: Vec<u8>,
}

impl Preamble {
    pub async fn read(stream: &mut UnixStream) -> io::Result<Self> {
        let mut bytes = Vec::new();
        let addresses = loop {
            read_more(stream, &mut bytes).await?;
            if let Some(addresses) = take_proxy_line(&mut bytes)? {
                break addresses;
            }
        };
        let mut reader = HelloReader::default();
        loop {
            match reader.read(&bytes) {
                Ok(Some(hello)) => {
                    return Ok(Self {
                        addresses,
                        hello,
                        bytes,
                    });
                }
                Ok(None) => read_more(stream, &mut bytes).await?,
                Err(reason) => {
                    let source = addresses.source;
                    return Err(io::Error::other(format!("{reason:?} from {source}")));
                }
            }
        }
    }
}

pub fn build_proxy_header(addresses: &ClientAddresses) -> io::Result<Vec<u8>> {
    let command = v2::Version::Two | v2::Command::Proxy;
    let addresses = (addresses.source, addresses.destination);
    v2::Builder::with_addresses(command, v2::Protocol::Stream, addresses).build()
}

async fn read_more(stream: &mut UnixStream, bytes: &mut Vec<u8>) -> io::Result<()> {
    if bytes.len() == bytes.capacity() {
        bytes.reserve(READ_BYTES);
    }
    match stream.read_buf(bytes).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

fn take_proxy_line(bytes: &mut Vec<u8>) -> io::Result<Option<ClientAddresses>> {
    let end = match bytes
        .iter()
        .take(MAX_PROXY_LINE_BYTES)
        .position(|byte| *byte == b'\n')
    {
        Some(end) => end,
        None if bytes.len() < MAX_PROXY_LINE_BYTES => return Ok(None),
        None => return Err(io::Error::other("no PROXY line")),
    };
    let line = v1::Header::try_from(&bytes[..=end]).map_err(io::Error::other)?;
    let addresses = match line.addresses {
        v1::Addresses::Tcp4(endpoints) => ClientAddresses {
            source: (endpoints.source_address, endpoints.source_port).into(),
            destination: (endpoints.destination_address, endpoints.destination_port).into(),
        },
        v1::Addresses::Tcp6(endpoints) => ClientAddresses {
            source: (endpoints.source_address, endpoints.source_port).into(),
            destination: (endpoints.destination_address, endpoints.destination_port).into(),
        },
        v1::Addresses::Unknown => return Err(io::Error::other("no address in the PROXY line")),
    };
    bytes.drain(..=end);
    Ok(Some(addresses))
}
