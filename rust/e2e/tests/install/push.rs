//! The controller's config push.

use std::net::TcpListener;

use waypost_e2e::{Response, process};

use crate::atlas::{
    self, CERTIFICATE, Certificate, PASSWORD, SHOP_HOST, WILDCARD, push_config, render_config,
};
use crate::clients::{build_api_request, fetch_http, fetch_https, start_origin};
use crate::machine::{
    self, get_master_pid, hash_written_files, list_worker_pids, run_checked, run_script, write_file,
};

#[test]
fn a_new_node_serves_after_its_first_push_with_unprivileged_workers() {
    machine::run_test(|| {
        machine::run_setup().expect_output(0, "once it has a config");
        assert_eq!(get_master_pid(), 0);
        run_script("/opt/atlas/proxy-control/bin/proxy-control").expect_output(2, atlas::CONFIG);

        push_config(&render_config(&CERTIFICATE)).expect_output(0, "Started nginx");
        atlas::wait_until_ready();
        let origin = start_origin();
        atlas::route_shop(PASSWORD, &origin).expect(200);
        assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
        assert_eq!(fetch_https(SHOP_HOST, &CERTIFICATE.pem).origin(), "shop");
        write_file(
            "/var/lib/nginx/acme/.well-known/acme-challenge/token",
            "proof",
        );
        assert_eq!(
            fetch_http(SHOP_HOST, "/.well-known/acme-challenge/token").text,
            "proof"
        );

        assert_eq!(process::read_status_field(get_master_pid(), "Uid"), 0);
        let user = process::read_status_field(list_worker_pids(get_master_pid())[0], "Uid");
        assert_eq!(user.to_string(), run_checked("id -u waypost"));
        let secrets = format!("grep -rlE 'PRIVATE KEY|{PASSWORD}' /etc/atlas /etc/waypost");
        assert_ne!(run_checked(&secrets), "");
        let as_worker = "setpriv --reuid waypost --regid waypost --clear-groups";
        assert_eq!(
            run_script(&format!("{as_worker} {secrets} --no-messages")).text,
            ""
        );
        machine::assert_clean_log();
    });
}

#[test]
fn a_push_is_applied_when_it_returns_and_does_not_restart_nginx() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        let first_master = get_master_pid();
        // More pushes than systemd's default start limit.
        for _ in 0..6 {
            let renewed = Certificate::new(WILDCARD);
            push_config(&render_config(&renewed)).expect_output(0, "Reloaded nginx");
            assert_eq!(fetch_https(SHOP_HOST, &renewed.pem).origin(), "shop");
        }
        assert_eq!(get_master_pid(), first_master);
        machine::assert_clean_log();
    });
}

#[test]
fn a_push_does_not_wait_for_a_quorum() {
    machine::run_test(|| {
        machine::run_setup().expect(0);
        let absent = r#"peers = [{ node_id = "proxy-002", address = "https://localhost:1" }, "#;
        let text = render_config(&CERTIFICATE).replace("peers = [", absent);
        push_config(&text).expect_output(0, "Started nginx");
        push_config(&text).expect_output(0, "Reloaded nginx");
        Response::fetch(build_api_request("GET", "/readyz")).expect(503);
    });
}

#[test]
fn a_rejected_push_leaves_the_old_config_serving_even_after_a_restart() {
    machine::run_test(|| {
        let origin = start_origin();
        atlas::provision_node(&origin);
        let (files, first_workers) = (hash_written_files(), list_worker_pids(get_master_pid()));
        let valid = render_config(&Certificate::new(WILDCARD));
        let with_setting = |line: &str| format!("{valid}[waypost]\n{line}\n");
        let mismatched = Certificate {
            key: Certificate::new(WILDCARD).key,
            ..CERTIFICATE.clone()
        };
        let _taken = TcpListener::bind("0.0.0.0:8080").unwrap();
        let invalid_configs = [
            (2, "not valid TOML", valid.replace("[tls]", "[tls")),
            (
                2,
                "line 2: control.domain",
                valid.replace("proxy.blr", "proxy.del"),
            ),
            (
                2,
                "waypost.pages_dir",
                with_setting("pages_dir = '/missing'"),
            ),
            (
                2,
                "waypost.extra_ca_file",
                with_setting("extra_ca_file = '/etc/hosts'"),
            ),
            (1, "does not match", render_config(&mismatched)),
            (
                1,
                "expired at",
                render_config(&Certificate::with_validity(WILDCARD, 2020, 2021)),
            ),
            (
                1,
                "not valid until",
                render_config(&Certificate::with_validity(WILDCARD, 2998, 2999)),
            ),
            (
                1,
                "but not *.blr.example.net",
                render_config(&Certificate::new("*.example.net")),
            ),
            (1, "PEM line 1: ", valid.replacen("MII", "", 1)),
            (
                1,
                "nginx rejects its config",
                with_setting("access_log = '/var/log/nginx'"),
            ),
            // Only the reload detects this error.
            (
                1,
                "Address already in use",
                with_setting("http_port = 8080"),
            ),
        ];
        for (code, reason, text) in invalid_configs {
            let output = push_config(&text).expect_output(code, reason);
            assert!(!output.contains(PASSWORD), "{output}");
            assert_eq!(hash_written_files(), files, "{reason}");
            assert_eq!(
                list_worker_pids(get_master_pid()),
                first_workers,
                "{reason}"
            );
        }
        run_checked("systemctl restart waypost.service");
        atlas::wait_until_ready();
        assert_eq!(fetch_https(SHOP_HOST, &CERTIFICATE.pem).origin(), "shop");
    });
}
