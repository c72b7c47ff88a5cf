//! Readers and writers as real processes: this test runs itself again in each role.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use waypost_shm::{Board, Key, Reader, Shelf, Space, Stamp, Writer};

const NAME: &str = "readers_see_whole_generations_while_writers_are_stopped_and_killed";
const KEYS: u64 = 300;
const KILLS: usize = 150;
const PATIENCE: Duration = Duration::from_secs(120);

/// Each generation changes every key, and deletes a different third of them.
fn value(generation: u64, key: u64) -> Option<Vec<u8>> {
    let repeats = 1 + (generation + key) as usize % 5;
    (!(generation + key).is_multiple_of(3)).then(|| generation.to_le_bytes().repeat(repeats))
}

fn with_key<T>(key: u64, then: impl FnOnce(Key<'_>) -> T) -> T {
    then(Key {
        space: Space::SITE,
        name: &key.to_le_bytes(),
    })
}

fn generation(reader: &mut Reader) -> u64 {
    reader.view().map_or(0, |view| view.stamp().generation)
}

fn write(board: Arc<Board>) {
    let first = generation(&mut Reader::new(board.clone(), Shelf::Routes, drop)) + 1;
    let (mut writer, start) = (Writer::new(board, Shelf::Routes), Instant::now());
    for generation in (first..).take_while(|_| start.elapsed() < PATIENCE) {
        let stamp = Stamp {
            generation,
            ..Stamp::default()
        };
        let updated = fastrand::u8(..8) != 0
            && writer
                .update(stamp, |table| {
                    (0..KEYS).try_for_each(|n| {
                        with_key(n, |key| table.put(key, value(generation, n).as_deref()))
                    })
                })
                .is_ok();
        if !updated {
            let list = |put: &mut dyn FnMut(Key<'_>, &[u8])| {
                for n in 0..KEYS {
                    value(generation, n).inspect(|value| with_key(n, |key| put(key, value)));
                }
            };
            writer.rebuild(stamp, list).unwrap();
        }
    }
}

/// The board's spare words carry the test's signals: a request to report, and one to stop.
fn read(board: Arc<Board>) {
    let (mut reader, start) = (
        Reader::new(board.clone(), Shelf::Routes, drop),
        Instant::now(),
    );
    let (mut last, mut answered, mut distinct) = (0, 0, 0);
    while board.owner_pid().load(Ordering::SeqCst) == 0 && start.elapsed() < PATIENCE {
        let asked = board.applied_index().load(Ordering::SeqCst);
        let view = reader.view().expect("routes never vanish");
        let generation = view.stamp().generation;
        assert!(generation >= last, "went back from {last} to {generation}");
        for n in 0..KEYS {
            assert_eq!(
                with_key(n, |key| view.get(key)),
                value(generation, n).as_deref()
            );
        }
        distinct += usize::from(generation != last);
        last = generation;
        if asked != answered {
            println!("\nchecked");
            answered = asked;
        }
    }
    assert!(distinct >= KILLS, "saw only {distinct} generations");
}

fn spawn(role: &str, dir: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", NAME, "--nocapture"])
        .env(role, dir)
        .stdout(Stdio::piped());
    command.spawn().unwrap()
}

#[test]
fn readers_see_whole_generations_while_writers_are_stopped_and_killed() {
    for (role, run) in [("AS_WRITER", write as fn(_)), ("AS_READER", read)] {
        if let Some(dir) = std::env::var_os(role) {
            return run(Arc::new(Board::open(dir.as_ref()).unwrap()));
        }
    }
    let dir = tempfile::tempdir().unwrap();
    let board = Arc::new(Board::open(dir.path()).unwrap());
    let (mut own_reader, start) = (
        Reader::new(board.clone(), Shelf::Routes, drop),
        Instant::now(),
    );
    let mut readers = Vec::new();
    for round in 1..=KILLS as u64 {
        let goal = generation(&mut own_reader) + fastrand::u64(1..20);
        let mut writer = spawn("AS_WRITER", dir.path());
        while generation(&mut own_reader) < goal {
            assert!(start.elapsed() < PATIENCE && writer.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        // Lands the signal at a random point of some later write.
        let delay = Instant::now() + Duration::from_micros(fastrand::u64(..300));
        while Instant::now() < delay {}
        kill(Pid::from_raw(writer.id() as i32), Signal::SIGSTOP).unwrap();
        readers.resize_with(3, || {
            let mut child = spawn("AS_READER", dir.path());
            (BufReader::new(child.stdout.take().unwrap()), child)
        });
        board.applied_index().store(round, Ordering::SeqCst);
        let all_read = readers
            .iter_mut()
            .all(|(out, _)| out.lines().any(|line| line.unwrap() == "checked"));
        writer.kill().unwrap();
        writer.wait().unwrap();
        assert!(all_read, "a reader failed while the writer was stopped");
    }
    board.owner_pid().store(1, Ordering::SeqCst);
    for (_out, mut reader) in readers {
        assert!(reader.wait().unwrap().success());
    }
    assert!(
        dir.path().read_dir().unwrap().count() <= 3,
        "killed writers leave segments behind"
    );
}
