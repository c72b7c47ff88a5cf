//! The preamble of every state file, and the envelope of those that are written whole.
//!
//! ```text
//! preamble  "WAYPOST" kind | version u32 | crc32 of those 12 bytes
//! whole     preamble | crc32 of the rest | one prost message
//! ```
//!
//! The preamble is the same in all versions, and its checksum distinguishes a newer file from a
//! corrupt one. A snapshot's version is 1 plus the feature level of its contents. An older version
//! therefore leaves it untouched, where it would otherwise treat an unknown field as corruption.

use bytes::Bytes;
use prost::Message;
use waypost_model::feature::{FeatureLevel, SUPPORTED_FEATURE_LEVEL};

use crate::disk::Disk;
use crate::error::ReplicaError;

const FORMAT_VERSION: u32 = 1;
pub const PREAMBLE_BYTES: usize = 16;
const BODY_START: usize = PREAMBLE_BYTES + 4;
/// Syncing a large file in chunks keeps the log's syncs from queueing behind all of it.
const SYNC_CHUNK_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum FileKind {
    Identity = b'I',
    Snapshot = b'S',
    Log = b'L',
}

pub(super) fn encode_versioned_preamble(kind: FileKind, version: u32) -> Vec<u8> {
    let mut bytes = [&b"WAYPOST"[..], &[kind as u8], &version.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

pub fn encode_preamble(kind: FileKind) -> Vec<u8> {
    encode_versioned_preamble(kind, FORMAT_VERSION)
}

pub fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes
        .get(offset..)?
        .first_chunk()
        .map(|word| u32::from_le_bytes(*word))
}

pub fn check_preamble(kind: FileKind, file: &str, bytes: &[u8]) -> Result<(), ReplicaError> {
    let latest_version = match kind {
        FileKind::Snapshot => FORMAT_VERSION + SUPPORTED_FEATURE_LEVEL,
        FileKind::Identity | FileKind::Log => FORMAT_VERSION,
    };
    match read_u32(bytes, 8)
        .filter(|&version| bytes.starts_with(&encode_versioned_preamble(kind, version)))
    {
        Some(version) if version > latest_version => Err(ReplicaError::NewerVersion(format!(
            "{file} (format {version})"
        ))),
        Some(FORMAT_VERSION..) => Ok(()),
        _ => Err(ReplicaError::corruption(file, "its header is wrong")),
    }
}

pub fn encode_file(kind: FileKind, feature_level: FeatureLevel, message: &impl Message) -> Vec<u8> {
    let mut bytes = encode_versioned_preamble(kind, FORMAT_VERSION + feature_level);
    bytes.resize(BODY_START, 0);
    bytes.reserve(message.encoded_len());
    message.encode(&mut bytes).expect("a Vec grows as needed");
    let checksum = crc32fast::hash(&bytes[BODY_START..]);
    bytes[PREAMBLE_BYTES..BODY_START].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

pub fn decode_file<M: Message + Default>(
    kind: FileKind,
    file: &str,
    bytes: Bytes,
) -> Result<M, ReplicaError> {
    check_preamble(kind, file, &bytes)?;
    if read_u32(&bytes, PREAMBLE_BYTES)
        .is_none_or(|checksum| checksum != crc32fast::hash(&bytes[BODY_START..]))
    {
        return Err(ReplicaError::corruption(file, "its checksum is wrong"));
    }
    M::decode(bytes.slice(BODY_START..)).map_err(|error| ReplicaError::corruption(file, error))
}

/// Writes and syncs a new file, and removes it on failure.
pub fn write_synced(disk: &dyn Disk, name: &str, bytes: &[u8]) -> Result<(), ReplicaError> {
    let file = disk.create(name)?;
    let written =
        bytes
            .chunks(SYNC_CHUNK_BYTES)
            .enumerate()
            .try_for_each(|(chunk_index, chunk)| {
                file.write(chunk_index * SYNC_CHUNK_BYTES, chunk)?;
                file.sync()
            });
    if written.is_err() {
        disk.remove(name).ok();
    }
    Ok(written?)
}
