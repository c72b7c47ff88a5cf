//! A pool of origins, and how to reach them.

use std::net::IpAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::application::check_referring_applications;
use super::kind::{ResourceKind, ResourceLookup, decode_json, encode_json};
use super::values::{
    FieldError, Seconds, Statuses, check_count, check_range, normalize_each, normalize_path,
};
use super::{Collection, FeatureLevel};
use crate::name::{MapKind, Name};

const ADDRESSES_MAX: usize = 64;
const RETRIES_MAX: u32 = 20;
const OPEN_REQUESTS_MAX: u32 = 1_000_000;
const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
const CLIENT_HOST: &str = "${host}";
/// API clients written for the same resource model match on this error code.
const IP_HASH_WITH_BACKUP: u32 = 28005;

/// A pool of origins, or a store of objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(examples(json!({"addresses": [
    {"address": "primary.example.com"},
    {"address": "standby.example.com", "server_role": "backup"}
]})))]
pub struct Connector {
    /// `storage` serves objects kept in the cluster, and has no addresses.
    #[serde(rename = "type")]
    pub kind: ConnectorType,
    /// The origins: 1 to 64 of them.
    #[schema(max_items = 64)]
    pub addresses: Vec<Address>,
    /// How an origin is chosen.
    pub method: Method,
    /// How many other addresses a request may try, each at most once. The default is 20.
    #[schema(maximum = 20, examples(1))]
    pub max_retries: Option<u32>,
    /// Seconds to wait for a connection.
    #[schema(value_type = f64, minimum = 0.001, maximum = 300, examples(5))]
    pub connection_timeout: Seconds,
    /// Seconds to wait between bytes.
    #[schema(value_type = f64, minimum = 0.001, maximum = 3600, examples(60))]
    pub read_write_timeout: Seconds,
    /// Seconds for which an idle connection is kept, unless the origin's `Keep-Alive` gives less.
    /// The default is 60, and 0 reuses no connection.
    // Omitted when unset, because feature level 0 rejects the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>, minimum = 0, maximum = 3600, examples(60))]
    pub idle_timeout: Option<Seconds>,
    /// Also try the next address on 500, 502, 503 and 504.
    #[schema(examples(false))]
    pub retry_on_5xx: bool,
    /// The Host header and TLS name. `${host}` is the client's.
    #[schema(format = "host", examples("${host}"))]
    pub host: String,
    /// Prepended to each path.
    #[schema(format = "path", examples("/shop"))]
    pub path_prefix: Option<String>,
    /// Whether origins are reached by the client's scheme, or always by one.
    pub transport_policy: Transport,
    /// Whether origins' certificates are checked.
    #[schema(examples(true))]
    pub tls_verify: bool,
    /// Send a PROXY v2 header when TLS is passed through.
    #[schema(examples(false))]
    pub proxy_protocol: bool,
    /// Health probes. Without them, health comes from clients' requests and background checks.
    pub health_check: Option<HealthCheck>,
}

/// What a connector serves from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConnectorType {
    Http,
    Storage,
}

/// Smooth weighted round robin, the fewest open requests, or a consistent hash of the client's
/// address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = BalancingMethod)]
pub enum Method {
    RoundRobin,
    LeastConn,
    IpHash,
}

/// The scheme by which origins are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = TransportPolicy)]
pub enum Transport {
    Preserve,
    ForceHttp,
    ForceHttps,
}

/// A backup gets traffic only while no primary can take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ServerRole)]
pub enum Role {
    #[default]
    Primary,
    Backup,
}

/// One origin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ConnectorAddress)]
pub struct Address {
    /// An IP address or a host name, without a port.
    #[schema(format = "origin", examples("primary.example.com"))]
    pub address: String,
    /// Its port for plain HTTP.
    #[serde(default = "default_number::<HTTP_PORT>")]
    #[schema(minimum = 1, maximum = 65535, examples(80))]
    pub http_port: u16,
    /// Its port for TLS.
    #[serde(default = "default_number::<HTTPS_PORT>")]
    #[schema(minimum = 1, maximum = 65535, examples(443))]
    pub https_port: u16,
    /// Whether it is a standby.
    #[serde(default)]
    pub server_role: Role,
    /// Its share of traffic among those of its role.
    #[serde(default = "default_number::<1>")]
    #[schema(minimum = 1, maximum = 100, examples(1))]
    pub weight: u16,
    /// False drains it.
    #[serde(default = "default_true")]
    #[schema(examples(true))]
    pub active: bool,
    /// The most requests and passthrough connections that each node keeps open to it for this
    /// connector. By default there is no limit.
    // Omitted when unset, because feature level 0 rejects the field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1_000_000, examples(200))]
    pub max_open_requests: Option<u32>,
}

/// A request that each node sends to each address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HealthCheck {
    /// The path to GET. The connector's `path_prefix` is not prepended.
    #[schema(format = "path", examples("/healthz"))]
    pub path: String,
    /// Seconds between probes.
    #[schema(value_type = f64, minimum = 0.05, maximum = 3600, examples(2))]
    pub interval: Seconds,
    /// Seconds to wait for the status.
    #[schema(value_type = f64, minimum = 0.001, maximum = 300, examples(1))]
    pub timeout: Seconds,
    /// How many consecutive failures mark it down.
    #[schema(minimum = 1, maximum = 100, examples(2))]
    pub fall: u32,
    /// How many consecutive successes mark it up.
    #[schema(minimum = 1, maximum = 100, examples(2))]
    pub rise: u32,
    /// The statuses that count as success.
    #[schema(min_items = 1, max_items = 500, examples(json!(["200-399"])))]
    pub statuses: Vec<Statuses>,
    /// The Host header and TLS name, if not the connector's.
    #[schema(format = "host", examples("www.example.com"))]
    pub host: Option<String>,
}

fn default_number<const N: u16>() -> u16 {
    N
}

fn default_true() -> bool {
    true
}

impl Default for Connector {
    fn default() -> Self {
        Self {
            kind: ConnectorType::Http,
            addresses: Vec::new(),
            method: Method::RoundRobin,
            max_retries: None,
            connection_timeout: Seconds(5.0),
            read_write_timeout: Seconds(60.0),
            idle_timeout: None,
            retry_on_5xx: false,
            host: CLIENT_HOST.into(),
            path_prefix: None,
            transport_policy: Transport::Preserve,
            tls_verify: true,
            proxy_protocol: false,
            health_check: None,
        }
    }
}

impl Default for HealthCheck {
    fn default() -> Self {
        let (interval, timeout, statuses) = (
            Seconds(2.0),
            Seconds(1.0),
            vec![Statuses::Range("200-399".into())],
        );
        Self {
            path: "/".into(),
            interval,
            timeout,
            fall: 2,
            rise: 2,
            statuses,
            host: None,
        }
    }
}

impl ResourceKind for Connector {
    const NOUN: &'static str = "connector";
    const URL_SEGMENT: &'static str = "connectors";
    const EXPORT_KEY: &'static str = "connectors";
    const NAME_FORM: MapKind = MapKind::Sites;
    const DEPENDENCIES: &'static [Collection] = &[];

    fn encode(&self) -> Bytes {
        encode_json(self)
    }

    fn decode(bytes: &Bytes) -> Option<Self> {
        decode_json(bytes)
    }

    fn normalize(&mut self) -> Result<(), FieldError> {
        match self.kind {
            ConnectorType::Http => check_count("addresses", self.addresses.len(), ADDRESSES_MAX)?,
            ConnectorType::Storage if self.addresses.is_empty() && self.health_check.is_none() => {}
            ConnectorType::Storage => {
                return Err(FieldError::new(
                    "type",
                    "a storage connector has no addresses and no health check",
                ));
            }
        }
        let mut seen = Vec::new();
        normalize_each("addresses", &mut self.addresses, |address| {
            address.normalize()?;
            if seen
                .iter()
                .any(|other: &Address| other.identity() == address.identity())
            {
                return Err(FieldError::new(
                    "address",
                    "is listed twice with the same ports; raise its weight instead",
                ));
            }
            seen.push(address.clone());
            Ok(())
        })?;
        if self.method == Method::IpHash
            && self
                .addresses
                .iter()
                .any(|address| address.server_role == Role::Backup)
        {
            let error = FieldError::new("method", "ip_hash cannot be used with a backup address");
            return Err(FieldError {
                code: Some(IP_HASH_WITH_BACKUP),
                ..error
            });
        }
        // The default is not the number of addresses, so that a backup that is added later is still
        // tried.
        check_range(
            "max_retries",
            *self.max_retries.get_or_insert(RETRIES_MAX),
            0..=RETRIES_MAX,
        )?;
        self.connection_timeout
            .normalize("connection_timeout", 0.001..=300.0)?;
        self.read_write_timeout
            .normalize("read_write_timeout", 0.001..=3600.0)?;
        if let Some(idle_timeout) = &mut self.idle_timeout {
            idle_timeout.normalize("idle_timeout", 0.0..=3600.0)?;
        }
        normalize_host(&mut self.host)?;
        self.path_prefix
            .take_if(|prefix| prefix.trim().trim_matches('/').is_empty());
        if let Some(prefix) = &mut self.path_prefix {
            normalize_path("path_prefix", prefix, false)?;
            prefix.truncate(prefix.trim_end_matches('/').len());
        }
        self.health_check.as_mut().map_or(Ok(()), |check| {
            check
                .normalize()
                .map_err(|error| error.with_parent("health_check"))
        })
    }

    fn references(&self) -> Vec<(Collection, &str)> {
        Vec::new()
    }

    fn check_constraints(
        &self,
        name: &str,
        previous: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String> {
        if self.is_storage() || !previous.is_some_and(Self::is_storage) {
            return Ok(());
        }
        if let Some(object) = resources.list_children(Collection::Objects, name).first() {
            return Err(format!(
                "connector {name:?} still holds objects, such as {object:?}"
            ));
        }
        check_referring_applications(Collection::Connectors, name, resources)
    }

    fn required_feature_level(&self) -> FeatureLevel {
        let has_limit = |address: &Address| address.max_open_requests.is_some();
        (self.idle_timeout.is_some() || self.addresses.iter().any(has_limit)).into()
    }

    /// Whether responses that were cached through `previous` remain valid. They do if this
    /// connector sends the same requests, and some primary is an origin that `previous` had.
    fn keeps_cache_version(&self, previous: &Self) -> bool {
        let is_primary = |address: &&Address| address.server_role == Role::Primary;
        let has_primary = self.addresses.iter().any(|address| is_primary(&address));
        let mut serving =
            (self.addresses.iter()).filter(|address| !has_primary || is_primary(address));
        let is_retained = |address: &Address| {
            previous
                .addresses
                .iter()
                .any(|old| old.identity() == address.identity())
        };
        self.host == previous.host
            && self.path_prefix == previous.path_prefix
            && self.transport_policy == previous.transport_policy
            // Enabling verification invalidates responses from unverified origins.
            && (previous.tls_verify || !self.tls_verify)
            && serving.any(is_retained)
    }
}

impl Connector {
    pub fn is_storage(&self) -> bool {
        self.kind == ConnectorType::Storage
    }

    /// `None` if origins get the client's Host header.
    pub fn fixed_host(&self) -> Option<&str> {
        filter_fixed_host(&self.host)
    }

    /// A warning if `address` sets only `http_port`, although HTTPS clients do not go there.
    pub fn describe_unset_https_port(&self, address: &Address) -> Option<String> {
        let is_unset = address.has_default_port(true) && !address.has_default_port(false);
        (is_unset && self.uses_tls(true) && address.http_port != HTTPS_PORT).then(|| {
            format!(
                "HTTPS clients go to port {HTTPS_PORT} of {}, not to its http_port {}; \
                 set https_port, or transport_policy \"force_http\"",
                address.address, address.http_port
            )
        })
    }

    pub fn uses_tls(&self, client_uses_tls: bool) -> bool {
        match self.transport_policy {
            Transport::Preserve => client_uses_tls,
            Transport::ForceHttp => false,
            Transport::ForceHttps => true,
        }
    }
}

fn filter_fixed_host(host: &str) -> Option<&str> {
    (host != CLIENT_HOST).then_some(host)
}

fn canonicalize_host(text: &str) -> Result<String, String> {
    let text = text.trim();
    match text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'))
        .unwrap_or(text)
        .parse::<IpAddr>()
    {
        Ok(ip) => Ok(ip.to_string()),
        // The C library would parse these as an octal or abbreviated IPv4 address.
        Err(_)
            if !text.is_empty()
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_digit() || byte == b'.') =>
        {
            Err("is not a valid IP address".into())
        }
        Err(_) => Name::parse(MapKind::Domains, text)
            .map(Name::into_string)
            .map_err(|error| error.to_string()),
    }
}

fn normalize_host(host: &mut String) -> Result<(), FieldError> {
    let input = host.trim();
    *host = match filter_fixed_host(input) {
        None => CLIENT_HOST.into(),
        Some(input) => {
            let with_port = input
                .rsplit_once(':')
                .filter(|(_, port)| port.parse::<u16>().is_ok() && !port.starts_with('+'));
            let name = with_port.map_or(input, |(name, _)| name);
            let stored = canonicalize_host(name).and_then(|stored| match stored.contains(':') {
                true if name.starts_with('[') => Ok(format!("[{stored}]")),
                true => Err("an IPv6 address needs brackets here".into()),
                false => Ok(stored),
            });
            let expected = |cause| {
                FieldError::new(
                    "host",
                    format!("expected a host name or {CLIENT_HOST}: {cause}"),
                )
            };
            stored.map_err(expected)? + &input[name.len()..]
        }
    };
    Ok(())
}

impl Address {
    fn normalize(&mut self) -> Result<(), FieldError> {
        let hint = if self.address.contains([':', '/']) {
            "; give only the host here, and ports in http_port and https_port"
        } else {
            ""
        };
        self.address = canonicalize_host(&self.address)
            .map_err(|cause| FieldError::new("address", format!("{cause}{hint}")))?;
        check_range("http_port", self.http_port, 1..=u16::MAX)?;
        check_range("https_port", self.https_port, 1..=u16::MAX)?;
        if let Some(limit) = self.max_open_requests {
            check_range("max_open_requests", limit, 1..=OPEN_REQUESTS_MAX)?;
        }
        check_range("weight", self.weight, 1..=100)
    }

    fn identity(&self) -> (&str, u16, u16) {
        (&self.address, self.http_port, self.https_port)
    }

    /// `None` for a host name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.address.parse().ok()
    }

    pub fn has_default_port(&self, tls: bool) -> bool {
        self.port(tls) == if tls { HTTPS_PORT } else { HTTP_PORT }
    }

    pub fn port(&self, tls: bool) -> u16 {
        if tls { self.https_port } else { self.http_port }
    }
}

impl HealthCheck {
    fn normalize(&mut self) -> Result<(), FieldError> {
        normalize_path("path", &mut self.path, true)?;
        self.interval.normalize("interval", 0.05..=3600.0)?;
        self.timeout.normalize("timeout", 0.001..=300.0)?;
        check_range("fall", self.fall, 1..=100)?;
        check_range("rise", self.rise, 1..=100)?;
        check_count("statuses", self.statuses.len(), 500)?;
        if let Some(index) = self
            .statuses
            .iter()
            .position(|statuses| statuses.to_range().is_none())
        {
            let expected = "expected a status from 100 to 599, or a range such as \"200-399\"";
            return Err(FieldError::new(format_args!("statuses.{index}"), expected));
        }
        self.host.as_mut().map_or(Ok(()), normalize_host)
    }

    pub fn accepts(&self, status: u16) -> bool {
        self.statuses
            .iter()
            .filter_map(Statuses::to_range)
            .any(|range| range.contains(&status))
    }

    /// `None` if each address is probed under its own name.
    pub fn fixed_host<'a>(&'a self, connector: &'a Connector) -> Option<&'a str> {
        filter_fixed_host(self.host.as_ref().unwrap_or(&connector.host))
    }
}
