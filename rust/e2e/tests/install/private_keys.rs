//! Other processes of nginx's user, here www-data, cannot read private keys.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;
use waypost_e2e::{Response, process, wait_for};

use crate::atlas::{self, Certificate};
use crate::clients::{build_api_request, fetch_https};
use crate::existing_nginx::{CONF, extract_conf_without, init_with_existing_nginx};
use crate::machine::{self, get_main_pid, run_checked, run_script, write_file};

pub const DOMAIN: &str = "www.customer.test";
const STATE: &str = "/var/lib/waypost/state";
const AS_WWW_DATA: &str = "setpriv --reuid www-data --regid www-data --clear-groups";

/// Returns the certificate that it has stored for [`DOMAIN`], and the API's password.
pub fn start_with_certificate() -> (Certificate, String) {
    let ((_, password), certificate) = (init_with_existing_nginx(), Certificate::new(DOMAIN));
    write_file(CONF, extract_conf_without('-'));
    run_checked("waypost configure");
    atlas::wait_until_ready();
    let pair = json!({"fullchain_pem": certificate.pem, "private_key_pem": certificate.key});
    for (path, body) in [
        (format!("certificates/{DOMAIN}"), pair),
        ("connectors/files".into(), json!({"type": "storage"})),
        ("connectors/files/objects/index.html".into(), json!("home")),
        ("domains".into(), json!({DOMAIN: "connector:files"})),
    ] {
        Response::fetch(
            build_api_request("PUT", &format!("/v1/{path}"))
                .bearer_auth(&password)
                .json(&body),
        )
        .expect(200);
    }
    (certificate, password)
}

/// The files that hold `certificate`'s key, among those that the user of `prefix` can read.
fn find_key(prefix: &str, certificate: &Certificate) -> String {
    let key_line = certificate.key.lines().nth(2).unwrap();
    run_checked(&format!(
        "{prefix} grep -rlsF -D skip -e '{key_line}' /var/lib /run/waypost /etc/waypost || true"
    ))
}

#[track_caller]
fn assert_served_and_private(certificate: &Certificate) {
    atlas::wait_until_ready();
    fetch_https(DOMAIN, &certificate.pem).expect(200);
    let files = find_key("", certificate);
    assert!(
        files.contains(STATE) && files.contains("/run/waypost"),
        "{files}"
    );
    assert_eq!(find_key(AS_WWW_DATA, certificate), "");
}

#[test]
fn keys_cannot_be_read_from_files_or_through_nginxs_processes() {
    machine::run_test(|| {
        let (certificate, _) = start_with_certificate();
        assert_served_and_private(&certificate);
        run_checked("systemctl restart nginx.service");
        assert_served_and_private(&certificate);
        let children = process::list_children(get_main_pid("nginx.service"));
        let titles: String = children
            .iter()
            .map(|pid| run_checked(&format!("cat /proc/{pid}/cmdline")))
            .collect();
        assert!(
            titles.contains("worker process") && titles.contains("cache manager"),
            "{titles}"
        );
        for pid in children {
            for command in [
                "ls /proc/PID/fd",
                "head -c 0 /proc/PID/mem",
                "cat /proc/PID/maps",
            ] {
                let outcome = run_script(&format!(
                    "{AS_WWW_DATA} {}",
                    command.replace("PID", &pid.to_string())
                ));
                assert!(
                    outcome.text.contains("Permission denied"),
                    "{command}: {}",
                    outcome.text
                );
            }
        }
        machine::assert_clean_log();
    });
}

#[test]
fn a_large_request_body_is_spooled_privately() {
    machine::run_test(|| {
        let ((_, password), renewed) = (start_with_certificate(), Certificate::new(DOMAIN));
        let pair = json!({"fullchain_pem": renewed.pem, "private_key_pem": renewed.key});
        let body = format!("{pair}{}", " ".repeat(100_000));
        let mut client = TcpStream::connect("127.0.0.1:9000").unwrap();
        let headers = format!(
            "Authorization: Bearer {password}\r\nContent-Length: {}",
            body.len() + 1
        );
        write!(
            client,
            "PUT /v1/certificates/{DOMAIN} HTTP/1.0\r\n{headers}\r\n\r\n{body}"
        )
        .unwrap();
        wait_for("the spooled body", || {
            find_key("", &renewed).lines().next().map(drop)
        });
        assert_eq!(find_key(AS_WWW_DATA, &renewed), "");
        write!(client, " ").unwrap();
        let response = std::io::read_to_string(client).unwrap();
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        assert_served_and_private(&renewed);
    });
}

#[test]
fn state_outside_the_private_directory_is_moved_into_it() {
    machine::run_test(|| {
        let (certificate, _) = start_with_certificate();
        // Format 1 as the first release left it. The second round also finds outdated private files.
        for command in ["mv", "cp -p"] {
            run_checked(&format!(
                "systemctl stop nginx.service; {command} {STATE}/private/files/* {STATE}"
            ));
            assert_ne!(find_key(AS_WWW_DATA, &certificate), "");
            run_checked("rm -r /run/waypost; systemctl start nginx.service");
            assert_served_and_private(&certificate);
            assert_eq!(run_checked(&format!("ls {STATE}")), "identity\nprivate");
        }
        // The file that remains outside is not needed to find the state.
        for command in ["truncate -s 9", "rm"] {
            run_checked(&format!(
                "systemctl stop nginx.service; {command} {STATE}/identity"
            ));
            run_checked("rm -r /run/waypost; systemctl start nginx.service");
            assert_served_and_private(&certificate);
        }
        machine::assert_clean_log();
    });
}

#[test]
fn files_placed_in_the_state_directory_are_kept_and_never_redirect_the_state() {
    machine::run_test(|| {
        let (certificate, _) = start_with_certificate();
        let restart =
            "systemctl stop nginx.service; rm -r /run/waypost; systemctl start nginx.service";
        run_checked(&format!(
            "echo 1 >{STATE}/notes.txt; echo 2 >{STATE}/snapshot; {restart}"
        ));
        assert_served_and_private(&certificate);
        assert_eq!(
            run_checked(&format!("cat {STATE}/notes.txt {STATE}/snapshot")),
            "1\n2"
        );
        run_checked(&format!(
            "rm {STATE}/identity; chmod 0 {STATE}/snapshot; {restart}"
        ));
        assert_served_and_private(&certificate);
    });
}

#[test]
fn the_cache_manager_is_not_dumpable_without_cap_sys_admin() {
    machine::run_test(|| {
        start_with_certificate();
        run_checked(
            "systemctl stop nginx.service; setpriv --bounding-set -sys_admin nginx 2>/root/stderr",
        );
        atlas::wait_until_ready();
        let children = process::list_children(run_checked("cat /run/nginx.pid").parse().unwrap());
        assert!(children.len() > 1);
        for pid in children {
            let output = run_script(&format!("{AS_WWW_DATA} ls /proc/{pid}/fd"));
            assert!(output.text.contains("Permission denied"), "{}", output.text);
        }
    });
}

#[test]
fn a_backup_is_restored_privately_whether_or_not_nginx_runs() {
    machine::run_test(|| {
        let (certificate, _) = start_with_certificate();
        run_checked("waypost backup /root/backup");
        for is_running in [true, false] {
            run_checked(&format!(
                "systemctl stop nginx.service; rm -r {STATE} /run/waypost; waypost configure"
            ));
            if is_running {
                run_checked("systemctl start nginx.service");
                atlas::wait_until_ready();
            }
            run_checked("waypost restore /root/backup");
            assert_eq!(find_key(AS_WWW_DATA, &certificate), "");
            run_checked("systemctl start nginx.service");
            assert_served_and_private(&certificate);
        }
    });
}

#[test]
fn a_private_directory_not_owned_by_root_is_rejected() {
    machine::run_test(|| {
        start_with_certificate();
        run_checked(&format!(
            "systemctl stop nginx.service; chown -R www-data {STATE}"
        ));
        run_script("nginx").expect_output(
            1,
            "state/private: it holds private keys, so it must belong to root",
        );
    });
}
