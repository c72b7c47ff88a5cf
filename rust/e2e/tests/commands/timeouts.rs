//! The timeouts of the API and of the command increase with the size of a write.

use std::io::{BufRead, BufReader, Read, Write, copy, sink};
use std::net::TcpListener;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::json;
use waypost_e2e::{Cluster, Node, Response, ZONE, build_waypost_command};

use crate::support::{CommandOutput, build_command};

#[test]
fn without_a_quorum_a_large_write_waits_for_its_size_allowance() {
    let cluster = Cluster::with_workers(3, 1);
    let node = &cluster.nodes[0];
    cluster.nodes[1..].iter().for_each(Node::kill);
    let body = format!("{{\"a\": \"-\"}}{}", " ".repeat(3 << 20));
    let request = node
        .api_request("PUT", "/v1/sites")
        .bearer_auth(&node.password);

    let started = Instant::now();
    Response::fetch(request.body(body)).expect(503);

    let elapsed = started.elapsed();
    assert!(elapsed >= Duration::from_secs(4 + 3), "{elapsed:?}");
}

/// Runs `diff` with an object of `object_bytes`, against a server that responds after `delay`.
fn diff_against_slow_server(object_bytes: usize, delay: Duration) -> CommandOutput {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut reader = BufReader::new(listener.accept().unwrap().0);
        let lines = reader.by_ref().lines().map(Result::unwrap);
        let body_bytes = lines
            .take_while(|line| !line.is_empty())
            .filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
            .last();
        copy(&mut reader.by_ref().take(body_bytes.unwrap()), &mut sink()).unwrap();
        thread::sleep(delay);
        let body = json!({"dry_run": true, "generation": 7, "changes": []});
        write!(reader.get_mut(), "HTTP/1.0 200 OK\r\n\r\n{body}").ok();
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let state = json!({"objects": {"pages/a": {"body": "a".repeat(object_bytes)}}});
    fs::write(&file, state.to_string()).unwrap();
    let arguments = ["diff", "--token", "test", "--url", &url];
    build_waypost_command()
        .args(arguments)
        .arg(file.path())
        .into()
}

#[test]
fn the_command_waits_longer_for_a_large_write_than_for_a_small_one() {
    let small_write = thread::spawn(|| diff_against_slow_server(1, Duration::from_secs(60)));
    diff_against_slow_server(1 << 20, Duration::from_secs(16))
        .assert_exit_code(0)
        .assert_output("Nothing differs at generation 7");
    small_write
        .join()
        .unwrap()
        .assert_exit_code(6)
        .assert_output("timed out");
}

#[test]
fn a_write_with_its_own_timeout_trusts_a_ca_file_that_can_be_read_only_once() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer
        .write_all(&fs::read(&cluster.ca_file).unwrap())
        .unwrap();
    drop(writer);
    let url = format!("https://proxy.{ZONE}:{}", node.https_port);
    let line = format!("sites set a - --url {url} --ca-file /dev/stdin");
    CommandOutput::from(build_command(node, &line).stdin(reader)).assert_exit_code(0);
}
