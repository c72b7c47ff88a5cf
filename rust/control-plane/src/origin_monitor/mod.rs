//! The owner's background tasks for origins: DNS lookups, health checks, background checks and
//! fetching error pages. They have a dedicated thread, so that they and Raft do not delay each other.

mod background_checks;
mod dns;
mod health_check;
mod http_client;
mod local_cache;
mod outcome;
mod pages;
mod sockets;
mod tls;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use waypost_metrics::ClusterState;
use waypost_model::resource::{Collection, Page, Resource};
use waypost_model::state::{Resources, StoredResource};

use self::background_checks::WatchedConnector;
use self::http_client::Client;
use self::local_cache::LocalCacheWriter;
use self::sockets::SocketBudget;
use crate::owner::Owner;
use waypost_outbound::resolver::Resolver;
use waypost_platform::{DescriptorBudget, threads};
use waypost_shm::entries::LocalCacheKey;
use waypost_shm::metrics::TaskKind;

const RESTART_DELAY: Duration = Duration::from_secs(1);
const JITTER_MAX: Duration = Duration::from_secs(2);

struct Monitor {
    owner: Arc<Owner>,
    client: Client,
    dns: Resolver,
    local_cache: RefCell<LocalCacheWriter>,
    probes: SocketBudget,
    lookups: SocketBudget,
    pages: SocketBudget,
    checks: SocketBudget,
    stall_checks: SocketBudget,
}

/// Identifies a task by all of its inputs, so that a change starts a new task and aborts the old
/// one.
#[derive(PartialEq, Eq, Hash)]
enum TaskKey {
    Resolve(String),
    Probe {
        connector_digest: u64,
        address: usize,
    },
    Fetch {
        page: LocalCacheKey,
        connector_digest: u64,
        ttl: Duration,
    },
}

/// The thread has stopped writing shared memory once it has been joined.
pub fn start_thread(owner: Arc<Owner>, stop: CancellationToken) -> std::io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .build()?;
    threads::spawn("waypost-origins", move || {
        let run = || {
            LocalSet::new().block_on(
                &runtime,
                stop.run_until_cancelled(run_monitor(owner.clone())),
            )
        };
        while catch_unwind(AssertUnwindSafe(run)).is_err() {
            std::thread::sleep(RESTART_DELAY);
        }
        runtime.shutdown_background();
    })
}

async fn run_monitor(owner: Arc<Owner>) {
    let socket_count = DescriptorBudget::read().background;
    let create_budget = |kind, sixteenths: usize| {
        SocketBudget::new(kind, socket_count * sixteenths / 16, owner.origins.clone())
    };
    let monitor = Rc::new(Monitor {
        client: Client::new(&owner.setup),
        dns: Resolver::new(&owner.setup.config.local.resolvers),
        local_cache: LocalCacheWriter::new(owner.control_block.clone()).into(),
        probes: create_budget(TaskKind::Probe, 8),
        // A lookup has a socket for each address family, so this is a quarter of the sockets.
        lookups: create_budget(TaskKind::Lookup, 2),
        pages: create_budget(TaskKind::Page, 1),
        checks: create_budget(TaskKind::Check, 2),
        stall_checks: create_budget(TaskKind::Check, 1),
        owner: owner.clone(),
    });
    let (mut tasks, watched) = (HashMap::new(), Rc::<RefCell<Vec<_>>>::default());
    let run_checks = background_checks::run_checks(monitor.clone(), watched.clone());
    let _checks = AbortOnDropHandle::new(spawn_local(run_checks));
    loop {
        let started = Instant::now();
        if let Some(published) = owner.cluster.get_published_state() {
            tasks = reconcile_tasks(&monitor, published.state.resources(), tasks);
            watched.replace(list_unprobed_connectors(published.state.resources()));
        }
        // Each pass reads every resource, so it is throttled during a burst of writes.
        sleep_until(Instant::now() + started.elapsed() * 10).await;
        owner.cluster.resources_changed.notified().await;
    }
}

fn list_unprobed_connectors(resources: &Resources) -> Vec<WatchedConnector> {
    let is_unprobed = |stored: &StoredResource| matches!(&stored.resource, Resource::Connector(connector) if connector.health_check.is_none());
    (resources.iter(Collection::Connectors))
        .filter(|(_, stored)| is_unprobed(stored))
        .map(|(name, stored)| WatchedConnector::new(name, stored.clone()))
        .collect()
}

type Tasks = HashMap<TaskKey, AbortOnDropHandle<()>>;

fn reconcile_tasks(
    monitor: &Rc<Monitor>,
    resources: &Resources,
    mut previous_tasks: Tasks,
) -> Tasks {
    let (mut tasks, mut required_keys) =
        (Tasks::with_capacity(previous_tasks.len()), HashSet::new());
    let mut ensure_task = |key: TaskKey, start: &dyn Fn() -> tokio::task::JoinHandle<()>| {
        tasks.entry(key).or_insert_with_key(|key| {
            previous_tasks
                .remove(key)
                .unwrap_or_else(|| AbortOnDropHandle::new(start()))
        });
    };
    for (name, stored) in resources.iter(Collection::Connectors) {
        let Resource::Connector(connector) = &stored.resource else {
            continue;
        };
        for (index, address) in connector.addresses.iter().enumerate() {
            let host = &address.address;
            if address.ip().is_none() {
                required_keys.insert(LocalCacheKey::Host(host.clone()));
                ensure_task(TaskKey::Resolve(host.clone()), &|| {
                    spawn_local(dns::refresh_host(monitor.clone(), host.clone()))
                });
            }
            if address.active && connector.health_check.is_some() {
                let key = TaskKey::Probe {
                    connector_digest: stored.digest,
                    address: index,
                };
                ensure_task(key, &|| {
                    spawn_local(health_check::run_probes(
                        monitor.clone(),
                        name.to_owned(),
                        stored.clone(),
                        index,
                    ))
                });
            }
        }
    }
    let pages: Vec<&Page> = resources
        .iter(Collection::PageSets)
        .flat_map(|(_, stored)| {
            if let Resource::PageSet(set) = &stored.resource {
                &set.pages[..]
            } else {
                &[]
            }
        })
        .collect();
    required_keys.extend(pages.iter().map(|page| LocalCacheKey::from_page(page)));
    monitor.local_cache.borrow_mut().retain_keys(&required_keys);
    for page in pages {
        let Some(stored) = resources.get(Collection::Connectors, &page.connector) else {
            continue;
        };
        if resources.is_storage(&page.connector) {
            pages::cache_stored_object(monitor, resources, page);
        } else {
            let key = TaskKey::Fetch {
                page: LocalCacheKey::from_page(page),
                connector_digest: stored.digest,
                ttl: page.ttl.to_duration(),
            };
            ensure_task(key, &|| {
                spawn_local(pages::refresh_page(
                    monitor.clone(),
                    page.clone(),
                    stored.clone(),
                ))
            });
        }
    }
    tasks
}
