//! Detects failures of the node itself: deleted directories, a frozen owner and a lost leader.

mod directories;
mod disk_activity;
mod heartbeat;
mod leader_contact;
mod stall;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::OFlag;
use parking_lot::Mutex;
use waypost_config::Socket;
use waypost_platform::threads;

use self::directories::DirectoryMonitor;
pub(crate) use self::disk_activity::{TrackedDisk, track_disk_operation};
pub(crate) use self::heartbeat::Heartbeat;
use self::heartbeat::OwnerWatchdog;
pub(crate) use self::leader_contact::track_leader_contact;
use self::stall::CHECK_INTERVAL;
use crate::control_thread::ControlContext;

/// The latest results of a worker's monitor thread. Reading them makes no system call.
#[derive(Default)]
pub struct NodeHealth {
    problem: Mutex<Option<String>>,
    owner_socket_fallback: Mutex<Option<String>>,
}

impl NodeHealth {
    /// Why this node cannot serve all of its traffic, and the fix.
    pub fn get_problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// A path that reaches the owner's socket, if its file has been deleted.
    pub fn get_owner_socket_fallback(&self) -> Option<String> {
        self.owner_socket_fallback.lock().clone()
    }
}

/// A descriptor of the file of the owner's socket. It keeps the API reachable after that file is
/// deleted, which is when an operator needs the status.
struct OwnerSocket {
    path: PathBuf,
    descriptor: Option<File>,
}

fn open_path(path: &Path) -> io::Result<File> {
    let flags = OFlag::O_PATH.bits();
    File::options().read(true).custom_flags(flags).open(path)
}

impl OwnerSocket {
    fn open(path: PathBuf) -> Self {
        let descriptor = open_path(&path).ok();
        Self { path, descriptor }
    }

    /// Follows a change of owner. Returns the descriptor's path if the file is missing.
    fn refresh(&mut self) -> Option<String> {
        match open_path(&self.path) {
            Ok(descriptor) => self.descriptor = Some(descriptor),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let fd = self.descriptor.as_ref()?.as_raw_fd();
                return Some(format!("/proc/self/fd/{fd}"));
            }
            Err(_) => {}
        }
        None
    }
}

/// Starts the thread that updates `context.health` until the worker is told to exit.
/// `listener_paths` are the paths of nginx's unix listeners.
pub(crate) fn start_monitor_thread(
    context: Arc<ControlContext>,
    listener_paths: &[PathBuf],
) -> io::Result<()> {
    let mut directories = DirectoryMonitor::new(&context, listener_paths);
    let mut owner_socket =
        OwnerSocket::open(context.setup.get_owner_socket_path(Socket::ApiRequests));
    let mut watchdog = OwnerWatchdog::default();
    let run = move || {
        let health = &context.health;
        while !context.shutdown.is_cancelled() && !(context.hooks.is_exiting)() {
            let (fallback, problem) = (owner_socket.refresh(), directories.check());
            *health.owner_socket_fallback.lock() = fallback;
            *health.problem.lock() = problem;
            watchdog.check(&context);
            std::thread::sleep(CHECK_INTERVAL);
        }
        *health.owner_socket_fallback.lock() = None;
    };
    threads::spawn("waypost-monitor", run).map(drop)
}
