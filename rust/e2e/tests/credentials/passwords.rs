//! Password authentication, rotation and brute-force attempts.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Instant, UNIX_EPOCH};

use serde_json::json;
use waypost_e2e::{Cluster, Node, Origin, Response, TIMEOUT, format_site_host, wait_until};

use crate::support::*;

fn set_hash(node: &Node, key: &str, password: &str, cost: u32) -> String {
    let hash = bcrypt::hash(password, cost).unwrap();
    node.set_config_value("auth", key, json!(hash));
    hash
}

#[test]
fn only_the_exact_password_with_the_bearer_scheme_is_accepted() {
    let cluster = Cluster::start(1);
    let (node, password) = (&cluster.nodes[0], &cluster.nodes[0].password);
    let build_request = || node.api_request("GET", "/v1/sites");
    Response::fetch(build_request()).expect(401);
    for (header, status) in [
        (format!("bEARER {password}"), 200),
        (format!("Basic {password}"), 401),
        (password.clone(), 401),
        ("Bearer ".into(), 401),
    ] {
        Response::fetch(build_request().header("Authorization", header)).expect(status);
    }
    assert_unauthorized(node, &format!("{password}x"), "the password is wrong");
    assert_secret_not_exposed(node, password);
}

#[test]
fn after_a_rotation_the_old_password_works_until_it_expires() {
    let cluster = Cluster::start(1);
    let (node, old, new) = (
        &cluster.nodes[0],
        &cluster.nodes[0].password,
        "the-new-password",
    );
    let hashes = [
        set_hash(node, "password_hash", new, 4),
        set_hash(node, "previous_password_hash", old, 4),
    ];
    let allow_for = |seconds| {
        let end = UNIX_EPOCH.elapsed().unwrap().as_secs() + seconds;
        node.set_config_value("auth", "previous_password_valid_until", end);
        node.reload();
    };
    allow_for(3600);
    assert_eq!(
        [get_auth_status(node, old), get_auth_status(node, new)],
        [200, 200]
    );
    allow_for(2);
    wait_until("the old password to expire", || {
        get_auth_status(node, old) == 401
    });
    assert_eq!(get_auth_status(node, new), 200);
    for secret in [old, new, &hashes[0], &hashes[1]] {
        assert_secret_not_exposed(node, secret);
    }
}

#[test]
fn a_flood_of_guesses_blocks_neither_traffic_nor_the_correct_password() {
    const GUESSING_THREAD_COUNT: usize = 100;
    let (cluster, origin) = (Cluster::with_workers(1, 1), Origin::start("shop"));
    let (node, password) = (&cluster.nodes[0], "not-the-cluster-password");
    node.set_site("shop", origin.address).expect(200);
    // This password is not in the config, so the node must run bcrypt for each guess.
    set_hash(node, "password_hash", password, 12);
    node.reload();

    let (done, sent, rejected) = (
        AtomicBool::new(false),
        AtomicUsize::new(0),
        AtomicUsize::new(0),
    );
    let deadline = Instant::now() + TIMEOUT * 2;
    let send_guesses = || {
        while !done.load(Relaxed) && Instant::now() < deadline {
            let status = get_auth_status(node, &format!("guess-{}", sent.fetch_add(1, Relaxed)));
            assert!(matches!(status, 401 | 503), "{status}");
            rejected.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        (0..GUESSING_THREAD_COUNT).for_each(|_| drop(scope.spawn(send_guesses)));
        wait_until("the flood", || {
            sent.load(Relaxed) >= GUESSING_THREAD_COUNT && rejected.load(Relaxed) > 0
        });
        // If hashing ran on the only worker's event loop, each request would wait for a hash.
        wait_until("site requests to complete faster than hashes", || {
            let before = rejected.load(Relaxed);
            for _ in 0..20 {
                node.fetch_http(&format_site_host("shop"), "/").expect(200);
            }
            rejected.load(Relaxed) - before < 10
        });
        wait_until("the password to be accepted", || {
            let status = get_auth_status(node, password);
            assert_ne!(status, 401);
            status == 200
        });
        // With one hash for each guess, this would take minutes.
        let matched = rejected.load(Relaxed);
        wait_until("guesses to be rejected without hashing", || {
            rejected.load(Relaxed) > matched + 1000
        });
        done.store(true, Relaxed);
    });
    let mut calls = 0..300;
    wait_until("the password to be accepted without hashing", || {
        assert_eq!(get_auth_status(node, password), 200);
        calls.next().is_none()
    });
}
