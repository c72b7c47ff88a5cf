//! Runs the real replica, applier and log format over a simulated network and disk, and checks the
//! guarantees in docs/cluster.md. A run is a deterministic function of its seed.
#![forbid(unsafe_code)]

mod disk;
mod failure;
mod publisher;
pub mod scenarios;
mod trace_logger;
mod world;

use std::panic::{self, AssertUnwindSafe};

pub use disk::{Corruption, Crash, SimDisk};
pub use failure::{Bug, Failure, Invariant};
pub use publisher::MockPublisher;
pub use trace_logger::enable_trace_logging;
pub use world::clients::{Load, set_site};
pub use world::network::LinkFaults;
pub use world::versions::build_feature_command;
pub use world::{NODE_COUNT, World};

/// Runs the scenario and fault profile that `seed` selects, and returns a hash of the run's events.
pub fn run_seed(seed: u64, bug: Option<Bug>) -> Result<u64, Failure> {
    simulate(seed, bug, |world| {
        world.choose_fault_profile();
        let scenario = scenarios::ALL[world.rng.usize(..scenarios::ALL.len())];
        scenario(world);
    })
}

/// Runs `scenario`, then stops all faults and requires progress. Returns the run's fingerprint.
pub fn simulate(
    seed: u64,
    bug: Option<Bug>,
    scenario: impl FnOnce(&mut World),
) -> Result<u64, Failure> {
    let mut world = World::new(seed, bug);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        scenario(&mut world);
        world.finish_run();
    }));
    outcome.map(|()| world.fingerprint).map_err(|payload| {
        let (invariant, detail) = payload.downcast_ref().cloned().unwrap_or_else(|| {
            let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
            (
                Invariant::NoPanic,
                text.or(payload.downcast_ref().cloned()).unwrap_or_default(),
            )
        });
        Failure {
            seed,
            at_ms: world.now_ms,
            invariant,
            detail,
        }
    })
}
