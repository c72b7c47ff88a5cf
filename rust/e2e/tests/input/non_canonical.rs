//! Non-canonical and malformed API requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;

use serde_json::{Value, json};
use waypost_e2e::{Cluster, Node, Response, format_site_host};

use crate::support::*;

/// Every write that has a JSON body, in canonical and in non-canonical form.
const WRITES: [[&str; 2]; 11] = [
    [
        r#"PUT /v1/sites {"erp": "::1", "xn--bcher-kva": "-"}"#,
        r#"PUT //v1/sites {" ERP.": " 0::0001 ", "Bücher\u00a0": "- "}"#,
    ],
    [
        r#"PUT /v1/domains {"a.example": "127.0.0.9"}"#,
        r#"PUT /v1/domains? {"A.Example.": "127.0.0.9\r", "a.example": "127.0.0.9"}"#,
    ],
    [
        r#"PUT /v1/connectors/pool {"addresses": [{"address": "localhost"}], "path_prefix": "/a%20b"}"#,
        r#"PUT /v1/connectors/Pool./ {"addresses": [{"address": " LocalHost."}], "path_prefix": " /a b/"}"#,
    ],
    [
        r#"PUT /v1/page-sets/pages {"pages": [{"code": 502, "connector": "files", "uri": "/%C3%BC"}]}"#,
        r#"PUT /v1/page-sets/PAGES/ {"pages": [{"code": 502, "connector": "Files ", "uri": "/ü "}]}"#,
    ],
    [
        r#"PUT /v1/applications/app {"rules": [{"path_prefix": "/", "connector": "pool"}]}"#,
        r#"PUT /v1/applications/%20App {"rules": [{"path_prefix": " / ", "connector": "POOL."}]}"#,
    ],
    [
        r#"PATCH /v1/sites/erp {"address": "application:app"}"#,
        r#"PATCH /v1/sites/ERP.%0D/ {"address": " application: App. "}"#,
    ],
    [
        r#"PATCH /v1/domains/xn--bcher-kva.example {"address": "[::1]:8443"}"#,
        r#"PATCH /v1/domains/Bücher.Example./ {"address": "[0:0::1]:8443\n"}"#,
    ],
    [
        "PUT /v1/certificates/xn--bcher-kva.example PAIR",
        "PUT /v1/certificates/B%C3%BCcher.example. PASTED",
    ],
    [
        r#"POST /v1/purge {"hosts": ["a.example"], "urls": ["https://xn--bcher-kva.example/a"]}"#,
        r#"POST /v1/purge/ {"hosts": [" A.example."], "urls": [" HTTPS://Bücher.example./a "]}"#,
    ],
    [
        r#"POST /v1/batch {"operations": [{"method": "PUT", "path": "/v1/connectors/files/objects/a",
            "body": "abcabc"}]}"#,
        r#"POST /v1/batch/ {"operations": [{"method": " put", "path": "/v1/connectors/Files/objects/a ",
            "body_base64": "YWJj\r\nYWJj\n"}]}"#,
    ],
    [
        r#"POST /v1/rollback {"generation": 2}"#,
        r#"POST /v1/rollback/ {"generation": 2}"#,
    ],
];

/// Splits `call` into its method and path, and its body.
fn split_request(call: &str) -> (&str, &str) {
    call.split_at(call.match_indices(' ').nth(1).unwrap().0)
}

fn build_writes() -> [[(&'static str, String); 2]; 11] {
    let pair = issue_certificate("xn--bcher-kva.example").to_string();
    let pasted = pair.replace(r"\n", r"\r\n  ");
    let fill_placeholders = |(line, body): (_, &str)| {
        (
            line,
            body.replace("PASTED", &pasted).replace(" PAIR", &pair),
        )
    };
    WRITES.map(|both| both.map(split_request).map(fill_placeholders))
}

fn start_cluster_with_storage() -> Cluster {
    let cluster = Cluster::with_workers(1, 1);
    let storage = json!({"type": "storage"});
    cluster.nodes[0]
        .call_api("PUT", "/v1/connectors/files", storage)
        .expect(200);
    cluster
}

/// Sends `body` chunked, with a BOM and CRLF, without `Content-Type`, and after `100 Continue`.
fn send_non_canonical(node: &Node, line: &str, body: &str) -> String {
    let headers = "Transfer-Encoding: chunked\r\nExpect: 100-continue\r\nConnection: close\r\n";
    let mut stream = connect_and_send(node.control_port, format_request_head(node, line, headers));
    let mut continue_response = [0; 25];
    stream.read_exact(&mut continue_response).unwrap();
    assert_eq!(
        &continue_response, b"HTTP/1.1 100 Continue\r\n\r\n",
        "{line}"
    );
    let body: Value = serde_json::from_str(body).unwrap();
    let text = format!("\u{feff}{body:#}\n").replace('\n', "\r\n");
    for chunk in text.as_bytes().chunks(7).chain([&[][..]]) {
        let size = format!("{:x}\r\n", chunk.len());
        stream
            .write_all(&[size.as_bytes(), chunk, b"\r\n"].concat())
            .unwrap();
    }
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{line}: {response}");
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[test]
fn every_non_canonical_write_gives_the_canonical_result() {
    let clusters = [start_cluster_with_storage(), start_cluster_with_storage()];
    let [canonical, non_canonical] = clusters.each_ref().map(|cluster| &cluster.nodes[0]);
    for [(line, body), (variant_line, variant_body)] in build_writes() {
        let response = send_api_request(canonical, line, body).expect(200).text;
        assert_eq!(
            send_non_canonical(non_canonical, variant_line, &variant_body),
            response
        );
        assert_eq!(
            non_canonical.get("/v1/export").text,
            canonical.get("/v1/export").text
        );
    }
}

#[test]
fn every_non_canonical_read_and_delete_gives_the_canonical_result() {
    let cluster = start_cluster_with_storage();
    let node = &cluster.nodes[0];
    for [(line, body), _] in build_writes().into_iter().take(10) {
        send_api_request(node, line, body).expect(200);
    }
    let named = [
        ("/v1/sites/erp", "//v1/sites/%20ERP./"),
        (
            "/v1/domains/xn--bcher-kva.example",
            "/v1/domains/Bücher.Example.",
        ),
        (
            "/v1/certificates/xn--bcher-kva.example",
            "/v1/certificates/BÜCHER.example/",
        ),
        ("/v1/applications/app", "/v1/applications/App/"),
        ("/v1/page-sets/pages", "/v1/page-sets/Pages."),
        (
            "/v1/connectors/files/objects/a",
            "/v1/connectors/FILES/objects/%61",
        ),
        ("/v1/connectors/pool", "/v1/connectors/Pool%20"),
    ];
    let others = [
        (
            "/v1/sites?prefix=er&limit=1",
            "/v1/sites/?prefix=+ER&limit=01+",
        ),
        ("/v1/connectors", "/v1/connectors/"),
        ("/v1/export", "/v1/export/?"),
        (
            "/v1/history?resource=/v1/sites/erp&brief=true",
            "/v1/history/?resource=/v1/sites/ERP./&brief=True",
        ),
    ];
    for (canonical, variant) in named.iter().chain(&others) {
        assert_eq!(node.get(variant).expect(200).text, node.get(canonical).text);
    }
    for variant in ["+ERP.", "Erp.Waypost.Localhost."] {
        let traffic = node
            .get(&format!("/v1/traffic/?host={variant}"))
            .expect(200);
        assert_eq!(traffic.json()["host"], format_site_host("erp"));
    }
    let watch = format_request_head(node, "GET /v1/watch/?since=+01&resource=/v1/sites/ERP.", "");
    let mut lines = BufReader::new(connect_and_send(node.control_port, watch)).lines();
    assert!(lines.any(|line| line.unwrap().starts_with(r#"data: {"generation":2,"#)));
    for (canonical, variant) in named {
        send_api_request(node, &format!("DELETE {variant}"), "").expect(204);
        node.get(canonical).expect(404);
    }
}

#[test]
fn a_malformed_request_is_rejected_with_its_cause() {
    let cluster = start_cluster_with_storage();
    let node = &cluster.nodes[0];
    for case in [
        "PUT /v1/sites \r\n => it is empty",
        r#"PATCH /v1/sites/a {"address": "::1",} => trailing comma"#,
        "PATCH /v1/sites/a {\n\u{a0}\"address\": \"::1\"} => non-breaking",
        r#"PATCH /v1/sites/a {"address": “::1”} => curly quotes"#,
        r#"PATCH /v1/sites/a {"Address": "::1"} => expected `address`"#,
        r#"PUT /v1/connectors/a {"addresses": [{"http_port": "80"}]} => expected a whole number"#,
        r#"PUT /v1/connectors/a {"addresses": [{"server_role": "Backup"}]} => `backup`"#,
        r#"PUT /v1/connectors/a {"addresses": ["::1"]} => expected an object"#,
        r#"PUT /v1/connectors/a {"tls_verify": "false"} => expected a boolean"#,
        r#"PUT /v1/connectors/a {"connection_timeout": "5"} => expected a number"#,
        r#"PUT /v1/connectors/a {"type": "storage", "host": ""} => the name is empty"#,
        r#"POST /v1/purge {"hosts": "a.example"} => expected a list"#,
        r#"POST /v1/purge {"urls": ["https://a.example/static/*"]} => wildcards"#,
        r#"POST /v1/purge {"urls": ["https://a.example/*.css"]} => wildcards"#,
        r#"POST /v1/purge {"urls": ["https://a.example/a?*"]} => wildcards"#,
        r#"POST /v1/rollback {"generation": "0"} => expected a whole number"#,
        "GET /v1/watch?since=1798891200  => only at 1",
        "GET /v1/history?limit=1,000  => a whole number",
        "GET /v1/traffic?since=5m  => a whole number",
    ] {
        let (call, cause) = case.split_once(" => ").unwrap();
        let (line, body) = split_request(call);
        assert_rejected(node, 422, cause, || send_api_request(node, line, body));
    }
    let utf16 = &b"\xff\xfe{\0}\0"[..];
    assert_rejected(node, 422, "UTF-8", || {
        send_api_request(node, "PUT /v1/sites", utf16)
    });
    for line in [
        "PATCH /v1/sites/a b",
        "patch /v1/sites/a",
        "GET /v1/sites/100%",
    ] {
        assert_rejected(node, 400, "percent-encode", || {
            Response::fetch_raw(node.control_port, format_request_head(node, line, ""))
        });
    }
}

#[test]
fn an_object_never_gets_a_form_content_type() {
    let cluster = start_cluster_with_storage();
    let node = &cluster.nodes[0];
    let put_object = |content_type: &str| {
        let request = node.api_request("PUT", "/v1/connectors/files/objects/A.HTML");
        let request = request.header("Content-Type", content_type);
        Response::fetch(request.bearer_auth(&node.password).body("Sorry"))
    };
    let stored = put_object("application/x-www-form-urlencoded; charset=UTF-8").json();
    assert_eq!(stored["content_type"], "text/html; charset=utf-8");
    assert_rejected(node, 422, "--data-binary", || {
        put_object("multipart/form-data; boundary=x")
    });
}

#[test]
fn expect_100_continue_gets_only_a_final_response_when_the_body_is_not_read() {
    let cluster = start_cluster_with_storage();
    let node = &cluster.nodes[0];
    let headers = "Expect: 100-continue\r\nContent-Length: 2000000\r\nConnection: close\r\n";
    for (line, status) in [
        ("PATCH /v1/sites/a", 413),
        ("PUT /v1/none", 404),
        ("DELETE /v1/sites/a", 204),
    ] {
        let mut stream =
            connect_and_send(node.control_port, format_request_head(node, line, headers));
        let mut response = vec![0; 1];
        stream.read_exact(&mut response).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_end(&mut response).unwrap();
        let response = String::from_utf8(response).unwrap();
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status}")),
            "{response}"
        );
        assert!(!response.contains("Continue"), "{response}");
    }
}
