//! Moves nodes between this version and the last released one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use waypost_e2e::{Cluster, Node, wait_for};

/// Names the `target/release` directory of a checkout of the released commit.
const BUILD_VARIABLE: &str = "WAYPOST_RELEASED_BUILD";

/// The configs and include files that one version's `waypost` rendered. They name its Lua and library.
pub struct Release(Vec<(PathBuf, String)>);

pub fn build_released_command() -> Command {
    let directory = std::env::var_os(BUILD_VARIABLE);
    let directory =
        directory.unwrap_or_else(|| panic!("set {BUILD_VARIABLE}, as `make soak` does"));
    Command::new(Path::new(&directory).join("waypost"))
}

fn read_text_files(path: PathBuf, files: &mut Vec<(PathBuf, String)>) {
    match path.read_dir() {
        Ok(entries) => entries.for_each(|entry| read_text_files(entry.unwrap().path(), files)),
        Err(_) => files.push((path.clone(), fs::read_to_string(path).unwrap())),
    }
}

impl Release {
    fn read(nodes: &[Node]) -> Self {
        let mut files = Vec::new();
        for node in nodes {
            for path in [
                node.config.clone(),
                node.resolve_path("nginx.conf"),
                node.resolve_path("include"),
            ] {
                read_text_files(path, &mut files);
            }
        }
        Self(files)
    }

    /// Stops and wipes every node of `cluster`. Returns the released version and this one.
    pub fn prepare_both(cluster: &Cluster) -> (Self, Self) {
        let current = Self::read(&cluster.nodes);
        cluster.nodes.iter().for_each(Node::destroy);
        (Self::render_released(cluster), current)
    }

    /// Runs the released `waypost dev` with the ports and secrets of `cluster`, and takes its files.
    fn render_released(cluster: &Cluster) -> Self {
        let temporary = tempfile::tempdir().unwrap();
        let directory = temporary.path();
        fs::copy(
            cluster.dir().join("secrets.json"),
            directory.join("secrets.json"),
        )
        .unwrap();
        let mut dev = build_released_command()
            .args(["dev", "--until-stdin-ends", "--dir"])
            .arg(directory)
            .arg(format!("--nodes={}", cluster.nodes.len()))
            .arg(format!("--base-port={}", cluster.ports.base))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut manifest: Value = wait_for("the released version's cluster.json", || {
            serde_json::from_slice(&fs::read(directory.join("cluster.json")).ok()?).ok()
        });
        let nodes: Vec<Node> = serde_json::from_value(manifest["nodes"].take()).unwrap();
        let mut moves = vec![(directory.to_owned(), cluster.dir().to_owned())];
        let pairs = nodes.iter().zip(&cluster.nodes);
        moves.extend(pairs.map(|(from, to)| (from.read_run_dir(), to.read_run_dir())));
        let relocate = |text: &str| {
            moves.iter().fold(text.to_owned(), |text, (from, to)| {
                text.replace(from.to_str().unwrap(), to.to_str().unwrap())
            })
        };
        let files = Self::read(&nodes).0.into_iter();
        // Waiting closes its standard input, which stops it.
        dev.wait().unwrap();
        Self(
            files
                .map(|(path, text)| (relocate(path.to_str().unwrap()).into(), relocate(&text)))
                .collect(),
        )
    }

    /// Writes this version's files for `node`. It does not reload.
    pub fn install(&self, node: &Node) {
        let directory = node.config.parent().unwrap();
        for (path, text) in self
            .0
            .iter()
            .filter(|(path, _)| path.starts_with(directory))
        {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
    }
}
