//! Network partitions. Each node reaches its peers through TCP relays that the test controls.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use waypost_e2e::Cluster;

/// The blocked (from, to) directions. Their connections stay open, but carry no bytes.
#[derive(Clone, Default)]
pub struct Network(Arc<(Mutex<BTreeSet<Direction>>, Condvar)>);

type Direction = (usize, usize);

impl Network {
    pub fn interpose(cluster: &Cluster) -> Self {
        let network = Self::default();
        for (from, node) in cluster.nodes.iter().enumerate() {
            let peers = cluster.nodes.iter().enumerate();
            node.set_peers_with_ports(peers.map(|(to, peer)| {
                (
                    peer,
                    if to == from {
                        peer.https_port
                    } else {
                        network.start_relay(from, to, peer.https_port)
                    },
                )
            }));
            node.reload();
        }
        cluster.wait_until_converged();
        network
    }

    fn start_relay(&self, from: usize, to: usize, port: u16) -> u16 {
        let (listener, network) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let relay_port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for downstream in listener.incoming().flatten() {
                if let Ok(upstream) = TcpStream::connect(("127.0.0.1", port)) {
                    network.spawn_copy_thread(
                        (from, to),
                        downstream.try_clone().unwrap(),
                        upstream.try_clone().unwrap(),
                    );
                    network.spawn_copy_thread((to, from), upstream, downstream);
                }
            }
        });
        relay_port
    }

    fn spawn_copy_thread(
        &self,
        direction: (usize, usize),
        mut source: TcpStream,
        mut sink: TcpStream,
    ) {
        let (shared, mut bytes) = (self.0.clone(), vec![0; 64 << 10]);
        sink.set_nodelay(true).ok();
        thread::spawn(move || {
            loop {
                let count = source.read(&mut bytes).unwrap_or(0);
                drop(shared.1.wait_while(shared.0.lock().unwrap(), |blocked| {
                    blocked.contains(&direction)
                }));
                if count == 0 || sink.write_all(&bytes[..count]).is_err() {
                    return sink.shutdown(Shutdown::Both).ok();
                }
            }
        });
    }

    pub fn block(&self, directions: impl IntoIterator<Item = (usize, usize)>) {
        self.0.0.lock().unwrap().extend(directions);
    }

    pub fn heal(&self) {
        self.0.0.lock().unwrap().clear();
        self.0.1.notify_all();
    }
}
