//! One nginx node.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use reqwest::blocking::{Client, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::process::{self, Signal};
use crate::{Response, wait_for, wait_until};

#[derive(Deserialize)]
pub struct Node {
    pub node_id: String,
    pub config: PathBuf,
    pub state_dir: PathBuf,
    pub pid_file: PathBuf,
    pub error_log: PathBuf,
    pub access_log: PathBuf,
    pub start: Vec<String>,
    pub control_port: u16,
    pub http_port: u16,
    pub https_port: u16,
    #[serde(skip)]
    pub password: String,
    /// Trusts the cluster's CA, and resolves every name to 127.0.0.1.
    #[serde(skip)]
    pub(crate) client: Option<Client>,
}

impl Node {
    pub fn client(&self) -> &Client {
        self.client.as_ref().unwrap()
    }

    /// Builds a request to the loopback API, without a credential.
    pub fn api_request(&self, method: &str, path: &str) -> RequestBuilder {
        self.client().request(
            method.parse().unwrap(),
            format!("http://127.0.0.1:{}{path}", self.control_port),
        )
    }

    /// Calls the API with the password. A `null` `body` sends no body.
    pub fn call_api(&self, method: &str, path: &str, body: Value) -> Response {
        let request = self.api_request(method, path).bearer_auth(&self.password);
        Response::fetch(if body.is_null() {
            request
        } else {
            request.json(&body)
        })
    }

    pub fn get(&self, path: &str) -> Response {
        self.call_api("GET", path, Value::Null)
    }

    pub fn set_site(&self, name: &str, target: impl ToString) -> Response {
        self.call_api(
            "PATCH",
            &format!("/v1/sites/{name}"),
            json!({ "address": target.to_string() }),
        )
    }

    pub fn set_domain(&self, name: &str, target: impl ToString) -> Response {
        self.call_api(
            "PATCH",
            &format!("/v1/domains/{name}"),
            json!({ "address": target.to_string() }),
        )
    }

    /// Returns `null` if the node does not respond.
    pub fn get_status(&self) -> Value {
        serde_json::from_str(&self.get("/v1/cluster/status").text).unwrap_or_default()
    }

    /// Builds a client request to the plain HTTP listener.
    pub fn http_request(&self, method: &str, host: &str, path: &str) -> RequestBuilder {
        let url = format!("http://127.0.0.1:{}{path}", self.http_port);
        self.client()
            .request(method.parse().unwrap(), url)
            .header("Host", host)
    }

    pub fn https_request(&self, method: &str, host: &str, path: &str) -> RequestBuilder {
        self.client().request(
            method.parse().unwrap(),
            format!("https://{host}:{}{path}", self.https_port),
        )
    }

    pub fn fetch_http(&self, host: &str, path: &str) -> Response {
        Response::fetch(self.http_request("GET", host, path))
    }

    pub fn fetch_https(&self, host: &str, path: &str) -> Response {
        Response::fetch(self.https_request("GET", host, path))
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until(&format!("{} to be ready", self.node_id), || {
            self.get("/readyz").status == 204
        });
    }

    pub fn get_master_pid(&self) -> i32 {
        wait_for("a pid file", || {
            fs::read_to_string(&self.pid_file).ok()?.trim().parse().ok()
        })
    }

    /// Includes the workers that are still draining after a reload.
    pub fn list_worker_pids(&self) -> Vec<i32> {
        let master = self.get_master_pid();
        // The cache manager and loader are also children, but have no relay socket.
        let run_dir = self.read_run_dir();
        let has_relay = |pid: &i32| run_dir.join(format!("relay.{pid}.sock")).exists();
        process::list_children(master)
            .into_iter()
            .filter(has_relay)
            .collect()
    }

    pub fn get_owner_pid(&self) -> i32 {
        wait_for("an owner", || self.get_status()["owner_pid"].as_i64()) as i32
    }

    /// Sends `signal` to the master and every worker.
    pub fn signal_all(&self, signal: Signal) {
        process::signal_group(self.get_master_pid(), signal);
    }

    fn terminate(&self, send: impl FnOnce(i32)) {
        let master = self.get_master_pid();
        let workers = process::list_children(master);
        send(master);
        wait_until("nginx to exit", || {
            !workers
                .iter()
                .chain([&master])
                .any(|&pid| process::is_alive(pid))
        });
        fs::remove_file(&self.pid_file).ok();
    }

    pub fn kill(&self) {
        self.terminate(|master| process::signal_group(master, Signal::SIGKILL));
    }

    pub fn stop(&self) {
        self.terminate(|master| process::send_signal(master, Signal::SIGTERM));
    }

    pub fn start_command(&self) -> Command {
        let mut command = Command::new(&self.start[0]);
        command.args(&self.start[1..]).env_remove("NGINX");
        command
    }

    /// Returns once nginx listens, which is before the node is ready.
    pub fn start(&self) {
        let output = self.start_command().output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    /// Returns once the old workers have stopped accepting and a new worker is the owner.
    pub fn reload(&self) {
        let old_pids = self.list_worker_pids();
        process::send_signal(self.get_master_pid(), Signal::SIGHUP);
        let is_shutting_down = |pid| {
            self.read_error_log()
                .contains(&format!("#{pid}: gracefully shutting down"))
        };
        wait_until("the old workers to start shutting down", || {
            old_pids.iter().all(is_shutting_down)
        });
        // If the password has changed, a 401 also shows an owner, since only an owner checks it.
        wait_until("a new owner", || {
            let response = self.get("/v1/cluster/status");
            response.status == 401
                || (response.status == 200
                    && !old_pids
                        .iter()
                        .any(|&pid| response.json()["owner_pid"] == pid))
        });
    }

    /// Returns the path of `name`, such as `nginx.conf` or `acme`, in the node's directory.
    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.config.with_file_name(name)
    }

    /// Returns the directory of the node's shared memory and sockets.
    pub fn read_run_dir(&self) -> PathBuf {
        let config = fs::read_to_string(&self.config).unwrap();
        let quoted = config
            .lines()
            .find_map(|line| line.strip_prefix("run_dir = "));
        quoted.unwrap().trim_matches('"').into()
    }

    /// Sets `key = value` in a table of the config file, where `value` is TOML. It does not reload.
    pub fn set_config_value(&self, table: &str, key: &str, value: impl std::fmt::Display) {
        let (text, header) = (
            fs::read_to_string(&self.config).unwrap(),
            format!("[{table}]\n"),
        );
        let (before, after) = text.split_once(&header).unwrap_or((&text, ""));
        let (table_body, rest) = after.split_at(after.find("\n[").unwrap_or(after.len()));
        let other_lines: String = table_body
            .split_inclusive('\n')
            .filter(|line| !line.starts_with(&format!("{key} =")))
            .collect();
        fs::write(
            &self.config,
            format!("{before}{header}{key} = {value}\n{other_lines}{rest}"),
        )
        .unwrap();
    }

    /// Adds `directives` at the start of `http {}` in nginx.conf, as an operator would, and reloads.
    pub fn add_http_directives(&self, directives: &str) {
        let path = self.resolve_path("nginx.conf");
        let text = fs::read_to_string(&path).unwrap();
        let (before, after) = text.split_once("\nhttp {").unwrap();
        fs::write(path, format!("{before}\nhttp {{ {directives}{after}")).unwrap();
        self.reload();
    }

    /// Sets `cluster.peers` in the config file. It does not reload.
    pub fn set_peers(&self, peers: &[&Node]) {
        self.set_peers_with_ports(peers.iter().map(|peer| (*peer, peer.https_port)));
    }

    /// Like [`Node::set_peers`], with an explicit port for each peer.
    pub fn set_peers_with_ports<'a>(&self, peers: impl Iterator<Item = (&'a Node, u16)>) {
        let format_peer = |(peer, port): (&Node, u16)| {
            let (id, host) = (&peer.node_id, crate::format_site_host(&peer.node_id));
            format!("{{ node_id = \"{id}\", address = \"https://{host}:{port}\" }}")
        };
        self.set_config_value(
            "cluster",
            "peers",
            format!(
                "[{}]",
                peers.map(format_peer).collect::<Vec<_>>().join(", ")
            ),
        );
    }

    /// Kills the node and deletes its state and run directories, as if its host were replaced.
    pub fn destroy(&self) {
        self.kill();
        fs::remove_dir_all(&self.state_dir).unwrap();
        fs::remove_dir_all(self.read_run_dir()).unwrap();
    }

    /// Waits until the node's status has `value` under `key`.
    #[track_caller]
    pub fn wait_for_status(&self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("{key} to be {value} on {}", self.node_id), || {
            self.get_status()[key] == value
        });
    }

    #[track_caller]
    pub fn wait_for_problem(&self, text: &str) {
        let has_problem = || {
            self.get_status()["problem"]
                .as_str()
                .is_some_and(|problem| problem.contains(text))
        };
        wait_until(
            &format!("{text:?} in the status of {}", self.node_id),
            has_problem,
        );
    }

    pub fn read_error_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.error_log).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the error log"), || {
            self.read_error_log().contains(text)
        });
    }
}
