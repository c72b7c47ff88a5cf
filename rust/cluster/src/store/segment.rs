//! One file of the log: a preamble, records, then zeros up to a fixed size. It is zero-filled at
//! creation, so that syncing a record changes no file metadata.
//!
//! ```text
//! record  length u32 | synced_offset u32 | crc32 of the body | crc32 of the header and its position | body
//! body    a `Record` | its hash, as a protobuf field that feature level 0 omits and ignores
//! ```
//!
//! `synced_offset` is how much of the file was durable when the record was written. An invalid record
//! is a torn write only if no later record's `synced_offset` lies beyond it, and part of it is still
//! zeros. Otherwise it is corrupt. Data can contain such zeros too, so an apparent torn write is
//! first checked for a single flipped bit.

use prost::Message;
use raft::eraftpb::{Entry, HardState};
use rapidhash::v3::rapidhash_v3;

use super::envelope::{self, FileKind, PREAMBLE_BYTES, read_u32};
use crate::error::ReplicaError;

pub const SEGMENT_BYTES: usize = 1 << 20;
pub const FILE_PREFIX: &str = "log.";
const HEADER_BYTES: usize = 16;
const ALIGNMENT: usize = 8;
/// The unit that a disk writes atomically.
const SECTOR_BYTES: usize = 512;
/// The protobuf key of the hash: tag 4 of [`Record`], as a `fixed32`.
const HASH_KEY: u8 = 4 << 3 | 5;
const HASH_FIELD_BYTES: usize = 5;
const CRC32_POLYNOMIAL: u32 = 0xedb8_8320;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    /// They replace any earlier entries from their first index on.
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
    #[prost(message, optional, tag = "2")]
    pub hard_state: Option<HardState>,
    /// The log continues in the next segment.
    #[prost(bool, tag = "3")]
    pub seal: bool,
}

#[derive(Clone, Copy)]
pub struct SegmentId {
    pub log_id: u64,
    pub number: u64,
}

/// A segment's decoded contents, up to any corruption.
#[derive(Default)]
pub struct SegmentContents {
    pub records: Vec<Record>,
    pub end: usize,
    /// The offset up to which the file is known to be durable.
    pub synced_offset: usize,
    pub torn: bool,
    pub corruption: Option<ReplicaError>,
}

impl SegmentId {
    pub fn name(self) -> String {
        format!("{FILE_PREFIX}{:016x}.{:010}", self.log_id, self.number)
    }

    pub fn next(self) -> Self {
        Self {
            number: self.number + 1,
            ..self
        }
    }

    /// Includes the record's position, so that bytes inside a record's body cannot parse as a record.
    fn compute_header_checksum(self, offset: usize, header: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(
            [self.log_id, self.number, offset as u64]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        hasher.update(header);
        hasher.finalize()
    }

    pub fn encode(self, offset: usize, synced_offset: usize, record: &Record) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(compute_record_size(record));
        bytes.resize(HEADER_BYTES, 0);
        record.encode(&mut bytes).expect("a Vec grows as needed");
        bytes.extend(encode_hash_field(&bytes[HEADER_BYTES..]));
        let body = &bytes[HEADER_BYTES..];
        let header = [
            body.len() as u32,
            synced_offset as u32,
            crc32fast::hash(body),
        ]
        .map(u32::to_le_bytes);
        let checksum = self.compute_header_checksum(offset, header.as_flattened());
        bytes[..12].copy_from_slice(header.as_flattened());
        bytes[12..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes
    }

    /// `None` unless a valid record header is at `offset`.
    fn read_body_length(self, bytes: &[u8], offset: usize) -> Option<usize> {
        let length = read_u32(bytes, offset).filter(|&length| length != 0)?;
        let checksum = read_u32(bytes, offset + 12)?;
        (checksum == self.compute_header_checksum(offset, &bytes[offset..offset + 12]))
            .then_some(length as usize)
    }

    /// The body and `synced_offset` of the record at `offset`, if it is valid.
    fn read_record(self, bytes: &[u8], offset: usize) -> Option<(&[u8], usize)> {
        let word = |position: usize| read_u32(bytes, offset + position * 4);
        let length = self.read_body_length(bytes, offset)?;
        let body = bytes.get(offset + HEADER_BYTES..)?.get(..length)?;
        (word(2)? == crc32fast::hash(body)).then_some((body, word(1)? as usize))
    }

    fn scan_records(self, bytes: &[u8], start: usize) -> impl Iterator<Item = (&[u8], usize)> {
        (start..bytes.len())
            .step_by(ALIGNMENT)
            .filter_map(move |offset| self.read_record(bytes, offset))
    }

    /// The body of every record that is valid in any of the segment's `copies`, in order.
    pub fn scan_valid_bodies(self, copies: &[Vec<u8>]) -> impl Iterator<Item = &[u8]> {
        let end = copies.iter().map(Vec::len).max().unwrap_or(0);
        (PREAMBLE_BYTES..end)
            .step_by(ALIGNMENT)
            .filter_map(move |offset| {
                (copies.iter()).find_map(|bytes| Some(self.read_record(bytes, offset)?.0))
            })
    }

    pub fn has_records(self, bytes: &[u8]) -> bool {
        self.scan_records(bytes, PREAMBLE_BYTES).next().is_some()
    }

    /// Whether the invalid record at `offset` can be an incomplete write. That leaves the file's
    /// initial zeros in a word of the header, or from some word to the end of a sector or of the record.
    fn has_unwritten_part(self, bytes: &[u8], offset: usize) -> bool {
        let is_zero_before = |end: usize| {
            let word = bytes.get(end - ALIGNMENT..end);
            word.is_none_or(|word| word == [0; ALIGNMENT])
        };
        let body_start = offset + HEADER_BYTES;
        if is_zero_before(offset + ALIGNMENT) || is_zero_before(body_start) {
            return true;
        }
        self.read_body_length(bytes, offset).is_some_and(|length| {
            let end = (body_start + length).next_multiple_of(ALIGNMENT);
            let sector_ends =
                (body_start.next_multiple_of(SECTOR_BYTES)..end).step_by(SECTOR_BYTES);
            sector_ends.chain([end]).any(is_zero_before)
        })
    }

    /// Corrects the record at `offset` if it appears torn but is one bit from valid. A torn write
    /// that lacks only one bit is thereby completed, which is as safe as discarding it.
    fn correct_flipped_bit(self, bytes: &mut [u8], offset: usize) -> Option<()> {
        let length = self.read_body_length(bytes, offset)?;
        if !self.has_unwritten_part(bytes, offset) || self.is_synced_beyond(bytes, offset) {
            return None;
        }
        let expected_checksum = read_u32(bytes, offset + 8)?;
        let body = bytes.get_mut(offset + HEADER_BYTES..)?.get_mut(..length)?;
        let syndrome = expected_checksum ^ crc32fast::hash(body);
        // Each bit's syndrome is one CRC step from that of the bit after it.
        let step = |syndrome: &u32| Some((syndrome >> 1) ^ ((syndrome & 1) * CRC32_POLYNOMIAL));
        let bits_from_end = std::iter::successors(Some(CRC32_POLYNOMIAL), step)
            .take(length * 8)
            .position(|candidate| candidate == syndrome)?;
        let mut corrected = body.to_vec();
        corrected[length - 1 - bits_from_end / 8] ^= 0x80 >> (bits_from_end % 8);
        // One large torn write in 1,000 has such a syndrome by chance, so the hash must match too.
        let (message, hash_field) = corrected.split_last_chunk()?;
        (*hash_field == encode_hash_field(message)).then(|| body.copy_from_slice(&corrected))
    }

    /// Whether a record at or after `offset` has a `synced_offset` beyond `offset`.
    pub fn is_synced_beyond(self, bytes: &[u8], offset: usize) -> bool {
        self.scan_records(bytes, offset)
            .any(|(_, synced_offset)| synced_offset > offset)
    }

    /// Makes any correction in `bytes`, beyond the returned `synced_offset`.
    pub fn decode(self, bytes: &mut [u8]) -> Result<SegmentContents, ReplicaError> {
        let name = self.name();
        envelope::check_preamble(FileKind::Log, &name, bytes)?;
        let mut contents = SegmentContents {
            end: PREAMBLE_BYTES,
            synced_offset: PREAMBLE_BYTES,
            ..SegmentContents::default()
        };
        loop {
            let Some((body, synced_offset)) = self.read_record(bytes, contents.end) else {
                if self.correct_flipped_bit(bytes, contents.end).is_none() {
                    break;
                }
                log::warn!(
                    "corrected one bit of the record at byte {} of {name}",
                    contents.end
                );
                continue;
            };
            contents.records.push(
                Record::decode(body).map_err(|error| ReplicaError::corruption(&name, error))?,
            );
            contents.synced_offset = synced_offset;
            contents.end += (HEADER_BYTES + body.len()).next_multiple_of(ALIGNMENT);
        }
        let end = contents.end;
        contents.torn = bytes.iter().skip(end).fold(0, |bits, byte| bits | byte) != 0;
        if bytes.len() != SEGMENT_BYTES {
            contents.corruption = Some(ReplicaError::corruption(&name, "its size is wrong"));
        } else if contents.torn
            && (self.is_synced_beyond(bytes, end) || !self.has_unwritten_part(bytes, end))
        {
            contents.corruption = Some(ReplicaError::corruption(
                &name,
                format!("the record at byte {end} is wrong"),
            ));
        }
        Ok(contents)
    }
}

fn encode_hash_field(message: &[u8]) -> [u8; HASH_FIELD_BYTES] {
    let mut field = [HASH_KEY; HASH_FIELD_BYTES];
    field[1..].copy_from_slice(&(rapidhash_v3(message) as u32).to_le_bytes());
    field
}

pub fn compute_record_size(record: &Record) -> usize {
    (HEADER_BYTES + record.encoded_len() + HASH_FIELD_BYTES).next_multiple_of(ALIGNMENT)
}
