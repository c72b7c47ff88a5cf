//! Runs the commands of docs/failover.md in one shell, and compares what they print.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Cluster, get_repository_root, wait_for};

const DIR: &str = "/tmp/waypost-guide";
const NEXT_STEP: &str = "(next step)";
/// Kills the shell's process group when the test process exits.
const KILL_ON_STDIN_EOF: &str = "exec 9<&0 </dev/null; ({ cat <&9; kill -KILL 0; } &)";

/// On drop, kills the servers that the guide's commands started.
struct Shell(Child);

impl Drop for Shell {
    fn drop(&mut self) {
        process::signal_group(self.0.id() as i32, Signal::SIGKILL);
        self.0.wait().unwrap();
    }
}

/// Returns each `sh` block, with the `text` block that follows it, if any.
fn parse_steps(guide: &str) -> Vec<(&str, &str)> {
    let mut steps = Vec::new();
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", printed) => steps.last_mut().unwrap().1 = printed,
            (kind, _) => panic!("a block of kind {kind:?} would go unchecked"),
        }
    }
    steps
}

#[test]
fn the_guides_commands_print_the_documented_output() {
    let cluster = Cluster::start(3);
    cluster.expect_errors(&["upstream", "is down"]);
    let guide = fs::read_to_string(get_repository_root().join("docs/failover.md")).unwrap();
    let dir = cluster.dir().to_str().unwrap();
    // The guide has the default ports, 9400 to 9499.
    let guide = guide
        .replace("94", &(cluster.ports.base / 100).to_string())
        .replace(DIR, dir);
    let mut steps = parse_steps(&guide);
    assert_eq!(
        steps.remove(0).0,
        format!("make run ARGS=\"--dir {dir}\"\n")
    );

    let script: String = steps
        .iter()
        .map(|step| format!("{}echo '{NEXT_STEP}'\n", step.0))
        .collect();
    let printed = cluster.dir().join("printed");
    let file = File::create(&printed).unwrap();
    let mut shell = Command::new("bash");
    shell
        .args(["-c", &format!("{KILL_ON_STDIN_EOF}\n{script}")])
        .stdin(Stdio::piped())
        .env("no_proxy", "*")
        .process_group(0);
    let _shell = Shell(
        shell
            .stderr(file.try_clone().unwrap())
            .stdout(file)
            .spawn()
            .unwrap(),
    );
    for (number, (commands, expected)) in steps.into_iter().enumerate() {
        let actual = wait_for(commands, || {
            let (text, end) = (
                fs::read_to_string(&printed).unwrap(),
                format!("{NEXT_STEP}\n"),
            );
            Some(
                text.split_inclusive(&end)
                    .nth(number)?
                    .strip_suffix(&end)?
                    .to_owned(),
            )
        });
        assert_eq!(actual, expected, "{commands}");
    }
}
