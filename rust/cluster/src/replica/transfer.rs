//! Transfers snapshots between peers, one chunk at a time so that heartbeats are not delayed.

use std::collections::BTreeMap;

use raft::eraftpb::Message;

use crate::applier::ApplyEvent;
use crate::disk::{Disk, DiskFile};
use crate::error::ReplicaError;
use crate::store::{Snapshot, SnapshotHeader};
use crate::wire::{Chunk, ChunkRequest};

const CHUNK_BYTES: usize = 512 << 10;
/// A peer does not respond until its snapshot includes the requester, which is usually soon.
const FIRST_CHUNK_TIMEOUT_MS: u64 = 100;
const RETRY_INTERVAL_MS: u64 = 1000;
const IDLE_TIMEOUT_MS: u64 = 5000;

#[derive(Default)]
pub struct Transfers {
    download: Option<Download>,
    uploads: BTreeMap<u64, Upload>,
    /// A snapshot is being staged for installation.
    staging: bool,
    backoff_until_ms: u64,
    previous_unusable: bool,
    /// A leader's snapshot offer. The leader sends no entries until it gets a response.
    offer: Option<Message>,
}

struct Download {
    from: u64,
    transfer_id: u64,
    bytes: Vec<u8>,
    requested_ms: u64,
    last_seen_ms: u64,
}

/// The open file stays readable if a checkpoint replaces it during the upload.
struct Upload {
    transfer_id: u64,
    file: Box<dyn DiskFile>,
    last_seen_ms: u64,
}

pub enum ChunkOutcome {
    /// The chunk is not the one that the download needs next.
    Ignored,
    Incomplete,
    /// The whole snapshot file.
    Complete(Vec<u8>),
}

impl Transfers {
    /// Returns false if a snapshot is already being staged.
    pub fn begin_staging(&mut self) -> bool {
        self.download = None;
        !std::mem::replace(&mut self.staging, true)
    }

    pub fn is_staging(&self) -> bool {
        self.staging
    }

    pub fn end_staging(&mut self, succeeded: bool, now_ms: u64) {
        (self.staging, self.previous_unusable) = (false, !succeeded);
        self.backoff_until_ms = if succeeded {
            0
        } else {
            now_ms + RETRY_INTERVAL_MS
        };
    }

    pub fn defer_offer(&mut self, offer: Message) {
        self.offer = Some(offer);
    }

    pub fn take_offer(&mut self) -> Option<Message> {
        self.offer.take()
    }

    pub fn may_download(&self, now_ms: u64) -> bool {
        self.download.is_none() && !self.staging && now_ms >= self.backoff_until_ms
    }

    pub fn start_download(&mut self, from: u64, transfer_id: u64, now_ms: u64) {
        self.download = Some(Download {
            from,
            transfer_id,
            bytes: Vec::new(),
            requested_ms: 0,
            last_seen_ms: now_ms,
        });
    }

    /// The request for the download's next chunk, and the peer to send it to.
    pub fn build_request(&mut self, now_ms: u64) -> Option<(u64, ChunkRequest)> {
        let download = self.download.as_mut()?;
        download.requested_ms = now_ms;
        let request = ChunkRequest {
            transfer_id: download.transfer_id,
            offset: download.bytes.len() as u64,
            previous_unusable: self.previous_unusable,
        };
        Some((download.from, request))
    }

    /// Drops the transfers that timed out, and a download whose peer has no link.
    pub fn expire_transfers(&mut self, now_ms: u64, is_linked: impl Fn(u64) -> bool) {
        self.uploads
            .retain(|_, upload| now_ms < upload.last_seen_ms + IDLE_TIMEOUT_MS);
        self.download.take_if(|download| {
            now_ms >= download.last_seen_ms + IDLE_TIMEOUT_MS || !is_linked(download.from)
        });
    }

    pub fn is_retry_due(&self, now_ms: u64) -> bool {
        self.download.as_ref().is_some_and(|download| {
            let timeout_ms = if download.bytes.is_empty() {
                FIRST_CHUNK_TIMEOUT_MS
            } else {
                RETRY_INTERVAL_MS
            };
            now_ms >= download.requested_ms + timeout_ms
        })
    }

    pub fn append_chunk(&mut self, chunk: Chunk, now_ms: u64) -> ChunkOutcome {
        let Some(download) = self.download.as_mut().filter(|download| {
            (chunk.request.transfer_id, chunk.request.offset)
                == (download.transfer_id, download.bytes.len() as u64)
        }) else {
            return ChunkOutcome::Ignored;
        };
        download.bytes.extend_from_slice(&chunk.bytes);
        download.last_seen_ms = now_ms;
        if !chunk.last {
            return ChunkOutcome::Incomplete;
        }
        let bytes = std::mem::take(&mut download.bytes);
        self.begin_staging();
        ChunkOutcome::Complete(bytes)
    }

    pub fn is_new_upload(&self, to: u64, request: &ChunkRequest) -> bool {
        request.offset == 0
            && self
                .uploads
                .get(&to)
                .is_none_or(|upload| upload.transfer_id != request.transfer_id)
    }

    pub fn start_upload(&mut self, to: u64, transfer_id: u64, file: Box<dyn DiskFile>) {
        self.uploads.insert(
            to,
            Upload {
                transfer_id,
                file,
                last_seen_ms: 0,
            },
        );
    }

    /// `None` unless the request belongs to the current upload to the peer `to`.
    pub fn read_chunk(
        &mut self,
        to: u64,
        request: ChunkRequest,
        now_ms: u64,
    ) -> Result<Option<Chunk>, ReplicaError> {
        let Some(upload) = self
            .uploads
            .get_mut(&to)
            .filter(|upload| upload.transfer_id == request.transfer_id)
        else {
            return Ok(None);
        };
        upload.last_seen_ms = now_ms;
        let remaining_bytes = upload.file.size()?.saturating_sub(request.offset as usize);
        let bytes = upload
            .file
            .read(request.offset as usize, remaining_bytes.min(CHUNK_BYTES))?
            .into();
        Ok(Some(Chunk {
            request,
            bytes,
            last: remaining_bytes <= CHUNK_BYTES,
        }))
    }
}

/// Validates the snapshot downloaded from the peer `from`, and stages it under this node's id.
pub fn stage_download(
    disk: &dyn Disk,
    bytes: Vec<u8>,
    from: u64,
    member_id: u64,
    log_id: u64,
) -> Result<ApplyEvent, ReplicaError> {
    let decoded = Snapshot::decode(bytes.into())
        .and_then(|snapshot| Ok((snapshot.restore_machine()?, snapshot)));
    let (machine, mut snapshot) = match decoded {
        Ok((_, snapshot)) if snapshot.header.membership.get(member_id).is_none() => {
            return Ok(ApplyEvent::SnapshotStaged(None));
        }
        Err(corruption @ ReplicaError::Corruption { .. }) => {
            log::error!("from member {from:016x}: {corruption}");
            return Ok(ApplyEvent::SnapshotStaged(None));
        }
        decoded => decoded?,
    };
    snapshot.header = SnapshotHeader {
        member_id,
        log_id,
        first_segment: 0,
        ..snapshot.header
    };
    Ok(ApplyEvent::SnapshotStaged(Some((
        snapshot.stage(disk, log_id)?,
        Box::new(machine),
    ))))
}
