//! A single node loses no data to one corrupt, truncated or missing file, even across a reboot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use waypost_e2e::process::assert_succeeds;
use waypost_e2e::{Cluster, Node, Origin, build_waypost_command, format_site_host, wait_until};

use crate::durability::{power_off, remove_shared_memory};

const MIRROR_PREFIX: &str = "draft.mirror.";
const CORRUPTIONS: [fn(&Path); 3] = [flip_middle_bit, truncate_file, remove_file];

fn flip_middle_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let last_index = bytes.iter().rposition(|&byte| byte != 0).unwrap();
    bytes[last_index / 2] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn truncate_file(path: &Path) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}

fn remove_file(path: &Path) {
    fs::remove_file(path).unwrap();
}

fn read_state_files(node: &Node) -> BTreeMap<String, Vec<u8>> {
    let entries = node.state_dir.read_dir().unwrap().map(Result::unwrap);
    entries
        .map(|entry| {
            let name = entry.file_name().into_string().unwrap();
            (name, fs::read(entry.path()).unwrap())
        })
        .collect()
}

fn get_state_summary(node: &Node) -> [Value; 3] {
    let status = node.get_status();
    ["cluster_id", "generation", "digest"].map(|key| status[key].clone())
}

#[test]
fn a_single_node_restores_any_one_file_after_a_reboot() {
    let (cluster, origin) = (Cluster::start(1), Origin::start("a"));
    cluster.expect_errors(&["; restored "]);
    let node = &cluster.nodes[0];
    node.set_site("in-snapshot", origin.address).expect(200);
    let domains = (0..25_000).map(|n| (format!("d{n}.example.com"), json!("127.0.0.1")));
    node.call_api("PUT", "/v1/domains", domains.collect())
        .expect(200);
    wait_until("a snapshot", || {
        fs::metadata(node.state_dir.join("snapshot")).unwrap().len() > 400_000
    });
    node.set_site("in-log", origin.address).expect(200);
    let expected = get_state_summary(node);
    power_off(node);
    let names: Vec<_> = read_state_files(node).into_keys().collect();
    assert!(names.len() >= 6, "{names:?}");
    for (corrupt, name) in CORRUPTIONS
        .iter()
        .flat_map(|it| names.iter().map(move |name| (it, name)))
    {
        corrupt(&node.state_dir.join(name));
        node.start();
        node.wait_until_ready();
        assert_eq!(get_state_summary(node), expected, "{name}");
        for name in ["in-snapshot", "in-log"] {
            assert_eq!(node.fetch_http(&format_site_host(name), "/").origin(), "a");
        }
        node.stop();
        remove_shared_memory(node);
        let files = read_state_files(node);
        for (name, bytes) in files.iter().filter(|it| !it.0.starts_with("draft.")) {
            assert!(files[&format!("{MIRROR_PREFIX}{name}")] == *bytes, "{name}");
        }
    }
    let message = "snapshot is corrupt: its checksum is wrong; restored snapshot from";
    assert!(node.read_error_log().contains(message));
    node.start();
    node.set_site("after", "-").expect(200);
}

#[test]
fn a_pending_restore_survives_any_corruption_of_its_staged_file() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    node.set_site("kept", "-").expect(200);
    let expected = node.get_status()["digest"].clone();
    let run_command = |command| {
        let (backup, config) = (node.resolve_path("backup"), &node.config);
        assert_succeeds(
            build_waypost_command()
                .arg(command)
                .arg(backup)
                .arg("--config")
                .arg(config),
        );
    };
    run_command("backup");
    for corrupt in CORRUPTIONS {
        node.destroy();
        run_command("restore");
        corrupt(&node.state_dir.join("seed"));
        node.start();
        node.wait_until_ready();
        assert_eq!(node.get_status()["digest"], expected);
        let staged_paths = ["seed", "draft.mirror.seed"].map(|name| node.state_dir.join(name));
        wait_until("the staged files to be removed", || {
            !staged_paths.iter().any(|path| path.exists())
        });
    }
}
