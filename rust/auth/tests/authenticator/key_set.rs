//! When keys are fetched, and when they expire.

use serde_json::json;
use waypost_auth::{AuthError, Authenticator};

use crate::support::*;

/// Triggers a fetch, if one is allowed, and waits for it to finish.
async fn request_missing_key(authenticator: &Authenticator) {
    let error = get_auth_error(authenticator, &Signer::new("central:missing").token()).await;
    assert_eq!(error, Some(AuthError::UnknownKey("central:missing".into())));
}

#[tokio::test]
async fn an_unknown_key_id_waits_for_a_fetch_at_most_once_in_ten_seconds() {
    let (authenticator, node, server, _) = start_with_published_key().await;
    let [second, third] = ["central:2", "central:3"].map(Signer::new);

    server.publish(&[&second]);
    let token = second.token();
    assert_eq!(
        tokio::join!(
            get_auth_error(&authenticator, &token),
            get_auth_error(&authenticator, &token)
        ),
        (None, None)
    );
    assert_eq!(server.fetch_count(), 2);

    server.publish(&[&third]);
    node.advance(7);
    assert!(
        get_auth_error(&authenticator, &third.token())
            .await
            .is_some()
    );
    assert_eq!(server.fetch_count(), 2);

    node.advance(3);
    assert_eq!(get_auth_error(&authenticator, &third.token()).await, None);
    assert_eq!(server.fetch_count(), 3);
}

#[tokio::test]
async fn a_revoked_key_stops_working_after_five_minutes_even_for_cached_tokens() {
    let (authenticator, node, server, signer) = start_with_published_key().await;
    let token = signer.token();
    server.publish(&[]);
    node.advance(290);
    assert_eq!(get_auth_error(&authenticator, &token).await, None);

    node.advance(10);
    let revoked = Some(AuthError::UnknownKey("central:1".into()));
    wait_until("the key is revoked", async || {
        get_auth_error(&authenticator, &token).await == revoked
    })
    .await;
}

#[tokio::test]
async fn replacing_a_key_under_the_same_id_invalidates_cached_tokens() {
    let (authenticator, _node, server, old) = start_with_published_key().await;
    let token = old.token();
    assert_eq!(get_auth_error(&authenticator, &token).await, None);

    let new = Signer::new("central:1");
    server.publish(&[&new]);
    request_missing_key(&authenticator).await;
    assert_eq!(
        get_auth_error(&authenticator, &token).await,
        Some(AuthError::WrongSignature)
    );
    assert_eq!(get_auth_error(&authenticator, &new.token()).await, None);
}

#[tokio::test]
async fn keys_of_other_kinds_are_skipped() {
    let (authenticator, node, server, signer) = start_with_published_key().await;
    let other = Signer::new("central:2");
    for (field, value, usable) in [
        ("use", "sig", true),
        ("use", "enc", false),
        ("kty", "RSA", false),
        ("crv", "X25519", false),
        ("x", "AAAA", false),
    ] {
        let mut key = other.jwk();
        key[field] = json!(value);
        server.set_reply(Reply::Response(
            200,
            json!({"keys": [key, signer.jwk()]}).to_string(),
        ));
        node.advance(10);
        request_missing_key(&authenticator).await;
        assert_eq!(
            get_auth_error(&authenticator, &other.token())
                .await
                .is_none(),
            usable,
            "{field} {value}"
        );
        assert_eq!(get_auth_error(&authenticator, &signer.token()).await, None);
    }
}

#[tokio::test]
async fn a_failed_or_malformed_fetch_keeps_the_last_valid_set() {
    let (authenticator, node, server, signer) = start_with_published_key().await;
    let empty_set = r#"{"keys": []}"#;
    let malformed = [
        "<html>",
        "{}",
        "[]",
        r#"{"keys": {}}"#,
        r#"{"keys": [1]}"#,
        r#"{"keys": ["#,
    ];
    let mut replies = Vec::from(malformed.map(|body| Reply::Response(200, body.into())));
    replies.extend([
        Reply::Response(500, empty_set.into()),
        Reply::Response(200, " ".repeat(1 << 20) + empty_set),
        Reply::Disconnect,
        Reply::Stall,
    ]);
    for reply in replies {
        let fetch_count = server.fetch_count();
        server.set_reply(reply);
        node.advance(10);
        request_missing_key(&authenticator).await;
        assert_eq!(server.fetch_count(), fetch_count + 1);
        assert_eq!(get_auth_error(&authenticator, &signer.token()).await, None);
    }
}

#[tokio::test]
async fn the_set_lasts_a_day_through_an_outage_and_a_restart() {
    let (authenticator, node, server, signer) = start_with_published_key().await;
    let token = signer.token();
    node.read_private_file("keys").await;
    drop(authenticator);
    server.set_reply(Reply::Disconnect);

    node.advance(24 * 3600 - 60);
    let authenticator = node.start();
    assert_eq!(get_auth_error(&authenticator, &token).await, None);

    node.advance(61);
    assert_eq!(
        get_auth_error(&authenticator, &token).await,
        Some(AuthError::KeySetUnavailable)
    );
    assert_eq!(
        get_auth_error(&node.start(), &token).await,
        Some(AuthError::KeySetUnavailable)
    );

    server.publish(&[&signer]);
    node.advance(10);
    assert_eq!(get_auth_error(&authenticator, &token).await, None);
}

#[tokio::test]
async fn a_set_cached_for_another_url_is_not_used() {
    let (_authenticator, mut node, server, signer) = start_with_published_key().await;
    node.read_private_file("keys").await;
    server.set_reply(Reply::Disconnect);
    node.settings.key_set.as_mut().unwrap().url += "?other";
    assert_eq!(
        get_auth_error(&node.start(), &signer.token()).await,
        Some(AuthError::KeySetUnavailable)
    );
}

#[tokio::test]
async fn dropping_the_authenticator_aborts_its_tasks() {
    let server = KeyServer::start(&[]).await;
    let runtime = tokio::runtime::Handle::current().metrics();
    let before = runtime.num_alive_tasks();
    let node = Node::with_key_server(&server);
    let authenticator = node.start();
    request_missing_key(&authenticator).await;
    assert!(runtime.num_alive_tasks() > before);

    drop(authenticator);
    wait_until("the tasks end", async || {
        runtime.num_alive_tasks() == before
    })
    .await;
}
