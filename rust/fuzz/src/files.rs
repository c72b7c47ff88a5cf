//! The snapshot and the log. An input is the checksummed payload. Valid checksums are added here,
//! because otherwise no input would reach the decoders.

use std::sync::{Arc, LazyLock};

use waypost_cluster::{Applier, Disk, StoredState, WriteId, get_mirror_name};
use waypost_sim::{MockPublisher, SimDisk};

use crate::host::Host;
use crate::state::build_sample_commands;
use crate::{Target, join_parts, split_parts};

const PREAMBLE_BYTES: usize = 16;
const HEADER_BYTES: usize = 16;
const SNAPSHOT_FILE: &str = "snapshot";

/// The state directory of a node that has applied the sample commands, and has them only in its
/// log.
static STATE_DIRECTORY: LazyLock<SimDisk> = LazyLock::new(|| {
    let mut host = Host::start(0, 1);
    for (sequence, command) in (1..).zip(build_sample_commands()) {
        let id = WriteId {
            session: 1,
            sequence,
            ..WriteId::default()
        };
        host.replica.submit_write(id, command.into(), 0, 10_000);
    }
    for _ in 0..100 {
        host.run_tick().expect("a healthy node");
    }
    host.disk
});

fn read_file(name: &str) -> Vec<u8> {
    let bytes = STATE_DIRECTORY.open(name).and_then(|file| file.read_all());
    bytes.expect("the node wrote it")
}

fn find_log_name() -> String {
    let mut names = STATE_DIRECTORY.list().expect("a healthy disk").into_iter();
    names.find(|name| name.starts_with("log.")).expect("a log")
}

/// Loads the state directory with file `name` replaced by `bytes`. Returns whether it was valid.
fn load_with_file(name: &str, bytes: &[u8]) -> bool {
    let disk = STATE_DIRECTORY.copy();
    let written = disk.create(name).and_then(|file| file.write(0, bytes));
    written.expect("a healthy disk");
    // Otherwise the mirror would replace every invalid input.
    disk.remove(&get_mirror_name(name))
        .expect("a sole voter mirrors each file");
    let Ok(mut stored) = StoredState::read(&disk) else {
        return false;
    };
    if let Some(task) = stored.take_load_task() {
        Applier::new(Arc::new(disk)).run_task(task, &mut MockPublisher::default());
    }
    !stored.is_corrupt()
}

/// The snapshot that an import of the sample commands would be.
fn build_full_snapshot() -> Vec<u8> {
    let mut state = waypost_model::state::State::default();
    for command in build_sample_commands() {
        let command = prost::Message::decode(&command[..]).expect("a valid command");
        state.apply(command).expect("a valid command");
    }
    waypost_cluster::encode_import_file(state, Default::default()).1
}

pub const SNAPSHOT: Target = Target {
    name: "snapshot",
    samples: || {
        let [initial, full] = [read_file(SNAPSHOT_FILE), build_full_snapshot()]
            .map(|mut file| file.split_off(PREAMBLE_BYTES + 4));
        // Protobuf merges concatenated messages, so each has one's contents and the other's header.
        vec![
            [&full[..], &initial].concat(),
            [&initial[..], &full].concat(),
        ]
    },
    check: |body| {
        let checksum = crc32fast::hash(body).to_le_bytes();
        let file = [&read_file(SNAPSHOT_FILE)[..PREAMBLE_BYTES], &checksum, body].concat();
        load_with_file(SNAPSHOT_FILE, &file)
    },
};

fn read_records() -> Vec<Vec<u8>> {
    let (file, mut records) = (read_file(&find_log_name()), Vec::new());
    let mut rest = &file[PREAMBLE_BYTES..];
    while let Some(length @ 1..) = rest
        .first_chunk()
        .map(|word| u32::from_le_bytes(*word) as usize)
    {
        records.push(rest[HEADER_BYTES..][..length].to_vec());
        rest = &rest[(HEADER_BYTES + length).next_multiple_of(8)..];
    }
    records
}

pub const LOG: Target = Target {
    name: "log",
    samples: || vec![join_parts(&read_records())],
    check: |input| {
        let name = find_log_name();
        let log_id = u64::from_str_radix(&name[4..20], 16).expect("log.ID.N");
        let mut file = read_file(&name);
        let size = file.len();
        file.truncate(PREAMBLE_BYTES);
        for body in split_parts(input) {
            let offset = file.len();
            let header =
                [body.len() as u32, offset as u32, crc32fast::hash(body)].map(u32::to_le_bytes);
            let position = [log_id, 0, offset as u64].map(u64::to_le_bytes);
            let checksum =
                crc32fast::hash(&[position.as_flattened(), header.as_flattened()].concat());
            file.extend([header.as_flattened(), &checksum.to_le_bytes(), body].concat());
            file.resize(file.len().next_multiple_of(8), 0);
        }
        file.resize(size, 0);
        load_with_file(&name, &file)
    },
};
