//! Runs a test as root in a temporary container with a real systemd, which `.ci/machine` boots.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, io, thread};

use waypost_e2e::{get_repository_root, process};

/// Where the release is unpacked.
pub const RELEASE: &str = "/root/http-proxy";
const CANNOT_BOOT: i32 = 77;

static TAR: LazyLock<String> = LazyLock::new(|| {
    let packed = CommandOutput::capture(&mut Command::new(get_repository_root().join(".ci/dist")));
    packed.expect(0).trim().into()
});

/// Reruns the calling test in a new container, where it runs `body`.
pub fn run_test(body: impl FnOnce()) {
    if fs::read_to_string("/run/systemd/container").is_ok_and(|name| name.trim() == "waypost") {
        run_checked("tar -C /root -xf /mnt/*.tar");
        return body();
    }
    let (program, name) = (
        env::current_exe().unwrap(),
        thread::current().name().unwrap().to_owned(),
    );
    let mut boot = Command::new(get_repository_root().join(".ci/machine"));
    boot.arg(&*TAR).arg(&program).arg("--");
    boot.arg(Path::new("/mnt").join(program.file_name().unwrap()));
    let outcome = CommandOutput::capture(boot.args(["--exact", &name]));
    if outcome.code == CANNOT_BOOT && env::var("CI").as_deref() != Ok("true") {
        // Writes to stderr directly, because the test harness captures `eprintln!`.
        let message = format!("skipped {name}: {}", outcome.text);
        return io::stderr().write_all(message.as_bytes()).unwrap();
    }
    outcome.expect_output(0, "1 passed");
}

pub struct CommandOutput {
    pub code: i32,
    pub text: String,
}

impl CommandOutput {
    fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        }
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> String {
        assert_eq!(self.code, code, "{}", self.text);
        self.text
    }

    #[track_caller]
    pub fn expect_output(self, code: i32, expected: &str) -> String {
        let text = self.expect(code);
        assert!(text.contains(expected), "{expected:?} is not in: {text}");
        text
    }
}

pub fn run_script(script: &str) -> CommandOutput {
    CommandOutput::capture(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// Runs a script that must succeed, and returns what it printed.
#[track_caller]
pub fn run_checked(script: &str) -> String {
    run_script(script).expect(0).trim().into()
}

pub fn write_file(path: &str, text: impl AsRef<[u8]>) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[track_caller]
pub fn edit_file(path: &str, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(old), "{old:?} is not in {path}");
    write_file(path, text.replacen(old, new, 1));
}

pub fn run_setup() -> CommandOutput {
    run_script(&format!("{RELEASE}/nginx/setup.sh"))
}

/// Changes the unpacked release's library checksum. The library still loads.
pub fn alter_library() {
    run_checked(&format!("echo next >>{RELEASE}/libwaypost.so"));
}

pub fn get_main_pid(unit: &str) -> i32 {
    run_checked(&format!("systemctl show --value --property MainPID {unit}"))
        .parse()
        .unwrap()
}

pub fn get_master_pid() -> i32 {
    get_main_pid("waypost.service")
}

/// Returns the workers that accept new connections.
pub fn list_worker_pids(master: i32) -> Vec<i32> {
    let takes_connections = |pid: &i32| {
        let title = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        title.trim_end_matches(['\0', ' ']) == "nginx: worker process"
    };
    process::list_children(master)
        .into_iter()
        .filter(takes_connections)
        .collect()
}

/// Returns the names, modes and checksums of the files that `configure` writes.
pub fn hash_written_files() -> String {
    run_checked("find /etc/waypost -type f -printf '%m ' -exec sha256sum {} ';' | sort")
}

#[track_caller]
pub fn assert_clean_log() {
    run_script(r"grep -E '\[(error|crit|alert|emerg)\]' /var/log/nginx/error.log").expect(1);
}
