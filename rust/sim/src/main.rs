//! Runs more seeds than the tests do, or prints the trace of one.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use waypost_sim::{enable_trace_logging, run_seed};

/// Runs Waypost's replication in simulated clusters, and checks its guarantees.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Print each fault, and what the nodes log
    #[arg(long)]
    verbose: bool,
}

fn main() -> ExitCode {
    let Arguments {
        seeds,
        first,
        verbose,
    } = Arguments::parse();
    if verbose {
        enable_trace_logging();
    }
    let (started, mut failures) = (Instant::now(), 0);
    for seed in (first..=u64::MAX).take(seeds as usize) {
        if let Err(failure) = run_seed(seed, None) {
            failures += 1;
            println!("{failure}\n  to replay it: waypost-sim --first {seed} --verbose");
        }
    }
    println!(
        "{seeds} seeds from {first} in {:.0?}: {failures} failed",
        started.elapsed()
    );
    ExitCode::from(u8::from(failures > 0))
}
