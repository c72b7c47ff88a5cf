//! Follows docs/existing-nginx.md, whose own example is the nginx.conf under test.

use std::fs;

use crate::atlas::{self, CERTIFICATE, Certificate, SHOP_HOST};
use crate::clients::{fetch_http, fetch_https, start_origin};
use crate::machine::{
    self, RELEASE, edit_file, get_main_pid, hash_written_files, list_worker_pids, run_checked,
    run_script, write_file,
};
use crate::outside_atlas::parse_password;

pub const CONF: &str = "/etc/nginx/nginx.conf";
const OPERATOR_HOST: &str = "www.example.org";

/// Returns the guide's only code block in `language`.
fn read_code_block(language: &str) -> String {
    let guide = fs::read_to_string(format!("{RELEASE}/docs/existing-nginx.md")).unwrap();
    let (_, rest) = guide.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0.into()
}

/// Returns one side of the guide's diff, by dropping the lines that start with `other`.
pub fn extract_conf_without(other: char) -> String {
    let diff = read_code_block("diff");
    let kept = diff.lines().filter(|line| !line.starts_with(other));
    kept.flat_map(|line| [line.get(1..).unwrap_or(""), "\n"])
        .collect()
}

/// Returns the certificate of the operator's own site, and the API's password.
pub fn init_with_existing_nginx() -> (Certificate, String) {
    let operator_site = Certificate::new(OPERATOR_HOST);
    for (stem, certificate) in [("www", &operator_site), ("wildcard", &CERTIFICATE)] {
        write_file(&format!("/etc/ssl/{stem}.pem"), &certificate.pem);
        write_file(&format!("/etc/ssl/{stem}.key"), &certificate.key);
    }
    write_file(CONF, extract_conf_without('+'));
    run_checked("systemctl start nginx.service");
    let output = run_checked(&format!("cd /root\n{}", read_code_block("sh")));
    assert_eq!(fs::read_to_string(CONF).unwrap(), extract_conf_without('+'));
    run_script(&format!("grep origin_pool {}", atlas::CONFIG)).expect_output(0, "= 256");
    for line in output.lines().filter(|line| line.starts_with("    ")) {
        let directive = line
            .trim_end_matches(" }")
            .rsplit("{ require")
            .next()
            .unwrap();
        assert!(
            extract_conf_without('-').contains(directive.trim()),
            "the guide lacks {line}"
        );
    }
    (operator_site, parse_password(&output).into())
}

#[test]
fn the_guide_adds_waypost_and_keeps_the_operators_servers() {
    machine::run_test(|| {
        let (operator_site, password) = init_with_existing_nginx();
        let (master, origin) = (get_main_pid("nginx.service"), start_origin());
        let with_port = "location / { add_header Port $waypost_port;";
        let conf = extract_conf_without('-').replace("location / {", with_port);
        write_file(CONF, &conf);
        run_script("waypost configure").expect_output(0, "Reloaded nginx");
        let responses = [
            fetch_http(OPERATOR_HOST, "/"),
            fetch_https(OPERATOR_HOST, &operator_site.pem),
        ];
        assert_eq!(
            responses
                .each_ref()
                .map(|operator_site| operator_site.header("Port")),
            ["80", "443"]
        );
        atlas::route_shop(&password, &origin).expect(200);
        let assert_everything_served = || {
            assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
            assert_eq!(fetch_https(SHOP_HOST, &CERTIFICATE.pem).origin(), "shop");
            assert_eq!(fetch_http(OPERATOR_HOST, "/").text, "Hello, 127.0.0.1\n");
            assert_eq!(
                fetch_https(OPERATOR_HOST, &operator_site.pem).text,
                "Hello, 127.0.0.1\n"
            );
        };
        assert_everything_served();

        machine::alter_library();
        run_checked(&format!("{RELEASE}/nginx/install.sh; waypost configure"));
        let release = "$(realpath /usr/local/lib/waypost/current)";
        run_checked(&format!(
            "grep {release} /proc/{}/maps",
            list_worker_pids(master)[0]
        ));
        machine::run_setup().expect_output(1, "its own nginx.conf");
        assert_eq!(get_main_pid("nginx.service"), master);

        run_checked(
            "systemctl stop nginx.service; rm -r /run/waypost; systemctl start nginx.service",
        );
        atlas::wait_until_ready();
        assert_everything_served();
        assert_eq!(fs::read_to_string(CONF).unwrap(), conf);
        machine::assert_clean_log();
    });
}

#[test]
fn configure_reports_a_skipped_step_of_the_guide() {
    machine::run_test(|| {
        init_with_existing_nginx();
        let files = hash_written_files();
        run_script("waypost configure").expect_output(1, "does not include Waypost's servers.conf");
        let moved = "listen unix:/run/waypost/tls.sock ssl;";
        for (old, new, expected_message) in [
            (moved, "listen 443 ssl;", "change `listen 443 ssl`"),
            (
                "location / {",
                "location / { add_header Port $server_port;",
                "use $waypost_port",
            ),
            (
                OPERATOR_HOST,
                "www.example.org example.org",
                "add example.org to",
            ),
        ] {
            write_file(CONF, extract_conf_without('-').replace(old, new));
            run_script("waypost configure").expect_output(1, expected_message);
        }
        write_file(CONF, extract_conf_without('-'));
        edit_file(CONF, r#"require("resty.waypost").init_worker()"#, "");
        run_script("waypost configure").expect_output(1, "waypost.init_worker()");
        assert_eq!(hash_written_files(), files);
        fetch_http(OPERATOR_HOST, "/").expect(200);
    });
}

#[test]
fn servers_built_from_the_parts_are_configured_too() {
    machine::run_test(|| {
        let (_, password) = init_with_existing_nginx();
        let guide = fs::read_to_string(format!("{RELEASE}/docs/lua.md")).unwrap();
        let (_, parts) = guide.rsplit_once("```nginx\n").unwrap();
        let (parts, _) = parts.split_once("```").unwrap();
        let conf = extract_conf_without('-')
            .replace(r#"include "/etc/waypost/nginx/servers.conf";"#, parts)
            .replace(r#"include "/etc/waypost/nginx/stream.conf";"#, "")
            .replace("unix:/run/waypost/tls.sock", "443");
        write_file(CONF, conf);
        run_script("waypost configure").expect_output(0, "Reloaded nginx");
        let origin = start_origin();
        atlas::route_shop(&password, &origin).expect(200);
        assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");

        run_checked(
            "systemctl stop nginx.service; rm -r /run/waypost; systemctl start nginx.service",
        );
        atlas::wait_until_ready();
        assert_eq!(fetch_http(SHOP_HOST, "/").origin(), "shop");
        machine::assert_clean_log();
    });
}
