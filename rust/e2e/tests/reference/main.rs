//! The OpenAPI document and its reference page, tested with external tools.

mod operations;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Node, Response, get_repository_root};

/// Schemathesis generates addresses, so it may call only operations that store none that a node
/// would contact by itself. A new tag is excluded until it is listed here.
const FUZZED_TAGS: [&str; 8] = [
    "Health",
    "Sites",
    "Domains",
    "Connectors",
    "Applications",
    "Page sets",
    "Certificates",
    "Changes",
];
/// A node resolves and probes a connector's addresses. Without these operations, only storage
/// connectors exist.
const NEVER_FUZZED: [&str; 2] = ["put_connector", "batch"];

fn get_suite_path(name: &str) -> PathBuf {
    get_repository_root()
        .join("rust/e2e/tests/reference")
        .join(name)
}

fn build_tool_command(dir: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(get_repository_root().join(".ci/reference-tools"));
    command.args(arguments).current_dir(dir);
    command
}

fn format_url(node: &Node, path: &str) -> String {
    format!("http://127.0.0.1:{}{path}", node.control_port)
}

#[test]
fn schemathesis_finds_nothing_with_every_check_on() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let document = node.get("/docs/swagger.json").json();
    let get_operation_id =
        |path: &str, method: &str| document["paths"][path][method]["operationId"].clone();
    assert_eq!(
        [
            get_operation_id("/v1/connectors/{name}", "put"),
            get_operation_id("/v1/batch", "post")
        ],
        NEVER_FUZZED
    );
    for name in ["app-origin", "error-pages"] {
        let path = format!("/v1/connectors/{name}");
        node.call_api("PUT", &path, json!({"type": "storage"}))
            .expect(200);
    }
    assert_succeeds(
        build_tool_command(cluster.dir(), &["schemathesis", "--config-file"])
            .arg(get_suite_path("schemathesis.toml"))
            .arg("run")
            .args(NEVER_FUZZED.map(|id| format!("--exclude-operation-id={id}")))
            // A watch response never ends.
            .arg("--exclude-operation-id=watch")
            .args(["--seed=1", "--max-examples=60", "--continue-on-failure"])
            .args(FUZZED_TAGS.map(|tag| format!("--include-tag={tag}")))
            .arg(format!("--header=Authorization: Bearer {}", node.password))
            .arg(format_url(node, "/docs/swagger.json"))
            .env("SCHEMATHESIS_HOOKS", get_suite_path("hooks.py")),
    );
    let writes = node.get("/v1/sites").generation();
    assert!(writes > 200, "only {writes} writes were accepted");
    let stored = node.get("/v1/connectors").json();
    assert!(iter_entries(&stored).all(|(_, connector)| connector["type"] == "storage"));
}

#[test]
fn a_generated_client_drives_the_routes_and_parses_errors() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    assert_succeeds(
        build_tool_command(cluster.dir(), &["openapi-python-client", "generate"])
            .args(["--meta=none", "--fail-on-warning", "--config"])
            .arg(get_suite_path("generator.yml"))
            .args(["--output-path=waypost_client", "--url"])
            .arg(format_url(node, "/docs/swagger.json")),
    );
    assert_succeeds(
        build_tool_command(cluster.dir(), &["python"])
            .arg(get_suite_path("generated_client.py"))
            .args([&format_url(node, ""), &node.password])
            .env("PYTHONPATH", cluster.dir()),
    );
}

#[test]
fn the_page_needs_no_other_host_sends_a_request_and_does_not_store_the_credential() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("seen-in-the-browser", "::1").expect(200);
    assert_succeeds(
        build_tool_command(cluster.dir(), &["--chromium", "python"])
            .arg(get_suite_path("page.py"))
            .args([&format_url(node, ""), &node.password])
            .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("reference.png")),
    );
    assert!(
        !node.read_error_log().contains("scalar.js"),
        "{}",
        node.read_error_log()
    );
}

#[test]
fn every_form_of_the_page_sends_the_values_that_it_shows() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("kept", "::1").expect(200);
    assert_succeeds(
        build_tool_command(cluster.dir(), &["--chromium", "python"])
            .arg(get_suite_path("forms.py"))
            .args([&format_url(node, ""), &node.password])
            .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("reference-form.png")),
    );
    // Only the script's last request, with `dry_run` set to false, is a write.
    assert_eq!(node.get("/v1/sites").generation(), 2);
}

/// Returns whether `schema` has an example, or is composed of schemas that can have one.
fn has_example(schema: &Value) -> bool {
    let keys = ["examples", "enum", "$ref", "oneOf", "allOf", "properties"];
    keys.iter().any(|key| !schema[key].is_null())
        || ["items", "additionalProperties"]
            .iter()
            .any(|key| schema[key].is_object() && has_example(&schema[key]))
}

fn iter_entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

#[test]
fn the_document_has_the_names_that_clients_use_and_describes_every_field() {
    let cluster = Cluster::start(1);
    let request = cluster.nodes[0].api_request("GET", "/docs/swagger.json");
    let document = Response::fetch(request).expect(200).json();
    assert!(document["openapi"].as_str().unwrap().starts_with("3.1."));
    let (paths, components) = (&document["paths"], &document["components"]);
    assert_eq!(
        components["securitySchemes"]["BearerAuth"]["scheme"],
        "bearer"
    );
    for (path, tag) in ["/healthz", "/v1/sites", "/v1/domains"]
        .iter()
        .zip(FUZZED_TAGS)
    {
        assert_eq!(paths[path]["get"]["tags"][0], tag);
    }
    for (_, operation) in iter_entries(paths).flat_map(|(_, path)| iter_entries(path)) {
        assert!(operation["description"].is_string(), "{operation}");
        for parameter in operation["parameters"].as_array().into_iter().flatten() {
            assert!(parameter["description"].is_string(), "{parameter}");
            let is_exemplified = !parameter["example"].is_null()
                || has_example(&parameter["schema"])
                || parameter["schema"]["type"] == "boolean"
                || parameter["description"].to_string().contains("Example: `");
            assert!(is_exemplified, "{parameter}");
        }
    }
    for (name, schema) in iter_entries(&components["schemas"]) {
        for (field, schema) in iter_entries(&schema["properties"]) {
            let described = schema.to_string().contains("\"description\":");
            assert!(described && has_example(schema), "{name}.{field}: {schema}");
        }
    }
}

#[test]
fn the_python_scripts_are_formatted_and_pass_ruff() {
    assert_succeeds(&mut build_tool_command(
        &get_suite_path(""),
        &["ruff", "check"],
    ));
    assert_succeeds(&mut build_tool_command(
        &get_suite_path(""),
        &["ruff", "format", "--diff"],
    ));
}
