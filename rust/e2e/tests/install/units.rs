//! The shipped systemd units and logrotate config.

use std::fs;

use waypost_e2e::process::{self, Signal};
use waypost_e2e::{Response, wait_until};

use crate::atlas::{self, SHOP_HOST};
use crate::clients::{build_api_request, fetch_http, repeat_request_during, start_origin};
use crate::machine::{self, get_master_pid, run_checked, run_script};

#[test]
fn systemd_analyze_reports_no_error_in_the_units() {
    machine::run_test(|| {
        machine::run_setup().expect(0);
        let units = "waypost.service atlas-proxy-control.socket atlas-proxy-control.service";
        assert_eq!(
            run_checked(&format!("systemd-analyze verify --man=no {units}")),
            ""
        );
    });
}

#[test]
fn port_9000_stays_open_through_a_reload_a_restart_and_a_crash() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        let get_health = || Response::fetch(build_api_request("GET", "/healthz"));
        let first_master = get_master_pid();
        let responses = repeat_request_during(get_health, || {
            run_checked("systemctl reload waypost.service");
            assert_eq!(get_master_pid(), first_master);
            run_checked("systemctl restart waypost.service");
            assert_ne!(get_master_pid(), first_master);
            atlas::wait_until_ready();
        });
        responses
            .into_iter()
            .for_each(|response| drop(response.expect(204)));

        let killed = [
            vec![get_master_pid()],
            process::list_children(get_master_pid()),
        ]
        .concat();
        process::signal_group(get_master_pid(), Signal::SIGKILL);
        wait_until("nginx to exit", || {
            !killed.iter().any(|&pid| process::is_alive(pid))
        });
        get_health().expect(204);
        assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
    });
}

#[test]
fn a_node_restores_its_routes_after_a_boot_has_emptied_run() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        run_checked("systemctl stop multi-user.target 'atlas-proxy-control.*' waypost.service");
        assert_eq!(get_master_pid(), 0);
        run_checked("rm -r /run/waypost; systemctl start multi-user.target");
        atlas::wait_until_ready();
        assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
        run_checked("systemctl is-active atlas-proxy-control.service");
        machine::assert_clean_log();
    });
}

#[test]
fn logrotate_makes_nginx_write_to_a_new_file() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        // Uses all of logrotate's config, including Debian's nginx rule for the same files.
        let output =
            run_script("logrotate --force --state /tmp/rotated /etc/logrotate.d").expect(0);
        assert_eq!(output, "");
        assert!(
            fs::read_to_string("/var/log/nginx/access.log.1")
                .unwrap()
                .contains("/readyz")
        );
        wait_until("a line in the new log", || {
            fetch_http(SHOP_HOST, "/later").expect(200);
            fs::read_to_string("/var/log/nginx/access.log")
                .unwrap()
                .contains("/later")
        });
        machine::assert_clean_log();
    });
}
