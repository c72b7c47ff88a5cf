//! The fuzz targets' properties, over the same mutated samples on every run.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use waypost_fuzz::Target;

/// Byte strings to insert into a sample, in addition to arbitrary single bytes.
const FRAGMENTS: &[&[u8]] = &[
    b"",
    b" ",
    b".",
    b"\r\n",
    b"\"",
    b"%2e",
    b"-1",
    b"1e999",
    "\u{feff}".as_bytes(),
    "İ。".as_bytes(),
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
];

fn check_properties(target: Target, case_count: u32) {
    let samples = (target.samples)();
    assert!(samples.iter().all(|sample| (target.check)(sample)));
    let fragment = select(FRAGMENTS).prop_map(<[u8]>::to_vec);
    let edit = prop_oneof![3 => (vec(any::<u8>(), 1), 1..2usize), 1 => (fragment, 0..4usize)];
    let inputs = (select(samples), vec((any::<Index>(), edit), 1..4));
    let mut runner = TestRunner::new(ProptestConfig {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let outcome_counts = [(); 2].map(|()| std::cell::Cell::new(0));
    let outcome = runner.run(&inputs, |(mut input, edits)| {
        for (position, (fragment, removed)) in edits {
            let start = position.index(input.len() + 1);
            input.splice(start..input.len().min(start + removed), fragment);
        }
        outcome_counts[usize::from((target.check)(&input))].update(|count| count + 1);
        Ok(())
    });
    outcome.unwrap();
    // If every input were accepted, or every one rejected, the mutations would not be testing the
    // parser.
    assert!(
        outcome_counts.iter().all(|count| count.get() > 0),
        "{outcome_counts:?}"
    );
}

macro_rules! seeded {
    ($($test:ident: $target:ident, $case_count:expr;)*) => {
        $(#[test] fn $test() { check_properties(waypost_fuzz::$target, $case_count) })*
    };
}

seeded! {
    config: CONFIG, 3000;
    names_and_targets: NAMES, 20_000;
    resources: RESOURCE, 10_000;
    commands: COMMAND, 3000;
    snapshots: SNAPSHOT, 400;
    logs: LOG, 400;
    peer_frames: FRAMES, 400;
    hellos: HELLO, 10_000;
}
