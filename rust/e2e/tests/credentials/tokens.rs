//! Token validation.

use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Response, format_site_host, wait_for, wait_until};

use crate::signer::{Signer, bad_claims};
use crate::support::*;

fn get_unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn each_bad_claim_gets_401_and_is_named_in_the_log() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    for (claim, values) in bad_claims().as_object().unwrap() {
        for value in values.as_array().unwrap() {
            let token = signer.token_with(json!({ claim: value }));
            assert_unauthorized(&cluster.nodes[0], &token, &format!("'s {claim} claim"));
        }
    }
}

#[test]
fn a_bad_header_key_signature_or_time_gets_401_with_its_reason_in_the_log() {
    let (cluster, server, signer) = start_cluster_with_key_server(1);
    let foreign = Signer::new("atlas:421:1");
    server.publish(&[&signer, &foreign]);
    let with_alg = |alg| signer.sign(json!({"alg": alg, "kid": "central:1"}), json!({}));
    let with_kid = |kid: Value| signer.sign(json!({"alg": "EdDSA", "kid": kid}), json!({}));
    let with_claims = |claims| signer.token_with(claims);
    for (token, reason) in [
        (with_alg("none"), "not EdDSA"),
        (with_alg("HS256"), "not EdDSA"),
        (with_kid(json!("central:2")), "not in the key set"),
        (with_kid(json!("central:rsa")), "not in the key set"),
        (with_kid(json!("central:\nforged line")), r#""central:\n"#),
        (with_kid(json!("central")), "no configured issuer"),
        (with_kid(json!(null)), "no configured issuer"),
        (
            foreign.token_with(json!({"iss": "atlas:421"})),
            "no configured issuer",
        ),
        (Signer::new("central:1").token(), "signature is wrong"),
        (with_claims(json!({"exp": get_unix_time()})), "expired"),
        (
            with_claims(json!({"iat": get_unix_time() + 300})),
            "in the future",
        ),
        (
            with_claims(json!({"nbf": get_unix_time() + 300})),
            "in the future",
        ),
    ] {
        assert_unauthorized(&cluster.nodes[0], &token, reason);
    }
}

#[test]
fn valid_tokens_are_accepted_at_every_api_address() {
    let (cluster, server, signer) = start_cluster_with_key_server(1);
    let (node, regional) = (&cluster.nodes[0], Signer::new("atlas:42:1"));
    server.publish(&[&signer, &regional]);
    let http1 = cluster.client_builder().http1_only().build().unwrap();
    let names: Vec<_> = (0..900).map(|number| format!("site{number}")).collect();
    let node_url = format!(
        "https://{}:{}/v1/sites",
        format_site_host(&node.node_id),
        node.https_port
    );
    for (scheme, token) in [
        ("Bearer", regional.token_with(json!({"iss": "atlas:42"}))),
        (
            "bearer",
            signer.token_with(json!({"exp": get_unix_time() + 300})),
        ),
        (
            "BEARER",
            signer.token_with(json!({"iat": get_unix_time() + 29, "nbf": get_unix_time() + 29})),
        ),
        (
            "Bearer",
            signer.token_with(json!({"iat": 0.5, "jti": "unknown claims pass"})),
        ),
        (
            "Bearer",
            signer.token_with(json!({"constraints": {"site": {"names": names}}})),
        ),
    ] {
        for request in [
            node.api_request("GET", "/v1/sites"),
            node.https_request("GET", &format_site_host("proxy"), "/v1/sites"),
            http1.get(&node_url),
        ] {
            Response::fetch(request.header("Authorization", format!("{scheme} {token}")))
                .expect(200);
        }
        assert_secret_not_exposed(node, &token);
    }
}

#[test]
fn a_token_in_use_stops_working_when_it_expires() {
    let (cluster, _server, signer) = start_cluster_with_key_server(1);
    let node = &cluster.nodes[0];
    let token = wait_for("a short-lived token to be accepted", || {
        let token = signer.token_with(json!({"exp": get_unix_time() + 2}));
        (get_auth_status(node, &token) == 200).then_some(token)
    });
    wait_until("the token to expire", || {
        get_auth_status(node, &token) != 200
    });
    assert_unauthorized(node, &token, "expired");
}

#[test]
fn a_node_without_a_key_set_rejects_every_token() {
    let (cluster, token) = (Cluster::start(1), Signer::new("central:1").token());
    assert_unauthorized(&cluster.nodes[0], &token, "no key set is configured");
}
