//! Contacts peers and the key server as a node with this config would.

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use reqwest::StatusCode;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use waypost_api_types::peer_query::{PeerQuery, PeerResponse};
use waypost_config::Peer;
use waypost_node::setup::Setup;
use waypost_outbound::{self as outbound, HANDSHAKE_TIMEOUT};

use crate::transport_error::TransportErrorKind;

fn block_on_with_client<T>(
    setup: &Setup,
    operation: impl AsyncFnOnce(reqwest::Client) -> T,
) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(operation(outbound::build_client(setup.tls.clone())?));
    // A lookup that has timed out may still hold a thread.
    runtime.shutdown_background();
    Ok(result)
}

/// A peer's generation, or `None` if it has no data. An error includes a hint.
pub type GenerationResult = Result<Option<u64>>;

/// Queries each peer in `cluster.peers` except this node.
pub fn query_peers(setup: &Setup) -> Result<Vec<(&Peer, GenerationResult)>> {
    let listed = setup
        .config
        .cluster
        .iter()
        .flat_map(|cluster| &cluster.peers);
    let others = listed.filter(|peer| peer.node_id != setup.config.node_id);
    block_on_with_client(setup, async |client| {
        let client = &client;
        join_all(
            others.map(|peer| async move { (peer, query_generation(setup, client, peer).await) }),
        )
        .await
    })
}

/// For an error from sending a request to a peer.
fn choose_hint(error: &anyhow::Error) -> &'static str {
    let kind = match error.downcast_ref::<reqwest::Error>() {
        Some(error) => error.into(),
        None if error.is::<Elapsed>() => TransportErrorKind::Other,
        // The peer responded, but rejected every password.
        None => return "give every node the same one",
    };
    match kind {
        TransportErrorKind::Certificate => {
            "renew that node's certificate, or name its CA in waypost.extra_ca_file"
        }
        TransportErrorKind::Dns => "add the name to DNS or /etc/hosts, or correct cluster.peers",
        TransportErrorKind::Connect | TransportErrorKind::Other => {
            "start nginx there and open the port, or remove it from cluster.peers"
        }
    }
}

async fn query_generation(
    setup: &Setup,
    client: &reqwest::Client,
    peer: &Peer,
) -> GenerationResult {
    let (address, url) = (
        &peer.address,
        PeerQuery::Generation.build_url(&peer.address)?,
    );
    let response = outbound::send_peer_request(&setup.config, || client.get(&url)).await;
    let response = response
        .map_err(|error| anyhow!("{address}: {}; {}", error.root_cause(), choose_hint(&error)))?;
    match response.status() {
        StatusCode::OK => {}
        status if status.is_server_error() => {
            bail!("{address} returned {status}; run `waypost check` there")
        }
        status => bail!(
            "{address} returned {status}; it must run Waypost, with a [cluster] that lists it under this name"
        ),
    }
    let PeerResponse {
        node_id,
        body: generation,
    } = timeout(HANDSHAKE_TIMEOUT, response.json()).await??;
    ensure!(
        node_id == peer.node_id,
        "{address} is {node_id}; correct cluster.peers, or the name's address"
    );
    Ok(generation)
}

/// Counts the published keys of trusted issuers. An error includes a hint.
pub fn count_usable_keys(setup: &Setup) -> Result<usize> {
    let auth = &setup.config.auth;
    let count =
        async |client| waypost_auth::count_keys(&client, &auth.jwks_url, &auth.jwks_issuers).await;
    match block_on_with_client(setup, count)? {
        Err(cause) => bail!(
            "{cause}; bring the key server back, or correct auth.jwks_url. The last valid keys are cached for a day"
        ),
        Ok((0, _)) => bail!("it has no Ed25519 signing key, so tokens are rejected; publish one"),
        Ok((_, 0)) => bail!(
            "no key's id starts with a trusted issuer and a colon, so tokens are rejected; correct auth.jwks_issuers"
        ),
        Ok((_, usable)) => Ok(usable),
    }
}
