//! A key server that rotates its keys and goes down.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use std::{io, thread};

use serde_json::json;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, Origin, format_site_host, wait_until};

use crate::signer::Signer;
use crate::support::*;

#[test]
fn a_new_key_is_accepted_on_first_use_and_the_replaced_key_is_rejected() {
    let (cluster, server, old) = start_cluster_with_key_server(1);
    let (node, new, used) = (&cluster.nodes[0], Signer::new("central:2"), old.token());
    assert_eq!(
        (get_auth_status(node, &used), server.count_fetches()),
        (200, 1)
    );

    server.publish(&[&new]);
    assert_eq!(
        (get_auth_status(node, &new.token()), server.count_fetches()),
        (200, 2)
    );
    assert_unauthorized(node, &used, "not in the key set");
}

#[test]
fn unknown_key_ids_cause_one_fetch_in_ten_seconds_across_workers() {
    let (cluster, server, _) = start_cluster_with_key_server(1);
    let (token, start) = (Signer::new("central:2").token(), Instant::now());
    for _ in 0..50 {
        assert_eq!(get_auth_status(&cluster.nodes[0], &token), 401);
    }
    let allowed = 1 + start.elapsed().as_secs() as usize / 10;
    assert!((1..=allowed).contains(&(server.count_fetches() - 1)));
}

#[test]
fn unknown_key_ids_with_an_unresponsive_key_server_block_no_other_request() {
    const UNKNOWN_KEY_COUNT: usize = 200;
    let (cluster, signer) = (Cluster::with_workers(1, 1), Signer::new("central:1"));
    let (node, origin) = (&cluster.nodes[0], Origin::start("shop"));
    node.set_site("shop", origin.address).expect(200);
    let (keys, has_responded) = (json!({"keys": [signer.jwk()]}), AtomicBool::new(false));
    let server = Origin::serve(
        "keys",
        "127.0.0.1:0",
        None,
        move |request, peer| match has_responded.swap(true, Relaxed) {
            false => peer.respond(request, 200, &[], &keys.to_string()),
            true => io::copy(peer.reader(), &mut io::sink()).map(drop),
        },
    );
    configure_key_server(node, &format!("http://{}/", server.address));
    assert_eq!(get_auth_status(node, &signer.token()), 200);

    let (signer, start) = (&signer, Instant::now());
    thread::scope(|scope| {
        for number in 0..UNKNOWN_KEY_COUNT {
            let token = signer.sign(
                json!({"alg": "EdDSA", "kid": format!("central:x{number}")}),
                json!({}),
            );
            scope.spawn(move || assert!(matches!(get_auth_status(node, &token), 401 | 503)));
        }
        wait_until("the fetch", || server.requests().len() > 1);
        node.fetch_http(&format_site_host("shop"), "/").expect(200);
        let uncached_token = signer.token_with(json!({"sub": "another"}));
        assert_eq!(get_auth_status(node, &uncached_token), 200);
        node.set_site("other", "-").expect(200);
    });
    assert!(server.requests().len() <= 2 + start.elapsed().as_secs() as usize / 10);
}

#[test]
fn the_last_valid_key_set_survives_an_outage_an_owner_crash_a_reload_and_a_restart() {
    let (cluster, server, signer) = start_cluster_with_key_server(1);
    // An API request may be in flight to the owner when it is killed.
    cluster.expect_errors(&[
        "exited on signal 9",
        "Connection reset by peer",
        "Connection refused",
        "Broken pipe",
    ]);
    let node = &cluster.nodes[0];
    let stored_path = node.state_dir.join("jwks.json");
    wait_until("the set to be stored", || stored_path.exists());
    drop(server);
    assert_unauthorized(
        node,
        &Signer::new("central:2").token(),
        "not in the key set",
    );
    node.wait_for_log("keeping the last good one");
    assert_eq!(get_auth_status(node, &signer.token()), 200);

    let kill_owner = || process::send_signal(node.get_owner_pid(), Signal::SIGKILL);
    let restart = || {
        node.kill();
        node.start();
    };
    for disrupt in [&kill_owner as &dyn Fn(), &|| node.reload(), &restart] {
        disrupt();
        node.wait_until_ready();
        assert_eq!(get_auth_status(node, &signer.token()), 200);
    }
}

#[test]
fn a_node_that_starts_without_its_key_server_accepts_the_password_and_later_tokens() {
    let (cluster, signer) = (Cluster::start(1), Signer::new("central:1"));
    cluster.expect_errors(&["cannot fetch the key set"]);
    let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
    configure_key_server(
        node,
        &format!("http://keys.localhost:{port}/?key=secret-in-the-url"),
    );
    node.wait_for_log("cannot fetch the key set, so tokens are refused");
    assert_eq!(get_auth_status(node, &node.password), 200);
    assert_secret_not_exposed(node, "secret-in-the-url");

    let _server = KeyServer::start(port, None, &[&signer]);
    assert_eq!(get_auth_status(node, &signer.token()), 200);
}

#[test]
fn an_https_key_server_must_have_a_matching_certificate() {
    let (cluster, signer) = (Cluster::start(1), Signer::new("central:1"));
    cluster.expect_errors(&["cannot fetch the key set"]);
    let (node, port) = (&cluster.nodes[0], cluster.allocate_port());
    let tls = cluster.build_zone_server_config();
    let _server = KeyServer::start(port, Some(tls), &[&signer]);

    configure_key_server(node, &format!("https://other.localhost:{port}/"));
    assert_unauthorized(node, &signer.token(), "no key set has been fetched");
    configure_key_server(
        node,
        &format!("https://{}:{port}/", format_site_host("keys")),
    );
    assert_eq!(get_auth_status(node, &signer.token()), 200);
}
