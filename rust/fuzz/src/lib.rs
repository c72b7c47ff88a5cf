//! Properties that each of Waypost's parsers must satisfy for any input. libFuzzer and the seeded
//! property tests both start from the samples here.
#![forbid(unsafe_code)]

mod files;
mod frames;
mod host;
mod state;
mod text;

use std::path::Path;
use std::{fs, io};

pub use files::{LOG, SNAPSHOT};
pub use frames::FRAMES;
pub use state::COMMAND;
pub use text::{CONFIG, HELLO, NAMES, RESOURCE};

pub struct Target {
    pub name: &'static str,
    /// Valid inputs.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Panics if a property is violated. Returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
}

impl Target {
    /// Writes the samples to this target's `cargo fuzz` corpus directory.
    pub fn seed_corpus(&self) -> io::Result<()> {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
        let corpus = corpus.join(self.name);
        fs::create_dir_all(&corpus)?;
        let mut samples = (self.samples)().into_iter().enumerate();
        samples.try_for_each(|(n, sample)| fs::write(corpus.join(format!("sample-{n}")), sample))
    }
}

/// Defines one `cargo fuzz` binary.
#[macro_export]
macro_rules! target {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::$target.seed_corpus().expect("the corpus can be written"),
            |input: &[u8]| {
                ($crate::$target.check)(input);
            }
        );
    };
}

/// Separates the messages in one input. Unlike length prefixes, it survives insertions and
/// deletions.
const SEPARATOR: &[u8; 4] = b"\n--\n";

fn join_parts(parts: &[Vec<u8>]) -> Vec<u8> {
    parts.join(&SEPARATOR[..])
}

fn split_parts(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(end) = input
        .windows(SEPARATOR.len())
        .position(|bytes| bytes == SEPARATOR)
    {
        parts.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}
