//! The HTTP client with which a node reaches peers and key servers.

pub mod origin_tls;
pub mod resolver;

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{RequestBuilder, Response, StatusCode};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use waypost_config::{Cluster, Config};
use waypost_model::name::is_localhost;

use crate::resolver::{Resolution, Resolver, UnknownHost};
use waypost_certificate::decode_bundle;

pub const PASSWORD_HEADER: &str = "X-Atlas-Cluster-Password";
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a connection waits for a lookup to finish once an address of the host is known.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(100);

/// Keyed by the host name of a peer or key server. It is global because some clients make only one
/// request.
static LAST_RESOLUTIONS: Mutex<BTreeMap<String, watch::Sender<Resolution>>> =
    Mutex::new(BTreeMap::new());

/// Loads the system's root certificates and those in `extra_ca_file`.
pub fn load_root_certificates(
    extra_ca_file: Option<&Path>,
) -> Result<Vec<CertificateDer<'static>>> {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    if let Some(path) = extra_ca_file {
        let format_context = || format!("waypost.extra_ca_file: cannot use {}", path.display());
        let bytes = fs::read(path).with_context(format_context)?;
        let extra = decode_bundle(&String::from_utf8_lossy(&bytes)).with_context(format_context)?;
        ensure!(
            !extra.is_empty(),
            "{}: it holds no certificate",
            format_context()
        );
        roots.extend(extra);
    }
    Ok(roots)
}

pub fn build_tls_config(roots: Vec<CertificateDer<'static>>) -> ClientConfig {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .with_root_certificates(store)
        .with_no_client_auth()
}

/// The client follows no redirects, since its requests carry secrets or fetch keys.
pub fn build_client(tls: ClientConfig) -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .dns_resolver(SystemResolver(Arc::new(Resolver::new(&[]))))
        .connect_timeout(CONNECT_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .http1_only()
        .no_proxy()
        .build()
}

/// Returns the valid passwords, the current one first, each with its remaining lifetime.
pub fn list_valid_passwords(cluster: &Cluster) -> impl Iterator<Item = (&str, Duration)> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let remaining = Duration::from_secs(cluster.previous_password_valid_until).checked_sub(now);
    let previous = remaining.filter(|_| !cluster.previous_password.is_empty());
    let previous = previous.map(|remaining| (cluster.previous_password.as_str(), remaining));
    [(cluster.password.as_str(), Duration::MAX)]
        .into_iter()
        .chain(previous)
}

/// Sends a request with the current password, and after a 401 with the previous one.
pub async fn send_peer_request(
    config: &Config,
    request: impl Fn() -> RequestBuilder,
) -> Result<Response> {
    for (password, _) in config.cluster.iter().flat_map(list_valid_passwords) {
        let request = request().header(PASSWORD_HEADER, password.as_bytes());
        let response = timeout(HANDSHAKE_TIMEOUT, request.send()).await??;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
    }
    bail!("it does not accept this node's cluster.password")
}

/// Resolves through `/etc/hosts` and `/etc/resolv.conf`.
struct SystemResolver(Arc<Resolver>);

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.0.clone();
        Box::pin(async move {
            let ips = resolve_host(resolver, name.as_str()).await?;
            let addresses: Addrs = Box::new(ips.into_iter().map(|ip| SocketAddr::new(ip, 0)));
            Ok(addresses)
        })
    }
}

/// Returns the last known addresses of `host` if its lookup fails or is slow.
async fn resolve_host(resolver: Arc<Resolver>, host: &str) -> Result<Vec<IpAddr>> {
    if is_localhost(host) {
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    let sender = LAST_RESOLUTIONS
        .lock()
        .entry(host.into())
        .or_default()
        .clone();
    let (mut receiver, task_host) = (sender.subscribe(), host.to_owned());
    // Spawned, so that a slow response is still stored for the next connection.
    let lookup = tokio::spawn(async move {
        let last = sender.borrow().clone();
        let publish = |latest| drop(sender.send_replace(latest));
        resolver.refresh(&task_host, &last, publish).await
    });
    let deadline = async {
        receiver
            .wait_for(|resolution| !resolution.ips.is_empty())
            .await
            .ok();
        sleep(REFRESH_TIMEOUT).await;
    };
    let error = tokio::select! {
        result = lookup => result?.err(),
        () = deadline => None,
    };
    let ips = receiver.borrow().ips.clone();
    match error.filter(|_| ips.is_empty()) {
        None => Ok(ips),
        // The C library may have other sources than DNS, such as mDNS or the machine's own name.
        Some(error) if error.is::<UnknownHost>() => {
            let addresses = tokio::net::lookup_host((host, 0)).await?;
            Ok(addresses.map(|address| address.ip()).collect())
        }
        Some(error) => Err(error),
    }
}
