//! Reassembles large commands. They are replicated as many small entries, so that they never delay a
//! heartbeat.

use bytes::Bytes;

use super::sessions::WriteId;

pub const PART_BYTES: usize = 256 << 10;
/// Each node sends one large command at a time, so uploads beyond this count were abandoned.
const UPLOADS_MAX: usize = 8;
const IDLE_ENTRIES_MAX: u64 = 20_000;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Part {
    #[prost(message, required, tag = "1")]
    pub id: WriteId,
    #[prost(bytes = "bytes", tag = "2")]
    pub bytes: Bytes,
    #[prost(uint32, tag = "3")]
    pub number: u32,
    #[prost(bool, tag = "4")]
    pub more: bool,
    /// The CRC-32 of the whole command, so that parts of two encodings of one write are never joined.
    #[prost(uint32, tag = "5")]
    pub checksum: u32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Staging {
    /// Least recently updated first.
    #[prost(message, repeated, tag = "1")]
    uploads: Vec<Upload>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Upload {
    #[prost(message, required, tag = "1")]
    id: WriteId,
    #[prost(uint32, tag = "2")]
    checksum: u32,
    #[prost(uint64, tag = "3")]
    last_index: u64,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    parts: Vec<Bytes>,
}

impl Staging {
    /// Returns the whole command, or else the number of the next expected part.
    pub fn add_part(&mut self, part: Part, index: u64) -> Result<Bytes, u32> {
        self.uploads
            .retain(|upload| upload.last_index + IDLE_ENTRIES_MAX > index);
        if part.number == 0 && !part.more {
            return Ok(part.bytes);
        }
        let Part { id, checksum, .. } = part;
        let existing_index = self
            .uploads
            .iter()
            .position(|upload| upload.id.key() == id.key());
        let mut upload = existing_index
            .map(|position| self.uploads.remove(position))
            .filter(|upload| upload.checksum == checksum)
            .unwrap_or(Upload {
                id,
                checksum,
                last_index: index,
                parts: Vec::new(),
            });
        if part.number as usize == upload.parts.len() {
            upload.parts.push(part.bytes);
            if !part.more {
                return Ok(upload.parts.concat().into());
            }
        }
        let expected = upload.parts.len() as u32;
        self.uploads.push(Upload {
            last_index: index,
            ..upload
        });
        if self.uploads.len() > UPLOADS_MAX {
            self.uploads.remove(0);
        }
        Err(expected)
    }

    pub fn is_empty(&self) -> bool {
        self.uploads.is_empty()
    }
}
