//! The `[cluster]` table.

use url::Url;

use crate::diagnostic::Diagnostic;
use crate::file::{self, Peer};
use crate::source::Source;
use waypost_model::zone::Zone;

pub const PEERS_MAX: usize = 7;

#[derive(Clone)]
pub struct Cluster {
    pub node_id: String,
    pub password: String,
    pub previous_password: String,
    pub previous_password_valid_until: u64,
    /// Includes this node. Each address is a URL origin, with no trailing slash.
    pub peers: Vec<Peer>,
}

pub(super) fn validate_table(
    source: &Source<'_>,
    table: file::Cluster,
    zone: &mut Zone,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Option<Cluster>, Diagnostic> {
    let node_id = table.node_id;
    let required = [
        ("cluster.node_id", node_id.is_empty()),
        ("cluster.password", table.password.is_empty()),
        ("cluster.peers", table.peers.is_empty()),
    ];
    if required.iter().all(|&(_, missing)| missing) {
        return Ok(None);
    }
    if let Some((key, _)) = required.iter().find(|&&(_, missing)| missing) {
        return Err(
            source.build_diagnostic(key, "missing: [cluster] needs node_id, password and peers")
        );
    }
    if table.peers.len() > PEERS_MAX {
        return Err(source.build_diagnostic(
            "cluster.peers",
            format!("a cluster has at most {PEERS_MAX} nodes"),
        ));
    }

    let mut peers: Vec<Peer> = Vec::new();
    for (index, peer) in table.peers.iter().enumerate() {
        let build_peer_diagnostic = |field: &str, message: String| {
            source.build_diagnostic(&format!("cluster.peers.{index}.{field}"), message)
        };
        let node_id = peer.node_id.clone();
        if node_id.is_empty() || !node_id.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(build_peer_diagnostic(
                "node_id",
                "expected a name such as \"proxy-001\"".into(),
            ));
        }
        let url = parse_origin(&peer.address).ok_or_else(|| {
            build_peer_diagnostic(
                "address",
                "expected https://HOST or https://HOST:PORT".into(),
            )
        })?;
        let address = url.origin().ascii_serialization();
        if peers.iter().any(|other| other.node_id == node_id) {
            return Err(build_peer_diagnostic(
                "node_id",
                format!("{node_id} is listed twice"),
            ));
        }
        if peers.iter().any(|other| other.address == address) {
            return Err(build_peer_diagnostic(
                "address",
                format!("{address} is listed twice"),
            ));
        }
        if !zone.reserve_host(url.host_str().unwrap_or_default()) {
            let cause = format!(
                "{address} is not one label under the zone, so no node serves that name automatically"
            );
            warnings.push(build_peer_diagnostic("address", cause));
        }
        peers.push(Peer { node_id, address });
    }
    if !peers.iter().any(|peer| peer.node_id == node_id) {
        return Err(source.build_diagnostic(
            "cluster.peers",
            format!("must list this node, {node_id:?}, too"),
        ));
    }
    Ok(Some(Cluster {
        node_id,
        password: check_password(source, "cluster.password", &table.password)?,
        previous_password: check_password(
            source,
            "cluster.previous_password",
            &table.previous_password,
        )?,
        previous_password_valid_until: table.previous_password_valid_until,
        peers,
    }))
}

fn parse_origin(address: &str) -> Option<Url> {
    let mut url = Url::parse(address).ok()?;
    // /etc/hosts has no entry for a name with a trailing dot.
    if let Some(host) = url.host_str()?.strip_suffix('.').map(str::to_owned) {
        url.set_host(Some(&host)).ok()?;
    }
    let is_origin_only = url.as_str() == format!("{}/", url.origin().ascii_serialization());
    (url.scheme() == "https" && is_origin_only).then_some(url)
}

/// The password is sent in a header, which cannot hold a line break.
fn check_password(source: &Source<'_>, key: &str, password: &str) -> Result<String, Diagnostic> {
    if password.contains(char::is_control) {
        return Err(source.build_diagnostic(
            key,
            "must not contain a line break or other control character",
        ));
    }
    Ok(password.to_owned())
}
