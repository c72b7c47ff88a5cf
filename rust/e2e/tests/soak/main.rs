//! Half an hour of traffic, route churn, reloads and failovers on three nodes. Nothing may be lost,
//! and nothing may grow.

mod clients;
mod faults;
mod observers;
mod resource_usage;
mod writers;

use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use waypost_e2e::{Cluster, Node};

use crate::clients::Origins;
use crate::resource_usage::Samples;
use crate::writers::Writer;

const SECONDS_VARIABLE: &str = "WAYPOST_SOAK_SECONDS";
const CLIENT_COUNT: u32 = 4;
const REQUEST_INTERVAL: Duration = Duration::from_millis(40);
const WRITER_COUNT: usize = 4;
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const FAULT_INTERVAL: Duration = Duration::from_secs(3);
/// Enough to fill the history and the in-memory log tail, which are expected to grow until then.
const WARM_UP_WRITES: u64 = 20_000;
/// The first few reloads grow a master's heap to the size of two configs.
const WARM_UP_RELOADS: usize = 10;

#[derive(Default)]
struct Counters {
    requests: AtomicU64,
    writes: AtomicU64,
    write_retries: AtomicU64,
    events: AtomicU64,
    scrapes: AtomicU64,
    faults: AtomicU64,
}

struct Soak {
    cluster: Cluster,
    /// Write-locked while a node is down. Clients then skip the node, as a load balancer would.
    in_service: [RwLock<()>; 3],
    counters: Counters,
    finished: AtomicBool,
}

/// Ends the run, so that one thread's failure stops the others.
struct StopOnDrop<'a>(&'a Soak);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.finished.store(true, Relaxed);
    }
}

impl Soak {
    fn is_finished(&self) -> bool {
        self.finished.load(Relaxed)
    }

    /// Calls `step` at most once per `period`, until the run ends.
    fn repeat(&self, period: Duration, mut step: impl FnMut(usize)) {
        let _end = StopOnDrop(self);
        for round in (0..).take_while(|_| !self.is_finished()) {
            let next = Instant::now() + period;
            step(round);
            thread::sleep(next.saturating_duration_since(Instant::now()));
        }
    }

    fn with_any_node<T>(&self, call: impl FnOnce(&Node) -> T) -> T {
        loop {
            let node = fastrand::usize(..3);
            if let Ok(_held) = self.in_service[node].try_read() {
                return call(&self.cluster.nodes[node]);
            }
        }
    }
}

#[test]
#[ignore = "takes half an hour: run by `make soak`"]
fn half_an_hour_of_churn_and_faults_loses_nothing_and_leaks_nothing() {
    let seconds = std::env::var(SECONDS_VARIABLE).map_or(1800, |text| text.parse().unwrap());
    assert!(seconds >= 60, "{SECONDS_VARIABLE} is at least 60");
    let duration = Duration::from_secs(seconds);
    let soak = &Soak {
        cluster: Cluster::start(3),
        in_service: Default::default(),
        counters: Counters::default(),
        finished: AtomicBool::new(false),
    };
    soak.cluster.expect_errors(faults::EXPECTED_ERRORS);
    let mut origins = Origins::start(&soak.cluster);
    let mut writers: Vec<_> = (0..WRITER_COUNT)
        .map(|number| Writer::new(number, origins.standby.address))
        .collect();
    thread::scope(|scope| {
        for writer in &mut writers {
            scope.spawn(|| {
                while soak.counters.writes.load(Relaxed) < WARM_UP_WRITES {
                    writer.step(soak);
                }
            });
        }
    });
    (0..WARM_UP_RELOADS).for_each(|_| soak.cluster.nodes[1].reload());
    let warm_up_writes = soak.counters.writes.swap(0, Relaxed);

    let (start, mut samples) = (Instant::now(), Samples::default());
    let client = &origins.client.clone();
    thread::scope(|scope| {
        for _ in 0..CLIENT_COUNT {
            scope.spawn(|| {
                soak.repeat(REQUEST_INTERVAL, |round| {
                    clients::send_request(soak, client, round)
                })
            });
        }
        for writer in &mut writers {
            scope.spawn(|| soak.repeat(WRITE_INTERVAL, |_| writer.step(soak)));
        }
        for node in &soak.cluster.nodes {
            scope.spawn(|| observers::watch_events(soak, node));
        }
        scope.spawn(|| soak.repeat(Duration::from_secs(1), |_| observers::scrape_metrics(soak)));
        soak.repeat(FAULT_INTERVAL, |round| {
            // The first fifth of the run warms up pools, caches and LuaJIT.
            if start.elapsed() > duration / 5 {
                samples.record(&soak.cluster);
            }
            faults::inject_fault(soak, &mut origins, round);
            if start.elapsed() > duration {
                soak.finished.store(true, Relaxed);
            }
        });
    });

    soak.cluster.wait_until_converged();
    writers::assert_all_applied(&writers, &soak.cluster);
    println!("{seconds} s, after {warm_up_writes} writes to warm up; nothing was lost");
    let count_rounds = |period: Duration| duration.div_duration_f64(period) as u64;
    let (counters, writes) = (
        &soak.counters,
        WRITER_COUNT as u64 * count_rounds(WRITE_INTERVAL),
    );
    let load = [
        (
            "requests",
            &counters.requests,
            u64::from(CLIENT_COUNT) * count_rounds(REQUEST_INTERVAL),
        ),
        ("writes", &counters.writes, writes),
        ("write retries", &counters.write_retries, 0),
        ("watched events", &counters.events, 3 * writes),
        ("scrapes", &counters.scrapes, seconds),
        ("faults", &counters.faults, count_rounds(FAULT_INTERVAL)),
    ];
    let mut failures = Vec::new();
    for (counter_name, count, scheduled) in load {
        let (count, minimum) = (count.load(Relaxed), scheduled / 3);
        println!("{counter_name:<20}{count:>9}, of at least {minimum}");
        if count < minimum {
            failures.push(format!("too few {counter_name} for a meaningful result"));
        }
    }
    failures.extend(samples.report_growth());
    assert!(failures.is_empty(), "{failures:#?}");
}
