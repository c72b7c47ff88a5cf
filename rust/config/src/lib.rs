//! A node's validated configuration. Types that hold a secret do not implement `Debug`.

mod cluster;
mod credentials;
mod diagnostic;
mod file;
mod local;
pub mod pages;
mod source;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;

pub use cluster::{Cluster, PEERS_MAX};
pub use diagnostic::Diagnostic;
pub use file::{Auth, Peer};
pub use local::{Local, Socket};

use self::file::File;
use self::source::Source;
use waypost_model::auto_proxy::{AutoProxy, Prefix};
use waypost_model::zone::Zone;

pub const DEFAULT_PATH: &str = "/etc/atlas/proxy-control.toml";
pub const PATH_VARIABLE: &str = "ATLAS_PROXY_CONTROL_CONFIG";
const DEFAULT_IMPORT_PATH: &str = "/var/lib/nginx/cluster-state.json";

#[derive(Clone)]
pub struct Config {
    pub zone: Zone,
    /// The names under which the API is served.
    pub control_names: Vec<String>,
    pub node_id: String,
    pub auth: Auth,
    /// `None` for a node that runs alone.
    pub cluster: Option<Cluster>,
    pub fullchain: Pem,
    pub private_key: Pem,
    pub cert_dir: PathBuf,
    /// The state file of the daemon that Waypost replaces.
    pub import_path: PathBuf,
    pub local: Local,
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone)]
pub enum Pem {
    Inline(String),
    File(PathBuf),
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let source = Source(text);
        let (file, mut warnings) = File::read(&source)?;
        let File {
            control,
            auto_proxy,
            auth,
            mut cluster,
            tls,
            waypost: mut local,
        } = file;

        let mut zone = check_zone(&source, &tls.wildcard_domain, &auto_proxy)?;
        let control_names = check_control_names(&source, &control, &mut zone)?;
        let auth = credentials::validate_table(&source, auth, &mut warnings)?;
        let import_path = cluster
            .state_path
            .take()
            .unwrap_or(DEFAULT_IMPORT_PATH.into());
        let cluster = cluster::validate_table(&source, cluster, &mut zone, &mut warnings)?;
        let others = [
            ("control.cert_dir", control.cert_dir.as_ref()),
            ("cluster.state_path", Some(&import_path)),
            ("tls.fullchain_file", tls.fullchain_file.as_ref()),
            ("tls.private_key_file", tls.private_key_file.as_ref()),
        ];
        local::validate_table(&source, &mut local, others)?;
        let cert_dir = control
            .cert_dir
            .unwrap_or_else(|| local.include_dir.join("tls"));
        Ok(Self {
            node_id: cluster
                .as_ref()
                .map_or("local", |cluster| &cluster.node_id)
                .to_owned(),
            fullchain: check_pem(&source, "fullchain", tls.fullchain_pem, tls.fullchain_file)?,
            private_key: check_pem(
                &source,
                "private_key",
                tls.private_key_pem,
                tls.private_key_file,
            )?,
            zone,
            control_names,
            auth,
            cluster,
            cert_dir,
            import_path,
            local,
            warnings,
        })
    }

    /// Returns the host under which peers list this node, if it is in the zone.
    pub fn get_local_peer_name(&self) -> Option<String> {
        let local_peer = self
            .cluster
            .as_ref()?
            .peers
            .iter()
            .find(|peer| peer.node_id == self.node_id)?;
        let host = waypost_model::name::parse_client_host(
            local_peer.address.strip_prefix("https://")?.as_bytes(),
        )?;
        self.zone
            .strip_zone(host.as_str().as_bytes())
            .is_some()
            .then(|| host.into_string())
    }

    /// Builds a diagnostic for `key` in the config `text`, for checks that need more than the text.
    pub fn build_diagnostic(text: &str, key: &str, message: impl Into<String>) -> Diagnostic {
        Source(text).build_diagnostic(key, message)
    }
}

fn check_zone(
    source: &Source<'_>,
    wildcard: &str,
    auto: &file::AutoProxy,
) -> Result<Zone, Diagnostic> {
    let key = "tls.wildcard_domain";
    let name = wildcard.strip_prefix("*.");
    let name = name
        .ok_or_else(|| source.build_diagnostic(key, "expected a name such as \"*.example.net\""))?;
    let name = source.parse_name(key, name)?;

    let prefixes: Option<Vec<_>> = auto
        .host_prefixes
        .iter()
        .map(|text| Prefix::parse(text))
        .collect();
    let prefixes = prefixes.ok_or_else(|| {
        let expected = "each prefix is like \"site-\" or \"*-vm-\", and ends in '-' or '_'";
        source.build_diagnostic("auto_proxy.host_prefixes", expected)
    })?;
    if prefixes.is_empty() {
        return Ok(Zone::new(&name, AutoProxy::default()));
    }
    let auto_proxy = AutoProxy::new(&auto.address_prefix, prefixes).ok_or_else(|| {
        let expected = "expected the first groups of an IPv6 address, such as \"fdaa:2a\"";
        source.build_diagnostic("auto_proxy.address_prefix", expected)
    })?;
    Ok(Zone::new(&name, auto_proxy))
}

fn check_control_names(
    source: &Source<'_>,
    control: &file::Control,
    zone: &mut Zone,
) -> Result<Vec<String>, Diagnostic> {
    let mut names = Vec::new();
    let given = [
        ("control.domain", &control.domain),
        ("control.node_domain", &control.node_domain),
    ];
    for (key, text) in given.into_iter().filter(|(_, text)| !text.is_empty()) {
        let name = source.parse_name(key, text)?.into_string();
        if !zone.reserve_host(&name) {
            let message = format!("{name} is not one label under the zone {}", zone.name());
            return Err(source.build_diagnostic(key, message));
        }
        names.push(name);
    }
    names.dedup();
    Ok(names)
}

fn check_pem(
    source: &Source<'_>,
    stem: &str,
    pem: String,
    file: Option<PathBuf>,
) -> Result<Pem, Diagnostic> {
    let (pem_key, file_key) = (format!("tls.{stem}_pem"), format!("tls.{stem}_file"));
    match (pem.is_empty(), file) {
        (false, None) if pem.contains("-----BEGIN ") => Ok(Pem::Inline(pem)),
        (false, None) => Err(source.build_diagnostic(
            &pem_key,
            format!("expected PEM text; a path goes in {file_key}"),
        )),
        (false, Some(_)) => {
            Err(source.build_diagnostic(&file_key, format!("give this or {pem_key}, not both")))
        }
        (true, None) => {
            Err(source.build_diagnostic(&pem_key, format!("missing: give this or {file_key}")))
        }
        (true, Some(path)) => Ok(Pem::File(path)),
    }
}

pub fn read_config(path: &Path) -> anyhow::Result<Config> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Config::parse(&text).with_context(|| path.display().to_string())
}
