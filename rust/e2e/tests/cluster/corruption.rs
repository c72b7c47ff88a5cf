//! Corruption, full disks and panics, which must stop only the node's replication.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use prost::Message as _;
use raft::eraftpb::{Message, MessageType};
use serde_json::json;
use waypost_e2e::{Cluster, Node, Origin, Response, SmallDisk, format_site_host, wait_until};

use crate::durability::{power_off, remove_shared_memory};
use crate::membership::run_recover_command;

/// Flips a bit of the first `marker` in the file at `path`. Returns whether there was one.
fn flip_marker_bit(path: &Path, marker: &str) -> bool {
    let mut bytes = fs::read(path).unwrap();
    let found = bytes
        .windows(marker.len())
        .position(|window| window == marker.as_bytes());
    found
        .inspect(|&index| bytes[index] ^= 1)
        .inspect(|_| fs::write(path, bytes).unwrap())
        .is_some()
}

/// Flips a bit of `marker` in every state file that holds it, mirrors included. Returns whether any
/// file did.
pub fn flip_bit_in_state_files(node: &Node, marker: &str) -> bool {
    let files = node.state_dir.read_dir().unwrap().map(Result::unwrap);
    let flipped = files
        .filter(|file| !file.file_name().to_string_lossy().starts_with("damaged."))
        .filter(|file| flip_marker_bit(&file.path(), marker));
    flipped.count() > 0
}

fn start_cluster_with_sites(nodes: usize) -> (Cluster, Origin) {
    let (cluster, origin) = (Cluster::start(nodes), Origin::start("a"));
    for name in ["erp", "victim", "last"] {
        cluster.nodes[0].set_site(name, origin.address).expect(200);
    }
    (cluster, origin)
}

#[track_caller]
fn assert_serves(node: &Node) {
    assert_eq!(
        (
            node.fetch_http(&format_site_host("erp"), "/").origin(),
            node.get("/healthz").status
        ),
        ("a", 204)
    );
}

#[test]
fn a_node_with_a_flipped_bit_quarantines_its_files_serves_and_rejoins() {
    let (cluster, _origin) = start_cluster_with_sites(3);
    cluster.expect_errors(&["is corrupt"]);
    let corrupt_node = &cluster.nodes[0];
    cluster.nodes.iter().for_each(Node::kill);
    assert!(flip_bit_in_state_files(corrupt_node, "victim"));
    corrupt_node.set_peers(&[corrupt_node]);
    corrupt_node.start();
    corrupt_node.wait_for_problem("is corrupt");
    corrupt_node.wait_for_log("is corrupt");
    assert_serves(corrupt_node);
    assert_eq!(
        (
            corrupt_node.get("/readyz").status,
            &corrupt_node.get_status()["role"]
        ),
        (503, &json!("learner"))
    );
    assert!(corrupt_node.state_dir.join("damaged.snapshot").exists());

    corrupt_node.set_peers(&cluster.nodes.iter().collect::<Vec<_>>());
    corrupt_node.reload();
    cluster
        .list_other_nodes(corrupt_node)
        .into_iter()
        .for_each(Node::start);
    cluster.wait_until_converged();
    assert_eq!(
        (
            corrupt_node.get("/v1/sites/victim").generation(),
            &corrupt_node.get_status()["members"]
        ),
        (3, &json!(3))
    );
}

/// Returns the path of the one log segment of a node that has had few writes.
fn find_log_path(node: &Node) -> PathBuf {
    let mut files = node.state_dir.read_dir().unwrap().map(Result::unwrap);
    let log = files.find(|file| file.file_name().to_string_lossy().starts_with("log."));
    log.unwrap().path()
}

/// Zeroes the log records after the one that holds `marker`, as if they were never synced.
fn drop_records_after(node: &Node, marker: &str) {
    let path = find_log_path(node);
    let mut bytes = fs::read(&path).unwrap();
    let marker_offset = bytes
        .windows(marker.len())
        .position(|window| window == marker.as_bytes());
    let mut offset = 16;
    while offset < marker_offset.unwrap() {
        let length = u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap());
        offset += (16 + length as usize).next_multiple_of(8);
    }
    bytes[offset..].fill(0);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_flipped_bit_in_a_last_record_that_contains_zeros_loses_no_acknowledged_write() {
    let cluster = Cluster::with_workers(3, 1);
    let [a, b, lagging] = [0, 1, 2].map(|n| &cluster.nodes[n]);
    a.call_api("PUT", "/v1/connectors/files", json!({ "type": "storage" }))
        .expect(200);
    a.set_domain("files.example.com", "connector:files")
        .expect(200);
    lagging.stop();
    let body = format!("victim{}", "\0".repeat(1024));
    let request = a.api_request("PUT", "/v1/connectors/files/objects/a.bin");
    let request = request
        .bearer_auth(&a.password)
        .header("Content-Type", "application/octet-stream");
    Response::fetch(request.body(body.clone())).expect(200);
    b.destroy();
    power_off(a);
    drop_records_after(a, "victim");
    assert!(flip_bit_in_state_files(a, "victim"));
    for node in [a, lagging] {
        node.start();
    }
    lagging.set_site("later", "-").expect(200);
    a.wait_for_log("corrected one bit");
    assert_eq!(lagging.fetch_http("files.example.com", "/a.bin").text, body);
}

#[test]
fn recovery_after_a_reboot_loses_only_the_record_that_is_corrupt_in_both_mirrors() {
    let (cluster, origin) = start_cluster_with_sites(1);
    cluster.expect_errors(&["is corrupt"]);
    let node = &cluster.nodes[0];
    node.kill();
    assert!(flip_bit_in_state_files(node, "victim"));
    remove_shared_memory(node);
    node.start();
    assert_serves(node);
    node.wait_for_problem("waypost cluster recover");
    assert!(
        String::from_utf8(run_recover_command(node, "y\n").stdout)
            .unwrap()
            .contains("destroyed 1 log entry")
    );
    assert_eq!(
        node.get("/v1/sites").json(),
        json!({ "erp": origin.address, "last": origin.address })
    );
}

#[test]
fn recovery_after_a_reboot_restores_corrupt_records_from_the_logs_of_peers() {
    let (cluster, _origin) = start_cluster_with_sites(3);
    cluster.expect_errors(&["is corrupt"]);
    let node = &cluster.nodes[0];
    let expected = node.get("/v1/sites").json();
    cluster.nodes.iter().for_each(power_off);
    for (node, marker) in cluster.nodes.iter().zip(["victim", "last", "last"]) {
        assert!(flip_bit_in_state_files(node, marker));
        node.start();
    }
    node.wait_for_problem("no listed node is still in the cluster");
    let output = run_recover_command(node, "y\n");
    let risks = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && !risks.contains("destroyed"),
        "{risks}"
    );
    cluster.wait_until_converged();
    assert_eq!(cluster.nodes[2].get("/v1/sites").json(), expected);
}

#[test]
fn a_reboot_between_the_detection_of_corruption_and_the_recovery_loses_nothing() {
    for (node_count, marker) in [(3, "victim"), (1, "WAYPOSTS")] {
        let (cluster, _origin) = start_cluster_with_sites(node_count);
        cluster.expect_errors(&["is corrupt"]);
        let node = &cluster.nodes[0];
        let expected = node.get("/v1/sites").json();
        cluster.nodes.iter().for_each(Node::kill);
        for node in &cluster.nodes {
            assert!(flip_bit_in_state_files(node, marker));
            node.start();
            node.wait_for_problem("waypost cluster recover");
        }
        cluster.nodes.iter().for_each(power_off);
        cluster.nodes.iter().for_each(Node::start);
        node.wait_for_problem("no listed node is still in the cluster");
        assert_eq!(node.get("/v1/sites").json(), expected, "{marker}");
        assert!(run_recover_command(node, "y\n").status.success());
        cluster.wait_until_converged();
        assert_eq!(node.get("/v1/sites").json(), expected, "{marker}");
    }
}

#[test]
fn a_single_node_recovers_from_corruption_without_loss_using_shared_memory() {
    for marker in ["victim", "WAYPOSTS"] {
        let (cluster, _origin) = start_cluster_with_sites(1);
        cluster.expect_errors(&["is corrupt"]);
        let node = &cluster.nodes[0];
        node.call_api("PUT", "/v1/connectors/files", json!({ "type": "storage" }))
            .expect(200);
        node.call_api("PUT", "/v1/connectors/files/objects/a.json", json!([1]))
            .expect(200);
        node.set_domain("files.example.com", "connector:files")
            .expect(200);
        node.set_domain("six.example.com", "[::1]:8443").expect(200);
        let get_state_summary =
            || ["generation", "digest"].map(|key| node.get_status()[key].clone());
        let before = get_state_summary();
        node.kill();
        assert!(flip_bit_in_state_files(node, marker));
        node.start();
        node.wait_for_problem("waypost cluster recover");
        node.reload();
        assert_eq!(
            (get_state_summary(), node.get("/v1/sites/victim").status),
            (before.clone(), 200)
        );
        assert!(run_recover_command(node, "y\n").status.success());
        node.kill();
        remove_shared_memory(node);
        node.start();
        assert_eq!(get_state_summary(), before, "{marker}");
        assert_eq!(node.fetch_http("files.example.com", "/a.json").text, "[1]");
    }
}

#[test]
fn files_from_a_newer_version_are_rejected_and_left_untouched() {
    let (cluster, _origin) = start_cluster_with_sites(1);
    cluster.expect_errors(&["newer version"]);
    let node = &cluster.nodes[0];
    node.kill();
    let path = node.state_dir.join("snapshot");
    let mut bytes = fs::read(&path).unwrap();
    bytes[8] = 200;
    let checksum = crc32fast::hash(&bytes[..12]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    fs::write(&path, &bytes).unwrap();
    let read_state_files = || {
        node.state_dir
            .read_dir()
            .unwrap()
            .map(|entry| fs::read(entry.unwrap().path()).unwrap())
            .collect::<Vec<_>>()
    };
    let before = read_state_files();
    node.start();
    node.wait_for_problem("written by a newer version");
    assert_serves(node);
    assert_eq!(
        (node.get("/v1/sites").status, node.set_site("x", "-").status),
        (502, 503)
    );
    assert!(read_state_files() == before);
}

#[test]
fn a_full_disk_stops_one_nodes_replication_until_space_is_freed() {
    let (cluster, _origin) = start_cluster_with_sites(3);
    cluster.expect_errors(&["No space left"]);
    let (full, other) = (&cluster.nodes[0], &cluster.nodes[1]);
    let disk = SmallDisk::install(full);
    disk.fill();
    let domains = (0..60_000)
        .map(|n| (format!("d{n}.example.com"), json!("10.0.0.1")))
        .collect();
    other.call_api("PUT", "/v1/domains", domains).expect(200);
    full.wait_for_problem("No space left");
    full.wait_for_log("No space left");
    assert_serves(full);
    assert_eq!(
        (full.get("/readyz").status, full.get("/v1/sites").status),
        (503, 200)
    );
    other.set_site("meanwhile", "-").expect(200);
    disk.free_space();
    cluster.wait_until_converged();
    assert_eq!(full.get_status()["domains"], 60_000);
}

/// The subset of the peer frame's fields that a mock faulty peer needs.
#[derive(prost::Message)]
struct Frame {
    #[prost(fixed64, tag = "1")]
    epoch: u64,
    #[prost(message, optional, tag = "2")]
    report: Option<Report>,
    #[prost(message, optional, tag = "3")]
    raft: Option<Message>,
}

#[derive(prost::Message)]
struct Report {
    #[prost(fixed64, tag = "1")]
    id: u64,
}

trait Link: Read + Write {}

impl<T: Read + Write> Link for T {}

fn open_link(cluster: &Cluster, node: &Node) -> impl Link + use<> {
    use rustls::pki_types::pem::PemObject;
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(rustls::pki_types::CertificateDer::from_pem_file(&cluster.ca_file).unwrap())
        .unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let (config, host) = (
        config.with_root_certificates(roots).with_no_client_auth(),
        format_site_host(&node.node_id),
    );
    let session =
        rustls::ClientConnection::new(config.into(), host.clone().try_into().unwrap()).unwrap();
    let mut link = rustls::StreamOwned::new(
        session,
        std::net::TcpStream::connect(("127.0.0.1", node.https_port)).unwrap(),
    );
    let password = &node.password;
    write!(link, "GET /internal/link HTTP/1.1\r\nHost: {host}\r\nUpgrade: waypost-link/1\r\nX-Atlas-Cluster-Password: {password}\r\n\r\n").unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(0);
        link.read_exact(head.last_chunk_mut::<1>().unwrap())
            .unwrap();
    }
    link
}

#[test]
fn a_panic_in_raft_is_contained_and_replication_restarts() {
    let (cluster, _origin) = start_cluster_with_sites(3);
    cluster.expect_errors(&["panic"]);
    let leader = cluster.wait_for_leader();
    let (owner, mut link) = (leader.get_owner_pid(), open_link(&cluster, leader));
    let mut length = [0; 4];
    link.read_exact(&mut length).unwrap();
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    link.read_exact(&mut bytes).unwrap();
    let Frame { epoch, report, .. } = Frame::decode(&bytes[..]).unwrap();
    // raft-rs panics on a read request without an entry.
    let malformed_message = Message {
        msg_type: MessageType::MsgReadIndex.into(),
        to: report.unwrap().id,
        from: 7,
        ..Message::default()
    };
    for frame in [
        Frame {
            epoch,
            report: Some(Report { id: 7 }),
            raft: None,
        },
        Frame {
            epoch,
            report: None,
            raft: Some(malformed_message),
        },
    ] {
        link.write_all(
            &[
                &(frame.encoded_len() as u32).to_be_bytes(),
                &frame.encode_to_vec()[..],
            ]
            .concat(),
        )
        .unwrap();
    }
    leader.wait_for_log("replication has stopped: a panic");
    assert_serves(leader);
    cluster.list_other_nodes(leader)[0]
        .set_site("meanwhile", "-")
        .expect(200);
    wait_until("replication to resume", || {
        leader.read_error_log().contains("replication has resumed")
    });
    cluster.wait_until_converged();
    assert_eq!(leader.get_owner_pid(), owner);
}
