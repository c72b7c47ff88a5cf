use waypost_sim::run_seed;

fn run_seeds(seeds: std::ops::Range<u64>) -> Vec<u64> {
    let run_one = |seed| run_seed(seed, None).unwrap_or_else(|failure| panic!("{failure}"));
    seeds.map(run_one).collect()
}

#[test]
fn hundreds_of_seeds_satisfy_every_invariant() {
    let mut fingerprints = run_seeds(100..700);
    fingerprints.sort_unstable();
    fingerprints.dedup();
    assert_eq!(fingerprints.len(), 600);
}

/// Another thread has other hash keys and another unseeded generator.
#[test]
fn a_seed_replays_exactly() {
    let other_thread_fingerprints = std::thread::spawn(|| run_seeds(0..100)).join().unwrap();
    assert_eq!(run_seeds(0..100), other_thread_fingerprints);
}
