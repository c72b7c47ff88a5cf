//! Compares the OpenAPI document with `openapi.json`, because clients are generated from it.

use std::{env, fs};

const SNAPSHOT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openapi.json");

#[test]
fn openapi_document_matches_the_snapshot() {
    let actual = format!("{:#}\n", waypost_api::build_openapi_document());
    if env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(SNAPSHOT_PATH, &actual).unwrap();
    }
    let expected = fs::read_to_string(SNAPSHOT_PATH).unwrap();
    let hint = "if the change is intended, run this test with UPDATE_SNAPSHOTS=1";
    for (index, (actual, expected)) in actual.lines().zip(expected.lines()).enumerate() {
        assert_eq!(actual, expected, "line {} differs; {hint}", index + 1);
    }
    assert_eq!(actual.len(), expected.len(), "the length differs; {hint}");
}
