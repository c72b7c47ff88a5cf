//! A node with one worker and a good tenant, and an origin that never responds.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use waypost_e2e::{Origin, format_site_host};

use crate::support::*;

/// One test may use most of the process's file descriptors.
static SERIAL: Mutex<()> = Mutex::new(());

pub struct Tenants {
    pub edge: EdgeFixture,
    pub silent: SilentOrigin,
    _good: Origin,
    _serial: MutexGuard<'static, ()>,
}

/// Accepts connections, and reads nothing.
pub struct SilentOrigin {
    pub address: SocketAddr,
    /// `None` once it is dropped.
    streams: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl SilentOrigin {
    fn start(address: SocketAddr) -> Self {
        let (listener, streams) = (
            TcpListener::bind(address).unwrap(),
            Arc::new(Mutex::new(Some(Vec::new()))),
        );
        let accepted = streams.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut accepted = accepted.lock().unwrap();
                let Some(accepted) = accepted.as_mut() else {
                    return;
                };
                stream.set_nonblocking(true).unwrap();
                accepted.push(stream);
            }
        });
        Self { address, streams }
    }

    /// Counts the connections that the proxy has not closed.
    pub fn count_open(&self) -> usize {
        let mut streams = self.streams.lock().unwrap();
        let streams = streams.as_mut().unwrap();
        streams.retain(|mut stream| {
            let result = std::io::copy(&mut stream, &mut std::io::sink());
            result.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        });
        streams.len()
    }
}

impl Drop for SilentOrigin {
    fn drop(&mut self) {
        self.streams.lock().unwrap().take();
        // Wakes the accepting thread.
        TcpStream::connect(self.address).ok();
    }
}

impl Tenants {
    pub fn start() -> Self {
        let serial = SERIAL.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, descriptor_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, descriptor_limit, descriptor_limit).unwrap();
        let (edge, good) = (EdgeFixture::with_one_worker(), Origin::start("good"));
        edge.set_site("good-direct", good.address).expect(200);
        edge.route_to_connector("good", [build_primary(good.address)], json!({}));
        edge.route_to_cache("good-cached", "good", json!(true));
        Self {
            silent: SilentOrigin::start(edge.allocate_address()),
            edge,
            _good: good,
            _serial: serial,
        }
    }

    pub fn read_worker_connections(&self) -> usize {
        let config = fs::read_to_string(self.edge.resolve_path("nginx.conf")).unwrap();
        let (_, rest) = config.split_once("worker_connections ").unwrap();
        rest.split(';').next().unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn assert_good_tenant_is_served(&self) {
        for name in ["good-direct", "good", "good-cached"] {
            assert_eq!(self.edge.get_serving_origin(name), "good");
        }
        self.edge
            .fetch_https(&format_site_host("good"), "/")
            .expect(200);
        self.edge.get("/healthz").expect(204);
        self.edge.get("/v1/sites/good").expect(200);
    }

    /// Stores `count` resources named `bad-N` in `collection`, in batches.
    pub fn put_bad_resources(
        &self,
        collection: &str,
        count: usize,
        build: impl Fn(usize) -> Value,
    ) {
        let operations: Vec<_> = (0..count)
            .map(|index| json!({ "method": "PUT", "path": format!("/v1/{collection}/bad-{index}"), "body": build(index) }))
            .collect();
        for operations in operations.chunks(1000) {
            let batch = json!({ "operations": operations });
            self.edge.call_api("POST", "/v1/batch", batch).expect(200);
        }
    }
}
