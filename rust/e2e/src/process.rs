//! Inspection of, and signals to, the processes that a test started.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Returns a command whose process is killed when the spawning thread exits for any reason.
pub fn build_supervised_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    command
}

pub fn send_signal(pid: i32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid), signal).unwrap();
}

/// Sends `signal` to the process group of `leader`.
pub fn signal_group(leader: i32, signal: Signal) {
    nix::sys::signal::killpg(Pid::from_raw(leader), signal).unwrap();
}

/// Returns the fields of `/proc/PID/stat` after the command name, so index 0 is the state.
pub fn read_stat(pid: i32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(
        text.rsplit_once(") ")?
            .1
            .split(' ')
            .map(str::to_owned)
            .collect(),
    )
}

/// A zombie with no remaining threads counts as dead: it holds no descriptors, and may never be
/// reaped.
pub fn is_alive(pid: i32) -> bool {
    read_stat(pid).is_some_and(|stat| stat[0] != "Z" || stat[17] != "1")
}

pub fn list_children(parent: i32) -> Vec<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| {
        read_stat(pid).is_some_and(|stat| stat[1] == parent.to_string()) && is_alive(pid)
    })
    .collect()
}

pub fn count_descriptors(pid: i32) -> u64 {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64
}

/// Returns a numeric field of `/proc/PID/status`, such as `RssAnon` (KiB) or `Threads`.
pub fn read_status_field(pid: i32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Runs `command`, and panics with its stdout and stderr if it fails.
#[track_caller]
pub fn assert_succeeds(command: &mut std::process::Command) {
    let output = command.output().unwrap();
    let combined_output = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&combined_output)
    );
}
