//! A log segment together with its mirror.
//!
//! Only a cluster's sole voter mirrors its log. That costs a second sync for each write, and any
//! other node recovers its log from its peers. A mirror that exists holds every synced record.

use super::envelope::{self, FileKind};
use super::mirror::{self, Repair, get_mirror_name};
use super::segment::{SEGMENT_BYTES, SegmentContents, SegmentId};
use crate::disk::{Disk, DiskFile};
use crate::error::ReplicaError;

/// A segment's bytes, and their records.
type DecodedSegment = (Vec<u8>, SegmentContents);

/// Writes to a segment, and to its mirror if it has one.
pub struct SegmentWriter(Vec<Box<dyn DiskFile>>);

pub fn list_file_names(id: SegmentId, is_mirrored: bool) -> impl Iterator<Item = String> {
    let mirror_name = is_mirrored.then(|| get_mirror_name(&id.name()));
    std::iter::once(id.name()).chain(mirror_name)
}

impl SegmentWriter {
    pub fn create(disk: &dyn Disk, id: SegmentId, is_mirrored: bool) -> Result<Self, ReplicaError> {
        let mut bytes = envelope::encode_preamble(FileKind::Log);
        bytes.resize(SEGMENT_BYTES, 0);
        for name in list_file_names(id, is_mirrored) {
            envelope::write_synced(disk, &name, &bytes)?;
        }
        disk.sync()?;
        Self::open(disk, id, is_mirrored)
    }

    pub fn open(disk: &dyn Disk, id: SegmentId, is_mirrored: bool) -> Result<Self, ReplicaError> {
        let files = list_file_names(id, is_mirrored).map(|name| disk.open_to_write(&name));
        Ok(Self(files.collect::<Result<_, _>>()?))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> std::io::Result<()> {
        self.0.iter().try_for_each(|file| file.write(offset, bytes))
    }

    pub fn sync(&self) -> std::io::Result<()> {
        self.0.iter().try_for_each(|file| file.sync())
    }
}

fn decode_segment(id: SegmentId, mut bytes: Vec<u8>) -> Result<DecodedSegment, ReplicaError> {
    let contents = id.decode(&mut bytes)?;
    Ok((bytes, contents))
}

/// Whether `mirror` agrees with each record of `primary`, and lacks none that was synced.
fn is_consistent(
    id: SegmentId,
    (bytes, primary): &DecodedSegment,
    mirror: &SegmentContents,
) -> bool {
    let mut pairs = primary.records.iter().zip(&mirror.records);
    pairs.all(|(left, right)| left == right) && !id.is_synced_beyond(bytes, mirror.end)
}

/// Reads whichever of a segment and its mirror is valid and longer, and adds to `repairs` what makes
/// the two equal. A corrupt last record looks like a torn write, so length decides too.
pub fn read_segment(
    disk: &dyn Disk,
    id: SegmentId,
    repairs: &mut Vec<Repair>,
) -> Result<DecodedSegment, ReplicaError> {
    let (name, mirror_name) = (id.name(), get_mirror_name(&id.name()));
    // In this order, so that a concurrent writer cannot make the mirror seem the longer.
    let mirror_bytes = mirror::read_if_present(disk, &mirror_name).unwrap_or(Some(Vec::new()));
    let primary = mirror::read_required(disk, &name).and_then(|bytes| decode_segment(id, bytes));
    let mirror_bytes = match (mirror_bytes, &primary) {
        (None, _) | (_, Err(ReplicaError::NewerVersion(_))) => return primary,
        (Some(mirror_bytes), Ok((bytes, _))) if mirror_bytes == *bytes => return primary,
        (Some(mirror_bytes), _) => mirror_bytes,
    };
    let is_better = |(_, mirror): &DecodedSegment| {
        mirror.corruption.is_none()
            && primary.as_ref().ok().is_none_or(|primary| {
                (primary.1.corruption.is_some() || primary.1.end < mirror.end)
                    && is_consistent(id, primary, mirror)
            })
    };
    let Some(mirror) = decode_segment(id, mirror_bytes).ok().filter(is_better) else {
        let is_valid = primary.as_ref().is_ok_and(|it| it.1.corruption.is_none());
        repairs.extend(is_valid.then(|| Repair::update_mirror(&name)));
        return primary;
    };
    let cause = primary.map_or_else(Some, |(_, contents)| contents.corruption);
    repairs.push(Repair::restore_primary(&name, mirror_name, cause));
    Ok(mirror)
}

/// Creates the mirrors that `segments` lack or, unless `is_mirrored`, removes every log mirror.
pub fn configure_mirrors(
    disk: &dyn Disk,
    segments: impl Iterator<Item = SegmentId>,
    is_mirrored: bool,
) -> Result<(), ReplicaError> {
    let names = disk.list()?;
    if is_mirrored {
        return segments
            .filter(|id| !names.contains(&get_mirror_name(&id.name())))
            .try_for_each(|id| Repair::update_mirror(&id.name()).apply(disk));
    }
    let is_log_mirror = |name: &str| mirror::is_mirror(name) && super::is_log_file(name);
    if names.iter().any(|name| is_log_mirror(name)) {
        super::remove_matching_files(disk, is_log_mirror)?;
        disk.sync()?;
    }
    Ok(())
}
