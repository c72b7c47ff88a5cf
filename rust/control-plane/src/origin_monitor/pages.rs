//! Prefetches error pages, since they are needed when origins are failing.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use tokio::time::{Instant, sleep, timeout};
use waypost_model::resource::{
    Collection, Connector, Object, Page, Resource, Role, resolve_served_object,
};
use waypost_model::state::{Resources, StoredResource};

use super::Monitor;
use super::http_client::GetRequest;
use super::sockets::AttemptHistory;
use crate::backoff::Backoff;
use waypost_shm::entries::LocalCacheKey;

const PAGE_BYTES_MAX: usize = 1 << 20;
const RETRY_MIN: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(4);

/// Workers read a stored object directly. This cache entry is used after the object has been
/// deleted.
pub fn cache_stored_object(monitor: &Monitor, resources: &Resources, page: &Page) {
    let connector = resources.get_connector(&page.connector);
    let name = connector.and_then(|connector| {
        resolve_served_object(&page.connector, connector, page.uri.as_bytes())
    });
    if let Some(stored) = name.and_then(|name| resources.get(Collection::Objects, &name)) {
        monitor
            .local_cache
            .borrow_mut()
            .set(&LocalCacheKey::from_page(page), &stored.bytes);
    }
}

pub async fn refresh_page(monitor: Rc<Monitor>, page: Page, stored: Arc<StoredResource>) {
    let Resource::Connector(connector) = &stored.resource else {
        return;
    };
    let mut backoff = Backoff::new(RETRY_MIN, RETRY_MAX);
    let history = AttemptHistory::default();
    loop {
        let delay = match fetch_page(&monitor, connector, &page, &history).await {
            Ok(object) => {
                monitor
                    .local_cache
                    .borrow_mut()
                    .set(&LocalCacheKey::from_page(&page), &object.encode());
                backoff.reset();
                page.ttl.to_duration()
            }
            Err(error) => {
                let delay = backoff.next_delay();
                // Logged once, just before the delay reaches its maximum: the first attempts may
                // precede the DNS lookup.
                if (RETRY_MAX / 2..RETRY_MAX).contains(&delay) {
                    log::warn!(
                        "cannot fetch the page {} from connector {}: {error}",
                        page.uri,
                        page.connector
                    );
                }
                delay.min(page.ttl.to_duration())
            }
        };
        sleep(delay).await;
    }
}

async fn fetch_page(
    monitor: &Monitor,
    connector: &Connector,
    page: &Page,
    history: &AttemptHistory,
) -> Result<Object> {
    let uri = format!(
        "{}{}",
        connector.path_prefix.as_deref().unwrap_or_default(),
        page.uri
    );
    let fetch_timeout =
        connector.connection_timeout.to_duration() + connector.read_write_timeout.to_duration();
    let addresses = connector.addresses.iter().filter(|address| address.active);
    let mut result = Err(anyhow!("it has no active, resolved address"));
    for address in addresses.sorted_by_key(|address| address.server_role == Role::Backup) {
        let ips = monitor.local_cache.borrow().get_ips(address);
        for socket_address in ips
            .into_iter()
            .map(|ip| SocketAddr::new(ip, address.port(connector.uses_tls(false))))
        {
            let request = GetRequest {
                address,
                socket_address,
                uses_tls: connector.uses_tls(false),
                verifies_certificate: connector.tls_verify,
                host: connector.fixed_host(),
                uri: &uri,
                body_bytes_max: Some(PAGE_BYTES_MAX),
            };
            let attempt = async {
                let fetch = || timeout(fetch_timeout, monitor.client.get(&request));
                let (status, object) = (monitor.pages)
                    .run_attempt(history, Instant::now(), fetch, Result::is_err)
                    .await??;
                ensure!(status == 200, "{socket_address} returned status {status}");
                Ok(object)
            };
            result = attempt.await;
            if result.is_ok() {
                return result;
            }
        }
    }
    result
}
