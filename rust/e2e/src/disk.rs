//! A small tmpfs that a test can fill.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Node;

/// One of a node's directories, mounted as a size-limited tmpfs.
pub struct SmallDisk<'a> {
    node: &'a Node,
    directory: PathBuf,
    size_mib: usize,
}

impl<'a> SmallDisk<'a> {
    /// Restarts the node with an empty state directory that fits two mirrored snapshots of a long
    /// history.
    pub fn install(node: &'a Node) -> Self {
        Self::install_at(node, &node.state_dir, 192)
    }

    /// Restarts the node with a tmpfs of `size_mib` at `directory`, in an unprivileged mount
    /// namespace.
    pub fn install_at(node: &'a Node, directory: &Path, size_mib: usize) -> Self {
        node.kill();
        let script =
            format!(r#"mount -t tmpfs -o size={size_mib}m,mode=700 none "$0" && exec "$@""#);
        let user: &[&str] = if nix::unistd::geteuid().is_root() {
            &[]
        } else {
            &["--map-current-user", "--keep-caps"]
        };
        let mut command = Command::new("unshare");
        let started = command
            .args(user)
            .args(["--mount", "sh", "-c", &script])
            .arg(directory)
            .args(&node.start)
            .status();
        assert!(
            started.unwrap().success(),
            "this test needs root or user namespaces"
        );
        node.wait_until_ready();
        let directory = directory.into();
        Self {
            node,
            directory,
            size_mib,
        }
    }

    fn get_filler_path(&self) -> PathBuf {
        let (master, directory) = (self.node.get_master_pid(), self.directory.display());
        format!("/proc/{master}/root{directory}/filler").into()
    }

    pub fn fill(&self) {
        assert!(fs::write(self.get_filler_path(), vec![0; (self.size_mib << 20) + 1]).is_err());
    }

    pub fn free_space(&self) {
        fs::remove_file(self.get_filler_path()).unwrap();
    }
}
