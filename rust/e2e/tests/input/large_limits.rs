//! The limits that take seconds or gigabytes to reach, at the boundary and far beyond it. Site
//! traffic runs throughout, and the worker's peak memory is checked.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use waypost_e2e::{Node, Response, process};

use crate::support::*;

const PEAK_MIB_MAX: u64 = 1536;
const BATCH: &str = "POST /v1/batch";
const REPLACE: &str = "PUT /v1/domains";

/// Serializes these tests, since two at once would need twice the memory.
static SERIAL_LOCK: Mutex<()> = Mutex::new(());

fn run_with_traffic(scenario: impl FnOnce(&Node) + Send) {
    let _guard = SERIAL_LOCK.lock();
    let (cluster, _origin) = start_node_with_site();
    let node = &cluster.nodes[0];
    let worker = node.get_owner_pid();
    thread::scope(|scope| {
        let scenario = scope.spawn(|| scenario(node));
        while !scenario.is_finished() {
            assert_serves(node);
            thread::sleep(Duration::from_millis(20));
        }
    });
    let peak_mib = process::read_status_field(worker, "VmHWM") >> 10;
    println!("the worker's memory peaked at {peak_mib} MiB");
    assert!(peak_mib <= PEAK_MIB_MAX);
}

fn send_timed(node: &Node, line: &str, body: impl Into<Vec<u8>>) -> Response {
    let (body, start) = (body.into(), Instant::now());
    let (kib, response) = (body.len() >> 10, send_api_request(node, line, body));
    println!(
        "{line} with {kib} KiB: {} in {:.1?}",
        response.status,
        start.elapsed()
    );
    response
}

fn format_operation(method: &str, path: &str, body: &str) -> String {
    format!(r#"{{"method":"{method}","path":"{path}","body":{body}}}"#)
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn there_are_at_most_two_million_routes() {
    run_with_traffic(|node| {
        let limit = "2000000 routes";
        // With the fixture's site, the first count exceeds the limit by one.
        for count in [2_000_000, 11_000_000] {
            assert_rejected(node, 422, limit, || {
                send_timed(node, REPLACE, build_domains(count))
            });
        }
        send_timed(node, REPLACE, build_domains(1_999_999)).expect(200);
        assert_rejected(node, 422, limit, || node.set_site("one-more", "-"));
        node.set_domain("7.test", "::2").expect(200);
        send_api_request(node, "DELETE /v1/domains/7.test", "").expect(204);
        node.set_site("one-more", "-").expect(200);
    });
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn a_map_or_a_batch_may_have_256_mib() {
    run_with_traffic(|node| {
        let delete = build_batch(1, |_| format_operation("DELETE", "/v1/sites/a", "null"));
        send_timed(node, BATCH, pad_json(&delete, 256 * MIB)).expect(200);
        let label = "a".repeat(60);
        let format_entry = |n| format!(r#""{n:07}.{label}.{label}.{label}.{label}":"::1""#);
        let map = join_items("{", 1_000_000, format_entry, "}");
        send_timed(node, REPLACE, pad_json(&map, 256 * MIB)).expect(200);
    });
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn concurrent_large_bodies_are_loaded_into_memory_serially() {
    run_with_traffic(|node| {
        let body = &*pad_json(r#"{"a": 1}"#, 256 * MIB).leak();
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| send_api_request(node, REPLACE, body).expect(422));
            }
        });
    });
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn a_batch_has_at_most_100_000_operations() {
    run_with_traffic(|node| {
        let build_set_operation =
            |n| format_operation("PATCH", &format!("/v1/sites/s{n}"), r#"{"address":"-"}"#);
        send_timed(node, BATCH, build_batch(100_000, build_set_operation)).expect(200);
        for count in [100_001, 3_500_000] {
            assert_rejected(node, 422, "100000", || {
                send_timed(node, BATCH, build_batch(count, build_set_operation))
            });
        }
    });
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn there_are_at_most_10_000_connectors_applications_and_certificates() {
    run_with_traffic(|node| {
        let pool = r#"{"addresses":[{"address":"127.0.0.9"}]}"#;
        let application = r#"{"rules":[{"path_prefix":"/","connector":"n0"}]}"#;
        let pair = issue_certificate("*.customer.test").to_string();
        for (kind, suffix, body) in [
            ("connectors", "", pool),
            ("applications", "", application),
            ("certificates", ".customer.test", &pair),
        ] {
            let format_path = |n| format!("/v1/{kind}/n{n}{suffix}");
            let put_batch = |count| {
                send_timed(
                    node,
                    BATCH,
                    build_batch(count, |n| format_operation("PUT", &format_path(n), body)),
                )
            };
            let limit = format!("10000 {kind}");
            assert_rejected(node, 422, &limit, || put_batch(100_000));
            put_batch(10_000).expect(200);
            let put_one =
                |n| send_api_request(node, &format!("PUT {}", format_path(n)), body.to_owned());
            assert_rejected(node, 422, &limit, || put_one(10_000));
            put_one(9_999).expect(200);
        }
        // Each delete must check that no application references the connector.
        let delete = |n| format_operation("DELETE", &format!("/v1/connectors/n{}", n + 1), "null");
        send_timed(node, BATCH, build_batch(100_000, delete)).expect(200);
    });
}

#[test]
#[ignore = "takes gigabytes: run by `make soak`"]
fn a_batch_cannot_store_more_than_64_mib_of_objects() {
    run_with_traffic(|node| {
        send_api_request(node, "PUT /v1/connectors/files", r#"{"type": "storage"}"#).expect(200);
        let text = format!("\"{}\"", "x".repeat(MIB));
        let format_put =
            |n| format_operation("PUT", &format!("/v1/connectors/files/objects/{n}"), &text);
        assert_rejected(node, 422, "64 MiB", || {
            send_timed(node, BATCH, build_batch(255, format_put))
        });
        send_timed(node, BATCH, build_batch(64, format_put)).expect(200);
    });
}
