//! Splits text into PEM blocks. The PEM libraries skip a block whose BEGIN or END marker is
//! misplaced or missing, which would drop a certificate without an error.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::{PemObject, SectionKind};

const DASHES: &str = "-----";
const BEGIN: &str = "-----BEGIN ";
/// Label suffixes of blocks that hold no certificate.
const OTHER_LABEL_SUFFIXES: [&str; 4] = ["KEY", "PARAMETERS", "REQUEST", "CRL"];

/// It gives a line number and never quotes the text, which may hold a private key.
#[derive(Debug, thiserror::Error)]
#[error("PEM line {line_number}: {cause}")]
pub struct PemError {
    pub line_number: usize,
    pub cause: &'static str,
}

pub struct PemBlock<'a> {
    /// The 1-based line number of its BEGIN marker.
    pub line_number: usize,
    pub label: &'a str,
    body: &'a str,
}

impl PemBlock<'_> {
    pub fn make_error(&self, cause: &'static str) -> PemError {
        PemError {
            line_number: self.line_number,
            cause,
        }
    }

    pub fn decode(&self) -> Result<Vec<u8>, PemError> {
        let is_whitespace = |character: char| character.is_whitespace() || character == '\u{feff}';
        BASE64_STANDARD
            .decode(self.body.replace(is_whitespace, ""))
            .map_err(|_| self.make_error("the PEM block is not valid base64"))
    }
}

fn count_newlines(text: &str) -> usize {
    text.matches('\n').count()
}

/// Text between blocks may be a comment, but not a fragment of a block.
fn check_outer_text(text: &str, first_line_number: usize) -> Result<(), PemError> {
    // The base64 of a DER certificate starts with `MII`.
    let is_der_base64 = |word: &str| word.starts_with("MII") && word.len() >= 32;
    let is_fragment = |line: &str| {
        [
            "-----BEG",
            "-----END",
            "BEGIN CERTIFICATE",
            "END CERTIFICATE",
        ]
        .iter()
        .any(|marker| line.contains(marker))
            || line.split_whitespace().any(is_der_base64)
    };
    match text.lines().position(is_fragment) {
        Some(index) => Err(PemError {
            line_number: first_line_number + index,
            cause: "part of a PEM block has no complete BEGIN marker before it",
        }),
        None => Ok(()),
    }
}

fn split_blocks(mut text: &str) -> Result<Vec<PemBlock<'_>>, PemError> {
    let (mut blocks, mut line_number) = (Vec::new(), 1);
    while let Some((outer_text, block_text)) = text.split_once(BEGIN) {
        check_outer_text(outer_text, line_number)?;
        line_number += count_newlines(outer_text);
        let split_block = || {
            let (label, rest) = block_text.split_once(DASHES)?;
            let (body, rest) = rest.split_once(DASHES)?;
            // The closing dashes stay in the text, since the next BEGIN marker may share them.
            Some((label, body, rest.strip_prefix("END ")?.strip_prefix(label)?))
        };
        let (label, body, rest) = split_block().ok_or(PemError {
            line_number,
            cause: "the PEM block is cut short, or its END marker does not match",
        })?;
        blocks.push(PemBlock {
            line_number,
            label,
            body,
        });
        line_number += count_newlines(body);
        text = rest;
    }
    check_outer_text(text, line_number).map(|()| blocks)
}

/// Omits keys and other blocks that are known to hold no certificate.
pub fn find_certificate_blocks(text: &str) -> Result<Vec<PemBlock<'_>>, PemError> {
    let mut blocks = Vec::new();
    for block in split_blocks(text)? {
        match block.label {
            "CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE" => blocks.push(block),
            "PKCS7" | "CMS" => {
                return Err(block.make_error(
                    "PKCS #7 is not supported; convert it with `openssl pkcs7 -print_certs`",
                ));
            }
            label if OTHER_LABEL_SUFFIXES.iter().any(|end| label.ends_with(end)) => {}
            _ => return Err(block.make_error("the PEM block has an unknown label")),
        }
    }
    Ok(blocks)
}

/// Returns the first private key and its label, or `None` if that is missing, encrypted or corrupt.
pub fn find_private_key(text: &str) -> Result<Option<(&str, PrivateKeyDer<'static>)>, PemError> {
    Ok(split_blocks(text)?.iter().find_map(|block| {
        let kind = SectionKind::try_from(block.label.as_bytes()).ok()?;
        let key = PrivateKeyDer::from_pem(kind, block.decode().ok()?)?;
        Some((block.label, key))
    }))
}
