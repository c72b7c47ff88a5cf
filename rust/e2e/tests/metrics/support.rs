//! Reads counters. A request is counted just after its status is sent, so the assertions poll.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Instant;

use serde_json::{Map, Value, json};
use waypost_e2e::{Node, TIMEOUT, wait_until};

#[track_caller]
pub fn assert_converges_to<T: PartialEq + Debug>(expected: T, mut read: impl FnMut() -> T) {
    let deadline = Instant::now() + TIMEOUT / 3;
    wait_until("the counts", || {
        read() == expected || Instant::now() > deadline
    });
    assert_eq!(read(), expected);
}

pub fn sum_series(series: &Value) -> u64 {
    let counts = series.as_array().unwrap().iter();
    counts.map(|count| count.as_u64().unwrap()).sum()
}

/// Returns `/v1/traffic` with each series summed. Origins are keyed by port, or else as `direct`.
pub fn get_totals(node: &Node, query: &str) -> Value {
    let traffic = node.get(&format!("/v1/traffic{query}")).expect(200).json();
    let sum_each_series = |key: &str| -> Map<_, _> {
        let all = traffic[key].as_object().unwrap().iter();
        all.map(|(name, series)| (name.clone(), sum_series(series).into()))
            .collect()
    };
    let sum_origin = |origin: &Value| {
        let name = origin["port"].to_string().replace("null", "direct");
        (name, sum_series(&origin["requests"]).into())
    };
    let origins = traffic["origins"]
        .as_array()
        .unwrap()
        .iter()
        .map(sum_origin);
    json!({
        "statuses": sum_each_series("statuses"),
        "origins": origins.collect::<Map<_, _>>(),
        "cache": sum_each_series("cache"),
        "failovers": sum_series(&traffic["failovers"]),
        "error_pages": sum_series(&traffic["error_pages"]),
    })
}

/// A key that `expected` omits must be zero or empty.
#[track_caller]
pub fn assert_totals(node: &Node, query: &str, expected: Value) {
    let mut all =
        json!({"statuses": {}, "origins": {}, "cache": {}, "failovers": 0, "error_pages": 0});
    for (key, value) in expected.as_object().unwrap() {
        all[key] = value.clone();
    }
    assert_converges_to(all, || get_totals(node, query));
}

/// Returns each series of `/metrics`, without the prefix `waypost_`.
pub fn scrape_metrics(node: &Node) -> BTreeMap<String, f64> {
    let text = node.get("/metrics").expect(200).text;
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let parse_sample = |line: &str| {
        let line = line.strip_prefix("waypost_").unwrap();
        let (series, value) = line.rsplit_once(' ').unwrap();
        (series.to_owned(), value.parse().unwrap())
    };
    samples.map(parse_sample).collect()
}

#[track_caller]
pub fn assert_metrics(node: &Node, expected: &[(impl AsRef<str>, u64)]) {
    let expected = expected
        .iter()
        .map(|(series, value)| (series.as_ref(), Some(*value as f64)));
    let expected: Vec<_> = expected.collect();
    assert_converges_to(expected.clone(), || {
        let all = scrape_metrics(node);
        let found = expected
            .iter()
            .map(|&(series, _)| (series, all.get(series).copied()));
        found.collect()
    });
}

/// Builds a connector with a primary and a backup.
pub fn build_failover_connector(primary: u16, backup: u16) -> Value {
    json!({"transport_policy": "force_http", "addresses": [
        {"address": "127.0.0.1", "http_port": primary},
        {"address": "127.0.0.1", "http_port": backup, "server_role": "backup"},
    ]})
}
