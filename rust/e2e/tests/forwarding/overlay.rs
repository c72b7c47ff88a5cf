//! `waypost dev --overlay`, and the errors for bad proxy settings.

use std::fs;

use waypost_e2e::{Cluster, Ports, build_waypost_command};

#[test]
fn an_overlay_changes_each_nodes_config_and_keeps_its_layout() {
    let overlay = "\u{feff}[Waypost]\r\nLISTEN = ['127.0.0.1']\r\n[auto_proxy]\r\naddress_prefix = 'fdaa:1'\r\n";
    let cluster = Cluster::with_overlay(2, 1, overlay);
    for node in &cluster.nodes {
        let config = fs::read_to_string(&node.config).unwrap();
        let find_line = |start| config.lines().find(|line| line.starts_with(start)).unwrap();
        assert_eq!(find_line("listen"), "listen = ['127.0.0.1']");
        assert_eq!(find_line("address_prefix"), "address_prefix = 'fdaa:1'");
        assert_eq!(find_line("peers").matches("node_id").count(), 2);
    }
}

#[test]
fn a_bad_overlay_is_rejected_with_its_key_and_line() {
    let (directory, ports) = (tempfile::tempdir().unwrap(), Ports::claim());
    let path = directory.path().join("overlay.toml");
    for (line, expected) in [
        (
            "trusted_proxies = ['cdn.example']",
            "line 2: waypost.trusted_proxies: expected a CIDR",
        ),
        (
            "trusted_proxies = ['10.1.2.3/8']",
            "write \"10.0.0.0/8\" or \"10.1.2.3\"",
        ),
        (
            "client_ip_header = 'X-Real-IP; deny all'",
            "line 2: waypost.client_ip_header: expected a header name",
        ),
        ("accept_proxy_protocol = true", "in waypost.trusted_proxies"),
        (
            "http_port = 1",
            "line 2: waypost.http_port: `waypost dev` sets this itself",
        ),
        ("trusted_proxies = [", "line 2"),
    ] {
        fs::write(&path, format!("[waypost]\n{line}")).unwrap();
        let mut command = build_waypost_command();
        command.args([
            "dev",
            "--until-stdin-ends",
            &format!("--base-port={}", ports.base),
            "--overlay",
        ]);
        let output = command.arg(&path).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{stderr}");
        assert!(
            stderr.contains(expected) && stderr.contains("overlay.toml"),
            "{stderr}"
        );
    }
}
