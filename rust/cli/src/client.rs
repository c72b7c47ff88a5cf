//! The HTTP client for a node's API.

use std::io::Read;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use backon::{BackoffBuilder, BlockingRetryable, ExponentialBuilder};
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::{Body, RequestBuilder, Response};
use reqwest::header::{ETAG, HeaderValue, IF_MATCH};
use reqwest::{Certificate, Method, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use waypost_api_types::GENERATION_HEADER;
use waypost_api_types::error::ErrorBody;
use waypost_cluster::compute_size_allowance_ms;
use waypost_config::{Config, DEFAULT_PATH, PATH_VARIABLE};
use waypost_model::name::is_localhost;

use crate::api_error::ApiError;
use crate::exit::ExitStatus;
use crate::output::{escape_line, quote_for_shell, with_spinner};
use crate::transport_error::TransportErrorKind;

pub const URL_VARIABLE: &str = "ATLAS_PROXY_CONTROL_URL";
pub const TOKEN_VARIABLE: &str = "ATLAS_PROXY_CONTROL_TOKEN";
const CA_VARIABLE: &str = "ATLAS_PROXY_CONTROL_CA_FILE";
const DRY_RUN_QUERY: &str = "dry_run=true";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Applies to each read. A running node responds within 5 s, which is also the heartbeat interval
/// of a watch.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The slowest upload that succeeds, in bytes per millisecond, within `UPLOAD_TIMEOUT_MAX_MS`.
const UPLOAD_RATE_MIN: usize = 100;
const UPLOAD_TIMEOUT_MAX_MS: usize = 300_000;
const CONFLICT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_max_times(7);
const UNKNOWN_OUTCOME_HINT: &str = "The write may yet be applied; `waypost history` will show it";
const ENCODED_CHARS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/');

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The node's API [default: this machine's, from its config]
    #[arg(long, global = true, env = URL_VARIABLE, help_heading = "Connection")]
    url: Option<String>,
    /// The password or a token [default: the config's cluster.password]
    #[arg(long, global = true, env = TOKEN_VARIABLE, hide_env_values = true, help_heading = "Connection")]
    token: Option<String>,
    /// A CA certificate file to trust, instead of the system's
    #[arg(
        long,
        global = true,
        env = CA_VARIABLE,
        help_heading = "Connection"
    )]
    ca_file: Option<PathBuf>,
    /// This machine's config file
    #[arg(long, global = true, env = PATH_VARIABLE, default_value = DEFAULT_PATH, help_heading = "Connection")]
    config: PathBuf,
}

pub struct Client {
    http: reqwest::blocking::Client,
    url: String,
    token: String,
    /// `None` for the system's root certificates.
    roots: Option<Vec<Certificate>>,
    /// The flags that a suggested command needs, besides the environment, to reach the same node.
    pub flags: String,
}

pub struct ApiResponse(pub Response);

/// Percent-encodes `text` for a path or a query.
pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED_CHARS).to_string()
}

fn trim_to_option(value: Option<String>) -> Option<String> {
    value
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

fn make_missing_token_error() -> anyhow::Error {
    ExitStatus::Denied.with_message(format!("set {TOKEN_VARIABLE} to the password or a token"))
}

/// The node allows a large write extra time, and the timeout also includes the upload.
fn compute_timeout(body: &[u8]) -> Duration {
    let upload_ms = (body.len() / UPLOAD_RATE_MIN).min(UPLOAD_TIMEOUT_MAX_MS) as u64;
    TIMEOUT + Duration::from_millis(upload_ms + compute_size_allowance_ms(body.len()))
}

fn build_http_client(
    url: &Url,
    roots: Option<Vec<Certificate>>,
    timeout: Duration,
) -> Result<reqwest::blocking::Client> {
    let mut http = reqwest::blocking::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(timeout)
        .redirect(reqwest::redirect::Policy::none())
        // A reload may close an idle connection just as it is used.
        .pool_max_idle_per_host(0);
    // The C library may query DNS for the `.localhost` names that `waypost dev` prints.
    if let Some(host) = url.host_str().filter(|host| is_localhost(host)) {
        http = http.resolve(host, (Ipv4Addr::LOCALHOST, 0).into());
    }
    if url.scheme() == "http" {
        // Plain HTTP must work without root certificates, and a proxy must not see the token.
        http = http.tls_certs_only([]).no_proxy();
    } else if let Some(roots) = roots {
        http = http.tls_certs_only(roots);
    }
    Ok(http.build()?)
}

impl Options {
    pub fn connect(self) -> Result<Client> {
        let token = trim_to_option(self.token);
        let format_flag = |name: &str, variable, value: &str| match trim_to_option(
            std::env::var(variable).ok(),
        ) {
            Some(env_value) if env_value == value => String::new(),
            _ => format!(" --{name} {}", quote_for_shell(value)),
        };
        let Some(url) = trim_to_option(self.url) else {
            let config = waypost_config::read_config(&self.config).map_err(|error| {
                let hint = format!("set {URL_VARIABLE}, or run this as root on a node");
                ExitStatus::BadInput.with_message(format!("{hint}: {error:#}"))
            })?;
            let (mut client, path) = (
                Client::for_local_node(&config, token)?,
                self.config.to_string_lossy(),
            );
            if path != DEFAULT_PATH {
                client.flags = format_flag("config", PATH_VARIABLE, &path);
            }
            return Ok(client);
        };
        // The config's password is never sent to a user-supplied URL.
        let mut client = Client::new(
            &url,
            token.ok_or_else(make_missing_token_error)?,
            self.ca_file.as_deref(),
        )?;
        client.flags = format_flag("url", URL_VARIABLE, &url);
        client.flags.extend(
            self.ca_file
                .map(|path| format_flag("ca-file", CA_VARIABLE, &path.to_string_lossy())),
        );
        Ok(client)
    }
}

impl Client {
    /// A client for the node that `config` describes.
    pub fn for_local_node(config: &Config, token: Option<String>) -> Result<Self> {
        let cluster_password = config
            .cluster
            .as_ref()
            .map(|cluster| cluster.password.clone());
        let url = format!("http://127.0.0.1:{}", config.local.control_port);
        Self::new(
            &url,
            trim_to_option(token)
                .or(cluster_password)
                .ok_or_else(make_missing_token_error)?,
            None,
        )
    }

    /// A client for the local node's endpoints that need no credential.
    pub fn without_credential(config: &Config) -> Result<Self> {
        Self::for_local_node(config, Some("none".into()))
    }

    fn new(url: &str, token: String, ca_file: Option<&Path>) -> Result<Self> {
        let parsed = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let parsed = parsed.ok_or_else(|| {
            ExitStatus::BadInput.with_message(format!(
                "{URL_VARIABLE} is {url:?}; give a URL such as https://proxy.example.net or http://127.0.0.1:9000"
            ))
        })?;
        if token.contains(char::is_control) {
            bail!(ExitStatus::Denied.with_message(format!(
                "{TOKEN_VARIABLE} contains a line break; give it one line"
            )));
        }
        let read_roots = |path: &Path| {
            let read = || anyhow::Ok(Certificate::from_pem_bundle(&std::fs::read(path)?)?);
            read().with_context(|| format!("cannot use {}", path.display()))
        };
        let ca_file = ca_file.filter(|_| parsed.scheme() == "https");
        let roots = ca_file.map(read_roots).transpose()?;
        let url = parsed.as_str().trim_end_matches('/');
        Ok(Self {
            http: build_http_client(&parsed, roots.clone(), TIMEOUT)?,
            roots,
            url: url.strip_suffix("/v1").unwrap_or(url).into(),
            token,
            flags: String::new(),
        })
    }

    pub fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        request.bearer_auth(&self.token)
    }

    /// Builds a write request. With an `etag`, it fails with 412 if the resource has changed.
    pub fn build_write(
        &self,
        method: Method,
        path: &str,
        dry_run: bool,
        etag: Option<&HeaderValue>,
    ) -> RequestBuilder {
        let dry_run_path = dry_run.then(|| format!("{path}?{DRY_RUN_QUERY}"));
        let request = self.build_request(method, dry_run_path.as_deref().unwrap_or(path));
        etag.into_iter()
            .fold(request, |request, etag| request.header(IF_MATCH, etag))
    }

    pub fn send(&self, request: RequestBuilder) -> Result<ApiResponse> {
        let request = request.build()?;
        let is_write = !request.method().is_safe() && request.url().query() != Some(DRY_RUN_QUERY);
        // A request's own timeout would also limit the total time to read the response.
        let timeout = request.body().and_then(Body::as_bytes).map(compute_timeout);
        let http = match timeout {
            Some(timeout) => &build_http_client(request.url(), self.roots.clone(), timeout)?,
            None => &self.http,
        };
        let result = with_spinner(&format!("Waiting for {}", self.url), || {
            http.execute(request)
        });
        self.check_status(
            result.map_err(|error| self.describe_transport_error(error, is_write))?,
            is_write,
        )
    }

    pub fn check_status(&self, response: Response, is_write: bool) -> Result<ApiResponse> {
        let status = response.status();
        if status.is_success() || status == StatusCode::NOT_MODIFIED {
            return Ok(ApiResponse(response));
        }
        let body: Option<ErrorBody> = response.json().ok();
        let cause = body.as_ref().and_then(ErrorBody::get_cause);
        let message = match (status.as_u16(), cause) {
            (401, _) => format!(
                "the node rejected the credential; set {TOKEN_VARIABLE} to the password or a valid token"
            ),
            (403, _) => {
                "the credential lacks permission for this; use the password, or a token with a wider scope"
                    .into()
            }
            (503, Some(cause)) if is_write => format!("{}. {UNKNOWN_OUTCOME_HINT}", escape_line(cause)),
            (503, Some(cause)) => format!("{}; see `waypost status`", escape_line(cause)),
            (_, Some(cause)) => escape_line(cause).into(),
            (413, None) => "the request is over the node's limit; send less at a time".into(),
            (502..=504, None) => format!(
                "{} returned {status}; try again, or use another node",
                self.url
            ),
            (_, None) => bail!(
                "{} returned {status}, and is not Waypost's API; check {URL_VARIABLE}",
                self.url
            ),
        };
        let status = status.as_u16();
        bail!(ApiError {
            status,
            message,
            body
        })
    }

    fn describe_transport_error(&self, error: reqwest::Error, is_write: bool) -> anyhow::Error {
        let hint = match TransportErrorKind::from(&error) {
            TransportErrorKind::Certificate => {
                "give its CA with --ca-file, or use a name that its certificate has".into()
            }
            TransportErrorKind::Dns => format!("check the name in {URL_VARIABLE}"),
            TransportErrorKind::Connect => {
                format!("start nginx there, or set {URL_VARIABLE} to another node")
            }
            TransportErrorKind::Other => {
                let warning = if is_write {
                    format!(". {UNKNOWN_OUTCOME_HINT}")
                } else {
                    String::new()
                };
                format!("run `waypost check` there, or set {URL_VARIABLE} to another node{warning}")
            }
        };
        let cause = anyhow::Error::from(error).root_cause().to_string();
        ExitStatus::Unavailable
            .with_message(format!("no response from {}: {cause}; {hint}", self.url))
    }

    pub fn send_get(&self, path: &str) -> Result<ApiResponse> {
        self.send(self.build_request(Method::GET, path))
    }

    pub fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send_get(path)?.read_json()
    }
}

/// Appends the `parameters` that have a value to `path`.
pub fn append_query(path: &str, parameters: &[(&str, Option<String>)]) -> String {
    let format_parameter = |(key, value): &(&str, Option<String>)| {
        Some(format!("{key}={}", percent_encode(value.as_ref()?)))
    };
    format!(
        "{path}?{}",
        parameters.iter().filter_map(format_parameter).join("&")
    )
}

impl ApiResponse {
    pub fn get_etag(&self) -> Result<HeaderValue> {
        let etag = self.0.headers().get(ETAG).cloned();
        etag.context("the response has no ETag; check that no intermediate proxy removes it")
    }

    pub fn get_generation(&self) -> Result<u64> {
        let header = self.0.headers().get(GENERATION_HEADER);
        let generation = header.and_then(|value| value.to_str().ok()?.parse().ok());
        generation.with_context(|| {
            format!("the response has no generation, so it is not Waypost's; check {URL_VARIABLE}")
        })
    }

    /// Reads incrementally, so that the timeout applies to each read and not to the whole body.
    pub fn read_body(mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        let make_truncation_error =
            |_| ExitStatus::Unavailable.with_message("the response was truncated; try again");
        self.0
            .read_to_end(&mut body)
            .map_err(make_truncation_error)?;
        Ok(body)
    }

    pub fn read_json<T: DeserializeOwned>(self) -> Result<T> {
        parse_json(&self.read_body()?)
    }
}

pub fn parse_json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body)
        .with_context(|| format!("the response is not Waypost's; check {URL_VARIABLE}"))
}

/// Repeats `read_and_write` while a concurrent write makes its precondition fail with 412.
pub fn retry_on_conflict<T>(read_and_write: impl FnMut() -> Result<T>) -> Result<T> {
    let is_conflict = |error: &anyhow::Error| ApiError::get_status(error) == Some(412);
    // Full jitter spreads competing commands over the whole interval.
    let backoff = CONFLICT_BACKOFF
        .build()
        .map(|delay| delay.mul_f64(fastrand::f64()));
    match read_and_write.retry(backoff).sleep(std::thread::sleep).when(is_conflict).call() {
        Err(error) if is_conflict(&error) => Err(ExitStatus::Conflict.with_message(
            "concurrent writes conflicted with every attempt, so nothing was changed; try again when `waypost watch` shows fewer writes",
        )),
        result => result,
    }
}
