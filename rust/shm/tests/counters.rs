//! The counters under concurrent updates and at capacity.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::thread;

use rapidhash::v3::rapidhash_v3;
use waypost_shm::{ControlBlock, CounterTable, Timeline};

const CELLS: usize = 4096;

fn read_counts(timeline: &Timeline, first: u32) -> (BTreeMap<(u32, u64), u32>, u32) {
    let mut counts = BTreeMap::new();
    let first_complete_bucket = timeline.read(first, |key, time_bucket, count| {
        *counts.entry((time_bucket, key)).or_default() += count;
    });
    (counts, first_complete_bucket)
}

#[test]
fn concurrent_increments_are_all_counted() {
    let dir = tempfile::tempdir().unwrap();
    let open =
        || Timeline::open(&ControlBlock::open(dir.path()).unwrap(), "test", 1 << 16).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let timeline = open();
                for time_bucket in 1..=100 {
                    (0..1000).for_each(|n| assert!(timeline.increment(n % 10, time_bucket)));
                }
            });
        }
    });
    let (counts, first_complete_bucket) = read_counts(&open(), 1);
    assert_eq!((counts.len(), first_complete_bucket), (1000, 1));
    assert!(counts.values().all(|&count| count == 400));
}

#[test]
fn a_wrapped_timeline_reports_its_first_complete_bucket() {
    let dir = tempfile::tempdir().unwrap();
    let timeline = Timeline::open(&ControlBlock::open(dir.path()).unwrap(), "test", CELLS).unwrap();
    for time_bucket in 1..=100 {
        (0..100).for_each(|key| assert!(timeline.increment(key, time_bucket)));
    }
    let (retained, first_complete_bucket) = read_counts(&timeline, 1);
    assert_eq!((retained.len(), first_complete_bucket), (CELLS, 61));
    assert_eq!(retained.range((61, 0)..).count(), 4000);
    let (recent, first_complete_bucket) = read_counts(&timeline, 99);
    assert_eq!((recent.len(), first_complete_bucket), (200, 99));
}

#[test]
fn a_full_time_bucket_drops_new_keys_and_the_next_accepts_them() {
    let dir = tempfile::tempdir().unwrap();
    let timeline = Timeline::open(&ControlBlock::open(dir.path()).unwrap(), "test", CELLS).unwrap();
    let taken = (0..10_000)
        .filter(|&key| timeline.increment(key, 1))
        .count();
    assert_eq!(
        (taken, read_counts(&timeline, 1).0.len()),
        (CELLS / 8, taken)
    );
    assert!(timeline.increment(10_000, 2));
}

#[test]
fn a_full_counter_table_evicts_only_idle_pages() {
    let dir = tempfile::tempdir().unwrap();
    let counter_table = CounterTable::open(&ControlBlock::open(dir.path()).unwrap()).unwrap();
    let key = |n: u32| rapidhash_v3(&n.to_le_bytes());
    let pages: Vec<_> = (0..120_000)
        .map(|n| counter_table.claim(key(n), "old", 10, 1))
        .collect();
    assert!(pages[..30_000].iter().all(Option::is_some));
    assert_eq!(pages.iter().flatten().count(), 1 << 16);
    for &page in pages.iter().flatten() {
        counter_table.get_counters(page)[0].store(7, Ordering::Relaxed);
    }
    let busy = pages[0].unwrap();
    assert!(counter_table.touch(busy, key(0), 500));

    let new_pages = (200_000..320_000).filter_map(|n| counter_table.claim(key(n), "new", 500, 100));
    let new_pages: Vec<_> = new_pages.collect();
    assert_eq!(new_pages.len(), (1 << 16) - 1);
    let state = |page| {
        (
            counter_table.read_label(page),
            counter_table.get_counters(page)[0].load(Ordering::Relaxed),
        )
    };
    assert_eq!(state(new_pages[0]), ("new".into(), 0));
    assert_eq!(state(busy), ("old".into(), 7));
    assert!(!counter_table.touch(pages[1].unwrap(), key(1), 500));
}
