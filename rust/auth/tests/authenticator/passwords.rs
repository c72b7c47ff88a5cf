//! The password, its rotation, and floods of wrong ones.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bcrypt::Version;
use tokio::task::JoinSet;
use waypost_auth::{AuthError, Authenticator};

use crate::support::*;

const WRONG: Option<AuthError> = Some(AuthError::WrongPassword);
const LOW_COST: u32 = 4;
/// Slow enough that hashing a whole flood would exceed the queue's ten-second timeout.
const HIGH_COST: u32 = 10;

fn create_node(password: &str, cost: u32) -> Node {
    let mut node = Node::new();
    node.settings.password_hash = bcrypt::hash(password, cost).unwrap();
    node
}

/// bcrypt runs on another thread, so a result on the first poll did not need it.
fn poll_once(authenticator: &Authenticator, value: &str) -> Poll<Option<AuthError>> {
    pin!(get_auth_error(authenticator, value)).poll(&mut Context::from_waker(Waker::noop()))
}

#[tokio::test]
async fn the_header_needs_the_bearer_scheme_in_any_case() {
    let node = create_node("a.b.c d", LOW_COST);
    let authenticator = node.start();
    for header in ["Bearer a.b.c d", "bearer a.b.c d", " BEARER   a.b.c d "] {
        let permissions = authenticator.authenticate(header.as_bytes()).await.unwrap();
        assert!(permissions.is_unrestricted());
        assert_eq!(
            (permissions.subject(), permissions.expires_at()),
            ("password", None)
        );
    }
    for header in [
        "",
        "Bearer",
        "Bearer  ",
        "a.b.c d",
        "Basic a.b.c d",
        "Bearera.b.c d",
    ] {
        assert_eq!(
            authenticator.authenticate(header.as_bytes()).await.err(),
            Some(AuthError::NoCredential)
        );
    }
}

#[tokio::test]
async fn every_bcrypt_version_in_use_is_accepted() {
    let mut node = Node::new();
    for version in [Version::TwoA, Version::TwoB, Version::TwoY] {
        let parts = bcrypt::hash_with_result("sécret", LOW_COST).unwrap();
        node.settings.password_hash = parts.format_for_version(version);
        assert_eq!(get_auth_error(&node.start(), "sécret").await, None);
    }
}

#[tokio::test]
async fn an_empty_or_malformed_hash_matches_nothing() {
    let mut node = Node::new();
    for hash in ["", "secret"] {
        node.settings.password_hash = hash.to_owned();
        assert_eq!(get_auth_error(&node.start(), "secret").await, WRONG);
    }
}

#[tokio::test]
async fn no_value_is_hashed_twice_and_none_after_a_match() {
    let node = create_node("right", LOW_COST);
    let authenticator = node.start();
    assert_eq!(poll_once(&authenticator, "wrong"), Poll::Pending);
    assert_eq!(get_auth_error(&authenticator, "wrong").await, WRONG);
    assert_eq!(poll_once(&authenticator, "wrong"), Poll::Ready(WRONG));

    assert_eq!(get_auth_error(&authenticator, "right").await, None);
    assert_eq!(poll_once(&authenticator, "right"), Poll::Ready(None));
    assert_eq!(poll_once(&authenticator, "never seen"), Poll::Ready(WRONG));
}

#[tokio::test]
async fn a_token_is_never_hashed() {
    let node = create_node("right", LOW_COST);
    let token = Signer::new("central:1").token();
    assert_eq!(
        poll_once(&node.start(), &token),
        Poll::Ready(Some(AuthError::NoKeySet))
    );
}

#[tokio::test]
async fn colliding_bcrypt_inputs_cannot_lock_out_the_password() {
    let long = "x".repeat(72);
    let node = create_node(&format!("{long}-right"), LOW_COST);
    let authenticator = node.start();
    assert_eq!(
        get_auth_error(&authenticator, &format!("{long}-other")).await,
        None
    );
    assert_eq!(
        get_auth_error(&authenticator, &format!("{long}-right")).await,
        None
    );
    assert_eq!(get_auth_error(&authenticator, &long[1..]).await, WRONG);

    let node = create_node("short", LOW_COST);
    let authenticator = node.start();
    assert_eq!(get_auth_error(&authenticator, "short\0short").await, WRONG);
    assert_eq!(get_auth_error(&authenticator, "short").await, None);
}

#[tokio::test]
async fn the_previous_password_works_until_it_expires() {
    let mut node = create_node("new", LOW_COST);
    node.settings.previous_password_hash = bcrypt::hash("old", LOW_COST).unwrap();
    assert_eq!(get_auth_error(&node.start(), "old").await, WRONG);

    let until = node.clock.get_unix_seconds() as u64 + 600;
    node.settings.previous_password_valid_until = until;
    let authenticator = node.start();
    assert_eq!(get_auth_error(&authenticator, "new").await, None);
    assert_eq!(
        authenticate(&authenticator, "old")
            .await
            .unwrap()
            .expires_at(),
        Some(until)
    );

    node.advance(600);
    assert_eq!(get_auth_error(&authenticator, "old").await, WRONG);
    assert_eq!(get_auth_error(&authenticator, "new").await, None);
}

#[tokio::test]
async fn a_candidate_password_is_matched_before_any_request() {
    let mut node = create_node("right", LOW_COST);
    node.settings.candidate_passwords = ["", "other", "right"].map(String::from).into();
    let authenticator = node.start();
    node.read_private_file("passwords").await;
    assert_eq!(poll_once(&authenticator, "right"), Poll::Ready(None));
    assert_eq!(poll_once(&authenticator, "other"), Poll::Ready(WRONG));
}

#[tokio::test]
async fn the_next_authenticator_loads_the_cached_match_unless_the_hash_changed() {
    let mut node = create_node("first", LOW_COST);
    std::fs::write(&node.settings.password_cache_file, "junk").unwrap();
    let authenticator = node.start();
    assert_eq!(get_auth_error(&authenticator, "first").await, None);
    let read_cache = || std::fs::read(&node.settings.password_cache_file).unwrap();
    wait_until("the cache file is replaced", async || {
        read_cache() != b"junk"
    })
    .await;
    assert!(
        !String::from_utf8(node.read_private_file("passwords").await)
            .unwrap()
            .contains("first")
    );

    // Each guess is new and the password is never sent, so only the cache file can give an
    // immediate result.
    let next = node.start();
    let mut guess = 0;
    wait_until("the cache file is read", async || {
        guess += 1;
        poll_once(&next, &guess.to_string()) == Poll::Ready(WRONG)
    })
    .await;
    assert_eq!(poll_once(&next, "first"), Poll::Ready(None));

    node.settings.password_hash = bcrypt::hash("second", LOW_COST).unwrap();
    let rotated = node.start();
    assert_eq!(get_auth_error(&rotated, "first").await, WRONG);
    assert_eq!(get_auth_error(&rotated, "second").await, None);
}

#[tokio::test]
async fn the_correct_password_is_accepted_during_a_flood_and_drains_the_queue() {
    let node = create_node("right", HIGH_COST);
    let authenticator = Arc::new(node.start());
    let mut flood = JoinSet::new();
    for guess in 0..3000 {
        let authenticator = authenticator.clone();
        flood.spawn(async move { get_auth_error(&authenticator, &format!("guess {guess}")).await });
    }
    let mut results = Vec::new();
    while !results.contains(&WRONG) {
        results.push(flood.join_next().await.unwrap().unwrap());
    }
    assert!(
        results.contains(&Some(AuthError::Busy)),
        "the queue has no bound"
    );

    assert_eq!(
        tokio::join!(
            get_auth_error(&authenticator, "right"),
            get_auth_error(&authenticator, "right")
        ),
        (None, None)
    );
    assert!(flood.join_all().await.iter().all(Option::is_some));
}

#[tokio::test]
async fn a_caller_waits_ten_seconds_at_most() {
    let node = create_node("right", LOW_COST);
    let authenticator = node.start();
    let mut request = pin!(get_auth_error(&authenticator, "right"));
    let mut context = Context::from_waker(Waker::noop());
    assert_eq!(request.as_mut().poll(&mut context), Poll::Pending);
    node.advance(11);
    assert_eq!(
        request.poll(&mut context),
        Poll::Ready(Some(AuthError::Busy))
    );
}
