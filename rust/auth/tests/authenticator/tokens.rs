//! Token validation, and the permissions that a token grants.

use std::sync::Arc;

use serde_json::{Value, json};
use waypost_auth::AuthError;
use waypost_auth::Resource::{Domain, Site};

use crate::support::*;

#[tokio::test]
async fn the_error_for_an_invalid_claim_names_it() {
    let (authenticator, _node, _server, signer) = start_with_published_key().await;
    for (name, values) in bad_claims().as_object().unwrap() {
        for value in values.as_array().unwrap() {
            let error =
                get_auth_error(&authenticator, &signer.token_with(json!({name: value}))).await;
            let names_claim =
                matches!(error, Some(AuthError::Claim { claim, .. }) if claim == name);
            assert!(names_claim, "{name} = {value}: {error:?}");
        }
    }
}

#[tokio::test]
async fn skew_is_allowed_on_the_start_and_not_on_the_end() {
    let (authenticator, node, _server, signer) = start_with_published_key().await;
    for (claim, offset, expected) in [
        ("iat", 29.5, None),
        ("nbf", 29.5, None),
        ("iat", 35.0, Some(AuthError::NotYetValid)),
        ("nbf", 35.0, Some(AuthError::NotYetValid)),
        ("exp", 5.5, None),
        ("exp", 0.0, Some(AuthError::Expired)),
        ("exp", -1e12, Some(AuthError::Expired)),
    ] {
        let token = signer.token_with(json!({claim: node.clock.get_unix_seconds() + offset}));
        assert_eq!(
            get_auth_error(&authenticator, &token).await,
            expected,
            "{claim} {offset}"
        );
    }
}

#[tokio::test]
async fn only_a_published_key_of_the_named_issuer_can_sign() {
    let [central, regional, foreign] = ["central:1", "atlas:42:1", "atlas:421:1"].map(Signer::new);
    let server = KeyServer::start(&[&central, &regional, &foreign]).await;
    let node = Node::with_key_server(&server);
    let authenticator = node.start();
    let with_header = |header: Value| central.sign(header, json!({}));
    let valid_token = central.token();
    let (message, _) = valid_token.rsplit_once('.').unwrap();

    assert_eq!(
        get_auth_error(
            &authenticator,
            &regional.token_with(json!({"iss": "atlas:42"}))
        )
        .await,
        None
    );
    for (token, expected) in [
        (
            foreign.token(),
            AuthError::UnknownIssuer("atlas:421:1".into()),
        ),
        (
            with_header(json!({"alg": "EdDSA"})),
            AuthError::UnknownIssuer(String::new()),
        ),
        (
            Signer::new("central:2").token(),
            AuthError::UnknownKey("central:2".into()),
        ),
        (Signer::new("central:1").token(), AuthError::WrongSignature),
        (format!("{message}."), AuthError::WrongSignature),
        (format!("{valid_token}.more"), AuthError::Malformed),
        (
            with_header(json!({"alg": "none", "kid": "central:1"})),
            AuthError::Malformed,
        ),
        (
            with_header(json!({"alg": "HS256", "kid": "central:1"})),
            AuthError::Malformed,
        ),
        (
            with_header(json!({"alg": "EdDSA", "kid": "central:1", "crit": ["x"]})),
            AuthError::Malformed,
        ),
        (
            central.token_with(json!({"padding": "x".repeat(12 * 1024)})),
            AuthError::TooLong,
        ),
    ] {
        assert_eq!(get_auth_error(&authenticator, &token).await, Some(expected));
    }
}

#[tokio::test]
async fn scope_and_constraints_determine_the_permissions() {
    let (authenticator, _node, _server, signer) = start_with_published_key().await;
    let one_site = json!({"site": {"names": ["a"]}});
    // Full, wildcard, metrics, site scope, domain scope, site constrained, any site, any domain.
    for (scope, constraints, expected) in [
        ("*", json!(ABSENT), "11111011"),
        ("site:* *", json!({}), "11111011"),
        ("*", one_site.clone(), "01011101"),
        ("site:*", json!(ABSENT), "00010010"),
        ("site:* domain:*", json!(ABSENT), "00011011"),
        ("domain:*", one_site, "00001101"),
        ("metrics:read", json!(ABSENT), "00100000"),
    ] {
        let token = signer
            .token_with(json!({"scope": scope, "constraints": constraints, "sub": "password"}));
        let permissions = authenticate(&authenticator, &token).await.unwrap();
        let flags = [
            permissions.is_unrestricted(),
            permissions.has_wildcard_scope(),
            permissions.can_read_metrics(),
            permissions.has_scope(Site),
            permissions.has_scope(Domain),
            permissions.is_constrained(Site),
            permissions.permits(Site, "any"),
            permissions.permits(Domain, "any"),
        ];
        let digits = String::from_iter(flags.map(|flag| if flag { '1' } else { '0' }));
        assert_eq!(digits, expected, "{scope} {constraints}");
    }
}

#[tokio::test]
async fn a_name_must_be_listed_or_match_every_given_pattern() {
    let (authenticator, _node, _server, signer) = start_with_published_key().await;
    for (constraint, expected) in [
        (json!({"prefix": "a-"}), "a-z a-b"),
        (json!({"suffix": "-z"}), "a-z b-z A-z"),
        (json!({"prefix": "a-", "suffix": "-z"}), "a-z"),
        (json!({"names": ["shop"]}), "shop"),
        (
            json!({"names": ["shop"], "prefix": "a-", "suffix": "-z"}),
            "a-z shop",
        ),
    ] {
        let token = signer.token_with(json!({"constraints": {"domain": constraint}}));
        let permissions = authenticate(&authenticator, &token).await.unwrap();
        let mut names = vec!["a-z", "a-b", "b-z", "A-z", "shop", "Shop", "shops"];
        names.retain(|name| permissions.permits(Domain, name));
        assert_eq!(names.join(" "), expected, "{constraint}");
    }
}

#[tokio::test]
async fn a_cached_token_keeps_its_validity_period() {
    let (authenticator, node, _server, signer) = start_with_published_key().await;
    let now = node.clock.get_unix_seconds() as u64;
    let token = signer.token_with(json!({"nbf": now + 60, "exp": now + 100}));
    assert_eq!(
        get_auth_error(&authenticator, &token).await,
        Some(AuthError::NotYetValid)
    );

    node.advance(60);
    let permissions = authenticate(&authenticator, &token).await.unwrap();
    assert_eq!(
        (permissions.subject(), permissions.expires_at()),
        ("controller", Some(now + 100))
    );
    assert!(Arc::ptr_eq(
        &permissions,
        &authenticate(&authenticator, &token).await.unwrap()
    ));

    node.advance(40);
    assert_eq!(
        get_auth_error(&authenticator, &token).await,
        Some(AuthError::Expired)
    );
}

#[tokio::test]
async fn a_token_in_use_stays_cached_and_an_unused_one_is_evicted() {
    const CACHE_CAPACITY: usize = 2048;
    let (authenticator, _node, _server, signer) = start_with_published_key().await;
    let get_permissions = async |token: &str| authenticate(&authenticator, token).await.unwrap();
    let [used, unused] = ["used", "unused"].map(|name| signer.token_with(json!({"sub": name})));
    let used_permissions = get_permissions(&used).await;
    let unused_permissions = get_permissions(&unused).await;

    // Only a cache hit returns the same allocation.
    for number in 0..CACHE_CAPACITY {
        get_permissions(&signer.token_with(json!({"sub": number.to_string()}))).await;
        assert!(Arc::ptr_eq(
            &used_permissions,
            &get_permissions(&used).await
        ));
    }
    assert!(!Arc::ptr_eq(
        &unused_permissions,
        &get_permissions(&unused).await
    ));
}
