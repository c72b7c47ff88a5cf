//! Compares proxies by running a workload on each in interleaved intervals, on a dedicated core.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use waypost_e2e::Node;

use crate::fixture;
use crate::load::{self, ConnectionSlots, Load, LoadOptions};
use crate::report::{self, Series};

/// A shared machine's speed drifts within a second, so a round consists of many short intervals.
const INTERVAL: Duration = Duration::from_millis(40);
const INTERVALS_PER_ROUND: usize = 15;
const CONNECTIONS: usize = 64;
pub const PROXY_CORE: usize = 0;
/// The core shared by the origins and the load generator.
pub const LOAD_CORE: usize = 1;

/// A running proxy's listener.
#[derive(Clone)]
pub struct Listener {
    pub port: u16,
    pub pid: i32,
    pub access_log: PathBuf,
}

impl Listener {
    /// `node` must have exactly one worker.
    pub fn from_node(node: &Node, port: u16) -> Self {
        Self {
            port,
            pid: node.get_owner_pid(),
            access_log: node.access_log.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Workload {
    pub requests: Vec<String>,
    pub options: LoadOptions,
}

impl Workload {
    /// Requests `path` from each route's host, and expects a response from that route's origin IP.
    pub fn from_routes<'a>(
        routes: impl IntoIterator<Item = &'a fixture::Route>,
        path: &str,
    ) -> Self {
        let mut workload = Self::default();
        for route in routes {
            workload
                .requests
                .push(load::build_path_request(&route.host, path));
            let body_prefix = format!("{} {} ", route.origin.ip(), route.host);
            workload.options.body_prefixes.push(body_prefix);
        }
        workload
    }
}

pub struct Subject<'a> {
    pub name: &'a str,
    pub listener: Listener,
    pub workload: &'a Workload,
}

impl<'a> Subject<'a> {
    pub fn new(name: &'a str, listener: Listener, workload: &'a Workload) -> Self {
        Self {
            name,
            listener,
            workload,
        }
    }

    pub fn build_load(&self) -> Load<'_> {
        Load {
            port: self.listener.port,
            requests: &self.workload.requests,
            connections: CONNECTIONS,
            duration: INTERVAL,
        }
    }

    /// Returns the request count, the elapsed seconds and the proxy's CPU time in µs.
    fn run_interval(&self, runtime: &Runtime, slots: &mut ConnectionSlots) -> [f64; 3] {
        let (before, started) = (
            fixture::read_process_cpu_us(self.listener.pid),
            Instant::now(),
        );
        let latencies = runtime.block_on(
            self.build_load()
                .run_for_duration(&self.workload.options, slots),
        );
        [
            latencies.len() as f64,
            started.elapsed().as_secs_f64(),
            fixture::read_process_cpu_us(self.listener.pid) - before,
        ]
    }
}

/// Returns each subject's request rate and CPU time per request, after one warm-up round.
pub fn measure_subjects(rounds: usize, subjects: &[Subject]) -> Vec<[Series; 2]> {
    let run = || {
        fixture::pin_thread(0, LOAD_CORE);
        let runtime = load::build_runtime();
        let mut slots: Vec<_> = subjects
            .iter()
            .map(|subject| subject.build_load().create_connection_slots())
            .collect();
        let mut results = vec![<[Series; 2]>::default(); subjects.len()];
        for round in 0..=rounds {
            for subject in subjects {
                fixture::pin_process(subject.listener.pid, PROXY_CORE);
                fs::write(&subject.listener.access_log, "").unwrap();
            }
            let intervals =
                report::measure_interleaved(INTERVALS_PER_ROUND, subjects.len(), |subject| {
                    subjects[subject].run_interval(&runtime, &mut slots[subject])
                });
            for ([rate, cpu], intervals) in results.iter_mut().zip(intervals).filter(|_| round > 0)
            {
                let [count, seconds, cpu_us] = intervals.map(|series| series.0.iter().sum::<f64>());
                rate.0.push(count / seconds);
                cpu.0.push(cpu_us / count);
            }
        }
        results
    };
    // Use a separate thread, so that the calling thread is not pinned.
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Prints the ratio of the first subject (Waypost) to each other one. Returns all request rates.
pub fn compare_with_peers(
    title: &str,
    rounds: usize,
    subjects: &[Subject],
) -> Vec<(String, Series)> {
    let name = "Waypost is this many times as fast";
    run_comparison(title, rounds, subjects, name, |first, current| {
        first.format_ratio(current)
    })
}

/// Prints the ratio of each subject to the first.
pub fn compare_with_first(title: &str, rounds: usize, subjects: &[Subject]) {
    let name = "Of the first row's rate";
    run_comparison(title, rounds, subjects, name, |first, current| {
        current.format_ratio(first)
    });
}

fn run_comparison(
    title: &str,
    rounds: usize,
    subjects: &[Subject],
    ratio_name: &str,
    ratio: fn(&Series, &Series) -> String,
) -> Vec<(String, Series)> {
    let measured = measure_subjects(rounds, subjects);
    let [first_rate, first_cpu] = &measured[0];
    let row = |(n, (subject, [rate, cpu])): (usize, (&Subject, &[Series; 2]))| {
        let unless_first = |text| if n == 0 { String::new() } else { text };
        [
            subject.name.into(),
            rate.format_median(0),
            cpu.format_median(1),
            unless_first(ratio(first_rate, rate)),
            unless_first(ratio(cpu, first_cpu)),
        ]
    };
    let columns = [
        "",
        "Requests a second",
        "CPU a request, µs",
        ratio_name,
        "By CPU",
    ];
    let rows = subjects.iter().zip(&measured).enumerate().map(row);
    report::print_table(title, columns, rows.collect());
    let rate = |(subject, [rate, _]): (&Subject, [Series; 2])| (subject.name.into(), rate);
    subjects.iter().zip(measured).map(rate).collect()
}
