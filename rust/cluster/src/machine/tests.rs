use waypost_model::command::Operation;
use waypost_model::name::{MapKind, Name};
use waypost_model::target::Target;

use super::*;

#[derive(Default)]
struct Fixture {
    machine: StateMachine,
    index: u64,
}

fn encode_command(site: &str) -> Vec<u8> {
    let name = Name::parse(MapKind::Sites, site).unwrap();
    let operations = vec![Operation::set_route(
        MapKind::Sites,
        &name,
        Some(&Target::Unavailable),
    )];
    Command {
        operations,
        ..Command::default()
    }
    .encode_to_vec()
}

fn build_id(session: u64, sequence: u64, sequence_floor: u64, created_after_index: u64) -> WriteId {
    WriteId {
        session,
        sequence,
        sequence_floor,
        created_after_index,
    }
}

impl Fixture {
    fn apply_payload(&mut self, payload: EntryPayload) -> Option<WriteProgress> {
        self.index += 1;
        let mut summary = ApplySummary::default();
        self.machine
            .apply(
                vec![Entry {
                    index: self.index,
                    ..payload.into_entry()
                }],
                &mut summary,
            )
            .unwrap();
        summary.writes.pop().map(|(_, progress)| progress)
    }

    /// Returns the write's generation, or `None` if it was rejected.
    fn apply_write(&mut self, id: WriteId) -> Option<u64> {
        match self.apply_payload(EntryPayload::Write(Part {
            id,
            bytes: encode_command("a").into(),
            ..Part::default()
        })) {
            Some(WriteProgress::Completed(outcome)) => {
                outcome.error.is_none().then_some(outcome.generation)
            }
            progress => panic!("{progress:?}"),
        }
    }

    fn restart_from_snapshot(&mut self) {
        let bytes = self.machine.build_snapshot().encode_to_vec();
        self.machine =
            StateMachine::from_snapshot(StateMachineSnapshot::decode(&bytes[..]).unwrap()).unwrap();
    }
}

#[test]
fn a_duplicate_write_returns_the_first_outcome_even_after_a_snapshot() {
    let mut fixture = Fixture::default();
    assert_eq!(fixture.apply_write(build_id(7, 1, 0, 0)), Some(1));
    assert_eq!(fixture.apply_write(build_id(7, 0, 0, 0)), Some(2));
    fixture.restart_from_snapshot();
    assert_eq!(fixture.apply_write(build_id(7, 1, 0, 0)), Some(1));
    assert_eq!(fixture.machine.state.generation(), 2);
}

#[test]
fn a_write_too_old_to_deduplicate_is_rejected() {
    let mut fixture = Fixture::default();
    fixture.apply_write(build_id(7, 0, 0, 0));
    fixture.apply_write(build_id(7, 1, 1, 0));
    assert_eq!(fixture.apply_write(build_id(7, 0, 0, 0)), None);
    for session in 100..1200 {
        assert!(
            fixture
                .apply_write(build_id(session, 0, 0, fixture.index))
                .is_some()
        );
    }
    assert_eq!(
        fixture.apply_write(build_id(7, 2, 1, fixture.index)),
        Some(1103)
    );
    assert_eq!(fixture.apply_write(build_id(7, 1, 1, 0)), None);
}

#[test]
fn duplicated_and_reordered_parts_are_applied_once() {
    let (mut fixture, bytes) = (
        Fixture::default(),
        bytes::Bytes::from(encode_command("abcdef")),
    );
    let part = |number: u32, checksum| {
        let range = [0..3, 3..6, 6..bytes.len()][number as usize].clone();
        EntryPayload::Write(Part {
            id: build_id(1, 0, 0, 0),
            bytes: bytes.slice(range),
            number,
            more: number < 2,
            checksum,
        })
    };
    for (number, checksum, expected) in [
        (0, 8, 1),
        (1, 9, 0),
        (0, 9, 1),
        (2, 9, 1),
        (0, 9, 1),
        (1, 9, 2),
    ] {
        assert_eq!(
            fixture.apply_payload(part(number, checksum)),
            Some(WriteProgress::ExpectsPart(expected))
        );
        fixture.restart_from_snapshot();
    }
    let done = Some(WriteProgress::Completed(WriteOutcome {
        generation: 1,
        error: None,
    }));
    assert_eq!(
        (
            fixture.apply_payload(part(2, 9)),
            fixture.apply_payload(part(0, 9))
        ),
        (done.clone(), done)
    );
    assert_eq!(
        fixture.machine.state.routes(MapKind::Sites).get("abcdef"),
        Some("-")
    );
    assert!(!fixture.machine.is_staging());
}

#[test]
fn only_an_empty_cluster_yields_and_then_it_rejects_writes() {
    let (mut empty, mut non_empty) = <(Fixture, Fixture)>::default();
    non_empty.apply_write(build_id(1, 0, 0, 0));
    empty.apply_payload(EntryPayload::Yield(()));
    non_empty.apply_payload(EntryPayload::Yield(()));
    assert_eq!(
        (
            empty.apply_write(build_id(1, 1, 0, 0)),
            non_empty.apply_write(build_id(1, 1, 0, 0))
        ),
        (None, Some(2))
    );
}
