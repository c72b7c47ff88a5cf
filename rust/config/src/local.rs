//! The `[waypost]` table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Component, Path, PathBuf};

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize};

use crate::diagnostic::Diagnostic;
use crate::source::{Source, deserialize_optional_path};

/// Leaves space for a socket's name within Linux's 108-byte limit on its path.
const RUN_DIR_BYTES_MAX: usize = 80;

/// This node's directories, listeners and nginx settings.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Local {
    pub state_dir: PathBuf,
    /// Shared memory and sockets. It belongs on a tmpfs.
    pub run_dir: PathBuf,
    /// Where `waypost configure` writes nginx's include files.
    pub include_dir: PathBuf,
    pub cache_dir: PathBuf,
    pub cache_size_mb: NonZeroU32,
    pub acme_dir: PathBuf,
    pub access_log: PathBuf,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub pages_dir: Option<PathBuf>,
    #[serde(deserialize_with = "deserialize_optional_path")]
    pub extra_ca_file: Option<PathBuf>,
    pub listen: Vec<IpAddr>,
    pub http_port: NonZeroU16,
    pub https_port: NonZeroU16,
    pub control_port: NonZeroU16,
    /// The port for plain HTTP when the target has none.
    pub origin_http_port: NonZeroU16,
    /// How many idle connections to origins each worker keeps.
    pub origin_pool: NonZeroU16,
    /// DNS servers for origins' names, as `IP` or `IP:PORT`. With none, the system's are used.
    #[serde(deserialize_with = "deserialize_dns_servers")]
    pub resolvers: Vec<SocketAddr>,
    /// Load balancers and CDNs that may report a client's address and scheme.
    #[serde(deserialize_with = "deserialize_networks")]
    pub trusted_proxies: Vec<IpNet>,
    /// The header in which a trusted proxy reports the client's address.
    pub client_ip_header: String,
    /// Whether connections to `http_port` and `https_port` start with a PROXY protocol header.
    pub accept_proxy_protocol: bool,
    /// Names that external TLS servers, which the operator configures, serve.
    #[serde(rename = "own_tls_names")]
    pub external_tls_names: Vec<String>,
    /// The operator's nginx.conf. Without one, `waypost configure` writes a whole nginx.conf.
    #[serde(
        deserialize_with = "deserialize_optional_path",
        rename = "own_nginx_conf"
    )]
    pub external_nginx_conf: Option<PathBuf>,
    /// nginx and the options that it is started with. Empty means whichever is installed.
    pub nginx_command: Vec<String>,
}

fn deserialize_dns_servers<'de, D: Deserializer<'de>>(
    list: D,
) -> Result<Vec<SocketAddr>, D::Error> {
    let parse_server = |text: &String| {
        let with_default_port = |_| text.parse().map(|ip| SocketAddr::new(ip, 53));
        let message = "expected addresses such as \"10.0.0.2\" or \"10.0.0.2:53\"";
        text.parse()
            .or_else(with_default_port)
            .map_err(|_| serde::de::Error::custom(message))
    };
    Vec::deserialize(list)?.iter().map(parse_server).collect()
}

fn deserialize_networks<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<IpNet>, D::Error> {
    let parse_network = |text: &String| {
        let parse_address = |_| text.parse::<IpAddr>().map(IpNet::from);
        let network = text.parse().or_else(parse_address).map_err(|_| {
            format!("expected a CIDR such as \"10.0.0.0/8\" or an IP address, not {text:?}")
        })?;
        // It could mean the one address or the whole network, and trust must not be guessed.
        if network != network.trunc() {
            let (prefix, address) = (network.trunc(), network.addr());
            return Err(format!(
                "{text:?} has host bits set: write \"{prefix}\" or \"{address}\""
            ));
        }
        Ok(network)
    };
    let texts = Vec::deserialize(list)?;
    let networks: Result<_, String> = texts.iter().map(parse_network).collect();
    networks.map_err(serde::de::Error::custom)
}

impl Default for Local {
    fn default() -> Self {
        let nonzero = |number| NonZeroU16::new(number).expect("no default is zero");
        Self {
            state_dir: "/var/lib/waypost/state".into(),
            run_dir: "/run/waypost".into(),
            include_dir: "/etc/waypost/nginx".into(),
            cache_dir: "/var/lib/waypost/cache".into(),
            cache_size_mb: nonzero(1024).into(),
            acme_dir: "/var/lib/nginx/acme".into(),
            access_log: "/var/log/nginx/access.log".into(),
            pages_dir: None,
            extra_ca_file: None,
            listen: vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
            http_port: nonzero(80),
            https_port: nonzero(443),
            control_port: nonzero(9000),
            origin_http_port: nonzero(80),
            origin_pool: nonzero(2048),
            resolvers: Vec::new(),
            trusted_proxies: Vec::new(),
            client_ip_header: "X-Forwarded-For".into(),
            accept_proxy_protocol: false,
            external_tls_names: Vec::new(),
            external_nginx_conf: None,
            nginx_command: Vec::new(),
        }
    }
}

/// The Unix sockets in `run_dir`.
#[derive(Clone, Copy)]
pub enum Socket<'a> {
    /// The owner accepts API requests from workers here.
    ApiRequests,
    /// The owner accepts connections from peers here.
    PeerConnections,
    /// The worker with this process id accepts TLS connections that are not for the zone here.
    Relay(&'a str),
    /// nginx terminates TLS for the zone here.
    Zone,
    /// nginx terminates TLS for other names here.
    Domains,
    /// nginx's cache sends its fill requests here.
    CacheFill,
    /// The operator's external TLS servers listen here.
    ExternalTls,
    /// nginx reads the PROXY protocol header of a connection to `https_port` here.
    ProxyProtocol,
}

impl Socket<'_> {
    pub fn file_name(self) -> String {
        match self {
            Socket::ApiRequests => "calls.sock".to_owned(),
            Socket::PeerConnections => "links.sock".to_owned(),
            Socket::Relay(pid) => format!("relay.{pid}.sock"),
            Socket::Zone => "zone.sock".to_owned(),
            Socket::Domains => "domains.sock".to_owned(),
            Socket::CacheFill => "hop.sock".to_owned(),
            Socket::ExternalTls => "tls.sock".to_owned(),
            Socket::ProxyProtocol => "proxy-protocol.sock".to_owned(),
        }
    }
}

impl Local {
    pub fn get_socket_path(&self, socket: Socket<'_>) -> PathBuf {
        self.run_dir.join(socket.file_name())
    }

    /// Whether an external TLS server serves `host`.
    pub fn is_external_tls_name(&self, host: &[u8]) -> bool {
        self.external_tls_names
            .iter()
            .any(|name| match name.strip_prefix('*') {
                Some(suffix) => host.ends_with(suffix.as_bytes()),
                None => host == name.as_bytes(),
            })
    }
}

/// `other_paths` are the paths in the other tables.
pub(super) fn validate_table(
    source: &Source<'_>,
    local: &mut Local,
    other_paths: [(&str, Option<&PathBuf>); 4],
) -> Result<(), Diagnostic> {
    let local_paths = [
        ("waypost.state_dir", Some(&local.state_dir)),
        ("waypost.run_dir", Some(&local.run_dir)),
        ("waypost.include_dir", Some(&local.include_dir)),
        ("waypost.acme_dir", Some(&local.acme_dir)),
        ("waypost.access_log", Some(&local.access_log)),
        ("waypost.own_nginx_conf", local.external_nginx_conf.as_ref()),
        ("waypost.pages_dir", local.pages_dir.as_ref()),
        ("waypost.extra_ca_file", local.extra_ca_file.as_ref()),
    ];
    check_path(source, "waypost.cache_dir", &local.cache_dir)?;
    for (key, path) in local_paths.into_iter().chain(other_paths) {
        let Some(path) = path else { continue };
        check_path(source, key, path)?;
        // nginx deletes unknown files in its cache directory.
        if path.starts_with(&local.cache_dir) {
            let message =
                format!("must be a directory that holds nothing else, but {key} is in it");
            return Err(source.build_diagnostic("waypost.cache_dir", message));
        }
    }
    let run_dir = local.run_dir.to_string_lossy();
    if run_dir.len() > RUN_DIR_BYTES_MAX || run_dir.contains(':') {
        let message =
            format!("a directory for sockets has at most {RUN_DIR_BYTES_MAX} bytes and no ':'");
        return Err(source.build_diagnostic("waypost.run_dir", message));
    }
    if local.run_dir == local.state_dir {
        return Err(
            source.build_diagnostic("waypost.run_dir", "must differ from waypost.state_dir")
        );
    }
    let ports = [
        ("waypost.http_port", local.http_port),
        ("waypost.https_port", local.https_port),
        ("waypost.control_port", local.control_port),
    ];
    // Otherwise clients could reach the API, or nginx would fail only when it binds.
    for [(first, port), (second, other)] in ports.into_iter().array_combinations() {
        if port == other {
            return Err(source.build_diagnostic(second, format!("must differ from {first}")));
        }
    }
    local.listen = local.listen.iter().copied().unique().collect();
    if local.listen.is_empty() {
        return Err(source.build_diagnostic("waypost.listen", "list at least one address"));
    }
    check_trusted_proxies(source, local)?;
    for name in &mut local.external_tls_names {
        let exact = name.strip_prefix("*.").unwrap_or(name);
        let wildcard = &name[..name.len() - exact.len()];
        *name = format!(
            "{wildcard}{}",
            source.parse_name("waypost.own_tls_names", exact)?
        );
    }
    Ok(())
}

fn check_trusted_proxies(source: &Source<'_>, local: &Local) -> Result<(), Diagnostic> {
    let header = &local.client_ip_header;
    if header.is_empty()
        || !(header.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    {
        let message =
            format!("expected a header name such as \"CF-Connecting-IP\", not {header:?}");
        return Err(source.build_diagnostic("waypost.client_ip_header", message));
    }
    if local.accept_proxy_protocol && local.trusted_proxies.is_empty() {
        let message = "list the load balancers that send the header in waypost.trusted_proxies";
        return Err(source.build_diagnostic("waypost.accept_proxy_protocol", message));
    }
    Ok(())
}

/// Paths end up in nginx's config, which has no way to quote `$` and expands globs in includes.
fn check_path(source: &Source<'_>, key: &str, path: &Path) -> Result<(), Diagnostic> {
    if !path.is_absolute() {
        return Err(source.build_diagnostic(key, "expected an absolute path"));
    }
    // Otherwise two paths to one directory would compare as different.
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(source.build_diagnostic(key, "expected a path without \"..\""));
    }
    match path
        .to_string_lossy()
        .chars()
        .find(|&c| c.is_control() || "$\"\\*?[".contains(c))
    {
        Some(c) => {
            Err(source.build_diagnostic(key, format!("nginx cannot use a path with {c:?} in it")))
        }
        None => Ok(()),
    }
}
