//! The history of client operations on one register, checked for linearizability by porcupine.

use std::collections::{BTreeMap, BTreeSet};

use porcupine_rs::{Model, Operation};

/// Times are nanoseconds since the test began, and each value is written once.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub writes: Vec<Write>,
    /// When each (generation, value) was first read. A read is local, and so may be stale.
    pub reads: BTreeMap<(u64, u32), i64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub value: u32,
    pub sent: i64,
    /// The time and generation of the response, or `None` if the outcome is unknown.
    pub acknowledged: Option<(i64, u64)>,
}

#[derive(Clone, Debug)]
struct Register;

/// The fields are the generation and the value.
#[derive(Clone, Debug)]
enum Op {
    Write(u64, u32),
    Read(u64, u32),
}

impl Model for Register {
    /// The generation and the value.
    type State = (u64, u32);
    type Op = Op;
    type Metadata = ();

    fn init() -> Self::State {
        (0, 0)
    }

    fn step(state: &Self::State, op: &Op) -> (bool, Self::State) {
        match *op {
            Op::Write(generation, value) => (generation == state.0 + 1, (generation, value)),
            Op::Read(generation, value) => (*state == (generation, value), *state),
        }
    }
}

impl History {
    /// Returns the writes that took effect, with their generations. Unobserved writes are assigned
    /// to unobserved generations in send order: an earlier write is valid wherever a later one is.
    /// Leaving that choice to the checker takes exponential time.
    fn list_applied_writes(&self) -> Vec<(Write, u64)> {
        let read_at: BTreeMap<_, _> = self
            .reads
            .keys()
            .map(|&(generation, value)| (value, generation))
            .collect();
        let (mut applied, mut unobserved) = (Vec::new(), Vec::new());
        for &write in &self.writes {
            let acknowledged_generation =
                write.acknowledged.map(|acknowledgement| acknowledgement.1);
            match acknowledged_generation.or(read_at.get(&write.value).copied()) {
                Some(generation) => applied.push((write, generation)),
                None => unobserved.push(write),
            }
        }
        let known: BTreeSet<_> = applied.iter().map(|write| write.1).collect();
        let last = known.last().copied().unwrap_or(0);
        let free = (1..last).filter(|generation| !known.contains(generation));
        unobserved.sort_by_key(|write| write.sent);
        applied.extend(unobserved.into_iter().zip(free));
        applied
    }

    /// The last read must come after every write has ended. Generations count from 0.
    pub fn is_linearizable(&self) -> bool {
        let build_operation = |call_time, return_time, op| Operation::<Register> {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        };
        let writes = self
            .list_applied_writes()
            .into_iter()
            .map(|(write, generation)| {
                let ended = write
                    .acknowledged
                    .map_or(i64::MAX, |acknowledgement| acknowledgement.0);
                build_operation(write.sent, ended, Op::Write(generation, write.value))
            });
        let sent: BTreeMap<_, _> = self
            .writes
            .iter()
            .map(|write| (write.value, write.sent))
            .collect();
        let reads = self.reads.iter().map(|(&(generation, value), &time)| {
            let started = sent.get(&value).map_or(0, |&sent| sent.min(time));
            build_operation(started, time, Op::Read(generation, value))
        });
        porcupine_rs::check_operations(&writes.chain(reads).collect::<Vec<_>>())
    }
}

#[test]
fn the_checker_terminates_with_many_writes_of_unknown_outcome() {
    let build_write = |value: u32, acknowledged| Write {
        value,
        sent: value.into(),
        acknowledged,
    };
    let unknown = (1..200).map(|value| build_write(value, None));
    let mut history = History {
        writes: unknown
            .chain([build_write(200, Some((300, 100)))])
            .collect(),
        reads: [((100, 200), 400)].into(),
    };
    assert!(history.is_linearizable());
    history.writes.push(build_write(500, Some((600, 99))));
    assert!(!history.is_linearizable());
}

#[test]
fn the_checker_rejects_non_linearizable_histories() {
    let build_write = |value, sent, acknowledged| Write {
        value,
        sent,
        acknowledged,
    };
    let writes = vec![
        build_write(1, 10, Some((20, 1))),
        build_write(2, 30, None),
        build_write(3, 35, None),
        build_write(4, 40, Some((50, 3))),
    ];
    let valid = History {
        writes,
        reads: [((1, 1), 60), ((3, 4), 70)].into(),
    };
    assert!(valid.is_linearizable());
    type Fault = fn(&mut History);
    let faults: [(&str, Fault); 5] = [
        ("a generation assigned twice", |history| {
            history.writes[3].acknowledged = Some((50, 1))
        }),
        ("an order that violates real time", |history| {
            history.writes[0] = Write {
                value: 1,
                sent: 55,
                acknowledged: Some((58, 1)),
            }
        }),
        ("a write applied twice", |history| {
            history.reads.extend([((2, 1), 80)])
        }),
        ("a lost write", |history| {
            history.reads.extend([((3, 2), 80)])
        }),
        ("a generation without a write", |history| {
            history.writes.retain(|write| write.acknowledged.is_some())
        }),
    ];
    for (name, inject) in faults {
        let mut history = valid.clone();
        inject(&mut history);
        assert!(!history.is_linearizable(), "{name}");
    }
}
