use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Ports, build_waypost_command, wait_until};

struct DevProcess {
    child: Child,
    /// The indented lines of its stdout, which are example commands.
    example_lines: Vec<String>,
}

impl DevProcess {
    fn start(ports: &Ports, arguments: &[&str]) -> Self {
        let mut command = build_waypost_command();
        command
            .args(["dev", "--base-port", &ports.base.to_string()])
            .arg("--until-stdin-ends")
            .args(arguments)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let example_lines = lines
            .take_while(|line| !line.contains("Ctrl-C"))
            .filter(|line| line.starts_with("  "))
            .collect();
        Self {
            child,
            example_lines,
        }
    }

    fn run_example(&self, containing: &str) -> String {
        let line = self
            .example_lines
            .iter()
            .find(|line| line.contains(containing))
            .expect(containing);
        String::from_utf8(
            Command::new("sh")
                .args(["-c", line])
                .env("no_proxy", "*")
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    }
}

impl Drop for DevProcess {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_some() {
            return;
        }
        process::send_signal(self.child.id() as i32, Signal::SIGINT);
        assert!(self.child.wait().unwrap().success() || std::thread::panicking());
    }
}

#[test]
fn the_printed_examples_work_and_sigint_stops_every_process() {
    let ports = Ports::claim();
    let dev = DevProcess::start(&ports, &[]);
    assert!(dev.run_example("http://erp.").contains("Site not found"));
    assert!(dev.run_example("-X PATCH").contains("\"site\":\"erp\""));
    assert!(
        dev.run_example("http://erp.")
            .starts_with("Hello from the standby")
    );
    assert!(
        dev.run_example("https://erp.")
            .starts_with("Hello from the standby")
    );
    assert!(
        dev.run_example("http://demo.")
            .starts_with("Hello from the primary")
    );
    assert!(dev.run_example("/status").contains("\"members\":3"));
    drop(dev);
    assert!(are_ports_closed(&ports));
}

fn are_ports_closed(ports: &Ports) -> bool {
    (ports.base..ports.base + 100).all(|port| TcpStream::connect(("127.0.0.1", port)).is_err())
}

#[test]
fn sigkill_or_stdin_eof_leaves_no_process_running() {
    let kill = |dev: &mut DevProcess| process::signal_group(dev.child.id() as i32, Signal::SIGKILL);
    for end in [kill, |dev: &mut DevProcess| drop(dev.child.stdin.take())] {
        let ports = Ports::claim();
        let mut dev = DevProcess::start(&ports, &["--nodes=1"]);
        let cleanup_process = process::list_children(dev.child.id() as i32)[0];
        assert!(!are_ports_closed(&ports));
        end(&mut dev);
        wait_until("waypost dev to exit", || {
            dev.child.try_wait().unwrap().is_some()
        });
        wait_until("the cleanup process to exit", || {
            !process::is_alive(cleanup_process)
        });
        assert!(are_ports_closed(&ports));
    }
}

#[test]
fn demo_traffic_fails_over_to_the_standby_and_back() {
    let ports = Ports::claim();
    let dev = DevProcess::start(&ports, &[]);
    let get_origin = || {
        let text = dev.run_example("http://demo.");
        let name = text.strip_prefix("Hello from the ").expect(&text);
        name.split(',').next().unwrap().to_owned()
    };
    assert_eq!([(); 3].map(|()| get_origin()), ["primary"; 3]);
    dev.run_example("  kill ");
    wait_until("the standby to respond", || get_origin() == "standby");
    wait_until("the primary to exit", || {
        TcpStream::connect(("127.0.0.1", ports.base + 90)).is_err()
    });
    assert_eq!([(); 3].map(|()| get_origin()), ["standby"; 3]);
    dev.run_example("primary/nginx.conf");
    wait_until("the primary to respond", || get_origin() == "primary");
    assert_eq!([(); 3].map(|()| get_origin()), ["primary"; 3]);
}

#[test]
fn a_second_run_on_a_directory_keeps_its_routes_and_a_concurrent_one_is_rejected() {
    let (ports, dir) = (
        Ports::claim(),
        tempfile::Builder::new()
            .prefix("with space ")
            .tempdir()
            .unwrap(),
    );
    let arguments = ["--dir", dir.path().to_str().unwrap()];
    let first = DevProcess::start(&ports, &arguments);
    first.run_example("-X PATCH");
    let second_run = build_waypost_command()
        .arg("dev")
        .args(arguments)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&second_run.stderr).contains("another `waypost dev` is using"));
    drop(first);
    assert!(
        DevProcess::start(&ports, &arguments)
            .run_example("/status")
            .contains("\"sites\":1")
    );
}

#[test]
fn a_port_in_use_is_named() {
    let ports = Ports::claim();
    let _taken = std::net::TcpListener::bind(("127.0.0.1", ports.base + 11)).unwrap();
    let output = build_waypost_command()
        .args(["dev", "--base-port", &ports.base.to_string()])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(
        text.contains(&format!(":{} failed", ports.base + 11)) && text.contains("--base-port"),
        "{text}"
    );
    assert!(!output.status.success() && TcpStream::connect(("127.0.0.1", ports.base)).is_err());
}
