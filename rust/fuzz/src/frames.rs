//! The frames that a peer sends while two nodes bootstrap a cluster.

use prost::Message;
use waypost_cluster::Frame;

use crate::host::{Host, LINK};
use crate::{Target, join_parts, split_parts};

const ROUNDS: usize = 12;

/// Raft's own messages go to raft-rs, which trusts its peers and panics on invalid input by design.
#[derive(prost::Message)]
struct Envelope {
    #[prost(bytes = "vec", optional, tag = "3")]
    raft: Option<Vec<u8>>,
}

fn start_linked_host(node_index: u64) -> Host {
    let mut host = Host::start(node_index, 2);
    host.replica.handle_link_up(LINK);
    host
}

/// For each node, its index and then the frames that it receives. An empty frame represents a tick.
fn record_transcripts() -> Vec<Vec<u8>> {
    let (mut hosts, mut received) = (
        [0, 1].map(start_linked_host),
        [vec![vec![0]], vec![vec![1]]],
    );
    for (from, to) in [(0, 1), (1, 0)].repeat(ROUNDS) {
        received[from].push(Vec::new());
        for bytes in hosts[from].run_tick().expect("a healthy node") {
            let frame = Frame::decode(&bytes[..]).expect("a valid frame");
            hosts[to]
                .replica
                .receive_frame(LINK, frame)
                .expect("a healthy node");
            received[to].push(bytes);
        }
    }
    received.iter().map(|frames| join_parts(frames)).collect()
}

/// No frame makes a replica panic or loop. An input is accepted if it results in two members.
pub const FRAMES: Target = Target {
    name: "frames",
    samples: record_transcripts,
    check: |input| {
        let mut host = start_linked_host(u64::from(input.first() == Some(&1)));
        for bytes in split_parts(input).into_iter().skip(1) {
            let Ok(frame) = Frame::decode(bytes) else {
                continue;
            };
            assert!(
                Frame::decode(&frame.encode_to_vec()[..]).is_ok_and(|decoded| decoded == frame)
            );
            let outcome = match Envelope::decode(bytes) {
                _ if bytes.is_empty() => host.run_tick().map(drop),
                Ok(Envelope { raft: None }) => host.replica.receive_frame(LINK, frame),
                _ => Ok(()),
            };
            if outcome.is_err() {
                return false;
            }
        }
        host.replica.get_status().members.len() == 2
    },
};
