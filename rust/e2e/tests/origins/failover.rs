//! Passive health detection, from client requests alone.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use serde_json::json;
use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Origin, format_site_host, wait_until};

use crate::support::*;

/// A single-process nginx origin named "primary".
struct NginxOrigin(Child);

impl NginxOrigin {
    fn start(edge: &EdgeFixture, address: SocketAddr) -> Self {
        let dir = edge.0.dir().join("primary");
        fs::create_dir_all(dir.join("logs")).unwrap();
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let conf = format!(
            "daemon off; master_process off; pid pid; error_log logs/error.log; events {{}}
             http {{ access_log off; {temp_paths}
             server {{ listen {address}; add_header X-Origin primary; return 200; }} }}"
        );
        fs::write(dir.join("nginx.conf"), conf).unwrap();
        let mut command = process::build_supervised_command(&edge.start[0]);
        command.env_remove("NGINX").arg("-p").arg(&dir);
        let server = Self(command.args(["-c", "nginx.conf"]).spawn().unwrap());
        wait_until("the primary", || TcpStream::connect(address).is_ok());
        server
    }

    fn signal(&self, signal: Signal) {
        process::send_signal(self.0.id() as i32, signal);
    }
}

impl Drop for NginxOrigin {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        self.0.wait().unwrap();
    }
}

#[test]
fn a_killed_primary_fails_no_get_and_receives_traffic_again_after_a_restart() {
    let edge = EdgeFixture::start();
    let (address, standby) = (edge.allocate_address(), Origin::start("standby"));
    let server = NginxOrigin::start(&edge, address);
    let addresses = [build_primary(address), build_backup(standby.address)];
    edge.route_to_connector("shop", addresses, json!({ "max_retries": 1 }));
    edge.run_under_load("shop", |traffic| {
        traffic.wait_for_origin("primary");
        assert_eq!(standby.requests().len(), 0);
        drop(server);
        traffic.wait_for_origin("standby");
        assert_eq!(edge.get_states("shop"), ["down", "up"]);
        let _server = NginxOrigin::start(&edge, address);
        traffic.wait_for_origin("primary");
        edge.assert_state_changes(address, &["down", "up"]);
    });
}

#[test]
fn a_suspended_primary_fails_no_get() {
    let edge = EdgeFixture::start();
    let (address, standby) = (edge.allocate_address(), Origin::start("standby"));
    let server = NginxOrigin::start(&edge, address);
    let addresses = [build_primary(address), build_backup(standby.address)];
    edge.route_to_connector("shop", addresses, json!({ "read_write_timeout": 2 }));
    edge.run_under_load("shop", |traffic| {
        traffic.wait_for_origin("primary");
        server.signal(Signal::SIGSTOP);
        traffic.wait_for_origin("standby");
        assert_eq!(edge.get_health_field("shop", "reason")[0], "it timed out");
        server.signal(Signal::SIGCONT);
        traffic.wait_for_origin("primary");
    });
    edge.assert_state_changes(address, &["down", "up"]);
}

/// Routes to a primary that sends invalid responses until the flag is cleared, and has it marked down by
/// two requests. A connection attempt cannot mark it up. Also returns a time before it went down.
fn route_to_broken_primary(
    edge: &EdgeFixture,
    standby: &Origin,
) -> (Origin, Arc<AtomicBool>, Instant) {
    let is_broken = Arc::new(AtomicBool::new(true));
    let flag = is_broken.clone();
    let primary = Origin::serve(
        "primary",
        "127.0.0.1:0",
        None,
        move |request, connection| match flag.load(SeqCst) {
            true => connection.send("HTTP/1.1 200 -\r\nContent-Length: many\r\n\r\n"),
            false => connection.echo(request),
        },
    );
    edge.route_to_connector("shop", build_failover_pair(&primary, standby), json!({}));
    let started = Instant::now();
    wait_until("the primary to go down", || {
        assert_eq!(edge.get_serving_origin("shop"), "standby");
        edge.get_states("shop") == ["down", "up"]
    });
    assert_eq!(primary.requests().len(), 2);
    (primary, is_broken, started)
}

#[test]
fn a_down_address_gets_one_half_open_request_every_two_seconds_even_from_new_workers() {
    let (edge, standby) = (EdgeFixture::start(), Origin::start("standby"));
    edge.0.expect_errors(KILLED_WORKER_ERRORS);
    let (broken, _, started) = route_to_broken_primary(&edge, &standby);
    let (address, count_half_open) = (broken.address, || count_requests(&broken, "/") - 2);
    edge.assert_state_changes(address, &["down"]);
    let old = edge.list_worker_pids();
    for &worker in &old {
        process::send_signal(worker, Signal::SIGKILL);
    }
    wait_until("the workers to exit", || {
        !old.iter().any(|&pid| process::is_alive(pid))
    });
    edge.run_under_load("shop", |_| {
        wait_until("two half-open requests", || count_half_open() >= 2);
    });
    edge.reload();
    count_by_origin(8, 100, |_| edge.get_serving_origin("shop"));
    assert!(count_half_open() as u64 <= started.elapsed().as_millis() as u64 / 1999);
    edge.assert_state_changes(address, &["down"]);
}

#[test]
fn a_half_open_request_prefers_a_retryable_request_until_a_deadline() {
    let (edge, standby) = (EdgeFixture::start(), Origin::start("standby"));
    let (_primary, is_broken, started) = route_to_broken_primary(&edge, &standby);
    is_broken.store(false, SeqCst);
    wait_until("a POST as the half-open request", || {
        edge.send("POST", "shop", "/", "x").expect(200).origin() == "primary"
    });
    assert!(started.elapsed().as_millis() >= 3990);
}

#[test]
fn a_refused_connection_marks_the_port_down_for_every_connector_even_with_no_retry() {
    let edge = EdgeFixture::start();
    let (address, standby) = (edge.allocate_address(), Origin::start("standby"));
    for name in ["one", "other"] {
        let addresses = [build_primary(address), build_backup(standby.address)];
        edge.route_to_connector(name, addresses, json!({ "max_retries": 0 }));
    }
    edge.send("POST", "one", "/", "x").expect(502);
    assert_eq!(edge.get_states("other"), ["down", "up"]);
    assert_eq!(
        edge.get_health_field("other", "reason")[0],
        "connecting failed"
    );
    assert!(edge.get_health_field("other", "since")[0].is_string());
    assert!(edge.get_health_field("other", "since")[1].is_null());
}

#[test]
fn one_failure_keeps_an_origin_up_and_two_consecutive_failures_mark_it_down() {
    let edge = EdgeFixture::start();
    for (name, status) in [("stall", 504), ("close", 502)] {
        let (origin, standby) = (start_flaky_origin("primary"), Origin::start("standby"));
        let settings = json!({ "read_write_timeout": 1 });
        edge.route_to_connector(name, build_failover_pair(&origin, &standby), settings);
        let send_failing_request = || {
            edge.send("POST", name, &format!("/{name}"), "x")
                .expect(status)
        };
        for _ in 0..2 {
            send_failing_request();
            assert_eq!(edge.get_serving_origin(name), "primary");
            edge.wait_for_open_requests(name, &[0, 0]);
        }
        send_failing_request();
        assert_eq!(edge.get_states(name), ["up", "up"]);
        send_failing_request();
        assert_eq!(edge.get_states(name), ["down", "up"]);
    }
}

#[test]
fn a_response_that_the_client_aborts_resets_the_failure_count() {
    let edge = EdgeFixture::start();
    let origin = Origin::serve("primary", "127.0.0.1:0", None, |request, connection| {
        if request.target != "/stream" {
            return respond_by_path(request, connection);
        }
        connection.send("HTTP/1.1 200 -\r\n\r\nfirst")?;
        stall_connection(connection)
    });
    edge.route_to_connector("shop", [build_primary(origin.address)], json!({}));
    edge.send("POST", "shop", "/close", "x").expect(502);
    let mut client = edge.open_request("shop", "/stream", "");
    assert_eq!(read_bytes(&mut client, 12), b"HTTP/1.1 200");
    drop(client);
    edge.wait_for_open_requests("shop", &[0]);
    edge.send("POST", "shop", "/close", "x").expect(502);
    assert_eq!(edge.get_states("shop"), ["up"]);
}

#[test]
fn client_aborts_and_error_statuses_do_not_mark_an_origin_down() {
    let edge = EdgeFixture::start();
    let (origin, standby) = (start_flaky_origin("primary"), Origin::start("standby"));
    edge.route_to_connector("shop", build_failover_pair(&origin, &standby), json!({}));
    let mut clients: Vec<_> = (0..4)
        .map(|_| edge.open_request("shop", "/stall", ""))
        .collect();
    clients.extend((0..4).map(|_| edge.open_request("shop", "/stall", "Content-Length: 9\r\n")));
    edge.wait_for_open_requests("shop", &[8, 0]);
    drop(clients);
    edge.wait_for_open_requests("shop", &[0, 0]);
    assert_eq!(edge.get_states("shop"), ["up", "up"]);
    for status in [500, 502, 503, 504] {
        edge.fetch_site("shop", &format!("/{status}"))
            .expect(status);
    }
    assert_eq!(edge.get_states("shop"), ["up", "up"]);
    assert_eq!(standby.requests().len(), 0);
}

#[test]
fn descriptor_exhaustion_does_not_mark_an_origin_down() {
    let edge = EdgeFixture::with_one_worker();
    edge.0.expect_errors(&["Too many open files"]);
    let origin = Origin::start("primary");
    edge.route_to_connector("shop", [build_primary(origin.address)], json!({}));
    let set_descriptor_limit = |files: u32| {
        let arguments = [
            format!("--pid={}", edge.list_worker_pids()[0]),
            format!("--nofile={files}:"),
        ];
        let status = Command::new("prlimit").args(arguments).status();
        assert!(status.unwrap().success());
    };
    // A response shows that the connection was accepted before the descriptor limit is lowered.
    let mut clients = [(); 3].map(|()| edge.open_request("nothing", "/", ""));
    for client in &mut clients {
        read_bytes(client, 1);
    }
    set_descriptor_limit(3);
    for client in &mut clients {
        let request = format!(
            "GET /short HTTP/1.1\r\nHost: {}\r\n\r\n",
            format_site_host("shop")
        );
        client.write_all(request.as_bytes()).unwrap();
    }
    wait_until("three failures", || {
        edge.read_error_log().matches("socket() failed").count() >= 3
    });
    set_descriptor_limit(1024);
    assert_eq!(edge.get_states("shop"), ["up"]);
}

#[test]
fn a_backup_is_used_only_when_every_primary_is_down_or_has_failed_the_request() {
    let edge = EdgeFixture::start();
    let origins = ["one", "two"]
        .map(|name| Origin::serve(name, edge.allocate_address(), None, respond_by_path));
    let standby = Origin::start("standby");
    let addresses = [
        build_backup(standby.address),
        build_primary(origins[0].address),
        build_primary(origins[1].address),
    ];
    edge.route_to_connector("shop", addresses, json!({ "retry_on_5xx": true }));
    assert_eq!(
        edge.fetch_site("shop", "/503").expect(200).origin(),
        "standby"
    );
    assert_eq!(edge.get_attempt_statuses("/503"), [503, 503, 200]);
    let [one, two] = origins;
    drop(one);
    assert_eq!(
        count_by_origin(4, 40, |_| edge.get_serving_origin("shop"))["two"],
        40
    );
    drop(two);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
}

#[test]
fn requests_are_still_attempted_when_every_address_is_down() {
    let edge = EdgeFixture::start();
    let (first, second) = (edge.allocate_address(), edge.allocate_address());
    edge.route_to_connector(
        "shop",
        [build_primary(first), build_backup(second)],
        json!({}),
    );
    edge.fetch_site("shop", "/").expect(502);
    assert_eq!(edge.get_states("shop"), ["down", "down"]);
    let _standby = Origin::start_at("standby", second);
    assert_eq!(edge.get_serving_origin("shop"), "standby");
    edge.wait_for_states("shop", &["down", "up"]);
}
