use std::fs;
use std::sync::Arc;

use proptest::prelude::*;
use raft::eraftpb::{Entry, HardState};
use waypost_model::feature::SUPPORTED_FEATURE_LEVEL;

use super::envelope::{FileKind, encode_versioned_preamble};
use super::segment::SegmentId;
use super::*;
use crate::disk::StateDirectory;
use crate::members::Member;

struct Fixture {
    dir: tempfile::TempDir,
    disk: Arc<dyn Disk>,
    log: Log,
}

fn build_header() -> SnapshotHeader {
    SnapshotHeader {
        index: 1,
        term: 1,
        member_id: 5,
        log_id: 9,
        ..SnapshotHeader::default()
    }
}

fn build_entry(index: u64, term: u64, bytes: usize) -> Entry {
    Entry {
        index,
        term,
        data: vec![index as u8 | 1; bytes],
        ..Entry::default()
    }
}

impl Fixture {
    fn new() -> Self {
        Self::with_header(&build_header())
    }

    fn with_header(header: &SnapshotHeader) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let disk: Arc<dyn Disk> = Arc::new(StateDirectory(dir.path().into()));
        Identity {
            id: 5,
            joined: true,
            ..Identity::default()
        }
        .write(&*disk)
        .unwrap();
        let log = Log::create(
            disk.clone(),
            header,
            HardState {
                term: 1,
                vote: 0,
                commit: 1,
            },
        )
        .unwrap();
        let fixture = Self { dir, disk, log };
        fixture.save_snapshot(header.clone());
        fixture
    }

    fn save_snapshot(&self, header: SnapshotHeader) {
        let snapshot = Snapshot {
            header,
            machine: StateMachine::default().build_snapshot(),
        };
        snapshot
            .stage(&*self.disk, 0)
            .unwrap()
            .install(&*self.disk)
            .unwrap();
    }

    /// Writes as Raft does: the entries, a sync, then their commit.
    fn commit_entries(&mut self, entries: &[Entry]) {
        let last = entries.last().unwrap();
        self.log.append(entries, None).unwrap();
        self.log.sync().unwrap();
        self.log
            .append(
                &[],
                Some(HardState {
                    term: last.term,
                    vote: 0,
                    commit: last.index,
                }),
            )
            .unwrap();
    }

    fn read_state(&self) -> StoredState {
        StoredState::read(&*self.disk).unwrap()
    }

    /// Leaves each file without redundancy.
    fn remove_mirrors(&self) {
        remove_matching_files(&*self.disk, mirror::is_mirror).unwrap();
    }

    fn edit_file(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let path = self.dir.path().join(name);
        let mut bytes = fs::read(&path).unwrap();
        edit(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
}

fn get_segment_name(number: u64) -> String {
    SegmentId { log_id: 9, number }.name()
}

fn count_used_bytes(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1
}

#[test]
fn a_torn_tail_is_dropped_and_overwritten() {
    let mut fixture = Fixture::new();
    fixture.commit_entries(&[build_entry(2, 1, 10)]);
    fixture
        .log
        .append(&[build_entry(3, 1, 5000)], None)
        .unwrap();
    fixture.log.append(&[build_entry(4, 1, 10)], None).unwrap();
    fixture.edit_file(&get_segment_name(0), |bytes| bytes[512..1024].fill(0));
    let stored = fixture.read_state();
    assert!(stored.corruption.is_none());
    assert_eq!(stored.replay.entries, [build_entry(2, 1, 10)]);
    fixture.log = Log::resume(fixture.disk.clone(), &build_header(), &stored.replay).unwrap();
    fixture.commit_entries(&[build_entry(3, 2, 10)]);
    assert_eq!(
        fixture.read_state().replay.entries,
        [build_entry(2, 1, 10), build_entry(3, 2, 10)]
    );
}

#[test]
fn entries_that_outlive_a_torn_write_keep_their_commit() {
    let mut fixture = Fixture::new();
    let hard_state = HardState {
        term: 1,
        vote: 0,
        commit: 3,
    };
    fixture
        .log
        .append(
            &[build_entry(2, 1, 300_000), build_entry(3, 1, 10)],
            Some(hard_state),
        )
        .unwrap();
    fixture.edit_file(&get_segment_name(0), |bytes| {
        let end = count_used_bytes(bytes);
        bytes[end - 1] = 0;
    });
    let Replay {
        entries,
        hard_state,
        ..
    } = fixture.read_state().replay;
    assert_eq!((entries.len(), hard_state.commit), (1, 2));
}

#[test]
fn a_flipped_bit_never_silently_loses_a_synced_entry() {
    let mut fixture = Fixture::new();
    let entries = [build_entry(2, 1, 10), build_entry(3, 1, 3)];
    entries
        .chunks(1)
        .for_each(|entry| fixture.commit_entries(entry));
    fixture.remove_mirrors();
    for name in fixture.disk.list().unwrap() {
        for position in 0..count_used_bytes(&fs::read(fixture.dir.path().join(&name)).unwrap()) {
            fixture.edit_file(&name, |bytes| bytes[position] ^= 4);
            let stored = fixture.read_state();
            let is_intact = name == get_segment_name(0) && stored.replay.entries == entries;
            assert!(
                stored.corruption.is_some() || is_intact,
                "{name} at {position}"
            );
            fixture.edit_file(&name, |bytes| bytes[position] ^= 4);
        }
    }
}

#[test]
fn a_flipped_bit_in_the_last_record_is_not_treated_as_a_torn_write() {
    let mut fixture = Fixture::new();
    let entries = [build_entry(2, 1, 1200)];
    fixture.log.append(&entries, None).unwrap();
    fixture.log.sync().unwrap();
    for position in
        0..count_used_bytes(&fs::read(fixture.dir.path().join(get_segment_name(0))).unwrap())
    {
        fixture.edit_file(&get_segment_name(0), |bytes| bytes[position] ^= 4);
        let stored = fixture.read_state();
        assert!(
            stored.corruption.is_some() || stored.replay.entries == entries,
            "at {position}"
        );
        fixture.edit_file(&get_segment_name(0), |bytes| bytes[position] ^= 4);
    }
}

#[test]
fn a_flipped_bit_in_a_last_record_that_contains_zeros_is_corrected() {
    let mut fixture = Fixture::new();
    let (name, mut entries) = (get_segment_name(0), [build_entry(2, 1, 1100)]);
    // Two sectors end in zeros, so one does after any flip.
    entries[0].data[100..].fill(0);
    let read_segment = |fixture: &Fixture| fs::read(fixture.dir.path().join(&name)).unwrap();
    let body_start = count_used_bytes(&read_segment(&fixture)).next_multiple_of(8) + 16;
    fixture.log.append(&entries, None).unwrap();
    let original = read_segment(&fixture);
    for position in (body_start..count_used_bytes(&original)).step_by(11) {
        fixture.edit_file(&name, |bytes| {
            bytes.clone_from(&original);
            bytes[position] ^= 1 << (position % 8);
        });
        let stored = fixture.read_state();
        let is_complete = stored.corruption.is_none() && stored.replay.entries == entries;
        assert!(is_complete, "at {position}");
    }
    let replay = fixture.read_state().replay;
    Log::resume(fixture.disk.clone(), &build_header(), &replay).unwrap();
    assert!(read_segment(&fixture).starts_with(&original[..count_used_bytes(&original)]));
}

#[test]
fn a_torn_write_with_the_checksum_of_a_flipped_bit_is_dropped() {
    let mut fixture = Fixture::new();
    let mut entry = build_entry(2, 1, 1500);
    // A multiple of the CRC polynomial and one more bit, all in the sector that is not written.
    entry.data[100..1400].fill(0);
    entry.data[600..606].copy_from_slice(&[0x41, 0x06, 0x71, 0xdb, 0x01, 0x10]);
    fixture.log.append(&[entry], None).unwrap();
    fixture.edit_file(&get_segment_name(0), |bytes| {
        let mut one_bit_off = bytes.clone();
        one_bit_off[512..1024]
            .iter_mut()
            .filter(|byte| **byte == 0x10)
            .for_each(|byte| *byte = 0);
        bytes[512..1024].fill(0);
        assert_eq!(crc32fast::hash(bytes), crc32fast::hash(&one_bit_off));
    });
    let stored = fixture.read_state();
    assert!(stored.corruption.is_none() && stored.replay.entries.is_empty());
}

#[test]
fn a_missing_or_truncated_file_is_corruption() {
    for name in [
        "identity".into(),
        "snapshot".into(),
        get_segment_name(0),
        get_segment_name(1),
        get_segment_name(2),
    ] {
        let mut fixture = Fixture::new();
        (2..12).for_each(|index| fixture.commit_entries(&[build_entry(index, 1, 250_000)]));
        fixture.remove_mirrors();
        assert!(fixture.read_state().corruption.is_none());
        fixture.edit_file(&name, |bytes| bytes.truncate(bytes.len() / 2));
        assert!(fixture.read_state().corruption.is_some(), "{name}");
        fixture.disk.remove(&name).unwrap();
        assert!(fixture.read_state().corruption.is_some(), "{name}");
    }
}

#[test]
fn a_newer_format_is_rejected() {
    for (name, kind, version) in [
        ("identity".into(), FileKind::Identity, 2),
        (
            "snapshot".into(),
            FileKind::Snapshot,
            2 + SUPPORTED_FEATURE_LEVEL,
        ),
        (get_segment_name(0), FileKind::Log, 2),
    ] {
        let fixture = Fixture::new();
        fixture.edit_file(&name, |bytes| {
            bytes[..16].copy_from_slice(&encode_versioned_preamble(kind, version))
        });
        let error = StoredState::read(&*fixture.disk).err().unwrap().to_string();
        assert_eq!(
            error,
            format!(
                "{name} (format {version}) was written by a newer version of Waypost: upgrade this node"
            )
        );
    }
}

/// The snapshot header of a cluster's sole voter, whose log is mirrored.
fn build_sole_voter_header() -> SnapshotHeader {
    let mut header = build_header();
    header.membership.members.push(Member {
        id: header.member_id,
        is_voter: true,
        ..Member::default()
    });
    header
}

#[test]
fn with_mirrors_no_flipped_bit_loses_an_entry() {
    let mut fixture = Fixture::with_header(&build_sole_voter_header());
    let entries = [build_entry(2, 1, 10), build_entry(3, 1, 3)];
    fixture.commit_entries(&entries[..1]);
    // No later record's `synced_offset` covers this one.
    fixture.log.append(&entries[1..], None).unwrap();
    fixture.log.sync().unwrap();
    let names = fixture.disk.list().unwrap();
    assert_eq!(names.len(), 6);
    for name in names {
        for position in 0..count_used_bytes(&fs::read(fixture.dir.path().join(&name)).unwrap()) {
            fixture.edit_file(&name, |bytes| bytes[position] ^= 4);
            let stored = fixture.read_state();
            let is_complete = stored.corruption.is_none() && stored.replay.entries == entries;
            assert!(
                is_complete && stored.repairs.len() == 1,
                "{name} at {position}"
            );
            fixture.edit_file(&name, |bytes| bytes[position] ^= 4);
        }
    }
}

#[test]
fn a_log_mirror_that_lacks_a_synced_record_is_not_trusted() {
    let mut fixture = Fixture::with_header(&build_sole_voter_header());
    let mirror_name = get_mirror_name(&get_segment_name(0));
    let stale_bytes = fs::read(fixture.dir.path().join(&mirror_name)).unwrap();
    fixture.commit_entries(&[build_entry(2, 1, 1000)]);
    fixture.edit_file(&mirror_name, |bytes| *bytes = stale_bytes);
    assert_eq!(fixture.read_state().replay.entries.len(), 1);
    fixture.edit_file(&get_segment_name(0), |bytes| bytes[500] ^= 1);
    assert!(fixture.read_state().corruption.is_some());
}

#[test]
fn the_bootstrap_file_replaces_a_corrupt_snapshot_only_before_the_first_start() {
    let fixture = Fixture::new();
    let state = State::new(7, Default::default(), Default::default());
    let (_, bytes) = encode_import_file(state, ImportRank::default());
    fs::write(fixture.dir.path().join(BootstrapState::FILE_NAME), bytes).unwrap();
    fixture.remove_mirrors();
    fixture.edit_file("snapshot", |bytes| bytes[20] ^= 1);
    assert!(fixture.read_state().corruption.is_some());
    fixture.disk.remove("identity").unwrap();
    fixture.disk.remove(&get_segment_name(0)).unwrap();
    let stored = fixture.read_state();
    assert!(stored.corruption.is_none());
    assert_eq!(stored.machine.unwrap().state.generation(), 7);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn the_log_reads_back_through_rewrites_checkpoints_and_restarts(
        steps in prop::collection::vec((0..3usize, prop::collection::vec(0..260_000usize, 1..5), 0..4), 1..12),
    ) {
        let (mut fixture, mut header, mut expected) = (Fixture::new(), build_header(), Vec::<Entry>::new());
        for (term, (rewind, sizes, action)) in (2..).zip(steps) {
            expected.truncate(expected.len().saturating_sub(rewind));
            let first = header.index + 1 + expected.len() as u64;
            let entries: Vec<_> = (first..).zip(sizes).map(|(index, bytes)| build_entry(index, term, bytes)).collect();
            let hard_state = HardState { term, vote: 3, commit: header.index };
            fixture.log.append(&entries, Some(hard_state)).unwrap();
            expected.extend(entries);
            if action == 0 {
                let covered = expected.drain(..expected.len().div_ceil(2)).next_back().unwrap();
                (header.index, header.term) = (covered.index, covered.term);
                header.first_segment = fixture.log.find_first_segment_after(header.index);
                fixture.save_snapshot(header.clone());
                fixture.log.release_segments_before(header.first_segment).iter().for_each(|name| fixture.disk.remove(name).unwrap());
            }
            let stored = fixture.read_state();
            assert!(stored.corruption.is_none() && stored.replay.entries == expected);
            assert_eq!(stored.replay.hard_state, HardState { term, vote: 3, commit: header.index });
            if action == 1 {
                fixture.log = Log::resume(fixture.disk.clone(), &header, &stored.replay).unwrap();
            }
        }
    }
}
