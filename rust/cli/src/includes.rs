//! nginx's config for one node, from the files in `nginx/`.

use std::fs;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::Path;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value, context};
use nix::sys::resource::{Resource, getrlimit};
use waypost_config::{Config, Local, Socket};
use waypost_nginx_config::{ACME_CHALLENGE_PATH, LOCATIONS, PRE_AUTHORIZE_PATH, roots};
use waypost_outbound::origin_tls::{ROOTS_DIRECTORY, list_root_files};

use crate::files::File;
use crate::pki;
use crate::runtime::Runtime;

macro_rules! include_nginx_file {
    ($name:literal) => {
        include_str!(concat!("../../../nginx/", $name))
    };
}

const OPEN_FILES_MAX: u64 = 131_072;

/// Values are inserted as text, and never evaluated as templates.
fn render_template(template: &str, values: &Value) -> Result<String> {
    let mut syntax = SyntaxConfig::builder();
    syntax
        .trim_blocks(true)
        .lstrip_blocks(true)
        .keep_trailing_newline(true);
    let mut environment = Environment::empty();
    environment.set_syntax(syntax.build()?);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    Ok(environment.render_str(template, values.clone())?)
}

fn format_path(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

/// The directives that name the CAs trusted for origins.
fn format_origin_roots(local: &Local) -> String {
    let files = list_root_files(local.extra_ca_file.as_deref()).into_iter();
    [("VerifyCAPath", ROOTS_DIRECTORY.to_owned())]
        .into_iter()
        .chain(files.map(|file| ("VerifyCAFile", format_path(file))))
        .map(|(command, path)| format!("proxy_ssl_conf_command {command} \"{path}\";\n"))
        .collect()
}

/// A validated config holds nothing that nginx would misread.
fn collect_template_values(config: &Config) -> Value {
    let local = &config.local;
    let list_addresses = |port: NonZeroU16| -> Value {
        (local
            .listen
            .iter()
            .map(|&ip| SocketAddr::new(ip, port.get()).to_string()))
        .collect()
    };
    let format_socket = |socket| format_path(local.get_socket_path(socket));
    // Peers reach a node under the name that they list, whatever its control names are.
    let mut control_names = config.control_names.clone();
    control_names.extend(
        config
            .get_local_peer_name()
            .filter(|name| !config.control_names.contains(name)),
    );
    if control_names.is_empty() {
        control_names.push("no-name.invalid".into());
    }
    let locations: Value = (LOCATIONS.iter())
        .filter(|location| location.include.is_some() || !location.directives.is_empty())
        .map(|location| {
            let directives: Value = location.directives.iter().copied().collect();
            context! { name => location.name, include => location.include.unwrap_or_default(), directives }
        })
        .collect();
    context! {
        locations,
        zone => config.zone.name(),
        control_names => control_names.join(" "),
        own_tls_names => local.external_tls_names.join(" "),
        http_addresses => list_addresses(local.http_port),
        https_addresses => list_addresses(local.https_port),
        https_port => local.https_port.get(),
        control_port => local.control_port.get(),
        accept_proxy_protocol => local.accept_proxy_protocol,
        include_dir => format_path(&local.include_dir),
        state_dir => format_path(&local.state_dir),
        run_dir => format_path(&local.run_dir),
        cache_dir => format_path(&local.cache_dir),
        cache_size_mb => local.cache_size_mb.get(),
        acme_dir => format_path(&local.acme_dir),
        cert_dir => format_path(&config.cert_dir),
        access_log => format_path(&local.access_log),
        origin_roots => format_origin_roots(local),
        cache_fill_socket => format_socket(Socket::CacheFill),
        zone_socket => format_socket(Socket::Zone),
        domains_socket => format_socket(Socket::Domains),
        own_tls_socket => format_socket(Socket::ExternalTls),
        links_socket => format_socket(Socket::PeerConnections),
        relay_socket => format_socket(Socket::Relay("$pid")),
        proxy_protocol_socket => format_socket(Socket::ProxyProtocol),
        traffic_root => roots::TRAFFIC,
        api_root => roots::API,
        cache_fill_root => roots::CACHE_FILL,
        acme_challenge_path => ACME_CHALLENGE_PATH,
        pre_authorize_path => PRE_AUTHORIZE_PATH,
    }
}

/// The certificate and include files.
pub fn render_files(config: &Config) -> Result<Vec<File>> {
    let (local, values) = (&config.local, collect_template_values(config));
    // Not a template, so that it can also be included from the source tree.
    let http = include_nginx_file!("http.conf").replace(
        "balancer_keepalive 256",
        &format!("balancer_keepalive {}", local.origin_pool),
    );
    let include = |name, contents: &str| File::public(local.include_dir.join(name), contents);
    let include_rendered =
        |name, template| anyhow::Ok(include(name, &render_template(template, &values)?));
    let placeholder = config.cert_dir.join("placeholder.pem");
    let placeholder_pem =
        fs::read_to_string(&placeholder).or_else(|_| pki::generate_placeholder())?;
    let certificate = crate::certificate::check_zone_certificate(config)?;
    Ok(vec![
        File::public(
            config.cert_dir.join("fullchain.pem"),
            certificate.fullchain_pem,
        ),
        File::private(
            config.cert_dir.join("private-key.pem"),
            certificate.private_key_pem,
        ),
        File::private(placeholder, placeholder_pem),
        include("http.conf", &http),
        include("proxy.conf", include_nginx_file!("proxy.conf")),
        include("filtered.conf", include_nginx_file!("filtered.conf")),
        include("api.conf", include_nginx_file!("api.conf")),
        include("tls.conf", include_nginx_file!("tls.conf")),
        include(
            "zone-headers.conf",
            include_nginx_file!("zone-headers.conf"),
        ),
        include_rendered("cache.conf", include_nginx_file!("cache.conf.in"))?,
        include_rendered("connectors.conf", include_nginx_file!("connectors.conf.in"))?,
        include_rendered("servers.conf", include_nginx_file!("servers.conf.in"))?,
        include_rendered("stream.conf", include_nginx_file!("stream.conf.in"))?,
    ])
}

/// What an nginx that runs only Waypost needs beyond the config file.
pub struct Standalone<'a> {
    pub config_file: &'a Path,
    pub pid_file: &'a Path,
    pub error_log: &'a Path,
    pub temp_dir: &'a Path,
    pub workers: &'a str,
    /// Only a master that runs as root can name one.
    pub user: Option<&'a str>,
}

impl Standalone<'_> {
    pub fn render(&self, config: &Config, runtime: &Runtime) -> Result<String> {
        let open_files = getrlimit(Resource::RLIMIT_NOFILE)?.1.min(OPEN_FILES_MAX);
        let user = self
            .user
            .map(|user| format!("\nuser {user};"))
            .unwrap_or_default();
        let values = context! {
            preamble => format!("{}{user}", runtime.modules),
            workers => self.workers,
            open_files,
            // The rest are for files, and for the relay's side of passthrough connections.
            connections => (open_files / 2).min(16_384),
            pid_file => format_path(self.pid_file),
            error_log => format_path(self.error_log),
            temp_dir => format_path(self.temp_dir),
            config => format_path(self.config_file),
            include_dir => format_path(&config.local.include_dir),
            lua_dir => format_path(&runtime.lua_dir),
            lua_path => runtime.lua_path.as_str(),
            library_dir => format_path(&runtime.library_dir),
        };
        render_template(include_nginx_file!("nginx.conf.in"), &values)
    }
}
