//! Finds the server name in a TLS ClientHello.
//!
//! Only the framing that precedes the name is validated. The origin validates versions, ciphers and
//! other extensions.

const HANDSHAKE_RECORD: u8 = 22;
const MAJOR_VERSION: u8 = 3;
const RECORD_HEADER_BYTES: usize = 5;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME_EXTENSION: usize = 0;
const HOST_NAME: usize = 0;

/// The maximum size of a ClientHello, with record headers. Extensions cannot exceed half of this.
pub const MAX_WIRE_BYTES: usize = 128 * 1024;

/// The ClientHello fields that the relay uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub server_name: String,
    pub random: [u8; 32],
}

/// The reason that no server name can be parsed from a connection's first bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelloError {
    NotTls,
    TooLarge,
    Malformed,
    NoServerName,
}

/// Reassembles a ClientHello from TLS records incrementally, processing each record once.
#[derive(Default)]
pub struct HelloReader {
    next_record: usize,
    message: Vec<u8>,
}

impl HelloReader {
    /// `received` is all input so far, from the first byte. Returns `None` if more input is needed.
    pub fn read(&mut self, received: &[u8]) -> Result<Option<Hello>, HelloError> {
        loop {
            if let Some(body) = get_complete_body(&self.message)? {
                return parse_hello(FieldReader(body)).map(Some);
            }
            let Some(payload) = self.take_record(received)? else {
                return Ok(None);
            };
            self.message.extend_from_slice(payload);
        }
    }

    fn take_record<'a>(&mut self, received: &'a [u8]) -> Result<Option<&'a [u8]>, HelloError> {
        let length = match *received.get(self.next_record..).unwrap_or_default() {
            [HANDSHAKE_RECORD, MAJOR_VERSION, _, high, low, ..] => decode_integer(&[high, low]),
            [] | [HANDSHAKE_RECORD] | [HANDSHAKE_RECORD, MAJOR_VERSION, ..] => return Ok(None),
            _ => return Err(HelloError::NotTls),
        };
        let start = self.next_record + RECORD_HEADER_BYTES;
        let end = start + length;
        if end > MAX_WIRE_BYTES {
            return Err(HelloError::TooLarge);
        }
        Ok(received.get(start..end).inspect(|_| self.next_record = end))
    }
}

fn get_complete_body(message: &[u8]) -> Result<Option<&[u8]>, HelloError> {
    match message {
        [CLIENT_HELLO, high, middle, low, body @ ..] => {
            match decode_integer(&[*high, *middle, *low]) {
                length if length > MAX_WIRE_BYTES => Err(HelloError::TooLarge),
                length => Ok(body.get(..length)),
            }
        }
        [] | [CLIENT_HELLO, ..] => Ok(None),
        _ => Err(HelloError::NotTls),
    }
}

fn parse_hello(mut body: FieldReader) -> Result<Hello, HelloError> {
    let _version = body.take_bytes(2)?;
    let random = body
        .take_bytes(32)?
        .try_into()
        .or(Err(HelloError::Malformed))?;
    let _session_id = body.take_vector(1)?;
    let _cipher_suites = body.take_vector(2)?;
    let _compression_methods = body.take_vector(1)?;
    // Before TLS 1.3 a hello may end here.
    if body.0.is_empty() {
        return Err(HelloError::NoServerName);
    }
    let mut extension = body.take_vector(2)?.find_entry(2, SERVER_NAME_EXTENSION)?;
    match extension.take_vector(2)?.find_entry(1, HOST_NAME)?.0 {
        [] => Err(HelloError::NoServerName),
        name => Ok(Hello {
            server_name: String::from_utf8_lossy(name).into_owned(),
            random,
        }),
    }
}

fn decode_integer(big_endian: &[u8]) -> usize {
    big_endian
        .iter()
        .fold(0, |value, byte| value << 8 | usize::from(*byte))
}

/// The unread part of a TLS structure.
struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    fn take_bytes(&mut self, bytes: usize) -> Result<&'a [u8], HelloError> {
        self.0.split_off(..bytes).ok_or(HelloError::Malformed)
    }

    fn take_vector(&mut self, length_bytes: usize) -> Result<Self, HelloError> {
        let length = decode_integer(self.take_bytes(length_bytes)?);
        self.take_bytes(length).map(FieldReader)
    }

    /// Returns the content of the first entry of `expected_type`. Extensions and server names are
    /// both encoded as a type followed by a vector.
    fn find_entry(mut self, type_bytes: usize, expected_type: usize) -> Result<Self, HelloError> {
        while !self.0.is_empty() {
            let kind = decode_integer(self.take_bytes(type_bytes)?);
            let content = self.take_vector(2)?;
            if kind == expected_type {
                return Ok(content);
            }
        }
        Err(HelloError::NoServerName)
    }
}
