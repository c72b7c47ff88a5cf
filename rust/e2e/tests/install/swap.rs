//! `setup.sh` on a machine where a mock of the old daemon and its nginx are running.

use std::net::TcpListener;

use serde_json::json;
use waypost_e2e::{Origin, Response, process, wait_until};

use crate::atlas::{self, CERTIFICATE, PASSWORD, SHOP_HOST, render_config};
use crate::clients::{WebSocket, build_api_request, fetch_http, start_origin};
use crate::machine::{self, get_main_pid, get_master_pid, run_checked, write_file};

const STATE: &str = "/var/lib/nginx/cluster-state.json";

fn write_state(generation: u64, origin: &Origin) {
    let sites = json!({ "shop": origin.address.to_string(), "junk": "not an address" });
    write_file(
        STATE,
        json!({ "generation": generation, "state": { "sites": sites } }).to_string(),
    );
}

fn run_old_node(origin: &Origin) {
    let conf = format!(
        "pid /run/nginx.pid; events {{}} http {{ server {{
             listen 80; listen 443;
             add_header X-Old-Nginx yes;
             location / {{
                 proxy_pass http://{}; proxy_http_version 1.1;
                 proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
             }}
         }} }}",
        origin.address
    );
    write_file("/etc/nginx/nginx.conf", conf);
    write_file(
        "/opt/atlas/proxy-control/bin/proxy-control",
        "the old program",
    );
    write_file(
        "/etc/systemd/system/atlas-proxy-control.socket",
        "[Socket]\nListenStream=127.0.0.1:9000\n[Install]\nWantedBy=sockets.target\n",
    );
    write_file(
        "/etc/systemd/system/atlas-proxy-control.service",
        "[Service]\nExecStart=/usr/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n",
    );
    write_state(41, origin);
    atlas::write_config(&render_config(&CERTIFICATE));
    run_checked(
        "systemctl enable --now nginx.service atlas-proxy-control.socket
        systemctl enable --now atlas-proxy-control.service",
    );
}

fn hash_old_files() -> String {
    run_checked(
        "find /etc/{systemd/system,logrotate.d,nginx} /opt -type f -exec sha256sum {} + | sort",
    )
}

#[track_caller]
fn assert_old_node_serving() {
    assert_eq!(fetch_http(SHOP_HOST, "/").header("X-Old-Nginx"), "yes");
    assert_ne!(get_main_pid("atlas-proxy-control.service"), 0);
}

#[test]
fn waypost_takes_over_the_ports_and_routes_while_the_old_nginx_drains() {
    machine::run_test(|| {
        let origin = start_origin();
        run_old_node(&origin);
        let (daemon, files) = (
            get_main_pid("atlas-proxy-control.service"),
            hash_old_files(),
        );
        let mut socket = WebSocket::open(SHOP_HOST);
        // The shop's route is only in the log.
        let checkpoint =
            json!({ "generation": 40, "state": { "sites": { "junk": "no address" } } });
        let address = origin.address.to_string();
        let record = json!({ "generation": 41, "kind": "sites", "key": "shop", "value": address });
        write_file(STATE, checkpoint.to_string());
        write_file(&format!("{STATE}.40-none.log"), format!("{record}\n"));

        machine::run_setup().expect_output(0, r#"site "junk""#);
        let response = fetch_http(SHOP_HOST, "/");
        assert_eq!(
            (response.origin(), response.header("X-Old-Nginx")),
            ("shop", "")
        );
        assert!(!process::is_alive(daemon));
        atlas::wait_until_ready();
        assert_eq!(atlas::route_shop(PASSWORD, &origin).generation(), 42);
        atlas::push_config(&render_config(&CERTIFICATE)).expect(0);
        machine::assert_clean_log();

        socket.assert_open();
        drop(socket);
        wait_until("the old nginx to exit", || {
            get_main_pid("nginx.service") == 0
        });
        run_checked("systemctl restart nginx.service");
        assert_eq!(get_main_pid("nginx.service"), 0);

        run_checked("waypost sites set later 127.0.0.1:1");
        run_checked(&format!("{}/nginx/setup.sh --revert", machine::RELEASE));
        assert_old_node_serving();
        assert_eq!((hash_old_files(), get_master_pid()), (files, 0));
        run_checked("grep later /var/lib/waypost/routes-at-revert.json");
        run_checked("ls /var/lib/waypost/state.reverted-*/private/files/snapshot");

        // The old daemon's routes win, though their generation is lower.
        write_state(42, &origin);
        machine::run_setup().expect(0);
        atlas::wait_until_ready();
        let sites = Response::fetch(build_api_request("GET", "/v1/sites").bearer_auth(PASSWORD));
        let shop = json!({ "shop": origin.address.to_string() });
        assert_eq!((sites.generation(), sites.json()), (42, shop));
        fetch_http("later.blr.example.net", "/").expect(404);
    });
}

#[test]
fn a_swap_that_fails_leaves_the_old_node_serving_and_can_be_run_again() {
    machine::run_test(|| {
        let origin = start_origin();
        run_old_node(&origin);
        let (old_nginx, files) = (get_main_pid("nginx.service"), hash_old_files());
        write_file(STATE, r#"{"generation": 41, "sta"#);
        machine::run_setup().expect_output(1, STATE);
        assert_eq!(get_main_pid("nginx.service"), old_nginx);
        assert_old_node_serving();

        // This error occurs only after the old services have been stopped.
        write_state(41, &origin);
        let taken = TcpListener::bind("0.0.0.0:8080").unwrap();
        atlas::write_config(&(render_config(&CERTIFICATE) + "[waypost]\nhttp_port = 8080\n"));
        machine::run_setup().expect_output(1, "Address already in use");
        assert_old_node_serving();
        assert_eq!(hash_old_files(), files);

        drop(taken);
        write_state(57, &origin);
        machine::run_setup().expect(0);
        atlas::wait_until_ready();
        assert_eq!(
            Response::fetch(build_api_request("GET", "/v1/sites").bearer_auth(PASSWORD))
                .generation(),
            57
        );
    });
}
