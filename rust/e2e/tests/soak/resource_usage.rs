//! Samples each node's resource usage, and detects growth.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use waypost_e2e::{Cluster, Node, process, wait_for};

/// Each metric, and the growth that it is allowed beyond 10%. Logs, snapshots and the route table
/// fill and are replaced, so their sizes vary by that much.
const METRICS: [(&str, u64); 7] = [
    ("master heap KiB", 2048),
    ("workers' heap KiB", 4096),
    ("shared memory KiB", 1024),
    ("shared mappings", 4),
    ("descriptors", 12),
    ("threads", 6),
    ("disk KiB", 2048),
];

type Sample = [u64; METRICS.len()];

/// For each node, its samples in order.
#[derive(Default)]
pub struct Samples([Vec<Sample>; 3]);

fn measure_disk_kib(path: &Path) -> u64 {
    // Files may be created and deleted during the walk.
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let file_kib =
        fs::metadata(path).map_or(0, |file| if file.is_file() { file.blocks() / 2 } else { 0 });
    file_kib
        + entries
            .map(|entry| measure_disk_kib(&entry.path()))
            .sum::<u64>()
}

fn take_sample(node: &Node) -> Sample {
    let workers = wait_for("the old workers to exit", || {
        Some(node.list_worker_pids()).filter(|workers| workers.len() == 2)
    });
    let (master, run_dir) = (node.get_master_pid(), node.read_run_dir());
    let sum_over_processes = |metric: &dyn Fn(i32) -> u64| -> u64 {
        workers
            .iter()
            .chain([&master])
            .map(|&pid| metric(pid))
            .sum()
    };
    let read_heap_kib = |pid| process::read_status_field(pid, "RssAnon");
    // An unlinked segment uses memory for as long as any process maps it.
    let count_mappings = |pid| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        maps.matches(run_dir.to_str().unwrap()).count() as u64
    };
    let logs = measure_disk_kib(node.error_log.parent().unwrap());
    [
        read_heap_kib(master),
        sum_over_processes(&read_heap_kib) - read_heap_kib(master),
        measure_disk_kib(&run_dir),
        sum_over_processes(&count_mappings),
        sum_over_processes(&process::count_descriptors),
        sum_over_processes(&|pid| process::read_status_field(pid, "Threads")),
        measure_disk_kib(&node.resolve_path("")).saturating_sub(logs),
    ]
}

fn compute_median(samples: &[Sample], metric: usize) -> u64 {
    let mut values: Vec<_> = samples.iter().map(|sample| sample[metric]).collect();
    values.sort_unstable();
    values[values.len() / 2]
}

impl Samples {
    pub fn record(&mut self, cluster: &Cluster) {
        for (samples, node) in self.0.iter_mut().zip(&cluster.nodes) {
            samples.push(take_sample(node));
        }
    }

    /// Prints the median of each third of the run, and returns the metrics that grew too much.
    pub fn report_growth(&self) -> Vec<String> {
        let mut increases = Vec::new();
        println!(
            "{:<28}{:>9}{:>9}{:>9}{:>9}",
            "", "early", "middle", "late", "allowed"
        );
        for (node, samples) in self.0.iter().enumerate() {
            let third = samples.len() / 3;
            let parts = [0, third, samples.len() - third].map(|start| &samples[start..][..third]);
            for (metric, (name, tolerance)) in METRICS.into_iter().enumerate() {
                let [early, middle, late] = parts.map(|part| compute_median(part, metric));
                let (name, allowed) = (
                    format!("node {} {name}", node + 1),
                    early + early / 10 + tolerance,
                );
                println!("{name:<28}{early:>9}{middle:>9}{late:>9}{allowed:>9}");
                if late > allowed {
                    increases.push(format!("{name} rose from {early} to {late}"));
                }
            }
        }
        increases
    }
}

#[test]
fn a_steady_rise_is_growth_and_a_sawtooth_is_not() {
    let find_growth = |descriptors: fn(u64) -> u64| {
        let build_samples = |descriptors: fn(u64) -> u64| {
            (0..90)
                .map(|index| [9, 9, 9, 9, descriptors(index), 9, 9])
                .collect()
        };
        Samples([
            build_samples(|_| 60),
            build_samples(descriptors),
            build_samples(|_| 60),
        ])
        .report_growth()
    };
    assert_eq!(
        find_growth(|index| 60 + index),
        ["node 2 descriptors rose from 75 to 135"]
    );
    assert!(find_growth(|index| 60 + index % 20).is_empty());
}
