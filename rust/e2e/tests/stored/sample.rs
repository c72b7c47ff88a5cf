//! One of every kind of write, first into a snapshot and then into the log after it.

use std::fs;

use serde_json::{Value, json};
use waypost_e2e::{Node, Response, wait_until};

pub const ROUNDS: [&str; 2] = ["snapshot", "log"];

pub fn format_host(round: &str) -> String {
    format!("{round}.customer.test")
}

pub fn format_page(round: &str) -> String {
    format!("<h1>Grüße from the {round}</h1>")
}

fn put_object(node: &Node, connector: &str, path: &str, body: String) {
    let request = node.api_request("PUT", &format!("/v1/connectors/{connector}/objects/{path}"));
    Response::fetch(request.bearer_auth(&node.password).body(body)).expect(200);
}

fn write_one_of_each(node: &Node, round: &str) {
    let send_write = |method, path: String, body: Value| {
        let response = node.call_api(method, &format!("/v1/{path}"), body);
        assert!(matches!(response.status, 200 | 204), "{}", response.text);
        response.generation()
    };
    let (host, pool) = (format_host(round), format!("{round}-pool"));
    let addresses = json!([
        {"address": "127.0.0.1", "http_port": 8080, "weight": 3},
        {"address": "::1", "https_port": 8443, "server_role": "backup", "active": false},
    ]);
    let settings = json!({"addresses": addresses, "max_retries": 2, "connection_timeout": 0.5});
    send_write("PUT", format!("connectors/{pool}"), settings);
    send_write(
        "PUT",
        format!("connectors/{round}"),
        json!({"type": "storage"}),
    );
    put_object(node, round, "index.html", format_page(round));
    let pages = json!([{"code": 502, "connector": round, "uri": "/index.html"}]);
    send_write(
        "PUT",
        format!("page-sets/{round}"),
        json!({ "pages": pages }),
    );
    let rules = json!([
        {"path_prefix": "/", "connector": round},
        {"path_prefix": "/app/", "connector": pool, "cache": {"behavior": "override", "max_age": 5}},
    ]);
    let application = json!({"rules": rules, "page_set": round});
    send_write("PUT", format!("applications/{round}"), application);
    let issued = rcgen::generate_simple_self_signed([host.clone()]).unwrap();
    let pair = json!({"fullchain_pem": issued.cert.pem(), "private_key_pem": issued.signing_key.serialize_pem()});
    send_write("PUT", format!("certificates/{host}"), pair);
    let target = json!({"address": format!("application:{round}")});
    send_write("PATCH", format!("domains/{host}"), target);

    let sites = json!({
        "v4": "127.0.0.2", "v6": "[::1]:8080", "suspended": "-", "bücher": "127.0.0.3:81",
        "pooled": format!("connector:{pool}"), "gone": "127.0.0.4", round: "127.0.0.5",
    });
    send_write("PUT", "sites".into(), sites);
    let valid_generation = send_write("DELETE", "sites/gone".into(), Value::Null);
    let operations = json!([
        {"method": "PATCH", "path": "/v1/sites/v4", "body": {"address": "127.0.0.6"}},
        {"method": "DELETE", "path": format!("/v1/certificates/{host}")},
    ]);
    send_write("POST", "batch".into(), json!({ "operations": operations }));
    send_write(
        "POST",
        "rollback".into(),
        json!({ "generation": valid_generation }),
    );
    let purge = json!({"hosts": [host], "urls": [format!("https://{host}/app/a.css")]});
    send_write("POST", "purge".into(), purge);
}

pub fn store_samples(node: &Node) {
    write_one_of_each(node, ROUNDS[0]);
    // Enough log bytes to trigger a snapshot.
    let filler_bytes = 600 << 10;
    put_object(node, ROUNDS[0], "filler", " ".repeat(filler_bytes));
    wait_until("a snapshot", || {
        fs::metadata(node.state_dir.join("snapshot")).unwrap().len() > filler_bytes as u64
    });
    write_one_of_each(node, ROUNDS[1]);
}
