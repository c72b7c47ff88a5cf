//! Write unavailability at a follower when the leader is lost, compared with etcd.

use std::thread;
use std::time::{Duration, Instant};

use reqwest::{Client, RequestBuilder};
use tokio::task::JoinSet;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, TIMEOUT};

use crate::etcd::Etcd;
use crate::report;

const WRITE_INTERVAL: Duration = Duration::from_millis(4);
const FAULT_DELAY: Duration = Duration::from_millis(300);
const SUCCESSES_AFTER_FAULT: usize = 100;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends open-loop writes every `WRITE_INTERVAL`, and calls `fault` concurrently. Returns the
/// longest gap between two successes in ms, and the number of failed writes.
fn measure_write_gap(
    write: impl Fn(&Client) -> RequestBuilder,
    fault: impl FnOnce() + Send,
) -> [f64; 2] {
    let runtime = crate::load::build_runtime();
    let client = Client::builder()
        .no_proxy()
        .timeout(CLIENT_TIMEOUT)
        .build()
        .unwrap();
    let outcomes = thread::scope(|scope| {
        let fault_thread = scope.spawn(|| {
            thread::sleep(FAULT_DELAY + WRITE_INTERVAL * fastrand::u32(..25));
            fault();
        });
        runtime.block_on(async {
            let (mut writes, mut ticks) = (JoinSet::new(), tokio::time::interval(WRITE_INTERVAL));
            let (mut outcomes, mut since_fault) = (Vec::new(), 0);
            let deadline = Instant::now() + TIMEOUT;
            while since_fault < SUCCESSES_AFTER_FAULT {
                assert!(
                    ticks.tick().await.into_std() < deadline,
                    "writes did not resume within {TIMEOUT:?}"
                );
                while let Some(Ok(outcome)) = writes.try_join_next() {
                    since_fault +=
                        usize::from(fault_thread.is_finished() && Option::is_some(&outcome));
                    outcomes.push(outcome);
                }
                let sent = write(&client).send();
                writes.spawn(async {
                    sent.await
                        .ok()?
                        .error_for_status()
                        .ok()?
                        .bytes()
                        .await
                        .ok()
                        .map(|_| Instant::now())
                });
            }
            [outcomes, writes.join_all().await].concat()
        })
    });
    let mut times: Vec<_> = outcomes.iter().flatten().collect();
    times.sort();
    let longest_gap = times
        .windows(2)
        .map(|pair| *pair[1] - *pair[0])
        .max()
        .unwrap();
    [
        longest_gap.as_secs_f64() * 1e3,
        (outcomes.len() - times.len()) as f64,
    ]
}

fn measure_waypost(cluster: &Cluster, signal: Signal) -> [f64; 2] {
    cluster.wait_until_converged();
    let leader = cluster.wait_for_leader();
    let node = cluster.list_other_nodes(leader)[fastrand::usize(..2)];
    let url = format!("http://127.0.0.1:{}/v1/sites/erp", node.control_port);
    let write = |client: &Client| {
        client
            .patch(&url)
            .bearer_auth(&node.password)
            .body(r#"{"address":"10.0.0.5"}"#)
    };
    let measurements = measure_write_gap(write, || match signal {
        Signal::SIGKILL => leader.kill(),
        Signal::SIGSTOP => leader.signal_all(signal),
        _ => leader.reload(),
    });
    match signal {
        Signal::SIGKILL => leader.start(),
        _ => leader.signal_all(Signal::SIGCONT),
    }
    measurements
}

fn measure_etcd(etcd: &mut Etcd, signal: Signal) -> [f64; 2] {
    let leader = etcd.wait_for_leader();
    let (url, pid) = (etcd.url((leader + 1) % 3) + "/v3/kv/put", etcd.pid(leader));
    let write = |client: &Client| {
        client
            .post(&url)
            .body(r#"{"key":"ZXJw","value":"MTAuMC4wLjU="}"#)
    };
    let measurements = measure_write_gap(write, || process::send_signal(pid, signal));
    match signal {
        Signal::SIGSTOP => process::send_signal(pid, Signal::SIGCONT),
        _ => etcd.restart(leader),
    }
    measurements
}

pub fn run(rounds: usize) {
    let (cluster, mut peer) = (Cluster::start(3), Etcd::start());
    // etcd has no reload. The closest equivalent is a graceful stop, which also transfers
    // leadership.
    let faults = [
        ("Killed", Signal::SIGKILL),
        ("Frozen", Signal::SIGSTOP),
        ("Reloaded", Signal::SIGTERM),
    ];
    let rows = faults.map(|(name, signal)| {
        let [[waypost_gaps, waypost_errors], [etcd_gaps, etcd_errors]] =
            report::measure_array(rounds.min(3), |subject| {
                if subject == 0 {
                    measure_waypost(&cluster, signal)
                } else {
                    measure_etcd(&mut peer, signal)
                }
            });
        let failed = |errors: &report::Series| errors.0.iter().sum::<f64>();
        let failed = format!(
            "{} against {}",
            failed(&waypost_errors),
            failed(&etcd_errors)
        );
        [
            name.into(),
            waypost_gaps.format_with_range(0),
            etcd_gaps.format_with_range(0),
            etcd_gaps.format_ratio(&waypost_gaps),
            failed,
        ]
    });
    report::print_table(
        "The pause in writes to a follower, three nodes",
        [
            "The leader is",
            "Waypost, ms",
            "etcd, ms",
            "Times as short",
            "Failed writes",
        ],
        rows.into(),
    );
}
