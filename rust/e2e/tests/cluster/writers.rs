//! A continuous write load for fault scenarios.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use waypost_e2e::{Cluster, Node, wait_until};

#[derive(Default)]
pub struct WriteLoad {
    /// Each site that was acknowledged, with its generation.
    pub acknowledged: Mutex<Vec<(String, u64)>>,
    pub failed: Mutex<Vec<String>>,
    stop: AtomicBool,
}

struct StopOnDrop<'a>(&'a WriteLoad);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop.store(true, Ordering::Relaxed);
    }
}

impl WriteLoad {
    /// Two clients for each node create new sites for as long as `scenario` runs.
    pub fn run_during(nodes: &[&Node], scenario: impl FnOnce(&Self)) -> Self {
        let writes = Self::default();
        let run = fastrand::u32(..);
        thread::scope(|scope| {
            for (client, node) in nodes.iter().chain(nodes).enumerate() {
                let writes = &writes;
                scope.spawn(move || {
                    for number in (0..).take_while(|_| !writes.stop.load(Ordering::Relaxed)) {
                        let name = format!("w{run}-{client}-{number}");
                        match node.set_site(&name, "-") {
                            response if response.status == 200 => writes
                                .acknowledged
                                .lock()
                                .unwrap()
                                .push((name, response.generation())),
                            response => writes.failed.lock().unwrap().push(format!("{response:?}")),
                        }
                    }
                });
            }
            let _stop = StopOnDrop(&writes);
            writes.wait_for_more_writes();
            scenario(&writes);
        });
        writes
    }

    pub fn count_acknowledged(&self) -> usize {
        self.acknowledged.lock().unwrap().len()
    }

    #[track_caller]
    pub fn wait_for_more_writes(&self) {
        let target_count = self.count_acknowledged() + 50;
        wait_until("more writes", || self.count_acknowledged() >= target_count);
    }

    #[track_caller]
    pub fn assert_none_failed(&self) {
        assert_eq!(self.failed.lock().unwrap().first(), None);
    }

    /// Each write creates one site and one generation, so a duplicate makes the two counts differ.
    #[track_caller]
    pub fn assert_applied_once_on(&self, node: &Node) {
        let response = node.get("/v1/sites").expect(200);
        let (sites, acknowledged) = (response.json(), self.acknowledged.lock().unwrap());
        assert_eq!(
            acknowledged.iter().find(|(name, _)| sites[name] != "-"),
            None,
            "missing on {}",
            node.node_id
        );
        assert_eq!(
            response.generation(),
            sites.as_object().unwrap().len() as u64
        );
        assert_eq!(
            acknowledged
                .iter()
                .map(|write| write.1)
                .collect::<BTreeSet<_>>()
                .len(),
            acknowledged.len()
        );
    }

    /// Waits for convergence first.
    #[track_caller]
    pub fn assert_applied_once_on_all(&self, cluster: &Cluster) {
        cluster.wait_until_converged();
        for node in &cluster.nodes {
            self.assert_applied_once_on(node);
        }
    }
}
