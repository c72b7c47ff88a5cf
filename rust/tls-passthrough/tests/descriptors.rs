//! Descriptor exhaustion affects the whole process, so this test has a separate binary.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::task::LocalSet;
use waypost_tls_passthrough::{Attempts, ClientAddresses, Destination, Router, serve};

const TIMEOUT: Duration = Duration::from_secs(10);

struct EmptyRouter;

impl Router for EmptyRouter {
    type Attempts = Self;

    fn route(&self, _: &str, _: &ClientAddresses) -> Option<Self> {
        Some(Self)
    }
}

impl Attempts for EmptyRouter {
    fn next(&mut self) -> Option<(Destination, Duration)> {
        None
    }
}

struct LevelRecorder(Sender<log::Level>);

impl log::Log for LevelRecorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let _ = self.0.send(record.level());
    }

    fn flush(&self) {}
}

#[test]
fn accept_retries_on_descriptor_exhaustion_and_logs_one_error() {
    let (sender, levels) = channel();
    log::set_boxed_logger(Box::new(LevelRecorder(sender))).unwrap();
    log::set_max_level(log::LevelFilter::Debug);

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("relay.sock");
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let listener = runtime.block_on(async { UnixListener::bind(&path).unwrap() });
    let mut client = UnixStream::connect(&path).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();

    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard).unwrap();
    let started = Instant::now();
    std::thread::spawn(move || LocalSet::new().block_on(&runtime, serve(listener, EmptyRouter)));
    let failures = [(); 3].map(|()| levels.recv_timeout(TIMEOUT).unwrap());
    assert_eq!(
        failures,
        [log::Level::Error, log::Level::Debug, log::Level::Debug]
    );
    assert!(
        started.elapsed() >= Duration::from_millis(100),
        "accept was retried without a delay"
    );

    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}
